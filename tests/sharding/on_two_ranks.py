"""FSDP2 and tensor parallelism on two processes."""

import copy
import functools
import sys
import warnings

import padded
import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sharded_runs import (
    Model,
    assert_follows,
    compiler,
    in_parallel,
    loss_of,
    mesh_of,
    resumable,
    sharded,
    tokens,
    trainer,
    training,
)
from support import (
    BF16,
    FP16,
    FP32,
    THOROUGH,
    assert_same,
    batch,
    nodes,
    small_pieces,
    textbook,
    whole,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint
from wrapper_classes import Int8, Momentum, Pair, opened

import amppass

SCENARIOS = {}
scenario = ranks.registering(SCENARIOS)


@scenario
def nested_uneven_and_tied(rank):
    step = assert_follows(training(sharded))
    assert step.trace_count == 2
    assert len(nodes(step.graph, "all_gather_into_tensor")) == 5  # the root is not gathered again
    assert len(nodes(step.graph, "reduce_scatter_tensor")) == 3
    assert len(nodes(step.graph, "all_reduce")) == 1  # the flag with the norm
    assert dict(step.graph.meta["signature"].placements)["model.gate.weight"] == "(Shard(dim=0),)"


@scenario
def shards_of_state_that_are_wrappers(rank):
    class Sharded:
        @staticmethod
        def of(like):
            layout = {"shape": like.shape, "stride": like.stride()}
            local = Int8.of(like.to_local())
            return DTensor.from_local(local, like.device_mesh, like.placements, **layout)

    def run(wrap):
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(8, 4), mesh=mesh_of())
        optimizer = Momentum(model.parameters(), Sharded)
        step = wrap(textbook(model, optimizer))
        losses = [step(*(x + rank for x in batch())) for _ in range(3)]
        return losses, model.state_dict(), opened(optimizer.state[model.weight]["mean"].to_local())

    assert assert_follows(run).trace_count == 2


@scenario
def ranks_have_their_own_live_rows_or_none(rank):
    def run(wrap):
        torch.manual_seed(0)
        model = sharded(padded.Summing())
        step = wrap(padded.step_of(model))
        return [step(*batch) for batch in padded.for_rank(rank)], model.state_dict()

    assert assert_follows(run).explain().share_skipped > 0.3


def sent(step, name):
    return [node.args[0].meta["val"].dtype for node in nodes(step.graph, name)]


@scenario
def reshard_after_forward_off_and_on(rank):
    for setting, count in ((False, 3), (True, 6)):
        make = functools.partial(sharded, reshard_after_forward=setting)
        step = assert_follows(training(make, calls=1))
        assert len(nodes(step.graph, "all_gather_into_tensor")) == count


@scenario
def modules_in_one_group_and_other_dimensions(rank):
    def make():
        model = Model(hidden=12)
        fully_shard([model.embedding, model.head], mesh=mesh_of())
        for block in model.blocks:
            fully_shard(block, mesh=mesh_of(), shard_placement_fn=lambda p: Shard(p.ndim - 1))
        return fully_shard(model, mesh=mesh_of())

    assert_follows(training(make, calls=2))


@scenario
def large_weights_travel_alone(rank):
    step = assert_follows(training(lambda: sharded(Model(hidden=1)), calls=2))
    # The tied weight has 88 elements, and the three calls have 97, 41 and 41.
    assert len(nodes(step.graph, "reduce_scatter_tensor")) == 3 + 1


@scenario
def lora_on_frozen_weights(rank):
    peft = pytest.importorskip("peft")

    def make():
        config = peft.LoraConfig(r=3, target_modules=["up"], init_lora_weights=False)
        return sharded(peft.inject_adapter_in_model(config, Model()))

    assert_follows(training(make, calls=2))


class Checkpointed(nn.Sequential):
    def __init__(self, blocks, reentrant):
        super().__init__(*blocks)
        self.reentrant = reentrant

    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


