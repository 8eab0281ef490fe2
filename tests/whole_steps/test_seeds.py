"""Seeding the backward pass and accumulating at a parameter. Gradients are true at any scale."""

import pytest
import torch
import torch.nn.functional as F
from support import FP16, backends, eager, parameter
from torch import autograd, nn, tensor


@pytest.fixture(params=[None, 8.0, 1000.0])
def run(request):
    """Compiles a function and calls it once."""
    return lambda fn, *args: eager(fn, dtype=FP16, loss_scale=request.param)(*args)


def near(got, want):
    return got.tolist() == pytest.approx(want, rel=1e-6)


@backends
def test_the_seed_is_scaled_so_outputs_need_not_be_scalars(backend):
    w = parameter(1, 1)
    eager(lambda: (3 * w).backward(tensor([1.0, 2.0])), dtype=FP16, backend=backend)()
    assert w.grad.tolist() == [3, 6]


@pytest.mark.parametrize("first", [tensor([1.0]), None])
def test_several_outputs_each_with_its_seed(run, first):
    w = parameter(1)
    run(lambda: autograd.backward([2 * w, 3 * w], [first, tensor([10.0])]))
    assert near(w.grad, [32])


def test_a_leaf_can_be_the_root(run):
    w = parameter(1)
    run(lambda: w.backward())
    assert near(w.grad, [1])


ONE = torch.ones(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: (2 * w).backward(), "only for scalar outputs"),
        (lambda w: autograd.backward([2 * w, 3 * w], [ONE]), "1 seeds for 2 outputs"),
        (lambda w: autograd.backward([2 * w, 3 * w], [ONE] * 3), "3 seeds for 2 outputs"),
        (lambda w: autograd.grad([2 * w], w, [ONE] * 2), "2 seeds for 1 outputs"),
        (lambda w: autograd.backward([2 * w, w.detach()], [ONE] * 2), "element 1 of tensors"),
        (lambda w: autograd.backward([2 * w, 3 * w], [ONE, ONE[:1]]), r"grad_output\[1\]"),
        (
            lambda w: autograd.grad(2 * w, w, torch.ones(5, 3), is_grads_batched=True),
            r"grad_output\[0\]",
        ),
    ],
)
def test_wrong_seeds(run, call, message):
    w = parameter(1, 1)
    with pytest.raises(RuntimeError, match=message):
        run(call, w)
    assert w.grad is None


def test_batched_seeds(run):
    w, seeds = parameter(1, 1), torch.randn(5, 2)
    (grads,) = run(lambda: autograd.grad(3 * w, w, seeds, is_grads_batched=True))
    torch.testing.assert_close(grads, 3 * seeds)


@pytest.mark.parametrize("stored", [torch.float32, FP16])
def test_the_seed_is_scaled_in_fp32_and_then_narrowed(stored):
    w, x = nn.Parameter(torch.ones(1, 1, dtype=stored)), torch.full((64, 1), 0.25, dtype=stored)
    step = eager(lambda: (x @ w).mean().backward(), dtype=FP16, loss_scale=65536.0)
    step()
    assert not step.skipped and w.grad.item() == 0.25


def test_a_seed_takes_the_dtype_of_its_output(run):
    w = parameter(1)
    run(lambda: (3 * w).backward(tensor([2.0], dtype=torch.float64)))
    assert near(w.grad, [6]) and w.grad.dtype == torch.float32


def test_a_second_backward_adds(run):
    w = parameter(1)
    run(lambda: [(1 * w).backward() for _ in range(2)])
    assert near(w.grad, [2])


def test_uses_are_summed_before_the_hook_runs(run):
    w, seen = parameter(1), []
    w.register_hook(lambda grad: seen.append(grad))
    run(lambda: (2 * w + 3 * w).backward())
    assert near(torch.cat(seen), [5])


@backends
def test_hooks_then_accumulation_then_post_hooks(backend):
    w, seen = parameter(1), []
    w.grad = tensor([10.0])
    w.register_hook(lambda grad: 2 * grad)
    w.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    eager(lambda: (3 * w).backward(), dtype=FP16, backend=backend)()
    assert torch.cat(seen).tolist() == [16]


def test_gradients_add_up_across_calls():
    w = parameter(1)
    step = eager(lambda x: (x * w).backward(), dtype=FP16)
    step(tensor([3.0])), step(tensor([4.0]))
    assert w.grad.item() == 7


def test_zeroing_is_a_fill(run):
    w = parameter(1)
    w.grad, opt = tensor([torch.inf]), torch.optim.SGD([w])
    run(lambda: (opt.zero_grad(set_to_none=False), (3 * w).backward()))
    assert near(w.grad, [3])


def test_autograd_grad_leaves_grad_alone(run):
    w = parameter(1)
    w.grad = tensor([10.0])
    assert near(run(lambda: autograd.grad(3 * w, w))[0], [3]) and w.grad.item() == 10


def test_retain_grad_keeps_a_true_gradient(run):
    w = parameter(1)

    def step():
        h = 3 * w
        h.retain_grad()
        (2 * h).backward()
        return h.grad

    assert near(run(step), [2])


@pytest.mark.parametrize("separately", [False, True])
def test_sparse_and_dense_gradients_add(run, separately):
    table = nn.Parameter(torch.ones(3, 1))

    def step():
        losses = F.embedding(tensor([0, 0, 2]), table, sparse=True).sum(), 10 * table.sum()
        for loss in losses if separately else [sum(losses)]:
            loss.backward()

    run(step)
    assert near(table.grad.flatten(), [12, 10, 11])
