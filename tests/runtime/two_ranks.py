"""The scenarios of test_distributed.py, as each of two processes runs them."""

import contextlib
import copy
import functools
import inspect
import sys

import padded
import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from support import (
    FP16,
    assert_same,
    batch,
    both_ways,
    eager,
    matmul_dtypes,
    mlp,
    nodes,
    parameter,
    sgd,
    state_of,
    textbook,
    weights,
)
from torch import nn, optim, tensor
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel as DDP

import amppass
from amppass.passes import insert_all_reduces

SCENARIOS = {}
scenario = ranks.registering(SCENARIOS)


def grouped(step, **options):
    return eager(step, process_group=dist.group.WORLD, **options)


def assert_ranks_agree(value):
    gathered = [None, None]
    dist.all_gather_object(gathered, value)
    assert_same(*gathered)


def mean_over_calls_and_ranks(rank, backend):
    w = parameter(0)
    opt = optim.SGD([w], lr=1)
    step = grouped(
        lambda x: ((x * w).backward(), opt.step()),
        accumulation_steps=2,
        dtype=FP16,
        backend=backend,
    )
    step(tensor([[1.0], [5.0]][rank]))
    assert not nodes(step.graph, "all_reduce")
    step(tensor([[3.0], [7.0]][rank]))
    assert w.item() == -4


@scenario
def a_distributed_checkpoint_keeps_the_window_of_each_rank(rank):
    def build():
        w = parameter(0)
        opt = optim.SGD([w], lr=1)
        return w, grouped(lambda x: ((x * w).backward(), opt.step()), accumulation_steps=2)

    (_, saver), (w, step), folder = build(), build(), f"{sys.argv[1]}/window"
    saver(tensor([[1.0], [5.0]][rank]))
    dcp.save({"step": saver}, checkpoint_id=folder)
    dcp.load({"step": step}, checkpoint_id=folder)
    step(tensor([[3.0], [7.0]][rank]))
    assert w.item() == -4


@scenario
def a_flush_averages_over_the_ranks(rank):
    for is_wrapped in (False, True):
        model, opt = sgd(nn.Linear(1, 1, bias=False), lr=1)
        model.register_buffer("marker", torch.ones(1))
        nn.init.zeros_(model.weight)
        net, wrap = (DDP(model), eager) if is_wrapped else (model, grouped)
        step = wrap(
            textbook(net, opt, lambda x, _, net=net: net(x).sum()),
            accumulation_steps=3,
            dtype=FP16,
            loss_scale=8.0,
        )
        step(tensor([[1.0], [5.0]][rank]), None), step(tensor([[3.0], [7.0]][rank]), None)
        step.flush()
        assert model.weight.item() == -4
        step(tensor([[1.0], [torch.inf]][rank]), None), step.flush()
        assert model.weight.item() == -4 and step.skipped
        assert_ranks_agree(copy.deepcopy(step).get_scale())


@scenario
def mean_over_calls_and_ranks_eager(rank):
    mean_over_calls_and_ranks(rank, "eager")


@scenario
def mean_over_calls_and_ranks_inductor(rank):
    mean_over_calls_and_ranks(rank, "inductor")


@scenario
def two_processes_match_one_on_the_joined_batch(rank):
    for wrap in (False, True):
        model = mlp()
        twin = copy.deepcopy(model)
        plain, opt = textbook(twin, optim.AdamW(twin.parameters())), optim.AdamW(model.parameters())
        step = eager(textbook(DDP(model), opt)) if wrap else grouped(textbook(model, opt))
        for _ in range(4):
            x, y = batch()
            step(x.chunk(2)[rank], y.chunk(2)[rank]), plain(x, y)
        assert_same(state_of(model), state_of(twin), 1e-5)
        assert_ranks_agree(state_of(model, opt))


@scenario
def ranks_round_their_compact_state_alike(rank):
    model = DDP(nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 4)).bfloat16())
    optimizer = optim.AdamW(model.parameters())
    step = eager(textbook(model, optimizer), compact_state=True, accumulation_steps=2)
    torch.manual_seed(rank)
    for _ in range(6):
        step(*(x.bfloat16() for x in batch()))
    assert "8 bits with a sign" in str(step.explain())
    assert_ranks_agree([state_of(model, optimizer), step.state_dict()["masters"]])


