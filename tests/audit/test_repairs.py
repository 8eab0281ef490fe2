"""What an audit repairs, and what it leaves alone. The oracle is the gradient in plain PyTorch."""

import copy
import warnings

import delicate
import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, assert_same, eager, line_marked, matmul_dtypes, nodes
from torch import nn
from torch.utils.checkpoint import checkpoint

import amppass


def gradients(build, wrap, calls=1, inside=lambda loss: loss):
    """Those of each layer, with a harmless model of width 50 trained in the same step."""
    torch.manual_seed(0)
    (model, loss), harmless, x = build(), nn.Linear(8, 50), torch.randn(32, 8)

    @wrap
    def step(x):
        model.zero_grad(), harmless.zero_grad()
        (inside(loss)(x) + harmless(x).square().mean()).backward()

    for _ in range(calls):
        step(x)
    layers = filter(None, (list(each.parameters(False)) for each in model.modules()))
    return step, [torch.cat([p.grad.flatten() for p in layer]) for layer in layers]


def audited(build, dtype, calls=1, inside=lambda loss: loss, **options):
    with warnings.catch_warnings(record=True) as said:
        warnings.filterwarnings("ignore", "This CPU has no instructions")
        step, found = gradients(build, eager(dtype=dtype, **options), calls, inside)
    return step, found, [str(each.message) for each in said if each.category is RuntimeWarning]


def assert_spoiled_without_an_audit(build, dtype, exact, calls):
    with pytest.raises((AssertionError, torch.linalg.LinAlgError)):
        assert_same(audited(build, dtype, calls, audit=False)[1], exact, 0.1)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(
    "build",
    [
        delicate.covariance_from_moments,
        delicate.temporal_difference,
        delicate.logits_with_an_offset,
        delicate.log_determinant,
        delicate.raw_features_before_batch_norm,
        delicate.kernel_matrix,
        delicate.likelihood_near_one,
    ],
)
def test_the_ops_behind_a_cancellation_are_widened(build, dtype):
    calls = 20 if dtype == FP16 else 1  # the loss scale backs off first
    exact = gradients(build, lambda step: step, calls)[1]
    assert_spoiled_without_an_audit(build, dtype, exact, calls)
    step, found, said = audited(build, dtype, calls)
    assert_same(found, exact, 0.05)
    assert len(said) == len(step.state_dict()["repairs"]) > 0 and step.trace_count == 1
    products = nodes(step.graph, "mm") + nodes(step.graph, "addmm")
    assert {n.meta["val"].dtype for n in products if 50 in n.meta["val"].shape} == {dtype}


@pytest.mark.parametrize(
    ("build", "backend"),
    [
        (delicate.tiny_inputs, "eager"),
        (delicate.faint_attention_head, "eager"),
        (delicate.faint_convolution, "eager"),
        pytest.param(delicate.faint_convolution, "inductor", marks=pytest.mark.slow),
    ],
)
def test_an_underflow_is_scaled_and_stays_in_fp16(build, backend):
    exact = gradients(build, lambda step: step, 20)[1]
    assert_spoiled_without_an_audit(build, FP16, exact, 20)
    step, found, (said,) = audited(build, FP16, 20, backend=backend)
    assert_same(found, exact, 0.02)
    assert step.explain().share_in_16_bits == 1 and "scaled by powers of two" in said


def test_an_op_that_underflows_and_cannot_be_scaled_is_widened():
    exact = gradients(delicate.tiny_attention_values, lambda step: step)[1]
    step, found, _ = audited(delicate.tiny_attention_values, FP16, loss_scale=1.0)
    assert_same(found, exact, 0.02)
    assert set(matmul_dtypes(step.graph)) == {FP16} and step.explain().share_in_16_bits < 1


def bias_alone_before_a_batch_norm():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))
    for layer in model[0], model[3]:
        layer.weight.requires_grad_(False)
    return lambda x: F.mse_loss(model(x), x).backward()


def student_that_equals_its_teacher():
    student = delicate.net(6)
    teacher = copy.deepcopy(student).requires_grad_(False)
    return lambda x: F.cross_entropy(student(x), teacher(x).softmax(1)).backward()


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("build", [bias_alone_before_a_batch_norm, student_that_equals_its_teacher])
def test_a_gradient_that_is_all_rounding_in_fp32_too_is_left_alone(build, dtype):
    report = eager(build(), dtype=dtype).audit(torch.randn(32, 8))
    assert max(layer.before for layer in report.layers) > 0.5 and not report.repairs