@scenario
def activation_checkpoints_around_and_inside_a_sharded_block(rank):
    def make(kind):
        model = Model()
        inside = nn.Sequential(*map(checkpoint_wrapper, model.blocks))
        model.blocks = inside if kind is None else Checkpointed(model.blocks, kind)
        return sharded(model)

    for kind in (None, False, True):
        assert_follows(training(functools.partial(make, kind), calls=1))


@scenario
def gradients_that_wait_for_a_sync(rank):
    def run(wrap):
        model, sends = sharded(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        @wrap
        def step(x, syncs):
            model.set_requires_gradient_sync(syncs)
            loss_of(model, x).backward()
            if syncs:
                optimizer.step()
                optimizer.zero_grad()

        for call in range(6):
            step(tokens(call), syncs := call % 3 == 2)
            sends.append(
                bool(sent(step, "reduce_scatter_tensor")) if hasattr(step, "graph") else syncs
            )
        return sends, model.state_dict()

    assert_follows(run)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Linear(4, 4, bias=False)
        self.heads = nn.ModuleList(nn.Linear(4, 3, bias=False) for _ in range(3))

    def forward(self, x, head=None):
        return self.body(x).tanh() if head is None else self.heads[head](self.body(x))

    def score(self, x):
        return self.heads[2](self.body(x)).square().mean()


def with_heads(mesh=None, **settings):
    """The last head is a unit of its own, and the others belong to the root."""
    model = Heads()
    for module in (model.heads[2], model):
        fully_shard(module, mesh=mesh or mesh_of(), **settings)
    return model, torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)


def rows(call):
    return tokens(call)[:, :4] / 5


def windows_of_heads(setter, calls, mesh=None, resets_before=None):
    """Each call has a head, whether it syncs, and whether it may be compiled."""

    def run(wrap):
        (model, optimizer), seen = with_heads(mesh), []

        def plain(x, head, syncs):
            getattr(model, setter)(syncs)
            model(x, head).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        step = wrap(plain)
        for call, (head, syncs, is_compiled) in enumerate(calls):
            if call == resets_before:
                model.reset_iter_state()
            (step if is_compiled else plain)(rows(call), head, bool(syncs))
            seen.append(whole(model.state_dict()))
        return seen

    return run


@scenario
def a_head_that_is_used_only_while_sync_is_off(rank):
    calls = [(1, 0, 1), (2, 0, 1), (0, 1, 1), (0, 1, 1)]
    assert_follows(windows_of_heads("set_requires_gradient_sync", calls), loss_scale=64.0)


@scenario
def plain_and_compiled_calls_share_a_window(rank):
    calls = [(2, 0, 1), (0, 1, 0), (1, 0, 0), (0, 1, 1)]
    assert_follows(windows_of_heads("set_requires_gradient_sync", calls))


@scenario
def gradients_that_wait_for_the_replicas(rank):
    calls, mesh = [(0, 0, 1), (0, 1, 1), (0, 0, 1), (0, 1, 0)], mesh_of(2, 1, names=("a", "b"))
    assert_follows(windows_of_heads("set_requires_all_reduce", calls, mesh))


@scenario
def a_reset_drops_what_it_drops_of_plain_calls(rank):
    calls, mesh = [(0, 1, 0), (0, 0, 1), (0, 1, 1)], mesh_of(2, 1, names=("a", "b"))
    if hasattr(FSDPModule, "reset_iter_state"):
        assert_follows(windows_of_heads("set_requires_all_reduce", calls, mesh, resets_before=2))
        assert_follows(windows_of_heads("set_requires_gradient_sync", calls, resets_before=2))


@scenario
def ranks_that_use_other_heads_agree_with_fsdp_or_raise(rank):
    calls = [(rank, 0, 1), (1 - rank, 1, 1)]
    assert_follows(windows_of_heads("set_requires_gradient_sync", calls), loss_scale=64.0)
    with pytest.raises(amppass.AmpError, match="the ranks must use the same parameters"):
        windows_of_heads("set_requires_gradient_sync", [(rank, 1, 1)])(compiler())