@scenario
def one_overflow_skips_every_rank(rank):
    for wrap in (False, True):
        model, opt = sgd(momentum=0.9)
        options = {"dtype": FP16, "loss_scale": amppass.DynamicScale(64.0)}
        step = (
            eager(textbook(DDP(model), opt), **options)
            if wrap
            else grouped(textbook(model, opt), **options)
        )
        for call in range(4):
            x, y = (part.chunk(2)[rank] for part in batch())
            before = state_of(model, opt)
            step(x, y * 1e6 if (call, rank) in ((0, 0), (2, 1)) else y)
            assert bool(step.skipped) == (call % 2 == 0)
            if step.skipped:
                assert_same(state_of(model, opt), before)
        assert step.get_scale() == 16
        assert_ranks_agree(state_of(model, opt))


CLIPS = {
    "value": (lambda ps: nn.utils.clip_grad_value_(ps, 1), [1, 1, 1]),
    "each": (lambda ps: [nn.utils.clip_grad_norm_(p, 1) for p in ps], [0.6, 0.8, 1]),
    "global": (lambda ps: nn.utils.clip_grad_norm_(ps, 1), [3 / 13, 4 / 13, 12 / 13]),
}


@scenario
def clipping_sees_the_average_and_cannot_hide_an_overflow(rank):
    def step(a, b, grads, clip):
        a.grad = b.grad = None
        (torch.cat([a, b]) * grads).sum().backward()
        clip([a, b])

    step = grouped(step, dtype=FP16)
    for clip, want in CLIPS.values():
        a, b = parameter(0, 0), parameter(0)
        step(a, b, tensor([[1.0, 9.0, 0.0], [5.0, -1.0, 24.0]][rank]), clip)
        assert_same(torch.cat([a.grad, b.grad]), tensor(want, dtype=torch.float32), 1e-5)
        step(a, b, tensor([1.0, 1.0, torch.inf if rank else 1.0]), clip)
        assert step.skipped


@scenario
def buckets_are_sent_during_the_backward_pass(rank):
    model, opt = sgd(
        nn.Sequential(
            nn.Linear(8, 512), *(nn.Linear(512, 512) for _ in range(3)), nn.Linear(512, 4)
        )
    )
    insert_all_reduces.BUCKET_BYTES, usual = 2**21, insert_all_reduces.BUCKET_BYTES
    for step, options in (
        (textbook(DDP(model), opt), {}),
        (textbook(model, opt), {"process_group": dist.group.WORLD}),
    ):
        graph = amppass.rewrite(step, *batch(), **options) if rank else None  # it sends nothing
        if graph:
            sends = [n for n in nodes(graph, "all_reduce") if not n.meta.get("is_vote")]
            waits = [next(iter(send.users)) for send in sends]
            assert len(sends) == 3 and sends[1] < nodes(graph, "mm")[-1] < min(waits)
    insert_all_reduces.BUCKET_BYTES = usual


@scenario
def no_sync_and_buffer_broadcast(rank):
    def train(wrap):
        ddp = DDP(nn.Sequential(nn.BatchNorm1d(8), mlp()))
        opt = optim.SGD(ddp.parameters(), 0.1, 0.9)

        @wrap
        def step(x, y, last):
            F.mse_loss(ddp(x), y).backward()
            if last:
                opt.step()
                opt.zero_grad()

        seen = []
        for call in range(9):
            with contextlib.nullcontext() if call % 3 == 2 else ddp.no_sync():
                step(*(part.chunk(2)[rank] for part in batch()), call % 3 == 2)
            if hasattr(step, "graph"):
                assert bool(nodes(step.graph, "all_reduce")) == (call % 3 == 2)
            grad = ddp.module[0].weight.grad
            seen.append((state_of(ddp), grad if grad is None else grad.clone()))
        return seen

    both_ways(train)


@scenario
def an_overflow_under_no_sync_skips_the_update_everywhere(rank):
    model, opt = sgd()
    ddp = DDP(model)

    @eager(dtype=FP16, loss_scale=amppass.DynamicScale(64.0))
    def step(x, y, last):
        with contextlib.nullcontext() if last else ddp.no_sync():
            F.mse_loss(ddp(x), y).backward()
        if last:
            opt.step()
            opt.zero_grad()

    before, (x, y) = state_of(model), batch()
    step(x, y * 1e6**rank, False), step(x, y, True)
    assert step.skipped and step.get_scale() == 32
    assert_same(state_of(model), before)
    step(x, y, False), step(x, y, True)
    assert not step.skipped


