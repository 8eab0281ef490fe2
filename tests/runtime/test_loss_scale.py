"""The loss scale's schedule, and the ways to steer it."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    FP16,
    assert_same,
    backends,
    batch,
    eager,
    matmul_dtypes,
    mlp,
    nan_batch,
    sgd,
    textbook,
)
from torch import nn

import amppass


def stepper(scale=None, **options):
    scale = scale or amppass.DynamicScale(8.0, growth_interval=3)
    return eager(textbook(*sgd()), dtype=FP16, loss_scale=scale, **options)


def play(step, calls):
    """F is a finite call and T an overflowing one. Returns the scale after each."""
    scales = []
    for call in calls:
        step(*(batch() if call == "F" else nan_batch()))
        assert bool(step.skipped) == (call == "T")
        scales.append(step.get_scale())
    return scales


@pytest.mark.parametrize(
    ("calls", "hysteresis", "scales", "backend"),
    [
        ("FFFTFFFFTTF", 1, [8, 8, 16, 8, 8, 8, 16, 16, 8, 4, 4], "eager"),
        ("FFFTFFFFTTF", 2, [8, 8, 16, 16, 16, 16, 32, 32, 32, 16, 16], "eager"),
        ("FFFTFFFFTTF", 2, [8, 8, 16, 16, 16, 16, 32, 32, 32, 16, 16], "inductor"),
        ("TFTFTTTTT", 1, [4, 4, 2, 2, 1, 1, 1, 1, 1], "eager"),
        ("TFTFTTTTT", 2, [8, 8, 4, 4, 2, 1, 1, 1, 1], "eager"),
        ("F" * 12, 1, [8, 8, 16, 16, 16, 32, 32, 32, 32, 32, 32, 32], "eager"),
    ],
)
def test_the_schedule(calls, hysteresis, scales, backend):
    scale = amppass.DynamicScale(8.0, growth_interval=3, max_scale=32.0, hysteresis=hysteresis)
    assert play(stepper(scale, backend=backend), calls) == scales


def test_set_scale_keeps_the_count_of_clean_calls():
    step = stepper()
    play(step, "FF")
    step.set_scale(100)
    assert play(step, "F") == [200] and step.trace_count == 1


@pytest.mark.parametrize(("scale", "after"), [(None, 16), (8.0, 8)])
def test_override_scale_freezes_the_schedule_and_still_skips(scale, after):
    step = stepper(scale)
    play(step, "FF")
    with step.override_scale(64):
        assert play(step, "TFFFF") == [64] * 5
        assert step.state_dict()["scale"] == 8
    assert (step.get_scale(), play(step, "F"), step.trace_count) == (8, [after], 1)


def test_a_scale_that_cannot_be_set():
    with pytest.raises(ValueError, match="must be a positive number"):
        stepper().set_scale(0)
    with pytest.raises(amppass.AmpError, match="has no loss scale"):
        eager(print, dtype=BF16).override_scale(2)


def test_the_step_count_stands_still_on_a_skip():
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    play(eager(textbook(model, opt)), "FTF")
    assert [state["step"] for state in opt.state.values()] == [2] * 4


def test_status():
    step, seen = stepper(), []
    for data in (batch(), nan_batch(), nan_batch(), batch()):
        loss = step(*data)
        assert step.status.mean_loss.equal(loss) or loss.isnan()
        seen.append(step.status)
    assert all(value.ndim == 0 for value in seen[0])
    rows = [
        (s.found_inf.item(), s.applied.item(), s.scale.item(), s.consecutive_skips.item())
        for s in seen
    ]
    assert rows == [
        (False, True, 8, 0),
        (True, False, 4, 1),
        (True, False, 2, 2),
        (False, True, 2, 0),
    ]


def test_endless_overflow_is_an_error():
    step = stepper(8.0, max_consecutive_skips=5)
    play(step, "TTTTTF" * 20)
    play(step, "T" * 6)
    with pytest.raises(amppass.AmpError, match="skipped 6 updates in a row"):
        play(step, "F" * 100)
    play(step, "F" * 100)
    play(stepper(max_consecutive_skips=None), "T" * 100)


@backends
@pytest.mark.parametrize(
    ("retries", "applied", "scale"), [(2, True, 256), (1, False, 256), (5, True, 256)]
)
def test_an_overflowed_batch_is_run_again(retries, applied, scale, backend):
    """A gradient of 200 overflows fp16 at any scale above 256."""
    w, calls = nn.Parameter(torch.zeros(1, 1)), []
    opt = torch.optim.SGD([w], lr=1)

    @eager(dtype=FP16, loss_scale=amppass.DynamicScale(1024.0), retries=retries, backend=backend)
    def step(x):
        opt.zero_grad()
        (200 * (x @ w)).sum().backward()
        opt.step()
        calls.append(1)

    step(torch.ones(1, 1))
    assert (w.item(), step.get_scale(), calls) == (-200 * applied, scale, [1])
    assert (bool(step.status.applied), step.status.consecutive_skips) == (applied, not applied)


def test_a_retry_makes_the_same_random_draws():
    def run(init_scale):
        torch.manual_seed(0)
        model, opt = sgd(nn.Sequential(nn.Dropout(), mlp()))
        loss_fn = lambda x, y: 1000 * F.mse_loss(model(x), y)  # noqa: E731
        step = eager(
            textbook(model, opt, loss_fn),
            dtype=FP16,
            loss_scale=amppass.DynamicScale(init_scale),
            retries=20,
        )
        step(*batch())
        return step.get_scale(), model.state_dict(), torch.rand(1)

    retried = run(2.0**16)
    assert retried[0] < 2.0**16
    assert_same(retried, run(retried[0]))


@pytest.mark.parametrize(
    "options",
    [
        {"retries": 1, "dtype": BF16},
        {"retries": 1, "loss_scale": 8.0},
        {"retries": 1, "dtype": FP16, "accumulation_steps": 2},
        {"retries": -1},
        {"accumulation_steps": 0},
        {"max_consecutive_skips": 1.5},
        {"process_group": "world"},
    ],
)
def test_options_that_make_no_sense(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        amppass.compile(**options)


def test_a_backward_that_returns_what_its_forward_has_computed_is_scaled():
    class FusedLoss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(torch.full_like(x, 2**-28))  # fp16 would make it 0
            return x.sum() * 2**-28

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0] if grad == 1 else grad * ctx.saved_tensors[0]

    model = nn.Linear(2, 2, bias=False)
    step = eager(lambda x: FusedLoss.apply(model(x)).backward(), dtype=FP16, audit=False)
    step(torch.ones(4, 2))
    assert model.weight.grad.tolist() == [[2**-26] * 2] * 2
    assert set(matmul_dtypes(step.graph)) == {FP16}
