"""Code that capture cannot follow runs in Python, on real values, once in each call."""

import collections
import contextlib
import io
import itertools
import json
import pickle
import random
import statistics
import sys
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from support import (
    BF16,
    FP16,
    assert_same,
    batch,
    both_ways,
    eager,
    line_marked,
    matmul_dtypes,
    nodes,
    sgd,
    state_of,
    textbook,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import amppass


def trained(loss_of, calls=6, sizes=(16,), world=dict):
    """A scenario. `loss_of(model, x, y, world)` may draw from any generator."""

    def scenario(wrap):
        random.seed(1), np.random.seed(2)
        (model, opt), held = sgd(momentum=0.9), types.SimpleNamespace(**world())
        step = wrap(textbook(model, opt, lambda x, y: loss_of(model, x, y, held)))
        losses = [step(*batch(sizes[call % len(sizes)])) for call in range(calls)]
        draws = random.random(), np.random.rand(), torch.rand(())
        return losses, state_of(model, opt), draws, getattr(held, "seen", None)

    return scenario


def mixup(model, x, y, world):
    share, other = np.random.beta(1, 1), np.random.permutation(len(x))
    return F.mse_loss(model(share * x + (1 - share) * x[other]), y) * random.uniform(1, 2)


def own_generators(model, x, y, world):
    noise = torch.from_numpy(world.numpy.normal(size=x.shape)).float()
    return F.mse_loss(model(x + noise * world.python.random()), y)


def teacher_forcing(model, x, y, world):
    return F.mse_loss(model(x if random.random() < 0.5 else -x), y)


def shuffled(model, x, y, world):
    order = list(range(8))
    random.shuffle(order)
    return F.mse_loss(model(x[:, order]), y)


def chosen_layer(model, x, y, world):
    return F.mse_loss(random.choice(world.layers)(model(x)), y)


def draw_after_a_branch(model, x, y, world):
    weight = random.random() if x[0, 0] > 0 else np.random.rand() + np.random.rand()
    return weight * F.mse_loss(model(x), y)


def generators():
    layers = [nn.Tanh(), nn.ELU()]
    return {"numpy": np.random.default_rng(3), "python": random.Random(4), "layers": layers}


@pytest.mark.parametrize(
    ("loss_of", "traces"),
    [
        *((mixup, 2), (own_generators, 2), (teacher_forcing, 3), (shuffled, 2)),
        *((chosen_layer, 3), (draw_after_a_branch, 4)),
    ],
)
def test_draws_are_made_afresh_in_the_order_of_plain_python(loss_of, traces):
    step = both_ways(trained(loss_of, calls=12, world=generators))
    assert step.trace_count <= traces
    assert bool(nodes(step.graph, "opaque")) == (loss_of is draw_after_a_branch)


def matched(model, x, y, world):
    out = model(x)
    rows, columns = linear_sum_assignment(torch.cdist(out.detach(), y))  # here
    return F.mse_loss(out[torch.as_tensor(rows)], y[columns])


def numpy_in_the_step(model, x, y, world):
    out = model(x)
    errors = (out - y).detach().abs().sum(1).numpy()
    ranks = np.argsort(errors).astype(np.float32)
    ranks[0] = float(errors.max())
    hard = torch.from_numpy(np.nonzero(errors > np.median(errors) * 0.9)[0])
    return ((out - y).square().sum(1) * torch.tensor(ranks / 16))[hard].mean()


def in_a_helper(model, x, y, world):
    out = model(x)
    return (F.mse_loss(out, y, reduction="none") * weights_by_hand(out.detach())).mean()


def weights_by_hand(out):
    table = np.zeros(out.shape, np.float32)
    for row, column in enumerate(out.argmax(1).tolist()):
        table[row, column] = np.exp(out[row, column]) + torch.rand(()).item()
    return torch.tensor(table)


def augment(x):
    x.numpy()[:, : np.random.randint(1, 8)] = 0
    x.mul_(2)


def written_in_place(model, x, y, world):
    x = F.dropout(x, 0.1)
    amppass.host(augment)(x) == 0  # noqa: B015
    return F.mse_loss(F.dropout(model(x), 0.1), y)


def through_shared_memory(model, x, y, world):
    x = x.clone()
    x.numpy()[0] = 1
    return F.mse_loss(model(x), y)


def as_json(model, x, y, world):
    loss = F.mse_loss(model(x), y)
    return loss * json.loads(json.dumps({"loss": loss.item()}))["loss"]


@pytest.mark.parametrize("sizes", [(16,), (16, 12, 9)])
@pytest.mark.parametrize(
    "loss_of",
    [matched, numpy_in_the_step, in_a_helper, written_in_place, through_shared_memory, as_json],
)
def test_values_go_to_the_host_and_come_back(loss_of, sizes):
    assert both_ways(trained(loss_of, 9, sizes)).trace_count <= 4


@pytest.mark.parametrize(
    ("dtype", "backend"),
    [(BF16, "eager"), (FP16, "eager"), pytest.param(BF16, "inductor", marks=pytest.mark.slow)],
)
def test_the_graph_around_an_opaque_call_runs_in_16_bits(dtype, backend):
    options = {"dtype": dtype, "backend": backend, "loss_scale": 8.0}
    scenario = trained(lambda *args: numpy_in_the_step(*args) * 0 + mixup(*args), 4, (16, 12))
    step = both_ways(scenario, 0.05, **options)
    # Only the matmul whose result NumPy sorts stays in fp32.
    assert [each for each in matmul_dtypes(step.graph) if each != dtype] == [torch.float32]


def test_explain_lists_each_opaque_call_with_its_line():
    report = " ".join(repr(both_ways(trained(matched, 2)).explain()).split())
    line = line_marked(matched)
    assert f'linear_sum_assignment File "{line}' in report and "in the graph" in report


class Counter:
    def __init__(self):
        self.calls, self.factor, self.log = 0, 1.0, []

    def weigh(self, x):
        self.calls += 1
        self.log.append(round(x.sum().item(), 1))
        return self.factor * self.calls


@pytest.mark.parametrize(
    "options", [{}, {"dtype": FP16, "retries": 9}, {"dtype": BF16, "audit": 1}]
)
def test_a_call_happens_once_whatever_is_guessed_wrong_retried_or_audited(options):
    def scenario(wrap):
        (model, opt), first, second = sgd(lr=0.0), Counter(), Counter()

        def loss_of(x, y):
            before, first.factor = first.calls, first.factor + 1
            loss = F.mse_loss(model(x), y) * amppass.host(first.weigh)(x * 2)
            if x[0, 0] > 0:
                loss = loss * amppass.host(second.weigh)(y * 2)
            return loss * (first.calls + before) * (2 if y[0, 0] > 0 else 3)

        step = wrap(textbook(model, opt, loss_of))
        return [step(*batch()) for _ in range(12)], vars(first), vars(second)

    assert both_ways(scenario, 0.02, **options).trace_count <= 7


def test_an_iterator_gives_one_item_to_each_call_and_can_end():
    def scenario(wrap):
        model, opt = sgd()
        data = [dict(zip("xy", batch(size), strict=True)) for size in (16, 16, 12, 7, 9)]
        stream, update = iter(data), textbook(model, opt)

        def train():
            try:
                return update(**next(stream))
            except StopIteration:
                return None

        step = wrap(train)
        return [step() for _ in range(7)], state_of(model)

    assert both_ways(scenario).trace_count == 3


def test_an_error_of_an_opaque_call_reaches_the_caller_and_no_weight_changes():
    model, opt = sgd()
    step, (x, y) = eager(textbook(model, opt, lambda x, y: matched(model, x, y, None))), batch()
    step(x, y)
    before = state_of(model)
    with pytest.raises(ValueError, match="invalid numeric entries"):
        step(x, y * torch.nan)
    assert_same(state_of(model), before)
    assert step(x, y).isfinite() and not step.skipped


def test_an_overflow_in_front_of_an_opaque_call_is_repaired():
    model, opt = sgd(nn.Linear(8, 4), lr=0.0)
    update = textbook(model, opt, lambda x, y: matched(model, x, y, None))
    step, (x, y) = eager(update, dtype=FP16, audit=False), batch()
    step(x, y)
    assert_same(step(x * 1e6, y), update(x * 1e6, y), 0.01)


def test_a_dry_run_takes_its_draws_back():
    model, opt = sgd()
    update = textbook(model, opt, lambda x, y: mixup(model, x, y, None))
    step, data = eager(update, dtype=BF16), batch()
    before = random.getstate(), np.random.get_state()[1].tolist()
    step.audit(*data), amppass.compare(step, *data), amppass.rewrite(update, *data)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_window_and_its_flush_make_each_call_once():
    (model, opt), counter = sgd(), Counter()
    loss_of = lambda x, y: F.mse_loss(model(x), y) * amppass.host(counter.weigh)(x * 2)  # noqa: E731
    step = eager(textbook(model, opt, loss_of), accumulation_steps=3)
    for _ in range(5):
        step(*batch())
    step.flush()
    assert counter.calls == 5 and step.status.applied


def test_a_model_in_16_bits_hands_over_its_own_dtype():
    model, opt = sgd(nn.Linear(8, 4).bfloat16())

    def loss_of(x, y):
        out = model(x.bfloat16())
        return F.mse_loss(out * amppass.host(torch.ones_like)(out.detach()), y.bfloat16())

    x, y = batch()
    want = loss_of(x, y).detach()
    assert_same(eager(textbook(model, opt, loss_of), dtype=BF16)(x, y), want, 0.02)


def test_the_graph_with_an_opaque_call_runs_by_itself():
    model, opt = sgd(lr=0.0)
    step, data = eager(textbook(model, opt, lambda x, y: matched(model, x, y, None))), batch()
    loss = step(*data)
    assert step.graph(*step.graph.inputs_for(*data))[0] == loss


def test_a_checkpoint_cannot_repeat_an_opaque_draw():
    model, noise = nn.Linear(8, 4), amppass.host(lambda: torch.rand(4))
    block = lambda x: (model(x) * noise()).sin()  # noqa: E731
    step = eager(lambda x: checkpoint(block, x, use_reentrant=False).sum().backward())
    with pytest.raises(amppass.CaptureError, match="A checkpoint repeats"):
        step(batch()[0])


def logged(log, calls=5):
    """`log(it, loss)` is called in the step. Returns the losses."""
    model, opt = sgd()
    update = textbook(model, opt)

    @eager(dtype=BF16)
    def step(it, x, y):
        loss = update(x, y)
        log(it, loss)
        return loss

    losses = [step(it, *batch()).item() for it in range(calls)]
    assert step.trace_count <= 3
    return losses, step


def test_tqdm_needs_no_edit():
    bar = tqdm(total=5, file=io.StringIO(), mininterval=0)

    def log(it, loss):
        bar.set_description(f"step {it}")
        bar.set_postfix(loss=loss.item(), refresh=False)
        bar.update()

    losses, step = logged(log)
    assert (bar.n, bar.desc, bar.postfix) == (5, "step 4: ", f"loss={losses[-1]:.3g}")
    assert not nodes(step.graph, "opaque")


def test_tensorboard_needs_no_edit(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    def log(it, loss):
        writer.add_scalar("tensor", loss, it)
        writer.add_scalar("number", loss.item(), it)

    with SummaryWriter(tmp_path) as writer:
        losses, _ = logged(log)
    events = EventAccumulator(str(tmp_path)).Reload()
    for tag in ("tensor", "number"):
        assert [(each.step, each.value) for each in events.Scalars(tag)] == [*enumerate(losses)]


def test_files_streams_arrays_and_the_clock_need_no_edit(tmp_path, capsys):
    path, opened, table, times = tmp_path / "log", io.StringIO(), np.zeros(5), []

    def log(it, loss):
        with open(path, "a") as file:
            print(it, file=file)
            file.write(json.dumps({"loss": loss.item()}) + "\n")
        opened.write(f"{it},")
        sys.stdout.write(f"{it};")
        table[it] = loss.item()
        times.append(time.monotonic())
        torch.save(loss, tmp_path / "last")

    losses, _ = logged(log)
    lines = path.read_text().splitlines()
    assert lines[::2] == list("01234") and table.tolist() == pytest.approx(losses, rel=0.01)
    assert [json.loads(line)["loss"] for line in lines[1::2]] == pytest.approx(losses, rel=0.01)
    assert (opened.getvalue(), capsys.readouterr().out) == ("0,1,2,3,4,", "0;1;2;3;4;")
    assert all(a < b for a, b in itertools.pairwise(times)) and len(times) == 5
    assert torch.load(tmp_path / "last") == losses[-1]


def test_adding_to_a_list_in_a_defaultdict_does_not_retrace():
    history = collections.defaultdict(list)

    def log(it, loss):
        history["loss"] += [loss.item()]

    model, opt = sgd()
    update = textbook(model, opt)
    step = eager(lambda x, y: log(0, update(x, y)))
    for _ in range(12):
        step(*batch())
    assert len(history["loss"]) == 12 and step.trace_count <= 3
    assert pickle.loads(pickle.dumps(history)) == history


class Stream:
    def __init__(self):
        self.seen = []

    def __next__(self):
        return len(self.seen)


def test_the_step_changes_the_very_list_that_an_opaque_object_holds():
    stream = Stream()
    step = eager(lambda x: stream.seen.append((x * next(stream)).item()))
    for _ in range(4):
        step(torch.tensor(2.0))
    assert stream.seen == [0, 2, 4, 6] and step.trace_count == 1


def from_a_replay_buffer(model, x, y, world):
    return F.mse_loss(model(torch.stack(random.sample(world.buffer, 16))), y)


def with_a_median(model, x, y, world):
    out = model(x)
    return F.mse_loss(out, y) * statistics.median(out[:, 0].tolist())


def with_a_drawn_rate(model, x, y, world):
    return F.mse_loss(F.dropout(model(x), random.random() / 2), y)


@pytest.mark.parametrize(
    ("loss_of", "traces"), [(from_a_replay_buffer, 2), (with_a_median, 7), (with_a_drawn_rate, 3)]
)
def test_what_would_be_traced_for_each_value_is_not(loss_of, traces):
    world = lambda: {"buffer": [*torch.randn(50, 8)]}  # noqa: E731
    assert both_ways(trained(loss_of, 15, world=world)).trace_count <= traces


def test_a_function_that_is_tried_as_an_opaque_call_in_vain_leaves_no_trace():
    def scenario(wrap):
        random.seed(0)
        (model, opt), seen = sgd(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4))), []

        def loss_of(x, y):
            seen.append(1)
            for _ in range(random.randint(1, 5)):
                x = x.sin()
            return F.mse_loss(model(x), y)

        step = wrap(textbook(model, opt, loss_of))
        return [step(*batch()) for _ in range(12)], state_of(model), seen

    assert not nodes(both_ways(scenario).graph, "opaque")


