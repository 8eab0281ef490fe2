"""An overflow of fp16 in the forward: the skip, the widening, and what is said of a skip."""

import copy
import io
import logging
import math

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
    changes,
    eager,
    line_marked,
    matmul_dtypes,
    mlp,
    nan_batch,
    nodes,
    sgd,
    state_of,
    textbook,
    weights,
)
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import amppass
from amppass import ir

SCALE = amppass.DynamicScale(256.0)


class Loud(nn.Module):
    """The output of `loud` is about 1e5, and the rest of the model never sees that."""

    def __init__(self, after=None):
        super().__init__()
        self.quiet, self.loud, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)
        self.after = after or (lambda h: F.layer_norm(h, (8,)))
        nn.init.normal_(self.loud.weight, std=10.0)

    def forward(self, x):
        h = self.loud(1e4 * self.quiet(x).tanh())  # here
        return self.head(self.after(h))


def trained(model, **options):
    options = {"dtype": FP16, "loss_scale": SCALE} | options
    return eager(textbook(*sgd(model)), **options)


def in_fp32(step):
    heavy = [node for name in ("addmm", "mm") for node in nodes(step.graph, name)]
    wide = (node for node in heavy if node.meta["val"].dtype == FP32)
    return {next(reversed(node.meta["nn_module_stack"])) for node in wide}


@backends
def test_the_layer_at_fault_is_widened_and_training_goes_on(backend, caplog):
    model, data = Loud(), batch()
    twin, start, step = copy.deepcopy(model), weights(model), trained(model, backend=backend)
    with caplog.at_level(logging.WARNING, "amppass.runtime"):
        step(*data)
    assert step.skipped and step.get_scale() == 256
    assert_same(weights(model), start)
    [line] = [message for message in caplog.messages if "overflows" in message]
    assert "model.loud" in line and line_marked(Loud.forward) in line and "\n" not in line

    step(*data), textbook(*sgd(twin))(*data)
    assert not step.skipped and in_fp32(step) == {"loud"} and step.trace_count == 1
    assert_same(changes(model, start), changes(twin, start), 0.02)
    report = str(step.explain())
    assert "a forward node in model.loud overflowed" in report and "1 of 2 calls" in report


@pytest.mark.parametrize("scale", [SCALE, 8.0, None])
def test_an_overflow_that_leaves_the_gradients_finite_skips_too(scale):
    model = Loud(after=lambda h: (h / 1e5).tanh())
    step, before = trained(model, loss_scale=scale), state_of(model)
    assert step(*batch()).isfinite() and step.skipped
    assert_same(state_of(model), before)
    assert step.state_dict()["widened"] == ["model.loud#1"]


def test_an_operand_can_be_what_overflows():
    model = mlp()
    step, (x, y) = trained(model), batch()
    nn.init.normal_(model[0].weight, std=1e-5)
    step(x * 1e5, y), step(x * 1e5, y)
    assert not step.skipped and in_fp32(step) == {"0"}


@pytest.mark.parametrize("recompute", [None, False, True])
def test_layers_behind_the_first_are_found_in_the_same_call(recompute):
    layers, (x, y) = nn.ModuleList(Loud() for _ in range(10)), batch()

    def loss(x, y):
        for layer in layers:
            out = layer(x) if recompute is None else checkpoint(layer, x, use_reentrant=recompute)
            x = out.repeat(1, 2) + x
        return F.mse_loss(out, y)

    step = eager(textbook(*sgd(layers, lr=0.0), loss), dtype=FP16, loss_scale=1.0)
    x.requires_grad_()
    step(x, y), step(x, y)
    assert not step.skipped and in_fp32(step) == {f"{index}.loud" for index in range(10)}


