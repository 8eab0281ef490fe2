"""`amppass.compare`: its figures, and that it leaves everything as it was."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import (
    BF16,
    FP16,
    assert_same,
    batch,
    eager,
    mlp,
    nan_batch,
    sgd,
    state_of,
    textbook,
)
from torch import nn

import amppass


def by_name(rows):
    return {row.parameter: row for row in rows}


def plain_norms(model, loss):
    grads = torch.autograd.grad(loss, list(model.parameters()))
    names = (f"model.{name}" for name, _ in model.named_parameters())
    return {name: grad.to_dense().norm().item() for name, grad in zip(names, grads, strict=True)}


def norms(rows):
    return {row.parameter: pytest.approx(row.norm, rel=1e-5) for row in rows}


def weighted_sum(**options):
    """The gradient of the weight is the outer product of `factors` and `x`."""
    model = nn.Linear(1, 4, bias=False)

    def train_step(x, factors):
        (model(x) * factors).sum().backward()

    return eager(train_step, dtype=FP16, **options)


def test_underflow_and_error_at_the_current_scale():
    # The least fp16 number is 2^-24. The element that is zero in fp32 is not lost.
    step, x = weighted_sum(loss_scale=1.0), torch.ones(1, 1)
    factors = torch.tensor([4 * 2.0**-24, 2.0**-26, 2.0**-26, 0.0])
    (row,) = amppass.compare(step, x, factors)
    assert (row.parameter, row.underflow) == ("model.weight", 2 / 3)
    assert row.relative_error == pytest.approx(math.sqrt(2 / 258))
    assert row.norm == pytest.approx(math.sqrt(258) * 2.0**-26)
    with step.override_scale(4.0):
        assert amppass.compare(step, x, factors=factors)[0][1:3] == (0, 0)


def test_the_error_is_that_of_plain_bf16():
    model, opt = sgd(nn.Linear(8, 4, bias=False))
    x, y = batch()
    step = eager(textbook(model, opt, lambda x, y: (model(x) * y).sum()), dtype=BF16)
    exact, rounded = y.T @ x, (y.bfloat16().float().T @ x.bfloat16().float()).bfloat16()
    (row,) = amppass.compare(step, x, y)
    assert row.relative_error == pytest.approx(((rounded - exact).norm() / exact.norm()).item())


def test_the_worst_come_first_and_print_as_a_table():
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in ("a", "<b>", "c")})
    factors = {"a": 1.0, "<b>": 1e-9, "c": 1e5}

    def train_step(x):
        sum(factor * model[name](x).sum() for name, factor in factors.items()).backward()

    rows = amppass.compare(eager(train_step, dtype=FP16, loss_scale=1.0), torch.ones(1, 1))
    assert [row[:3] for row in rows] == [
        ("model.c.weight", math.inf, 0),
        ("model.<b>.weight", 1, 1),
        ("model.a.weight", 0, 0),
    ]
    assert str(rows[:2]).splitlines() == [
        "Gradients in float16 with a loss scale of 1, against float32",
        "  parameter         relative error  underflow     norm",
        "  model.c.weight               inf       0.0%  1.0e+05",
        "  model.<b>.weight         1.0e+00     100.0%  1.0e-09",
    ]
    assert "model.&lt;b&gt;.weight" in rows._repr_html_()


def test_a_batch_that_is_nan_in_fp32_too():
    rows = amppass.compare(eager(textbook(*sgd()), dtype=BF16), *nan_batch())
    assert len(rows) == 4 and all(math.isnan(row.relative_error) for row in rows)


@pytest.mark.parametrize(("stored", "steps"), [(torch.float32, 1), (BF16, 2)])
def test_a_run_with_comparisons_is_the_run_without(stored, steps):
    def run(compares):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Dropout()).to(stored)
        opt, log, seen = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), [], []
        inner = textbook(model, opt)

        def train_step(x, y):
            log.append(inner(x, y))

        scale = amppass.DynamicScale(64.0, growth_interval=1)
        step = eager(train_step, dtype=FP16, loss_scale=scale, accumulation_steps=steps)
        for call in range(4):
            if compares and call != 2:
                graph = step.graph if call else None
                rows = amppass.compare(step, *[torch.eye(9 + call, n).to(stored) for n in (8, 4)])
                assert len(rows) == 4 and (not call or step.graph is graph)
            grads = copy.deepcopy([p.grad for p in model.parameters()])
            seen += [state_of(model, opt, step), grads, step.trace_count, step.skipped, len(log)]
            step(*(x.to(stored) for x in batch()))
            seen += [step.graph.code]
        return seen, log, torch.get_rng_state()

    assert_same(run(compares=True), run(compares=False))


def test_both_runs_make_the_draws_of_the_next_call():
    model, opt = sgd(nn.Sequential(mlp(), nn.Dropout()))

    def loss_fn(x, y):
        torch.rand(5)
        return F.mse_loss(model(x), y)

    data = batch()
    rows = amppass.compare(eager(textbook(model, opt, loss_fn), dtype=FP16), *data)
    assert norms(rows) == plain_norms(model, loss_fn(*data))
    assert 0 < rows[0].relative_error < 2e-3


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention(dropout):
    model, opt = sgd(nn.Linear(8, 24, bias=False))

    def loss_fn(x, y):
        qkv = model(x).view(1, 1, 16, 24).chunk(3, -1)
        return F.scaled_dot_product_attention(*qkv, dropout_p=dropout).square().mean()

    data = batch()
    rows = amppass.compare(eager(textbook(model, opt, loss_fn), dtype=FP16), *data)
    assert norms(rows) == plain_norms(model, loss_fn(*data))
    assert 0 < rows[0].relative_error < 5e-3


def test_a_16_bit_model_is_compared_with_its_masters():
    model, opt = sgd(mlp().bfloat16())
    data = [x.bfloat16() for x in batch()]
    step = eager(textbook(model, opt), dtype=BF16)
    step(*data)
    wide, saved = mlp(), step.state_dict()
    wide.load_state_dict({k.removeprefix("model."): v for k, v in saved["masters"].items()})
    want = plain_norms(wide, F.mse_loss(wide(data[0].float()), data[1].float()))
    assert norms(amppass.compare(step, *data)) == want
    resumed = eager(textbook(*sgd(copy.deepcopy(model))), dtype=BF16)
    resumed.load_state_dict(saved)
    assert norms(amppass.compare(resumed, *data)) == want


def test_each_precision_takes_its_own_branch():
    model = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3))
    nn.init.ones_(model[0].weight)

    def train_step(x):
        gate = model[0](x)  # 1.001 is 1 in bf16
        model[1 if gate > 1 else 2](x).sum().backward()

    step = eager(train_step, dtype=BF16)
    rows = by_name(amppass.compare(step, torch.tensor([[1.001]])))
    assert rows["model.1.weight"].relative_error == 1
    assert rows["model.2.weight"].relative_error == math.inf
    assert list(by_name(amppass.compare(step, torch.tensor([[0.5]])))) == ["model.2.weight"]


def test_a_layer_that_the_step_has_widened_stays_wide():
    step, x = weighted_sum(loss_scale=1.0), torch.tensor([[1e5]])
    assert amppass.compare(step, x, torch.ones(4))[0].relative_error == math.inf
    assert not step.trace_count
    step(x, torch.ones(4))
    assert amppass.compare(step, x, torch.ones(4))[0].relative_error == 0


def test_a_sparse_gradient():
    model, opt = sgd(nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.Linear(8, 4)))
    x, y = torch.tensor([1, 5, 7]), torch.randn(3, 4)
    rows = amppass.compare(eager(textbook(model, opt), dtype=BF16, accumulation_steps=2), x, y)
    assert norms(rows) == plain_norms(model, F.mse_loss(model(x), y))


def test_nothing_is_sent(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, opt = sgd()

        def loss_fn(x, y):
            gathered, total = torch.empty_like(y), x.clone()
            dist.all_gather([gathered], y)
            dist.all_reduce(total)
            return F.mse_loss(model(total), gathered)

        def exchanges(action):
            with torch.profiler.profile() as profile:
                action()
            return [event for event in profile.events() if event.name.startswith("gloo:")]

        step = eager(textbook(model, opt, loss_fn), dtype=BF16, process_group=dist.group.WORLD)
        (x, y), rows = batch(), []
        assert not exchanges(lambda: rows.extend(amppass.compare(step, x, y)))
        assert norms(rows) == plain_norms(model, F.mse_loss(model(x), y))
        assert exchanges(lambda: step(x, y))
    finally:
        dist.destroy_process_group()


def test_what_cannot_be_compared():
    model, opt = sgd()
    with pytest.raises(TypeError, match=r"a step that amppass\.compile has returned"):
        amppass.compare(textbook(model, opt), *batch())
    with pytest.raises(amppass.AmpError, match="no gradient of a parameter"):
        amppass.compare(eager(lambda x: model(x)), batch()[0])
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'y'"):
        amppass.compare(eager(textbook(model, opt)), batch()[0])