def test_the_warning_and_the_report_give_the_line_the_errors_and_the_cost(tmp_path):
    step, _, (said,) = audited(delicate.covariance_from_moments, BF16)
    (repair,) = step.state_dict()["repairs"]
    assert line_marked(delicate.covariance_from_moments) in said and "amplifies" in said
    assert f"was {repair['before']:.2g}, and is now {repair['after']:.2g}" in said
    assert repair["before"] > 1 > 0.02 >= repair["after"]
    report = step.explain()
    report.save(tmp_path / "page.html")
    for text in (str(report), (tmp_path / "page.html").read_text(encoding="utf-8")):
        assert f"That widens {1 - report.share_in_16_bits:.1%} of the FLOPs" in text
        assert "after repair" in text and f"{repair['before']:.2g}" in text


def test_only_the_forward_is_widened_if_that_is_enough():
    step, _, _ = audited(delicate.logits_with_an_offset, BF16)
    assert matmul_dtypes(step.graph).count(torch.float32) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_s_second_forward_is_widened_with_its_first(reentrant):
    def inside(loss):
        return lambda x: checkpoint(loss, x.clone().requires_grad_(), use_reentrant=reentrant)

    build = delicate.logits_with_an_offset
    step, found, _ = audited(build, BF16, inside=inside)
    assert_same(found, gradients(build, lambda step: step)[1], 0.05)
    assert matmul_dtypes(step.graph).count(torch.float32) == 2


def stack(*makers, depth):
    return nn.Sequential(nn.Linear(8, 32), *(make() for _ in range(depth) for make in makers))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, lambda: nn.MaxPool1d(3, 1, 1)])
def test_a_large_but_diffuse_error_is_left_alone(activation, dtype):
    """A bias before a batch norm has no gradient but rounding, which is no reason to act either."""

    def build():
        model = stack(lambda: nn.Linear(32, 32), lambda: nn.BatchNorm1d(32), activation, depth=16)
        return model, lambda x: F.cross_entropy(model(x), x.argmax(1))

    step, _, said = audited(build, dtype, loss_scale=8.0)
    assert max(layer.before for layer in step.audit(torch.randn(32, 8)).layers) > 0.05
    assert not said and set(matmul_dtypes(step.graph)) == {dtype}


def test_a_deep_conv_net_with_biases_before_its_batch_norms_is_left_alone():
    blocks = ((nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8), nn.ReLU()) for _ in range(12))
    model, x = nn.Sequential(*sum(blocks, ())), torch.randn(8, 8, 16)
    report = eager(lambda: F.mse_loss(model(x), x).backward(), dtype=BF16).audit()
    assert max(layer.before for layer in report.layers) > 0.1 and not report.repairs


@pytest.mark.filterwarnings("ignore:.*16 bits spoil")
@pytest.mark.parametrize(
    ("spread", "costly_flops", "is_repaired"),
    [(0.05, 1e9, True), (0.05, 1, False), (0.005, 1, True)],
)
def test_a_costly_repair_takes_a_severe_error(spread, costly_flops, is_repaired, monkeypatch):
    monkeypatch.setattr("amppass.audit.repairs.COSTLY_FLOPS", costly_flops)
    model, x = delicate.net(4, offset=3.0), torch.randn(32, 8)
    y = model(x).detach() + spread * torch.randn(32, 4)
    report = eager(lambda: F.mse_loss(model(x), y).backward(), dtype=BF16).audit()
    assert bool(report.repairs) == is_repaired and max(each.before for each in report.layers) > 0.05


def test_compare_shows_the_repaired_step():
    model, loss = delicate.temporal_difference()
    step, x = eager(lambda x: loss(x).backward(), dtype=BF16), torch.randn(32, 8)
    before = amppass.compare(step, x)[0].relative_error
    with pytest.warns(RuntimeWarning, match="16 bits spoil a gradient"):
        report = step.audit(x)
    assert before > 0.5 and amppass.compare(step, x)[0].relative_error < 0.05
    assert "Repaired" in str(report) and step.trace_count == 0 and model[0].weight.grad is None