def pick(count):
    return int(np.exp(torch.rand(()) * count))


def cut(x):
    x = x + torch.rand(())
    return F.pad(x[:, pick(2) :], (0, 8))[:, :8]


def test_a_call_that_a_larger_one_takes_over_leaves_the_generator_where_it_was():
    step = both_ways(trained(lambda model, x, y, _: F.mse_loss(model(cut(x)), y), 12))
    assert "cut" in repr(step.explain()).partition("Opaque calls")[2].split()


def window(x):
    start = int(np.exp(torch.rand(())) * 3) - 3
    return x[:, start : start + 2]


def test_a_write_through_a_view_that_an_opaque_call_returns_is_not_lost():
    step = eager(lambda x: (amppass.host(window)(x).zero_(), x.sum())[1])
    with pytest.raises(amppass.CaptureError, match="returns a view"):
        step(torch.ones(2, 8))

    def masked(model, x, y, world):
        cut_out(x := x + 1).zero_()
        return F.mse_loss(model(x), y)

    def cut_out(x):
        return x[:, : len(range(random.randint(1, 6)))]

    both_ways(trained(masked, 12))


def test_a_timer_that_is_a_context_manager():
    def scenario(wrap):
        (model, optimizer), times = sgd(), []

        @contextlib.contextmanager
        def timed():
            start = time.perf_counter()
            yield
            times.append(time.perf_counter() - start)

        def loss(x, y):
            with timed():
                return F.mse_loss(model(x), y)

        step = wrap(textbook(model, optimizer, loss))
        losses = [step(*batch()) for _ in range(3)]
        return losses, len(set(times)), min(times) > 0

    both_ways(scenario)