class HostReads(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("item", "tolist", "numpy", "__bool__", "__int__"):
            self.shapes.append(args[0].shape)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_spoiled_batch_widens_nothing_and_is_not_waited_for(poison):
    step, (x, y) = trained(mlp()), batch()
    spoiled = x.clone()
    spoiled[0, 0] = poison
    with HostReads() as reads:
        step(x, y)
        reads.shapes.clear()
        step(x, y), step(spoiled, y)
    # Only these reports are read, which a GPU has sent to the host some calls earlier.
    outputs, reports = step.graph.graph.output_node().args[0], step.graph.meta["reports"]
    findings, updates = (outputs[reports[n]].meta["val"].shape for n in ("findings", "spoiled"))
    assert reads.shapes == [findings, updates, findings]
    assert step.skipped and step.get_scale() == 128
    assert step.state_dict()["widened"] == []


def test_an_overflow_of_the_gradients_only_backs_off():
    step = trained(mlp(), loss_scale=amppass.DynamicScale(2.0**24))
    step(*batch())
    assert step.skipped and step.get_scale() == 2**23 and step.state_dict()["widened"] == []
    assert "the gradient of model.2." in str(step.explain())


def test_a_window_is_dropped_without_a_backoff_also_after_a_restart():
    model, (x, y) = mlp(), batch()
    first, second = (trained(model, accumulation_steps=2) for _ in range(2))
    before = state_of(model)
    first(x * 1e5, y)
    second.load_state_dict(first.state_dict())
    second(x, y)
    assert second.skipped and second.get_scale() == 256
    assert_same(state_of(model), before)
    second(x * 1e5, y), second(x, y)
    assert second.status.applied


def test_a_retry_runs_the_widened_graph():
    step = trained(Loud(), retries=1)
    step(*batch())
    assert not step.skipped and step.get_scale() == 256 and in_fp32(step) == {"loud"}


def test_what_was_learned_is_saved():
    first, second, file = trained(Loud()), trained(Loud()), io.BytesIO()
    first(*batch())
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    second(*batch())
    assert not second.skipped and in_fp32(second) == {"loud"}


class WrittenOutGELU(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.045 * x**3)))


@pytest.mark.parametrize(
    ("activation", "checks"),
    [
        *((fitting, 7) for fitting in (nn.Sigmoid(), nn.ReLU(), nn.GELU(), WrittenOutGELU())),
        *((growing, 8) for growing in (nn.Dropout(0.1), nn.LeakyReLU(2.0), nn.SELU(), nn.PReLU())),
    ],
)
def test_a_value_that_is_known_to_fit_is_not_watched(activation, checks):
    """Two layers have an input, a weight, a bias and a result each."""
    step = trained(nn.Sequential(nn.Linear(8, 16), activation, nn.Linear(16, 4)))
    step(*batch())
    assert len(nodes(step.graph, "overflow_check")) == checks


def test_nothing_is_watched_in_bf16():
    step = trained(Loud(), dtype=BF16, loss_scale=None)
    step(*batch())
    assert not step.skipped and not nodes(step.graph, "overflow_check")


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
def test_explain_names_what_was_first_to_be_not_finite(dtype):
    model, opt = sgd()

    def loss(x, y):
        masked = model(x).masked_fill(torch.eye(16, 4, dtype=torch.bool), -math.inf).softmax(-1)
        return (masked * (y + 9).log()).mean()  # here

    step, (x, y) = eager(textbook(model, opt, loss), dtype=dtype, loss_scale=None), batch()
    step(*nan_batch()), step(x, y)
    assert "call 1: the input x was not finite" in str(step.explain())
    step(x, y - 20), step(x, y)
    report = str(step.explain())
    assert "call 3: the forward node log was first" in report and line_marked(loss) in report
    model[2].bias.data[0] = math.nan
    step(x, y)
    assert "the input model.2.bias was not finite" in str(step.explain())


@pytest.mark.parametrize("after_a_nan_batch", [False, True])
def test_an_overflow_does_not_choose_the_branch(after_a_nan_batch):
    model, opt = sgd(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)))

    @eager(dtype=FP16, loss_scale=SCALE)
    def step(x, y):
        loss = F.mse_loss(model(x), y)
        if not loss.isfinite():
            return False
        opt.zero_grad(), loss.backward(), opt.step()
        return True

    x, y = batch()
    assert step(x, y) and not (after_a_nan_batch and step(*nan_batch()))
    assert step(x * 1e5, y) and not step.skipped and in_fp32(step) == {"0"}


