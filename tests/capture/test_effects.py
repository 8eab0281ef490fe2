"""What a step does to Python objects, and what it prints, logs and hands to the host."""

import collections
import gc
import io
import json
import logging
import sys
import tracemalloc
import types
import warnings

import pytest
import torch
from support import (
    batch,
    both_ways,
    eager,
    sgd,
    textbook,
)
from torch import nn
from torch.optim import lr_scheduler

import amppass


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


@pytest.mark.parametrize("place", ["at once", "variable", "argument", "attribute"])
def test_a_host_result_that_is_tested_for_none(place):
    def is_absent(value):
        return value is None

    def scenario(wrap):
        find, box = amppass.host(lambda x: None if x > 0 else x), types.SimpleNamespace()

        def variable(x):
            found = find(x)
            return 1 if found is not None else 0

        def attribute(x):
            box.found = find(x)
            return box.found is None

        steps = {"variable": variable, "attribute": attribute}
        steps |= {"at once": lambda x: find(x) is None, "argument": lambda x: is_absent(find(x))}
        step = wrap(steps[place])
        return [step(x) for x in torch.tensor([1.0, -1.0, 1.0])]

    both_ways(scenario)


def test_a_progress_bar_through_host():
    tqdm = pytest.importorskip("tqdm").tqdm
    bar = tqdm(total=3, file=io.StringIO(), mininterval=0)
    step = eager(
        lambda x: (amppass.host(bar.set_postfix)(loss=x.item()), amppass.host(bar.update)())
    )
    for value in (1.0, 2.0, 3.5):
        step(torch.tensor(value))
    assert (bar.n, bar.postfix, step.trace_count) == (3, "loss=3.5", 1)


def test_the_step_computes_with_a_host_result_and_hands_on_a_number():
    step = eager(lambda x: (x * amppass.host(abs)(-2), json.dumps(x.item())))
    results = [step(torch.tensor(n)) for n in (1.0, 2.5, 4.0)]
    assert results == [(2, "1.0"), (5, "2.5"), (8, "4.0")] and step.trace_count == 2


def test_memory_stays_flat_over_5000_calls():
    model, opt = sgd(nn.Linear(8, 4))
    update, scheduler = textbook(model, opt), lr_scheduler.CosineAnnealingLR(opt, 6000)
    step = eager(lambda x, y: (update(x, y).item(), scheduler.step()))

    def in_use_after(calls):
        for call in range(calls):
            step(*batch(size=2 + call % 97))
        gc.collect()
        # It holds on to up to 4096 of the names that torch's C++ makes for its lookups.
        sys._clear_type_cache()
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


def test_a_running_value_and_a_host_call_in_front_of_the_backward_pass():
    def scenario(wrap):
        (model, opt), seen, meter = sgd(), [], types.SimpleNamespace(total=torch.zeros(()))

        def loss_fn(x, y):
            loss = (model(x) - y).square().mean()
            meter.total = meter.total + loss.detach()
            amppass.host(lambda: seen.append(meter.total.item()))()
            return loss

        step = wrap(textbook(model, opt, loss_fn))
        return [step(*batch()) for _ in range(3)], seen

    both_ways(scenario)


@pytest.mark.parametrize(
    "use",
    [
        *(lambda s: s.rjust(9), lambda s: s[:5], lambda s: "-" * len(s)),
        *(lambda s: f"{s:>9}|", lambda s: f"{'loss ' + s:{10 + 20}}|", lambda s: format(s, "^9")),
        *(lambda s: "%-9s|" % s, lambda s: "{:>20}".format(s)),  # noqa: UP031, UP032
    ],
)
def test_the_layout_of_a_text_with_a_value_is_right_or_refused(use):
    def scenario(wrap):
        step = wrap(lambda x: use(f"{x.sum().item():.2f}"))
        return [step(torch.full((2,), value)) for value in (1.0, 250.0)]

    try:
        both_ways(scenario)
    except amppass.CaptureError as refusal:
        assert "string that holds a value from the graph" in str(refusal)


def test_a_width_beside_a_value_is_no_reason_to_refuse():
    def scenario(wrap):
        step = wrap(lambda i, x: f"{'loss':<8}{i:5} {x.item():9} {json.dumps(f'{x:.2f}')}")
        return [step(i, torch.tensor(i * 12.5)) for i in range(3)]

    both_ways(scenario)


def test_a_frozen_tensor_that_the_step_converts_once():
    """The quantized layers of bitsandbytes do this to their biases."""

    def scenario(wrap):
        bias = torch.nn.Parameter(torch.randn(4), requires_grad=False)

        def forward(x):
            if bias.dtype != x.dtype:
                bias.data = bias.data.to(x.dtype)
            return x + bias

        step = wrap(forward)
        return [step(torch.randn(4, dtype=torch.float64)) for _ in range(3)], bias.detach()

    assert both_ways(scenario).trace_count == 2
