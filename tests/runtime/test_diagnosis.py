"""When training goes wrong: where a NaN comes from, `detect_anomaly`, and the stall warning."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    FP16,
    FP32,
    assert_same,
    backends,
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
from torch.utils.checkpoint import checkpoint

import amppass

pytestmark = pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")


def masked_root(h):
    return torch.where(h > 0, h.sqrt(), h)  # here


def masked_power(h):
    return torch.where(h > 0, h**0.3, 0)  # here


def distance_to_itself(h):
    return h + (h - h.detach()).square().sum(1, keepdim=True).sqrt()  # here


def cosine_of_one(h):
    return h + torch.acos(h / h.detach())  # here


def root_in_place(h):
    return torch.where(h > 0, h.clone().sqrt_(), h)  # here


class Broken(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h * 2

    @staticmethod
    def backward(ctx, grad):
        return (-grad.abs() - 1).log()  # here


# The function, the code with its line, its derivative and its op.
FAULTS = {
    "where": (masked_root, masked_root, "SqrtBackward0", "sqrt"),
    "power": (masked_power, masked_power, "PowBackward0", "pow"),
    "zero_distance": (distance_to_itself, distance_to_itself, "SqrtBackward0", "sqrt"),
    "infinite_slope": (cosine_of_one, cosine_of_one, "AcosBackward0", "acos"),
    "in_place": (root_in_place, root_in_place, "SqrtBackward0", "sqrt"),
    "custom": (Broken.apply, Broken.backward, "BrokenBackward", "Broken"),
    **{
        f"checkpoint_{reentrant}": (
            lambda h, r=reentrant: checkpoint(masked_root, h, use_reentrant=r),
            *(masked_root, "SqrtBackward0", "sqrt"),
        )
        for reentrant in (False, True)
    },
}


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, h):
        return self.function(h)


def faulty(function):
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), Applying(function), nn.Linear(8, 4))


@pytest.mark.parametrize(
    ("fault", "dtype"), [*((fault, FP16) for fault in FAULTS), ("where", BF16), ("where", FP32)]
)
def test_explain_names_the_derivative_its_op_and_its_line(fault, dtype):
    function, code, derivative, op = FAULTS[fault]
    scale = amppass.DynamicScale(8.0) if dtype == FP16 else None
    step = eager(textbook(*sgd(faulty(function))), dtype=dtype, loss_scale=scale)
    assert step(*batch()).isfinite() and step.skipped
    report = str(step.explain())
    assert f"the derivative {derivative} of {op} in model.2 was first" in report
    assert line_marked(code) in report and "spoiled the gradient of model." in report


def test_a_nan_that_is_masked_in_the_backward_pass_is_not_blamed():
    model = nn.Sequential(faulty(masked_power), Applying(lambda h: h.relu().sqrt()))
    step = eager(textbook(*sgd(model)))
    step(*batch())
    assert "the derivative PowBackward0 of pow" in str(step.explain())


def test_the_forward_value_that_a_derivative_stumbles_over_is_named():
    def gated(h):
        gate = h.detach().log()  # here
        return torch.where(h > 0, h * gate, h)

    step = eager(textbook(*sgd(faulty(gated))))
    step(*batch())
    report = str(step.explain())
    assert "MulBackward0 of mul" in report and "the forward node log in model.2" in report
    assert line_marked(gated) in report


def test_a_gradient_that_only_overflows_is_traced_to_its_largest_value():
    w = nn.Parameter(torch.zeros(1, 1))

    @eager(dtype=FP16, loss_scale=1.0)
    def step(x):
        h = x @ w  # here
        (3e5 * h).sum().backward()

    step(torch.ones(1, 1))
    report = str(step.explain())
    assert "MmBackward0 of mm has the largest gradient, 3e+05" in report
    assert line_marked(step.__wrapped__) in report


def anomaly_in_plain_pytorch(model, data):
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError) as error:
        F.mse_loss(model(data[0]), data[1]).backward()
    model.zero_grad()
    return re.escape(str(error.value))


@pytest.mark.parametrize("is_traced_before", [False, True])
@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault != "infinite_slope"])
def test_detect_anomaly_raises_as_in_plain_pytorch(fault, is_traced_before):
    model, data = faulty(FAULTS[fault][0]), batch()
    step = eager(textbook(*sgd(model)), dtype=FP16)
    if is_traced_before:
        step(*data)
    message, before = anomaly_in_plain_pytorch(model, data), state_of(model, step)
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match=message) as error:
        step(*data)
    assert line_marked(FAULTS[fault][1]) in str(error.value)
    assert_same(state_of(model, step), before)
    step(*data)
    assert step.skipped


@pytest.mark.parametrize("options", [{"skip_nonfinite": False}, {"accumulation_steps": 2}])
def test_detect_anomaly_inside_the_step(options):
    model, opt = sgd()

    @eager(**options)
    def step(x, shift):
        with torch.autograd.detect_anomaly():
            h = model(x) + shift
            masked_root(h).sum().backward()
        opt.step()

    for _ in range(2):
        step(batch()[0], torch.tensor(9.0))
    with pytest.raises(RuntimeError, match="SqrtBackward0"):
        step(batch()[0], torch.tensor(-9.0))
    assert not torch.is_anomaly_enabled() and model[0].weight.isfinite().all()


def test_a_step_that_switches_anomaly_mode_on_leaves_it_on():
    step = eager(lambda x: (torch.autograd.set_detect_anomaly(True), x + 1)[1])
    for _ in range(2):
        with torch.autograd.set_detect_anomaly(False):
            step(torch.ones(1))
            assert torch.is_anomaly_enabled()


@backends
def test_healthy_training_is_the_same_under_detect_anomaly(backend):
    def scenario(wrap):
        dropout = 0.5 if backend == "eager" else 0.0
        layer, opt = sgd(nn.MultiheadAttention(8, 2, dropout))
        loss_fn = lambda x, _: layer(x, x, x, need_weights=False)[0].square().mean()  # noqa: E731
        step = wrap(textbook(layer, opt, loss_fn))
        with torch.autograd.detect_anomaly():
            return [step(*batch()) for _ in range(3)], state_of(layer)

    both_ways(scenario, 1e-4, backend=backend)


def test_no_anomaly_in_an_overflow_of_the_scale_or_without_check_nan():
    step = eager(textbook(*sgd()), dtype=FP16, loss_scale=amppass.DynamicScale(2.0**24))
    with torch.autograd.detect_anomaly():
        step(*batch())
    assert step.skipped and step.get_scale() == 2**23
    with torch.autograd.detect_anomaly(check_nan=False):
        step(*nan_batch())
    assert step.skipped


def test_no_anomaly_on_the_way_that_a_branch_does_not_take():
    w = nn.Parameter(torch.ones(2))
    step = eager(lambda x: ((w * x).sqrt() if x.min() > 0 else w * x).sum().backward())
    with torch.autograd.detect_anomaly():
        step(torch.full((2,), 4.0)), step(-torch.ones(2) * 3)
    assert w.grad.tolist() == [-2, -2]


def stall_warnings(step, calls):
    """F is a finite call and T one with a NaN. Returns the warnings, by the call's number."""
    said = {}
    for number, call in enumerate(calls, 1):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step(*(batch() if call == "F" else nan_batch()))
        if stalls := [each for each in caught if "stalled" in str(each.message)]:
            [said[number]] = stalls
    return said


