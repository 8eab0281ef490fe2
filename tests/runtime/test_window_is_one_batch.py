"""A window of `accumulation_steps` equals one large batch, or the step is refused."""

import gc

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, batch, both_ways, eager, line_marked, mlp, parameter, sgd, state_of
from torch import func, nn, optim, tensor

import amppass


def assert_equals_large_batch(build, windows=3):
    """`build` returns a step that takes a batch, and a function that gives its weights."""

    def train(calls):
        torch.manual_seed(0)
        step, result = build()
        run = eager(step, accumulation_steps=calls) if calls > 1 else step
        for _ in range(windows):
            for part in zip(*(x.chunk(calls) for x in batch()), strict=True):
                run(*(x.clone() for x in part))
        return result()

    assert_same(train(2), train(1), 1e-5)


def train_either(model, optimizer, x, y):
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    optimizer.step()


@pytest.mark.parametrize("calls", [2, 3])
@pytest.mark.parametrize("chosen_by", ["argument", "name"])
def test_two_models_cannot_share_a_window(chosen_by, calls):
    pairs = {"a": sgd(), "b": sgd()}
    (a, opt_a), (b, opt_b) = pairs.values()

    def by_name(name, x, y):
        train_either(*((a, opt_a) if name == "a" else (b, opt_b)), x, y)

    step = eager(by_name if chosen_by == "name" else train_either, accumulation_steps=calls)
    before = state_of(a, b)
    with pytest.raises(amppass.CaptureError, match="must train the same model"):
        for name in "aba":
            step(*([name] if chosen_by == "name" else pairs[name]), *batch())
    assert_same(state_of(a, b), before)


def test_two_models_may_take_turns_by_whole_windows():
    pairs, step = [sgd(), sgd()], eager(train_either, accumulation_steps=2)
    for model, optimizer in pairs * 2:
        twin, (x, y) = sgd(), batch()
        twin[0].load_state_dict(model.state_dict())
        step(model, optimizer, x[:8], y[:8]), step(model, optimizer, x[8:], y[8:])
        train_either(*twin, x, y)
        assert_same(state_of(model), state_of(twin[0]), 1e-5)


def test_a_head_that_is_thrown_away_takes_its_gradient_along():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))

    @eager(accumulation_steps=2)
    def step(x):
        model(x).sum().backward()
        model[0].weight.data -= model[0].weight.grad
        model.zero_grad()

    step(tensor([100.0]))
    model[0] = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model[0].weight), gc.collect()
    step(tensor([6.0]))
    assert model[0].weight.item() == -3


@pytest.mark.parametrize("style", ["parameters", "detached", "plain", "assigned", "autograd"])
def test_gradients_from_torch_func_are_summed(style):
    def build():
        model, optimizer = sgd(momentum=0.9)
        own = {name: p.detach().clone() for name, p in model.named_parameters()}

        def loss_of(weights, x, y):
            return F.mse_loss(func.functional_call(model, weights, x), y)

        def step(x, y):
            weights = own if style in ("plain", "assigned") else dict(model.named_parameters())
            if style in ("detached", "autograd"):
                weights = {name: p.detach() for name, p in weights.items()}
            if style == "autograd":
                leaves = [p.requires_grad_() for p in weights.values()]
                grads = torch.autograd.grad(loss_of(weights, x, y), leaves)
            else:
                grads = func.grad(loss_of)(weights, x, y).values()
            for (name, p), grad in zip(model.named_parameters(), grads, strict=True):
                if style == "plain":
                    own[name] -= 0.1 * grad
                elif style == "assigned":
                    own[name] = own[name] - 0.1 * grad
                else:
                    p.grad = grad.detach()
            optimizer.step()

        return step, lambda: (state_of(model), own)

    assert_equals_large_batch(build)


@pytest.mark.parametrize("style", ["per sample", "returned"])
def test_a_gradient_that_no_window_can_sum_is_refused(style):
    w = parameter(1, 2)

    def per_sample(x):
        grads = func.vmap(func.grad(lambda w, row: (w * row).sum()), (None, 0))(w.detach(), x)
        w.data -= grads.clamp(-1, 1).mean(0)

    def returned(x, weights):
        return weights - func.grad(lambda w: (w * x).sum())(weights)

    step = eager(per_sample if style == "per sample" else returned, accumulation_steps=2)
    with pytest.raises(amppass.CaptureError, match="not that of a parameter"):
        step(torch.ones(3, 2), *[torch.ones(2)] * (style == "returned"))
    assert w.tolist() == [1, 2]


def test_an_evaluation_may_return_a_gradient_of_its_input():
    model, (x, _) = mlp(), batch()
    forces = func.grad(lambda x: model(x).sum())
    assert_same(eager(lambda x: forces(x).detach(), accumulation_steps=2)(x), forces(x), 1e-5)


COUNTS = {
    "tensor": lambda y, given: (y > 0).sum(),
    "item": lambda y, given: (y > 0).sum().item(),
    "size": lambda y, given: y.shape[0],
    "len": lambda y, given: len(y),
    "number": lambda y, given: given,
    "given tensor": lambda y, given: given,
}


