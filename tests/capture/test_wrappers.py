"""Tensor subclasses that can be flattened, as weights, as state, and going in and out of a step."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    FP16,
    assert_same,
    batch,
    both_ways,
    eager,
    line_marked,
    mlp,
    nan_batch,
    sgd,
    textbook,
)
from torch import nn
from wrapper_classes import (
    Int8,
    Momentum,
    Pair,
    Rebinding,
    Shifted,
    adapted,
    contents,
    opened,
    wrap_weights,
)

import amppass


def frozen(kind):
    model = nn.Sequential(wrap_weights(adapted(), kind.of), nn.Linear(8, 4))
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)


def trained(kind):
    return sgd(wrap_weights(mlp(), kind.of))


def in_state(kind, replaces=False):
    model = mlp()
    return model, Momentum(model.parameters(), kind, replaces)


SETUPS = {
    "frozen": lambda: frozen(Int8),
    "frozen, nested": lambda: frozen(Shifted),
    "trained": lambda: trained(Int8),
    "trained, nested": lambda: trained(Shifted),
    "trained, rebinding": lambda: trained(Rebinding),
    "state": lambda: in_state(Int8),
    "state, nested": lambda: in_state(Shifted),
    "state, rebinding": lambda: in_state(Rebinding),
    "state, replaced": lambda: in_state(Shifted, replaces=True),
}
setups = pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)


@setups
def test_it_trains_as_in_plain_pytorch_while_sizes_change(setup):
    def scenario(wrap):
        model, optimizer = setup()
        step = wrap(textbook(model, optimizer))
        return [step(*batch(n)) for n in (16, 5, 6, 7)], contents(model, optimizer)

    step = both_ways(scenario)
    assert step.trace_count == 2 and "opaque" not in step.graph.code


@setups
def test_a_skipped_call_changes_no_inner_tensor_and_creates_none(setup):
    model, optimizer = setup()
    step = eager(textbook(model, optimizer), dtype=BF16)
    for _ in range(2):
        before = contents(model, optimizer)
        step(*nan_batch())
        assert_same(contents(model, optimizer), before)
        step(*batch())
        with pytest.raises(AssertionError):
            assert_same(contents(model, optimizer), before)


@pytest.mark.parametrize("name", ["frozen, nested", "trained", "state, nested"])
def test_a_resume_is_exact(name):
    def start():
        model, optimizer = SETUPS[name]()
        return model, optimizer, eager(textbook(model, optimizer), dtype=FP16)

    batches, first, file = [batch() for _ in range(4)], start(), io.BytesIO()
    for index, given in enumerate(batches):
        if index == 2:
            torch.save([each.state_dict() for each in first], file)
        first[2](*given)
    second, saved = start(), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    second[0].load_state_dict(saved[0])
    second[1].load_state_dict(saved[1])
    second[2].load_state_dict(saved[2])
    for given in batches[2:]:
        second[2](*given)
    assert_same(contents(*second[:2]), contents(*first[:2]))


def _replace(layer, weight):
    layer.weight = nn.Parameter(weight, requires_grad=False)


CHANGES = {
    "another weight": (lambda x: _replace(x, Int8.of(torch.randn(8, 8))), False),
    "other codes": (lambda x: setattr(x.weight, "codes", -x.weight.codes), False),
    "a write to the codes": (lambda x: x.weight.codes.neg_(), False),
    "one scale for all": (lambda x: setattr(x.weight, "scale", torch.rand(1, 1)), True),
    "other metadata": (lambda x: setattr(x.weight, "levels", x.weight.levels - 20), True),
    "another class": (lambda x: _replace(x, Shifted.of(torch.randn(8, 8))), True),
    "a plain weight": (lambda x: _replace(x, torch.randn(8, 8)), True),
}


@pytest.mark.parametrize(("change", "retraces"), CHANGES.values(), ids=CHANGES)
def test_a_change_between_calls_is_noticed(change, retraces):
    def scenario(wrap):
        model, optimizer = frozen(Int8)
        step, losses = wrap(textbook(model, optimizer)), []
        step(*batch())
        for _ in range(4):
            losses.append(step(*batch()))
            change(model[0][1].base)
        return losses, contents(model)

    assert both_ways(scenario).trace_count == 2 + retraces


def test_a_wrapper_goes_in_and_comes_out():
    def scenario(wrap):
        @wrap
        def step(x):
            made = Shifted.of(x * 2)
            return made, made, x.detach(), Int8(x.codes, x.scale * 2, 100)

        results = [step(Int8.of(torch.randn(n, 3))) for n in (4, 4, 5, 6)]
        assert all(each[0] is each[1] and each[3].levels == 100 for each in results)
        return opened(results)

    both_ways(scenario)


def test_a_stored_copy_stays_whole_through_a_skip():
    model, optimizer = sgd()
    model.copy, train = Int8.of(model[0].weight), textbook(model, optimizer)

    @eager
    def step(x, y):
        train(x, y)
        model.copy = Int8.of(model[0].weight * 2)

    before = opened(model.copy)
    step(*nan_batch())
    assert_same(opened(model.copy), before)
    step(*batch())
    assert_same(opened(model.copy), opened(Int8.of(model[0].weight * 2)))


def test_old_codes_are_not_put_under_new_metadata():
    model, optimizer = sgd()
    model.register_buffer("copy", Int8.of(model[0].weight))
    train = textbook(model, optimizer)

    @eager
    def step(x, y):
        train(x, y)
        model.copy = Int8.of(model.copy + model[0].weight, levels=7)

    before = model.copy.dense()
    step(*nan_batch())
    assert_same(model.copy.dense(), before)
    step(*batch())
    assert model.copy.levels == 7


def paired(**options):
    model = mlp()
    for layer in (model[0], model[2]):
        layer.weight, layer.bias = (nn.Parameter(Pair.of(p)) for p in layer.parameters())
    return sgd(model, **options)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_may_be_wrappers(set_to_none):
    def scenario(wrap):
        model, optimizer = paired(momentum=0.9)

        @wrap
        def step(x, y):
            optimizer.zero_grad(set_to_none)
            loss = F.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            return loss.detach()

        losses = [step(*batch()) for _ in range(3)]
        return opened([losses, [p.grad for p in model.parameters()]]), contents(model, optimizer)

    both_ways(scenario)


def test_each_part_of_a_gradient_is_checked():
    model, optimizer = paired()
    step, (x, y), before = eager(textbook(model, optimizer)), batch(), contents(model)
    for parts in ((x * torch.nan, x), (x, x * torch.nan)):
        step(Pair(*parts), y)
        assert_same(contents(model), before)


def test_a_gradient_of_several_parts_is_not_summed_over_a_window():
    with pytest.raises(amppass.CaptureError, match="A gradient is a Pair"):
        eager(textbook(*paired()), accumulation_steps=2)(*batch())


@pytest.mark.parametrize("name", ["frozen", "trained", "state"])
def test_a_window_equals_one_large_batch(name):
    torch.manual_seed(1)
    (x, y), want = batch(), SETUPS[name]()
    torch.manual_seed(1)
    _, got = batch(), SETUPS[name]()
    step = eager(textbook(*got), accumulation_steps=2)
    for _ in range(2):
        textbook(*want)(x, y)
        step(x[:8], y[:8])
        step(x[8:], y[8:])
    assert_same(contents(*got), contents(*want), 1e-5)


@pytest.mark.parametrize(
    "read",
    [
        lambda w: w.item(),
        lambda w: float(bool(w)),
        lambda w: w[0].tolist()[0],
        lambda w: F.scaled_dot_product_attention(*[w[None, None]] * 3).sum(),
        lambda w: copy.deepcopy(w).codes.sum(),
        lambda w: w.to("cpu").clone().data.scale,
    ],
)
def test_other_uses_of_a_wrapper(read):
    def scenario(wrap):
        held = Int8.of(torch.randn(1, 1))
        step = wrap(lambda x: x * read(held))
        first = step(torch.randn(3))
        held.scale.mul_(2)
        return first, step(torch.randn(3))

    both_ways(scenario)


def test_a_host_call_gets_a_wrapper_as_it_is_at_that_point():
    def scenario(wrap):
        held, seen = Int8.of(torch.randn(2, 3)), []

        @wrap
        def step(x):
            amppass.host(lambda w: seen.append(opened(w)))(held)
            held.add_(x)

        for _ in range(3):
            step(torch.randn(2, 3))
        return seen

    both_ways(scenario)


def test_the_report_and_the_audit_name_a_trained_wrapper():
    model, optimizer = trained(Int8)
    step = eager(textbook(model, optimizer), dtype=BF16)
    step(*batch())
    compared = amppass.compare(step, *batch())
    assert "model.0.weight" in str(compared) and "model.0" in str(step.explain())
    assert "model_0_weight_codes" in step.graph.code


class Sealed(torch.Tensor):
    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape)
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return cls(args[0].inner)
        return op(*(x.inner if isinstance(x, cls) else x for x in args), **kwargs or {})


class Unfinished(Int8):
    def __tensor_flatten__(self):
        raise NotImplementedError


@pytest.mark.parametrize("make", [Sealed, Unfinished.of])
def test_a_subclass_that_cannot_be_flattened_is_refused_by_name(make):
    model = mlp()
    model.mixing = make(torch.eye(4))

    def step(x):
        return model(x) @ model.mixing  # here

    kind = type(model.mixing).__name__
    with pytest.raises(amppass.CaptureError, match=f"model.mixing is a {kind}") as refusal:
        eager(step)(batch()[0])
    assert line_marked(step) in str(refusal.value) and "__tensor_flatten__" in str(refusal.value)


def test_the_data_of_a_wrapper_cannot_be_assigned():
    held = Int8.of(torch.randn(2, 3))
    with pytest.raises(amppass.CaptureError, match=r"copy_\(\)"):
        eager(lambda x: setattr(held, "data", Int8.of(x)))(torch.randn(2, 3))