@pytest.mark.parametrize(
    ("options", "call", "obstacle"),
    [
        ({"dtype": FP16}, 17, "at its floor"),
        ({"dtype": FP16, "loss_scale": amppass.DynamicScale(0.4, min_scale=0.1)}, 3, "floor"),
        ({"dtype": FP16, "retries": 3}, 5, "at its floor"),
        ({"dtype": FP16, "loss_scale": 8.0}, 5, "is fixed"),
        ({"dtype": BF16}, 5, "no loss scale"),
        ({"dtype": BF16, "max_consecutive_skips": None, "accumulation_steps": 2}, 10, "no loss"),
    ],
)
def test_a_stall_is_reported_once_with_its_cause(options, call, obstacle):
    step = eager(textbook(*sgd(faulty(masked_root))), **options)
    [(number, warning)] = stall_warnings(step, "F" * 40).items()
    text = str(warning.message)
    assert (number, warning.category, warning.filename) == (call, RuntimeWarning, __file__)
    assert obstacle in text and "SqrtBackward0 of sqrt" in text and line_marked(masked_root) in text


@pytest.mark.parametrize(
    ("scale", "calls", "warned"),
    [
        (None, "TTTTF" * 4, []),
        (None, "T" * 9 + "F" + "T" * 9, [5, 15]),
        (amppass.DynamicScale(256.0), "T" * 8 + "F", []),
        (amppass.DynamicScale(2.0), "TF" * 8, [3]),
    ],
)
def test_only_a_stall_is_reported(scale, calls, warned):
    said = stall_warnings(eager(textbook(*sgd()), dtype=FP16, loss_scale=scale), calls)
    assert list(said) == warned
    assert all("the input x was not finite (File" in str(each.message) for each in said.values())


def test_an_overflow_that_is_repaired_is_no_stall():
    model, (x, y) = mlp(), batch()
    step = eager(textbook(*sgd(model)), dtype=FP16, loss_scale=amppass.DynamicScale(1.0))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*stalled")
        step(x * 1e5, y)
    assert step.skipped and step.state_dict()["widened"]


def test_a_stall_warning_that_is_an_error_leaves_the_call_complete():
    update, calls = textbook(*sgd()), []
    step = eager(lambda x, y: (update(x, y), calls.append(1)))
    with warnings.catch_warnings(), pytest.raises(RuntimeWarning, match="stalled"):
        warnings.simplefilter("error", RuntimeWarning)
        for _ in range(9):
            step(*nan_batch())
    assert len(calls) == 5


@pytest.mark.filterwarnings("ignore:Training has stalled")
def test_the_error_for_endless_skips_names_the_cause():
    step = eager(textbook(*sgd(faulty(masked_root))), max_consecutive_skips=3)
    with pytest.raises(amppass.AmpError, match="SqrtBackward0 of sqrt"):
        for _ in range(100):
            step(*batch())
