"""Tensor code of many kinds means in a step what it means in plain PyTorch."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    FP16,
    batch,
    both_ways,
    changes,
    eager,
    mlp,
    sgd,
    state_of,
    textbook,
    weights,
)
from torch import nn, optim

WRITES = {
    "slice": lambda t: t[1:3, ::2].mul_(2),
    "select": lambda t: t[2].add_(1),
    "transpose": lambda t: t.t()[1].zero_(),
    "permute": lambda t: t.view(2, 2, 4).permute(2, 0, 1)[1:].neg_(),
    "diagonal": lambda t: t.diagonal(1).fill_(7),
    "fill_diagonal": lambda t: t.fill_diagonal_(3),
    "split": lambda t: t.split([1, 3], 1)[1].exp_(),
    "unbind": lambda t: t.unbind(1)[2].sub_(t[0].clone()),
    "unfold": lambda t: t.unfold(1, 2, 2)[:, 1].mul_(3),
    "complex": lambda t: torch.view_as_complex(t.view(4, 2, 2)).mul_(1j),
    "bits": lambda t: t.view(torch.int32).bitwise_and_(0x7FFF0000),
    "out": lambda t: torch.add(t[0], t[1], out=t[2]),
    "out_tuple": lambda t: torch.max(t.clone(), 1, out=(t[0], torch.empty(0, dtype=torch.long))),
    "mask": lambda t: t.__setitem__(t > 0, 0.5),
    "index": lambda t: t.index_add_(0, torch.tensor([1, 1]), torch.ones(2, 4)),
    "other_dtype": lambda t: t.mul_(torch.arange(4, dtype=torch.float64)),
    "random": lambda t: t[1].normal_(),
    "bernoulli": lambda t: t.bernoulli_(0.5),
    "foreach": lambda t: torch._foreach_addcmul_([t[0], t[1]], [t[2], t[3]], [t[3], t[2]], [1, 2]),
    "shape_in_place": lambda t: t.detach().unsqueeze_(0).transpose_(1, 2)[0, 1].add_(1),
    "swap": lambda t: t.copy_(t.t().clone()),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_every_view(name):
    def scenario(wrap):
        owned = torch.randn(4, 4)

        @wrap
        def step(x):
            made = x * 2
            earlier = made.view(-1), owned.t()
            WRITES[name](made), WRITES[name](owned)
            return [view + 0 for view in earlier]

        return [step(torch.randn(4, 4)) for _ in range(2)], owned

    assert both_ways(scenario, tolerance=0).trace_count == 1


def positions(x):
    return (x[:, :3].abs() * 3).long().clamp(max=5)


class Apply(nn.Module):
    def __init__(self, module, call):
        super().__init__()
        self.module, self.call = module, call

    def forward(self, x):
        return self.call(self.module, x).flatten(1)[:, :4]


def packed(rnn, x):
    lengths = [2] * 8 + [1] * 8
    sequence = nn.utils.rnn.pack_padded_sequence(x.view(16, 2, 4), lengths, batch_first=True)
    return rnn(sequence)[1][0]


def as_image(module, x):
    return module(x.view(-1, 2, 2, 2))


MODELS = {
    "gru": lambda: Apply(
        nn.GRU(4, 4, 2, batch_first=True, bidirectional=True), lambda m, x: m(x.view(-1, 2, 4))[0]
    ),
    "lstm_cell": lambda: Apply(nn.LSTMCell(8, 4), lambda m, x: m(x)[0]),
    "encoder": lambda: Apply(
        nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True),
        lambda m, x: m(x.view(-1, 2, 4)),
    ),
    "attention_weights": lambda: Apply(
        nn.MultiheadAttention(4, 2, batch_first=True),
        lambda m, x: m(*[x.view(-1, 2, 4)] * 3, attn_mask=torch.tensor([[0, -1e9], [-1e9, -1e9]]))[
            0
        ],
    ),
    "grouped_query": lambda: Apply(
        nn.Linear(8, 48),
        lambda m, x: F.scaled_dot_product_attention(
            *m(x).view(-1, 4, 3, 4).split([2, 1, 1], 1), enable_gqa=True
        ),
    ),
    "instance_norm": lambda: Apply(
        nn.Sequential(
            nn.Conv2d(2, 2, 1, bias=False),
            nn.InstanceNorm2d(2, affine=True, track_running_stats=True),
        ),
        as_image,
    ),
    "cumulative_batch_norm": lambda: nn.Sequential(nn.BatchNorm1d(8, momentum=None), mlp()),
    "upsample": lambda: Apply(
        nn.Sequential(
            nn.Conv2d(2, 4, 1),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.GroupNorm(2, 4),
            nn.AdaptiveAvgPool2d(3),
        ),
        as_image,
    ),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 4)),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 4)),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 4)),
    "embedding_bag": lambda: Apply(nn.EmbeddingBag(6, 4), lambda m, x: m(positions(x))),
    "one_hot": lambda: Apply(nn.Linear(6, 4), lambda m, x: m(F.one_hot(positions(x), 6).float())),
    "fft": lambda: Apply(nn.Linear(8, 8), lambda m, x: torch.fft.rfft(m(x)).abs()),
    "einsum": lambda: Apply(nn.Linear(8, 8), lambda m, x: torch.einsum("bi,bj->bij", m(x), x)),
    "solve": lambda: Apply(
        nn.Linear(8, 4),
        lambda m, x: torch.linalg.solve(m.weight[:, :4] + 2 * torch.eye(4), m(x).T).T,
    ),
    "bilinear": lambda: Apply(nn.Bilinear(8, 8, 4), lambda m, x: m(x, x)),
    "prelu": lambda: nn.Sequential(nn.PReLU(), mlp()),
    "torch_compiled": lambda: torch.compile(mlp(), backend="eager"),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (FP16, 0.02)])
@pytest.mark.parametrize("name", MODELS)
def test_models(name, dtype, tolerance):
    def scenario(wrap):
        model, opt = sgd(MODELS[name]())
        start, step = weights(model), wrap(textbook(model, opt))
        losses = [step(*batch()) for _ in range(3)]
        return (
            losses,
            torch.cat([c.flatten() for c in changes(model, start)]),
            list(model.buffers()),
        )

    assert both_ways(scenario, tolerance, dtype=dtype, loss_scale=256.0).trace_count <= 2


@pytest.mark.parametrize("padding", [None, 1])
@pytest.mark.parametrize(
    "make", [optim.SparseAdam, optim.Adagrad, optim.SGD, functools.partial(optim.SGD, momentum=0.9)]
)
def test_sparse_gradients(make, padding):
    def scenario(wrap):
        table = nn.Embedding(12, 4, padding_idx=padding, sparse=True)
        opt = make(table.parameters(), lr=0.1)
        step = wrap(textbook(table, opt))
        losses = [step(torch.randint(12, (8,)), torch.randn(8, 4)) for _ in range(5)]
        return losses, table.weight.detach(), table.weight.grad

    assert both_ways(scenario, loss_scale=8.0).trace_count <= 3


def test_sparse_gradients_accumulate_across_calls():
    def scenario(wrap):
        table = nn.Embedding(12, 4, sparse=True)
        step = wrap(lambda ids: table(ids).square().sum().backward())
        for _ in range(4):
            step(torch.randint(12, (5,)))
        return table.weight.grad

    assert both_ways(scenario).trace_count == 2


def test_sharpness_aware_step_swaps_data():
    def scenario(wrap):
        model, opt = sgd(momentum=0.9)

        @wrap
        def step(x, y):
            F.mse_loss(model(x), y).backward()
            backup = [p.data for p in model.parameters()]
            for p in model.parameters():
                p.data = p.data + 0.05 * p.grad.sign()
            opt.zero_grad()
            F.mse_loss(model(x), y).backward()
            for p, old in zip(model.parameters(), backup, strict=True):
                p.data = old
            opt.step()
            opt.zero_grad()

        for _ in range(3):
            step(*batch())
        return state_of(model, opt)

    both_ways(scenario)


def test_assigned_data_and_grad():
    def scenario(wrap):
        model = mlp()
        old_storage = model[0].weight.data

        @wrap
        def step(x, y):
            grads = torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters()))
            for p, grad in zip(model.parameters(), grads, strict=True):
                p.grad = grad if p.grad is None else 0.5 * p.grad + grad
                p.data = p.data - 0.1 * p.grad

        for _ in range(3):
            step(*batch())
        return state_of(model), [p.grad for p in model.parameters()], old_storage

    both_ways(scenario)


def test_modes_and_freezing_inside_the_step():
    def scenario(wrap):
        model, opt = sgd(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), mlp()))
        update = textbook(model, opt)

        @wrap
        def step(x, y):
            model.train()
            model[0].requires_grad_(False)
            update(x, y)
            model[2].requires_grad_(True)
            return model.eval()(x).detach()

        seen = []
        for i in range(4):
            model.train(i % 2 == 0)[0].requires_grad_(i != 1)
            seen += [step(*batch()), model.training, [p.requires_grad for p in model.parameters()]]
        return seen, state_of(model)

    both_ways(scenario)


def test_inner_loop_with_second_derivatives():
    def scenario(wrap):
        model, opt = sgd()
        start = weights(model)

        def loss_fn(x, y):
            slow = dict(model.named_parameters())
            grads = torch.autograd.grad(
                F.mse_loss(model(x), y), list(slow.values()), create_graph=True
            )
            fast = {name: p - 0.5 * g for (name, p), g in zip(slow.items(), grads, strict=True)}
            return F.mse_loss(torch.func.functional_call(model, fast, (x.flip(0),)), y)

        wrap(textbook(model, opt, loss_fn))(*batch())
        return changes(model, start)

    both_ways(scenario)
    both_ways(scenario, 0.02, dtype=FP16, loss_scale=4096.0)
    both_ways(scenario, 0.06, dtype=BF16)


def test_module_hooks_and_retained_gradients():
    def scenario(wrap):
        model, opt = sgd()
        seen = {}
        model[0].register_forward_hook(lambda _, __, out: seen.update(out=out) or out.retain_grad())
        model[2].register_full_backward_hook(lambda _, __, grads: seen.update(grad=grads[0]))
        update = textbook(model, opt)
        step = wrap(lambda x, y: (update(x, y), seen["out"].grad))
        return [(step(*batch()), seen["grad"]) for _ in range(3)]

    both_ways(scenario, 0.01, dtype=FP16, loss_scale=1024.0)


def test_averaged_model():
    def scenario(wrap):
        model, opt = sgd()
        ema = optim.swa_utils.AveragedModel(
            model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.8)
        )
        swa, update = optim.swa_utils.AveragedModel(model), textbook(model, opt)
        step = wrap(
            lambda x, y: (update(x, y), ema.update_parameters(model), swa.update_parameters(model))
        )
        for _ in range(4):
            step(*batch())
        return state_of(ema, swa)

    assert both_ways(scenario).trace_count == 2


def test_own_generator_and_results_that_alias_inputs():
    def scenario(wrap):
        generator, weight = torch.Generator().manual_seed(3), torch.zeros(4)
        step = wrap(lambda: (weight.add_(torch.randn(4, generator=generator))[:2], weight.clone()))
        return [step() for _ in range(3)], generator.get_state()

    both_ways(scenario, tolerance=0)


def test_custom_op_that_mutates():
    @torch.library.custom_op("amppass_tests::add_into", mutates_args=("total",))
    def add_into(total: torch.Tensor, x: torch.Tensor) -> None:
        total.add_(x)

    def scenario(wrap):
        total = torch.zeros(3)
        step = wrap(lambda x: add_into(total, x * 2))
        step(torch.randn(3)), step(torch.randn(3))
        return total

    both_ways(scenario, tolerance=0)


def test_cudnn_batch_norm_is_recorded_as_the_pure_one():
    """The op never runs, so this needs no GPU."""

    def scenario(wrap):
        norm, opt = sgd(nn.BatchNorm2d(2))
        state = (norm.weight, norm.bias, norm.running_mean, norm.running_var, True, 0.1, 1e-5)
        traced = wrap(print) is not print
        apply = torch.cudnn_batch_norm if traced else torch.native_batch_norm
        step = wrap(textbook(lambda x: apply(x, *state)[0], opt))
        step(*torch.randn(2, 4, 2, 3, 3))
        return state_of(norm)

    both_ways(scenario)


def test_eager_steps_and_copies_work_between_calls():
    def scenario(wrap):
        model = mlp()
        opt = optim.AdamW(model.parameters(), fused=True)
        plain = textbook(model, opt)
        step = wrap(plain)
        for run in (step, plain, step, plain):
            run(*batch())
        return state_of(copy.deepcopy(model), opt)

    both_ways(scenario)


def test_per_sample_gradients_with_torch_func():
    def scenario(wrap):
        model = mlp()

        def loss(parameters, x, y):
            return F.mse_loss(torch.func.functional_call(model, parameters, (x,)), y)

        per_sample = torch.vmap(torch.func.grad(loss), (None, 0, 0))
        step = wrap(
            lambda x, y: per_sample({k: p.detach() for k, p in model.named_parameters()}, x, y)
        )
        return [step(*batch()) for _ in range(2)]

    both_ways(scenario, 0.01, dtype=FP16, loss_scale=64.0)


def test_code_that_follows_autocast_by_hand_leaves_the_cast_to_the_passes():
    def by_hand(x):
        return x.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else x

    @eager
    def step(x):
        with torch.autocast("cpu"):
            return by_hand(x)

    x = torch.randn(3)
    assert torch.equal(step(x), x)


def test_the_first_few_of_a_selection():
    def scenario(wrap):
        step = wrap(lambda x: x[x > 0][:3].sum())
        return [step(torch.tensor(x)) for x in ([1.0, -2, 3, 4, 5], [-1.0, 2, -3, -4, -5])]

    both_ways(scenario)


def test_tensors_of_one_kind_keep_their_own_shapes_and_versions():
    """A trace copies each from the first of its kind."""

    def scenario(wrap):
        @wrap
        def step(x):
            x = x.detach().requires_grad_()
            saved, written, reshaped = x.exp(), x.sin(), x.cos()
            written.mul_(2)
            reshaped.unsqueeze_(0)
            views = saved.t(), written.t()
            shapes = [tuple(each.shape) for each in (saved, written, reshaped, *views, x.tan())]
            return shapes, *torch.autograd.grad(sum(views).sum() + reshaped.sum(), x)

        return [step(torch.randn(rows, 3)) for rows in (2, 4, 5)]

    both_ways(scenario)