@pytest.mark.parametrize("kind", COUNTS)
@pytest.mark.parametrize("inverts", [False, True])
def test_a_gradient_that_is_divided_by_this_batch_s_count_is_refused(kind, inverts):
    model, optimizer = sgd()

    def step(x, y, given):
        F.mse_loss(model(x), y, reduction="sum").backward()
        count = COUNTS[kind](y, given)
        for p in model.parameters():
            p.grad.mul_(1 / count) if inverts else p.grad.div_(count)  # here
        optimizer.step()
        optimizer.zero_grad()

    compiled, before = eager(step, accumulation_steps=2), state_of(model)
    with pytest.raises(amppass.CaptureError, match="reads the batch") as refusal:
        for size in (5, 11):
            compiled(*batch(size), tensor(size) if kind == "given tensor" else size)
    assert line_marked(step) in str(refusal.value)
    assert_same(state_of(model), before)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_rate_that_is_passed_in_is_no_count(as_tensor):
    w = parameter(0)

    @eager(accumulation_steps=2)
    def step(x, rate):
        (w * x).sum().backward()
        w.data -= rate * w.grad
        w.grad = None

    for x, rate in [(2, 1.0), (4, 1.0), (2, 0.5), (2, 0.5), (8, 0.25), (8, 0.25)]:
        step(torch.full((1,), float(x)), tensor(rate) if as_tensor else rate)
    assert w.item() == -3 - 1 - 2


def test_an_update_that_reads_the_loss_gets_the_window_s():
    def build():
        model = mlp()

        def step(x, y):
            loss = F.mse_loss(model(x), y)
            grads = torch.autograd.grad(loss, list(model.parameters()))
            rate = 0.1 * loss.item() / sum(grad.square().sum() for grad in grads)
            for p, grad in zip(model.parameters(), grads, strict=True):
                p.data -= rate * grad

        return step, lambda: state_of(model)

    assert_equals_large_batch(build)


def test_a_flush_reads_the_mean_loss_and_each_call_returns_its_own():
    w = parameter(1)

    @eager(accumulation_steps=3)
    def step(x):
        loss = (w * x).sum()
        (grad,), doubled = torch.autograd.grad(loss, w), 2 * loss.detach()
        w.data -= doubled * grad
        return doubled

    assert [step(tensor(x)).item() for x in (1.0, 2.0, 6.0)] == [2, 4, 12]
    assert w.item() == 1 - 6 * 3
    w.data.fill_(1), step(tensor(1.0)), step(tensor(3.0)), step.flush()
    assert w.item() == 1 - 4 * 2


@pytest.mark.parametrize("attack", ["copy", "argument", "kept"])
@pytest.mark.parametrize("clears", [False, True])
def test_adversarial_training(attack, clears):
    def build():
        model, optimizer = sgd(momentum=0.9)
        kept = {size: torch.zeros(size, 8, requires_grad=True) for size in (8, 16)}

        def step(x, y):
            delta = kept[len(x)] if attack == "kept" else x if attack == "argument" else x.clone()
            clean = x if attack == "kept" else 0
            F.mse_loss(model(clean + delta.requires_grad_()), y).backward()
            delta.data += 0.1 * delta.grad.sign()
            if clears:
                optimizer.zero_grad()
            F.mse_loss(model(clean + delta), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            delta.data.zero_(), delta.grad.zero_()

        return step, lambda: state_of(model)

    assert_equals_large_batch(build)


def test_an_attack_on_a_weight_is_refused_in_a_window_and_accumulates_as_the_error_says():
    def build():
        model, optimizer = sgd()

        def step(x, y, updates=True):
            F.mse_loss(model(x), y).backward()
            weight, backup = model[0].weight, model[0].weight.data.clone()
            weight.data.add_(weight.grad / weight.grad.norm())
            F.mse_loss(model(x), y).backward()
            weight.data = backup
            if updates:
                optimizer.step()
                optimizer.zero_grad()

        return model, step

    def by_hand(wrap):
        model, step = build()
        step = wrap(step)
        for number in range(4):
            step(*batch(), number % 2 == 1)
        return state_of(model)

    with pytest.raises(amppass.CaptureError, match="leave accumulation_steps out"):
        eager(build()[1], accumulation_steps=2)(*batch())
    both_ways(by_hand)


@pytest.mark.parametrize("passes", [(0, 1), (0,), (1,)])
@pytest.mark.parametrize("clears", [False, True])
def test_two_backward_passes_and_a_head_that_the_last_call_does_not_use(passes, clears):
    trunk, head = parameter(0), parameter(0)
    optimizer = optim.SGD([trunk, head], lr=1)

    @eager(accumulation_steps=2)
    def step(uses_head):
        for number, weight in enumerate((2, 20)):
            (weight * (trunk + head if uses_head and number in passes else trunk)).sum().backward()
            if clears and not number:
                optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()

    step(True), step(False)
    counted = sum((0 if clears else 2, 20)[number] for number in passes)
    assert (trunk.item(), head.item()) == (-20 if clears else -22, -counted / 2)


@pytest.mark.parametrize("at_first", ["trunk", "another model"])
@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.parametrize("flushes", [False, True])
def test_a_new_optimizer_gets_the_gradients_that_the_old_one_did_not_use(at_first, clears, flushes):
    trunk, head = parameter(0), parameter(0)
    optimizer = optim.SGD([trunk if at_first == "trunk" else parameter(0)], lr=1)

    @eager(accumulation_steps=2 + flushes)
    def step(x):
        if clears and at_first == "trunk":
            (100 * (trunk + head)).sum().backward()
            trunk.grad = head.grad = None
        (x * (trunk + head)).sum().backward()
        optimizer.step()
        trunk.grad = head.grad = None

    step(tensor(2.0))
    optimizer = optim.SGD([trunk, head], lr=1)
    step(tensor(6.0)), step.flush()
    assert (trunk.item(), head.item()) == (-4, -4)