@scenario
def weights_stay_gathered_as_long_as_under_fsdp(rank):
    def after_the_root(model, x):
        return sum(head(model(x)) for head in model.heads) + model.body.weight.square().sum()

    def gathered_by_hand(model, x):
        hidden = model(x)
        model.unshard(async_op=True).wait()
        return model.heads[0](hidden)

    def run(forward, setting, wrap):
        model, optimizer = with_heads(reshard_after_forward=setting)

        @wrap
        def step(x):
            forward(model, x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            model.zero_grad()

        step(rows(0)), step(rows(1))
        return model.state_dict()

    for case in ((after_the_root, False), (after_the_root, None), (gathered_by_hand, True)):
        assert_follows(functools.partial(run, *case))


@scenario
def the_other_setters_of_fsdp(rank):
    def run(wrap):
        model, optimizer = with_heads()
        register_fsdp_forward_method(model, "score")
        model.set_modules_to_forward_prefetch([model.heads[2]])
        model.heads[2].set_modules_to_backward_prefetch([model])

        @wrap
        def step(x, factor):
            model.set_force_sum_reduction_for_comms(True)
            model.set_gradient_divide_factor(factor)
            model.set_reshard_after_forward(True)
            model.set_reshard_after_backward(True)
            model.set_is_last_backward(True)
            model.set_unshard_in_backward(True)
            model.score(x).backward()
            optimizer.step()
            optimizer.zero_grad()

        for call in range(6):
            model.unshard(async_op=True)
            step(rows(call), 3.0 + call)
        return model.state_dict()

    assert assert_follows(run).trace_count <= 4


@scenario
def setters_that_change_the_exchange_are_refused_by_name(rank):
    values = {
        "set_all_reduce_hook": print,
        "set_custom_all_gather": object(),
        "set_custom_reduce_scatter": object(),
        "set_custom_all_reduce": object(),
        "set_reduce_scatter_input_fn": print,
        "set_reduce_scatter_unused_params": True,
        "set_manual_backward_finalization": True,
    }
    for name in filter(functools.partial(hasattr, FSDPModule), values):
        model, _ = with_heads(mesh_of(2, 1, names=("a", "b")))
        getattr(model, name)(values[name])
        with pytest.raises(amppass.CaptureError, match=name):
            compiler()(lambda x, model=model: model(x))(rows(0))


@scenario
def a_window_of_ours(rank):
    model, twin = sharded(), sharded()
    step, (_, optimizer) = compiler(accumulation_steps=2)(trainer(model, False)[0]), trainer(twin)
    for window in ([0, 1], [2]):
        for call in window:
            step(tokens(call))
            (loss_of(twin, tokens(call)) / len(window)).backward()
        step.flush(), optimizer.step(), optimizer.zero_grad()
    assert_same(whole(model.state_dict()), whole(twin.state_dict()), 1e-4)


@scenario
def tensor_parallelism(rank):
    make = functools.partial(in_parallel, mesh_of())
    assert_follows(training(make, functools.partial(tokens, rank=0), clips=False))
    assert_follows(
        training(make, functools.partial(tokens, rank=0), clips=False),
        0.03,
        dtype=FP16,
        loss_scale=64.0,
    )


@scenario
def half_the_bytes_travel_and_gradients_in_fp32(rank):
    step = assert_follows(training(sharded, calls=2), 0.03, dtype=BF16)
    assert sent(step, "all_gather_into_tensor").count(BF16) == 5
    assert set(sent(step, "reduce_scatter_tensor")) == {FP32}
    step = compiler(dtype=None)(trainer(sharded(mp_policy=MixedPrecisionPolicy(FP16, BF16)))[0])
    step(tokens(0))
    assert FP16 in sent(step, "all_gather_into_tensor")
    assert set(sent(step, "reduce_scatter_tensor")) == {BF16}


@scenario
def an_infinity_on_one_rank_skips_all(rank):
    model = sharded()
    update, optimizer = trainer(model)
    step = compiler(dtype=FP16, loss_scale=amppass.DynamicScale(64.0))(update)
    step(tokens(0), torch.tensor(1.0))
    before = copy.deepcopy(whole((model.state_dict(), optimizer.state_dict())))
    step(tokens(1), torch.tensor(torch.inf if rank else 1.0))
    assert step.skipped and step.get_scale() == 32.0
    assert_same(whole((model.state_dict(), optimizer.state_dict())), before)


@scenario
def an_overflow_in_one_shard_is_repaired_on_all(rank):
    model = Model()
    model.blocks[0].up.weight.data[-1, 0] = 1e5
    step = compiler(dtype=FP16, loss_scale=1.0, audit=False)(trainer(sharded(model))[0])
    for call in range(5):
        step(tokens(call))
    found = [None, None]
    dist.all_gather_object(found, step.state_dict()["widened"])
    assert found[0] == found[1] and "model.blocks.0.up#1" in found[0] and not step.skipped


@scenario
def an_evaluation_does_not_overflow(rank):
    model = Model(layers=1)
    model.blocks[0].up.weight.data[-1, 0] = 1e5
    step = compiler(dtype=FP16)(torch.no_grad()(sharded(model).__call__))
    assert_same(step(tokens(0)), model(tokens(0)).detach(), 1e-5)


class Cancelling(Model):
    """Only a batch that starts with 0 gives a difference that 16 bits cannot hold."""

    def forward(self, x):
        h = self.blocks(self.embedding(x))
        offset = 300.0 * (x[0, 0] == 0)
        return self.head(h + offset) - self.head(torch.full_like(h, 1.0) * offset).detach()


@scenario
def one_rank_finds_a_repair_and_all_make_it(rank):
    step, x = compiler(dtype=BF16)(trainer(sharded(Cancelling()))[0]), tokens(0)
    x[0, 0] = rank
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*16 bits spoil")
        step(x)
    found = [None, None]
    dist.all_gather_object(found, step.state_dict()["repairs"])
    assert found[0] and found[0] == found[1]
    assert max(row.relative_error for row in amppass.compare(step, tokens(1) % 10 + 1)) < 0.1


@scenario
def sizes_differ_and_ranks_retrace_on_their_own(rank):
    sizes = [[4, 4, 4, 4], [3, 3, 5, 1]][rank]
    step = assert_follows(training(sharded, lambda call: tokens(call, size=sizes[call]), calls=4))
    assert step.trace_count == [2, 4][rank]


@scenario
def branches_on_the_loss_and_on_the_norm(rank):
    def run(wrap):
        model, log = sharded(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x, limit):
            loss = loss_of(model, x)
            (loss * 2 if loss > limit else loss).backward()
            part = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            log.extend([part.item()] if rank else [])
            norm = part.full_tensor()
            log.append((loss.item(), norm.item(), bool(norm > 100)))
            optimizer.step()
            optimizer.zero_grad()

        for call in range(3):
            step(tokens(call), torch.tensor(100.0 * ((call + rank) % 2)))
        return log, model.state_dict()

    assert_follows(run)


@scenario
def evaluation_and_plain_steps_between_calls(rank):
    def run(wrap):
        model, seen = sharded(), []
        plain = trainer(model)[0]
        step = wrap(plain)
        for call in range(3):
            with torch.no_grad():
                seen.append(loss_of(model, tokens(9)))
            seen += step(tokens(call)), step(tokens(call + 3))
            with torch.no_grad():
                seen.append(loss_of(model, tokens(9)))
            seen.append(plain(tokens(call + 6)))
        return seen

    assert assert_follows(run, 1e-4).trace_count <= 3


@scenario
def a_budget_with_batches_that_differ(rank):
    def batch(call):
        return tokens(call, size=64 * (1 + rank))

    assert_follows(training(lambda: sharded(Model(layers=6)), batch, calls=2), memory_budget=0.6)


@scenario
def a_checkpoint_is_saved_for_four_ranks(rank):
    step, state = resumable()
    for call in range(3):
        step(tokens(call, rank=0))
    dcp.save(state, checkpoint_id=f"{sys.argv[1]}/checkpoint")
    for call in range(3, 5):
        step(tokens(call, rank=0))
    torch.save(
        (whole(state["model"].state_dict()), step.get_scale()), f"{sys.argv[1]}/went_on_{rank}.pt"
    )


@scenario
def masters_and_an_open_window_are_saved_as_dtensors(rank):
    folder = f"{sys.argv[1]}/in_16_bits"
    (step, state), (resumed, loaded) = (resumable(BF16, accumulation_steps=2) for _ in range(2))
    for call in range(3):
        step(tokens(call))
    dcp.save(state, checkpoint_id=folder)
    saved = whole(step.state_dict())
    assert saved["masters"]["model.gate.weight"].shape == (1, 8)
    torch.save(saved, f"{folder}/whole_{rank}.pt")
    dcp.load({"step": resumed}, checkpoint_id=folder)  # without the model, it reads them whole
    assert_same(whole(resumed.state_dict())["masters"], saved["masters"])
    dcp.load(loaded, checkpoint_id=folder)
    step(tokens(3)), resumed(tokens(3))
    got, want = (dict(sorted(whole(x.state_dict()["masters"]).items())) for x in (resumed, step))
    assert_same(got, want)


@scenario
def compact_state_follows_fp32_and_resumes_exactly(rank):
    """One rank's shard of each `up` is just small enough to stay in fp32."""
    folder, build = f"{sys.argv[1]}/compact", functools.partial(resumable, BF16, hidden=1025)
    (step, state), (resumed, loaded) = (build(compact_state=True) for _ in range(2))
    wide, _ = build()
    for call in range(3):
        step(tokens(call)), wide(tokens(call))
    assert "8 bits with a sign" in str(step.explain())
    dcp.save(state, checkpoint_id=folder)
    dcp.load(loaded, checkpoint_id=folder)
    for each in (step, resumed, wide):
        each(tokens(3)), each(tokens(4))
    found = (whole(each.state_dict()["masters"]) for each in (resumed, step, wide))
    got, want, in_fp32 = (dict(sorted(each.items())) for each in found)
    assert_same(got, want)
    assert_same(got["model.blocks.0.up.weight"], in_fp32["model.blocks.0.up.weight"], 0.005)


@scenario
def what_is_not_supported_is_refused_by_name(rank):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    cpu = torch.device("cpu")
    offloaded = sharded(offload_policy=CPUOffloadPolicy(pin_memory=False))
    first = FullyShardedDataParallel(nn.Linear(2, 2), device_id=cpu)
    schedule = ScheduleGPipe(PipelineStage(nn.Linear(2, 2), rank, 2, cpu), 2)
    paired = fully_shard(nn.Linear(2, 2), mesh=mesh_of())
    paired.weight._local_tensor = Pair.of(paired.weight.to_local())
    for name, step in {
        "a tensor subclass": lambda: paired(torch.ones(2)),
        "CPU offload": lambda: offloaded(tokens(0)),
        "FSDP1": lambda: first(torch.ones(2)),
        "pipeline": lambda: schedule.step(torch.ones(2, 2)),
    }.items():
        with pytest.raises(amppass.CaptureError, match=name):
            compiler()(step)()


@scenario
def sixteen_bits_on_inductor(rank):
    def make():
        return sharded(Model(layers=6))

    with small_pieces():  # the collectives then run between the pieces
        assert_follows(training(make), 0.03, dtype=BF16, backend="inductor")
    if THOROUGH:
        assert_follows(training(make), 0.005, dtype=FP16, backend="inductor", loss_scale=256.0)


if __name__ == "__main__":
    ranks.main(SCENARIOS)