class Heads(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(8, 4) for _ in range(3))

    def forward(self, x, *heads):
        return sum(self[head](x) for head in heads)


def training_heads(wrap, ddp):
    """Weight decay shows whether an unused parameter's gradient is `None` or zeros."""
    opt = optim.SGD(ddp.parameters(), 0.1, weight_decay=0.1)
    step = wrap(lambda x, y, *heads: textbook(lambda x: ddp(x, *heads), opt)(x, y))
    return lambda *heads: step(*(part.chunk(2)[dist.get_rank()] for part in batch()), *heads)


@scenario
def parameters_that_only_some_ranks_use(rank):
    def train(wrap):
        ddp = DDP(Heads(), find_unused_parameters=True)
        step = training_heads(wrap, ddp)
        for heads in [(0, 1), (0, 0), (1, 0), (0, 1)]:
            step(heads[rank])
        ddp.module[rank].requires_grad_(False)
        step(0, 1)
        return state_of(ddp)

    both_ways(train)


@scenario
def a_static_graph_averages_each_parameter_with_itself(rank):
    def train(uses, wrap):
        ddp = DDP(Heads(), static_graph=True)
        step, plain = training_heads(wrap, ddp), training_heads(lambda step: step, ddp)
        for each in (step, step, step, plain, plain, step):
            each(*uses[rank])
        return state_of(ddp)

    for uses in ([[0], [1]], [[0, 1, 2], [1]]):
        step = both_ways(functools.partial(train, uses))
        assert not step.graph.meta["signature"].reports.get("branches")  # the host does not wait
    step = training_heads(eager, DDP(Heads(), static_graph=True))
    step(0)
    with pytest.raises(amppass.CaptureError, match=r"2\.weight gets a gradient"):
        step(0, 2)


@scenario
def a_static_graph_in_a_window(rank):
    model = Heads()
    twin = copy.deepcopy(model)
    step = training_heads(eager(accumulation_steps=2), DDP(model, static_graph=True))
    plain = training_heads(lambda step: step, DDP(twin, static_graph=True))
    for each in (step, step, plain, step, step, plain):
        torch.manual_seed(1)
        each(rank)
    assert_same(weights(model), weights(twin), 1e-5)


@scenario
def a_parameter_without_a_gradient_raises_as_in_ddp(rank):
    plain = training_heads(lambda step: step, DDP(Heads()))
    with pytest.raises(RuntimeError, match="find_unused_parameters=True"):
        plain(rank), plain(rank)
    ddp = DDP(Heads())
    before = weights(ddp)
    with pytest.raises(amppass.CaptureError, match="find_unused_parameters=True"):
        training_heads(eager, ddp)(rank)
    assert_same(weights(ddp), before)


@scenario
def two_backward_passes_may_share_the_parameters_out(rank):
    class Both(Heads):
        def forward(self, x):
            return [head(x).square().mean() for head in self]

    def train(wrap):
        ddp = DDP(Both())
        wrap(lambda x: [loss.backward() for loss in ddp(x)])(batch()[0] + rank)
        return [p.grad for p in ddp.parameters()]

    both_ways(train)


@scenario
def other_gradients_on_each_rank_of_a_group_raise(rank):
    for options in ({}, {"skip_nonfinite": False}):
        model = Heads()
        step = training_heads(functools.partial(grouped, **options), model)
        step(2)
        before = weights(model)
        with pytest.raises(amppass.AmpError, match="the ranks must use the same parameters"):
            step(rank)
        assert_same(weights(model), before)


@scenario
def other_starting_weights_on_each_rank_of_a_group_raise_until_they_are_equal(rank):
    model, opt = sgd()
    model[2].bias.data[-1] += rank
    step, before = grouped(textbook(model, opt)), weights(model)
    with pytest.raises(amppass.AmpError, match="start from equal weights"):
        step(*batch())
    assert_same(weights(model), before)
    dist.broadcast(model[2].bias.data, 0)
    step(*batch(8 + rank))
    assert not step.skipped
    assert_ranks_agree(weights(model))