def test_an_op_that_rejects_a_nan_does_not_get_one_from_an_overflow():
    model, (x, y) = Loud(), batch()

    def loss(x, y):
        return F.binary_cross_entropy(model(x).sigmoid(), y.sigmoid())

    want = loss(x, y).detach()
    step = eager(textbook(*sgd(model), loss), dtype=FP16, loss_scale=SCALE)
    assert_same(step(x, y), want, 0.01)
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        step(*nan_batch())


def test_the_turns_of_a_loop_are_widened_together():
    cell, head, (x, y) = nn.GRUCell(8, 8), nn.Linear(8, 4), batch()

    def loss(sequence, y):
        hidden = None
        for item in sequence:
            hidden = cell(item, hidden)
        return F.mse_loss(head(hidden), y)

    step, skipped = (
        eager(textbook(*sgd(nn.ModuleList([cell, head])), loss), dtype=FP16, loss_scale=1.0),
        [],
    )
    for spike in range(4):
        step(torch.stack([x * 1e5 if turn == spike else x for turn in range(4)]), y)
        skipped.append(bool(step.skipped))
    assert skipped == [True, False, False, False] and len(step.state_dict()["widened"]) == 1


def test_an_infinity_in_a_16_bit_batch_widens_nothing():
    model, (x, y) = mlp(), batch()
    step = eager(textbook(*sgd(model), lambda x, y: F.mse_loss(model(x.float()), y)), dtype=FP16)
    x[0, 0] = math.inf
    step(x.half(), y)
    assert step.skipped and step.state_dict()["widened"] == []


def test_an_evaluation_that_overflows_is_repaired_and_repeated(caplog):
    model, (x, _), calls = Loud(), batch(), torch.zeros(())

    def evaluate(x):
        calls.add_(1)
        return F.dropout(model(x), 0.5).detach()

    step = eager(evaluate, dtype=FP16)
    torch.manual_seed(1)
    want = evaluate(x)
    torch.manual_seed(1)
    with caplog.at_level(logging.WARNING, "amppass.runtime"):
        assert_same(step(x), want, 0.01)
    assert in_fp32(step) == {"loud"} and "model.loud overflows" in caplog.text
    assert calls == 2 and not step.skipped


def test_an_overflow_chooses_no_branch_in_an_evaluation():
    model, (x, _) = Loud(), batch()
    step = eager(lambda x: bool(model(x).isfinite().all()), dtype=FP16)
    assert step(x) and step.trace_count == 1


@pytest.mark.parametrize("window", [1, 2])
def test_an_overflow_in_what_a_training_step_only_returns(window):
    (model, optimizer), other, data = sgd(), Loud(), batch()
    twin = copy.deepcopy(model)
    train = textbook(model, optimizer)
    step = eager(
        lambda x, y: (train(x, y), other(x))[1],
        dtype=FP16,
        loss_scale=SCALE,
        accumulation_steps=window,
    )
    for _ in range(window):
        assert_same(step(*data), other(data[0]).detach(), 0.01)
    textbook(*sgd(twin))(*data)
    assert_same(weights(model), weights(twin), 1e-3)
    assert step.state_dict()["_growth_tracker"] == 1


def test_an_evaluation_that_cannot_be_repeated_does_not_overflow():
    model, (x, _), seen = Loud(), batch(), []

    @amppass.host
    def score(out):
        seen.append(out)
        return out.sum().item()

    step = eager(lambda x: 2 * torch.as_tensor(score(model(x).detach())), dtype=FP16)
    assert_same([step(x), step(x)], [2 * model(x).detach().sum()] * 2, 1e-5)
    assert len(seen) == 2


def test_what_a_step_only_returns_does_not_overflow_if_the_host_does_not_wait(monkeypatch):
    monkeypatch.setattr(ir.Program, "host_waits", lambda *_: False)
    other, data, train = Loud(), batch(), textbook(*sgd())
    step = eager(lambda x, y: (train(x, y), other(x))[1], dtype=FP16, loss_scale=SCALE)
    assert_same(step(*data), other(data[0]).detach(), 1e-5)
    assert FP16 in matmul_dtypes(step.graph) and not step.skipped
