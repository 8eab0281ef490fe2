"""Numbers, effects, schedulers and branches, as people write them into a step."""

import collections
import gc
import io
import json
import logging
import math
import sys
import tracemalloc
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_same,
    batch,
    both_ways,
    eager,
    line_marked,
    mlp,
    nan_batch,
    sgd,
    state_of,
    textbook,
)
from torch import nn
from torch.optim import lr_scheduler

import amppass
from amppass.runtime import variants

NUMBERS = {
    "arithmetic": lambda i, v: (i // 2 + i % 3 - v) ** 2 / (1 + abs(v)) + divmod(i, 2)[1],
    "math": lambda i, v: math.exp(min(v, 20)) + math.log(i + 1, 2) + math.floor(v) + math.sqrt(i),
    "conversions": lambda i, v: float(i) + int(v * 10) + round(v) + max([v, 0.5, i]),
    "numpy": lambda i, v: float(np.cos(i * np.pi / 7) + np.exp(v)),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_numbers_flow_into_tensor_ops_and_back_into_python(name):
    def scenario(wrap):
        state = types.SimpleNamespace(calls=0, last=None)

        @wrap
        def step(x):
            state.calls += 1
            state.last = NUMBERS[name](state.calls, x.sum().item())
            return x * (state.calls if name == "numpy" else state.last)

        return [(step(torch.rand(3)), state.last, state.calls) for _ in range(6)]

    assert both_ways(scenario).trace_count == 2


TEMPLATE = "%d: %.3f"
TEXTS = {
    "f_string": lambda i, x: f"{i:03d} {i} {x.item():8.3e} {x:.2f} {x.item()!r}",
    "format": lambda i, x: "{} {:.1%} {v}".format(i, float(x), v=x),  # noqa: UP032
    "percent": lambda i, x: "[%d/%d] %6.4f %s" % (i, 9, x.item(), "ok"),  # noqa: UP031
    "percent_from_a_slot": lambda i, x: TEMPLATE % (i, x),
    "joined": lambda i, x: ", ".join([str(i), str(round(x.item(), 2)), str({"v": x.item()})]),
}


@pytest.mark.parametrize("name", TEXTS)
def test_strings_show_real_values(name):
    def scenario(wrap):
        step = wrap(TEXTS[name])
        return [step(i, torch.rand(())) for i in range(5)]

    assert both_ways(scenario).trace_count == 2


def test_a_formatted_int_that_serves_as_a_key():
    heads = {"task0": 1.0, "task1": 2.0}
    step = eager(lambda x, task: x * heads.get(f"task{task}", -1.0))
    assert [step(torch.ones(()), task).item() for task in (0, 1, 2, 1)] == [1, 2, -1, 2]


def test_containers_are_updated_on_every_call():
    def scenario(wrap):
        totals, window, seen = collections.defaultdict(float), collections.deque(maxlen=3), set()
        counts, history, tensors, nested = collections.Counter(), {"loss": []}, [], [[0, 1]]

        @wrap
        def step(x, kind):
            value = x.sum()
            totals[kind] += value.item()
            counts[kind] += 1
            window.append(value.item())
            seen.add(kind)
            history["loss"].append({"value": value.item(), "all": x.tolist()})
            tensors.append(x * 2)
            nested[0].reverse()

        for kind in "abababababab":
            step(torch.rand(2), kind)
        return dict(totals), dict(counts), list(window), sorted(seen), history, tensors, nested

    assert both_ways(scenario).trace_count <= 6


def test_a_growing_list_can_be_read_from_its_end():
    def scenario(wrap):
        losses = []

        @wrap
        def step(x):
            previous = losses[-1] if losses else 0.0
            losses.append(x.sum().item())
            recent = losses[-3:]
            return x * previous, sum(losses) / len(losses), sum(recent) / len(recent)

        return [step(torch.rand(2)) for _ in range(12)]

    assert both_ways(scenario).trace_count <= 3


def test_effects_happen_in_order(capsys, caplog):
    def scenario(wrap):
        events, file = [], io.StringIO()
        note = amppass.host(lambda what: events.append((what, len(events))))

        @wrap
        def step(i, x):
            events.append("first")
            print("before", i, x)
            note(x.add_(1).sum().item())
            logging.getLogger("run").warning("step %d: %.2f", i, x.sum().item())
            events.append("last")
            print(f"after {x[0]:.1f}", end="!\n", file=file)
            amppass.host(file.write)(f"{i}\n")
            return amppass.host(json.dumps)({"sum": x.sum().item()})

        caplog.clear()
        results = [step(i, torch.full((2,), float(i))) for i in range(5)]
        return events, results, file.getvalue(), capsys.readouterr().out, caplog.messages

    assert both_ways(scenario).trace_count == 2


def test_a_host_function_gets_tensors_as_they_were_at_that_point():
    def scenario(wrap):
        model, opt = sgd()
        update = textbook(model, opt)

        class Board:
            def __init__(self):
                self.rows = []

            @amppass.host
            def add(self, name, tensor):
                self.rows.append((name, tensor.detach().numpy().copy().tolist()))

        board = Board()

        @wrap
        def step(x, y):
            board.add("before", model[2].bias)
            loss = update(x, y)
            amppass.host(lambda: board.rows.append(("loss", loss.item())))()
            board.add("after", model[2].bias)

        for _ in range(3):
            step(*batch())
        return board.rows

    assert both_ways(scenario).trace_count == 1


def test_a_progress_bar_needs_host():
    tqdm = pytest.importorskip("tqdm").tqdm
    bar = tqdm(total=3, file=io.StringIO(), mininterval=0)

    def bare(x):
        bar.set_postfix(loss=x.item())  # here

    with pytest.raises(amppass.CaptureError, match=r"amppass\.host") as refusal:
        eager(bare)(torch.ones(()))
    assert line_marked(bare) in str(refusal.value) and bar.postfix is None
    step = eager(
        lambda x: (amppass.host(bar.set_postfix)(loss=x.item()), amppass.host(bar.update)())
    )
    for value in (1.0, 2.0, 3.5):
        step(torch.tensor(value))
    assert (bar.n, bar.postfix, step.trace_count) == (3, "loss=3.5", 1)


def uses_a_host_result(x):
    return x * amppass.host(abs)(2)  # here


def needs_the_number_now(x):
    return json.dumps(x.item())  # here


@pytest.mark.parametrize("step", [uses_a_host_result, needs_the_number_now])
def test_what_is_only_known_after_the_graph_is_refused_before_it(step):
    with pytest.raises(amppass.CaptureError, match="after the graph has run") as refusal:
        eager(step)(torch.ones(()))
    assert line_marked(step) in str(refusal.value)


def warmup(opt):
    return pytest.importorskip("transformers").get_cosine_schedule_with_warmup(opt, 3, 12)


SCHEDULERS = {
    "multi_step": lambda opt: lr_scheduler.MultiStepLR(opt, [2, 5, 7]),
    "table": lambda opt: lr_scheduler.LambdaLR(opt, np.linspace(1, 0, 12).tolist().__getitem__),
    "restarts": lambda opt: lr_scheduler.CosineAnnealingWarmRestarts(opt, 3),
    "cyclic": lambda opt: lr_scheduler.CyclicLR(opt, 0.01, 0.1, 3),
    "sequential": lambda opt: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LinearLR(opt), lr_scheduler.ExponentialLR(opt, 0.7)], [4]
    ),
    "plateau": lambda opt: lr_scheduler.ReduceLROnPlateau(opt, patience=0),
    "transformers": warmup,
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_advances_on_applied_updates_only(name):
    def train(compiled):
        torch.manual_seed(0)
        model, opt = sgd(momentum=0.9)
        update, scheduler = textbook(model, opt), SCHEDULERS[name](opt)

        def step(x, y):
            loss = update(x, y)
            scheduler.step(*[loss] if name == "plateau" else [])
            return opt.param_groups[0]["lr"], scheduler.last_epoch

        seen, run = [], eager(step) if compiled else step
        for call, data in enumerate([batch() for _ in range(10)]):
            if compiled and call % 4 == 0:
                before = opt.param_groups[0]["lr"], scheduler.last_epoch
                assert run(*nan_batch()) == before
            seen.append(run(*data))
        assert not compiled or run.trace_count <= 4
        return seen, state_of(model)

    SCHEDULERS[name](sgd()[1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(train(True), train(False), 1e-6)


def test_a_scheduler_between_two_updates():
    def scenario(wrap):
        model, opt = sgd()
        update, scheduler = textbook(model, opt), lr_scheduler.CosineAnnealingLR(opt, 20)
        step = wrap(lambda x, y: [(update(x, y), scheduler.step())[0] for _ in range(2)])
        return [step(*batch()) for _ in range(6)], state_of(model, scheduler)

    assert both_ways(scenario).trace_count <= 2


class Diverged(Exception):
    def __init__(self, step, loss):
        super().__init__(f"step {step}: {loss:.1f}")
        self.loss = loss


def test_an_exception_arrives_with_the_state_that_pytorch_would_leave():
    def scenario(wrap):
        model, opt = sgd(nn.Sequential(nn.BatchNorm1d(8), mlp()))
        update, log = textbook(model, opt), []

        @wrap
        def step(i, x, y):
            loss = update(x, y)
            log.append(i)
            if loss > 50:
                raise Diverged(i, loss.item())
            if loss < 0.1:
                return None
            log.append("kept")
            return model(x)[:, : 4 if i < 9 else 3] @ torch.ones(4)

        seen = []
        for i, gain in enumerate([1, 10, 1, 0, 10, 1, 10, 0, 1, 1]):
            x, y = batch()
            try:
                result = step(i, x, y * gain if gain else model(x).detach())
                seen.append(result if result is None else result.detach())
            except (Diverged, RuntimeError) as error:
                seen.append((type(error), str(error), vars(error)))
        return seen, log, state_of(model)

    assert both_ways(scenario).trace_count <= 6


def test_a_wrong_guess_commits_nothing_and_draws_nothing():
    def scenario(wrap):
        total, calls = torch.zeros(()), []

        @wrap
        def step():
            draw = torch.rand(())
            calls.append(1)
            total.add_(1 if draw > 0.5 else torch.rand(()))

        for _ in range(12):
            step()
        return total, calls, torch.rand(1)

    assert both_ways(scenario, tolerance=0).trace_count <= 4


def test_a_branch_that_protects_an_op_from_bad_data():
    def scenario(wrap):
        step = wrap(lambda x, y: F.cross_entropy(x, y) if y.max() < 4 else x.sum())
        return [step(torch.randn(2, 4), torch.tensor([0, label])) for label in (1, 9, 2, 9)]

    both_ways(scenario)


def test_a_step_that_keeps_retracing_warns_and_then_raises(monkeypatch):
    monkeypatch.setattr(variants, "TRACE_LIMIT", 12)
    step = eager(lambda x, name: x * len(name))
    with (
        pytest.warns(RuntimeWarning, match=r"keeps being traced again.*because name was 'aaa"),
        pytest.raises(amppass.AmpError, match=r"traced again 12 times.*because name was"),
    ):
        for length in range(20):
            step(torch.ones(()), "a" * length)
    assert step(torch.ones(()), "a" * 12) == 12


def test_memory_stays_flat_over_5000_calls():
    model, opt = sgd(nn.Linear(8, 4))
    update, scheduler = textbook(model, opt), lr_scheduler.CosineAnnealingLR(opt, 6000)
    step = eager(lambda x, y: (update(x, y).item(), scheduler.step()))

    def in_use_after(calls):
        for call in range(calls):
            step(*batch(size=2 + call % 97))
        gc.collect()
        return tracemalloc.get_traced_memory()[0], sum(
            type(x) is torch.Tensor for x in gc.get_objects()
        )

    in_use_after(100)
    tracemalloc.start()
    try:
        (early, tensors_early), (late, tensors_late) = in_use_after(500), in_use_after(4500)
    finally:
        tracemalloc.stop()
    assert late - early < 20_000 and tensors_late == tensors_early and step.trace_count == 2


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_a_long_schedule_is_looked_up_on_every_call(kind):
    def scenario(wrap):
        schedule = kind(np.linspace(1, 0, 100))
        step = wrap(lambda i, x: x * schedule[i])
        return [step(i, torch.ones(2)) for i in range(8)]

    assert both_ways(scenario).trace_count == 2


def test_a_numpy_batch_is_an_input():
    def scenario(wrap):
        step = wrap(
            lambda a: (
                torch.from_numpy(a).sum() + torch.as_tensor(a),
                torch.tensor(a, dtype=torch.float32),
            )
        )
        return [step(np.arange(n) / n) for n in (3, 3, 4, 5, 6)]

    assert both_ways(scenario).trace_count == 2


def test_a_dict_and_a_set_keyed_by_the_step_number():
    def scenario(wrap):
        history, seen = {}, set()
        step = wrap(lambda i, x: (history.__setitem__(i, x.item()), seen.add(i)))
        for i in range(8):
            step(i, torch.rand(()))
        return history, sorted(seen)

    assert both_ways(scenario).trace_count == 2


def test_a_warning_and_an_exit_carry_real_values(capsys):
    @eager
    def step(x):
        warnings.warn(f"loss {x.item():.1f}", stacklevel=1)
        if x > 5:
            print("stopping at", x.item())
            sys.exit(3)

    with pytest.warns(UserWarning) as shown, pytest.raises(SystemExit) as stop:
        for value in (1.0, 2.0, 9.0):
            step(torch.tensor(value))
    assert [str(warning.message) for warning in shown] == ["loss 1.0", "loss 2.0", "loss 9.0"]
    assert (shown[0].filename, stop.value.code) == (__file__, 3)
    assert capsys.readouterr().out == "stopping at 9.0\n"


@pytest.mark.parametrize("reset", [False, True])
def test_an_assignment_is_seen_by_the_function_that_reads_it_next(reset):
    def scenario(wrap):
        annealing = types.SimpleNamespace(beta=0.5)

        def weigh(x):
            return x * annealing.beta

        @wrap
        def step(i, x):
            annealing.beta = 0.5 if reset else 0.1 * i
            return weigh(x)

        seen = []
        for i in range(6):
            seen.append((step(i, torch.ones(())), annealing.beta))
            annealing.beta = annealing.beta if i % 2 else float(i)
        return seen

    assert both_ways(scenario).trace_count == 2


def test_a_formatted_int_that_is_a_key_and_is_also_handed_out():
    def scenario(wrap):
        totals, gains = collections.defaultdict(float), {"task01": 3.0}

        @wrap
        def step(task, x):
            totals[f"{task}"] += x.item()
            name = f"task{task:02d}"
            return name, x * gains.get(name, 1.0)

        return [step(i % 3, torch.rand(())) for i in range(9)], dict(totals)

    both_ways(scenario)


def test_a_counter_in_a_name_stops_retracing():
    step = eager(lambda i: f"checkpoint_{i}.pt")
    assert [step(i) for i in range(40)] == [f"checkpoint_{i}.pt" for i in range(40)]
    assert step.trace_count < 20


def test_texts_survive_repr_and_json():
    def scenario(wrap):
        step = wrap(lambda x: (repr({"loss": f"{x:.2f}"}), json.dumps([f"{x:.2f}"])))
        return [step(torch.rand(())) for _ in range(3)]

    both_ways(scenario)


def test_the_step_can_catch_an_arithmetic_error():
    def perplexity(loss):
        try:
            return math.exp(loss.item())
        except OverflowError:
            return -1.0

    step = eager(perplexity)
    assert [step(torch.tensor(loss)) for loss in (0.0, 1e4, 0.0)] == [1, -1, 1]


def test_a_window_of_recent_values_and_an_interpolated_warmup():
    def scenario(wrap):
        recent = collections.deque(maxlen=5)

        @wrap
        def step(i, x):
            recent.append(x.item())
            return sum(recent) / len(recent), x * np.interp(i, [0, 8], [0.0, 1.0])

        return [step(i, torch.rand(())) for i in range(12)]

    assert both_ways(scenario).trace_count == 2


def test_a_log_record_names_the_line_of_the_step(caplog):
    @eager
    def step(x):
        logging.getLogger("run").warning("%.1f", x.item())

    step(torch.ones(()))
    assert [(r.pathname, r.funcName, r.message) for r in caplog.records] == [
        (__file__, "step", "1.0")
    ]


def test_a_stored_view_stays_a_view():
    def scenario(wrap):
        kept = {}

        @wrap
        def step(x):
            if not kept:
                kept["all"] = torch.zeros(4)
                kept["first"] = kept["all"][:2]
                return
            kept["first"].data.add_(x)

        for _ in range(3):
            step(torch.rand(()))
        return kept

    both_ways(scenario)