@scenario
def a_parameter_that_is_replaced_unequally_raises(rank):
    model = nn.Linear(8, 4)

    def train(x, y):
        F.mse_loss(model(x), y).backward()
        for p in model.parameters():
            p.data, p.grad = p.data - p.grad, None

    step = grouped(train)
    step(*batch(8 + rank))
    for replacing in ([0], [1], [0, 1], []):
        if rank in replacing:
            model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        step(*batch(8 + rank))
    model.bias = nn.Parameter(torch.full((4,), float(rank)))
    before = weights(model)
    with pytest.raises(amppass.AmpError, match="start from equal weights"):
        step(*batch(8 + rank))
    assert_same(weights(model), before)


@scenario
def heads_that_are_passed_as_an_argument_are_told_apart(rank):
    def train(head):
        is_module = isinstance(head, nn.Module)
        (head(torch.ones(8)) if is_module else head).sum().backward()
        for p in head.parameters() if is_module else [head]:
            p.data, p.grad = p.data - p.grad, None

    for first, other in ((nn.Linear(8, 4), nn.Linear(8, 4)), (parameter(1), parameter(2))):
        heads, step = [first, copy.deepcopy(first), other], grouped(train)
        for chosen in ([0, 0], [1, 1], [0, 0], [0, 1], [1, 1], [1, 2]):
            differs = chosen[0] != chosen[1]
            with pytest.raises(amppass.AmpError) if differs else contextlib.nullcontext():
                step(heads[chosen[rank]])


def with_buffers():
    return nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4))


@scenario
def the_other_arguments_of_ddp(rank):
    def train(settings, wrap):
        model = with_buffers()
        DDP._set_params_and_buffers_to_ignore_for_model(model, ["0.bias", "0.running_var"])
        ddp, opt = DDP(model, **settings), optim.SGD(model.parameters(), 0.1)

        def plain(x, y):
            opt.zero_grad(set_to_none=False)
            F.mse_loss(ddp(x), y).backward()
            opt.step()

        step = wrap(plain)
        for each in (plain, step, step, plain, step):
            each(*(part.chunk(2)[rank] for part in batch()))
        ddp.broadcast_buffers = not ddp.broadcast_buffers
        step(*(part.chunk(2)[rank] for part in batch()))
        return state_of(ddp)

    known = inspect.signature(DDP).parameters
    for settings in (
        {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4, "batched_grad_copy": True}
        | {"device_mesh": init_device_mesh("cpu", (2,)), "forward_sync_buffers": False},
        {"find_unused_parameters": True, "skip_all_reduce_unused_params": True, "init_sync": False}
        | {"bucket_cap_mb_list": [1, 2], "lazy_bucket_allocation": True, "dim": 1},
    ):
        given = {name: value for name, value in settings.items() if name in known}
        both_ways(functools.partial(train, given))


@scenario
def what_ddp_does_in_hooks_is_refused_by_name(rank):
    def assert_refused(name, net, step=None):
        step = step or eager(textbook(net, optim.SGD(net.parameters(), 0.1)))
        with pytest.raises(amppass.CaptureError, match=name):
            step(*batch())

    for name, change in {
        "communication hook": lambda ddp: ddp.register_comm_hook(None, allreduce_hook),
        "a communication hook,": lambda ddp: ddp._register_builtin_comm_hook(
            dist.BuiltinCommHookType.FP16_COMPRESS
        ),
        "hook for buffers": lambda ddp: ddp._register_buffer_comm_hook(None, print),
        "in the backward pass": lambda ddp: _apply_optimizer_in_backward(
            optim.SGD, ddp.parameters(), {"lr": 0.1}
        ),
    }.items():
        change(ddp := DDP(with_buffers()))
        assert_refused(name, ddp)
    model = mlp()
    delayed = {"delay_all_reduce_named_params": [("2.bias", model[2].bias)]}
    assert_refused("delay_all", DDP(model, **delayed, param_to_hook_all_reduce=model[0].bias))
    assert_refused("replicate", replicate(mlp()))
    ddp, opt = sgd(DDP(mlp()))
    step = eager(textbook(ddp, opt))
    step(*batch()), step(*batch())
    with ddp.join():
        assert_refused("Join", ddp, step)


@scenario
def a_rank_that_retraces_or_branches_alone_hangs_nobody(rank):
    def train(wrap):
        ddp, log = DDP(mlp()), []
        opt = optim.RAdam(ddp.parameters(), 0.01)

        @wrap
        def step(x, y):
            loss = F.mse_loss(ddp(x), y)
            if rank == 0 and loss > 5:
                loss = loss / 100
                log.append("damped")
            loss.backward()
            if nn.utils.clip_grad_norm_(ddp.parameters(), 100) < 3:
                opt.step()
            opt.zero_grad()
            total = loss.detach().clone()
            dist.all_reduce(total)
            everyone = [torch.empty_like(total) for _ in range(2)]
            dist.all_gather(everyone, loss.detach())
            return total, everyone

        totals = []
        for call in range(10):
            x, y = batch()
            size = 16 - call * rank
            totals.append(step(x[:size], y[:size] * (20 if call % 4 == rank else 1)))
        return state_of(ddp), log, totals

    both_ways(train)


@scenario
def an_overflow_on_one_rank_widens_both(rank):
    for steps in (1, 2):
        model, opt = sgd(nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 4)))
        scale = amppass.DynamicScale(16.0)
        step = grouped(textbook(model, opt), dtype=FP16, loss_scale=scale, accumulation_steps=steps)
        (x, y), before = batch(), state_of(model)
        for call in range(steps):
            step(x * 1e5 if rank == 1 and call == 0 else x, y)
        assert step.skipped and step.get_scale() == 16
        assert_same(state_of(model), before)
        assert step.state_dict()["widened"] == ["model.0#1"]
        for _ in range(steps):
            step(x * 1e5, y)
        assert not step.skipped
        assert_ranks_agree(model.state_dict())


@scenario
def a_gradient_that_is_spoiled_on_one_rank_is_repaired_on_both(rank):
    for has_ddp, steps in ((True, 1), (False, 1), (False, 2)):
        model, opt = sgd(nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)))
        wrapped = DDP(model) if has_ddp else model
        compiled = eager if has_ddp else grouped
        step = compiled(textbook(wrapped, opt), dtype=torch.bfloat16, accumulation_steps=steps)
        x, y = batch()
        for _ in range(steps):
            step(x + 100 * rank, y)
        assert matmul_dtypes(step.graph) == [torch.float32] * 2
        assert_ranks_agree([weights(model), step.state_dict()["repairs"]])
        step.audit(x, y)


@scenario
def opaque_calls_with_other_results_on_each_rank_are_made_once(rank):
    (model, opt), calls = sgd(), []
    twin, twin_opt = sgd(copy.deepcopy(model))

    @amppass.host
    def hard_rows(errors):
        calls.append(len(errors))
        return errors.argsort()[: 3 + rank * len(calls)]

    def train(net, optimizer):
        def loss_of(x, y):
            errors = (net(x) - y).square().sum(1)
            return errors[hard_rows(errors.detach())].mean()

        step = textbook(net, optimizer, loss_of)
        return step if optimizer is twin_opt else eager(step)

    batches = [batch() for _ in range(4)]
    for net, optimizer in ((DDP(model), opt), (DDP(twin), twin_opt)):
        calls.clear()
        step = train(net, optimizer)
        for each in batches:
            step(*each)
        assert calls == [16] * 4
    assert_same(weights(model), weights(twin), 1e-5)


@scenario
def a_bad_label_on_one_rank_skips_both_and_raises_there(rank):
    model, opt = sgd()
    net, (x, _), labels = DDP(model), batch(), torch.zeros(16, dtype=torch.int64)
    step = eager(textbook(net, opt, lambda x, y: F.cross_entropy(net(x), y)))
    before = weights(model)
    with pytest.raises(IndexError, match="got 4") if rank else contextlib.nullcontext():
        step(x, labels + 4 * rank)
    assert step.skipped
    assert_same(weights(model), before)
    step(x, labels + rank)
    assert not step.skipped
    assert_ranks_agree(weights(model))


@scenario
def ranks_have_their_own_live_rows_or_none(rank):
    scenario = padded.training(
        batches=lambda: padded.for_rank(rank), make=lambda: DDP(padded.Summing())
    )
    assert padded.is_packed(both_ways(scenario, 1e-4))


if __name__ == "__main__":
    ranks.main(SCENARIOS)
