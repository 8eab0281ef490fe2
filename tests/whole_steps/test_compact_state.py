"""`compact_state` and the short masters, against plain PyTorch in fp32."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, FP32, assert_same, backends, changes, eager, peak_bytes, weights
from torch import nn, optim

import amppass
from amppass import ir
from amppass.ir.compact_tensor import tensors_behind
from amppass.lowering.cpu import update_drivers

compact = partial(eager, compact_state=True)


class Own(optim.Optimizer):
    """Its keys say nothing, and it assigns its momentum."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if not (state := self.state[p]):
                state.update(a=torch.zeros_like(p), b=torch.zeros_like(p), c=torch.zeros_like(p))
                state.update(d=p.clone())
            state["a"] = 0.9 * state["a"] + 0.1 * p.grad
            state["b"].lerp_(p.grad**2, 0.01)
            state["c"].add_(p.grad)
            p.sub_(1e-3 * state["a"] / (state["b"] + 1e-12).sqrt())
            state["d"].mul_(0.9).add_(p, alpha=0.1)


def training(wrap, make=optim.AdamW, stored=FP32, dtype=None):
    """No size is a multiple of the group, and the convolution is in channels-last."""
    torch.manual_seed(0)
    first = nn.Conv2d(15, 33, 3, bias=False).to(memory_format=torch.channels_last)
    model = nn.Sequential(first, nn.Flatten(), nn.Linear(33, 301), nn.Tanh(), nn.Linear(301, 3))
    opt = make(model.to(stored).to(dtype or stored).parameters())

    @wrap
    def step(x, y):
        opt.zero_grad()
        F.mse_loss(model(x.to(dtype or stored)).float(), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        opt.step()

    return step, model, opt


def data(call):
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(call))
    return draw(8, 15, 3, 3).bfloat16(), draw(8, 3)


def train(step, calls):
    for call in calls:
        step(*data(call))


def forms(opt, parameter):
    parts = {key: tensors_behind(value)[0] for key, value in opt.state[parameter].items()}
    return {key: part.dtype for key, part in parts.items() if part.ndim}


def everything(step, model, opt):
    held = [x for each in opt.state.values() for v in each.values() for x in tensors_behind(v)]
    return copy.deepcopy([weights(model), held, step.state_dict()["masters"]])


SIGNED, UNSIGNED = torch.int8, torch.uint8
OPTIMIZERS = {
    "AdamW": (optim.AdamW, [SIGNED, UNSIGNED]),
    "decayed": (partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01), [SIGNED]),
    "Adamax": (optim.Adamax, [SIGNED, UNSIGNED]),
    "centered": (partial(optim.RMSprop, lr=1e-3, eps=1e-3, centered=True), [FP32, FP32]),
    "own": (Own, [SIGNED, UNSIGNED, FP32, FP32]),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_graph_chooses_each_code_and_training_follows_fp32(name):
    make, expected = OPTIMIZERS[name]
    runs = [training(wrap, make) for wrap in (compact, lambda step: step)]
    start, draws = weights(runs[0][1]), torch.get_rng_state()
    for step, _, _ in runs:
        train(step, range(12))
    (step, model, opt), (_, plain, _) = runs
    assert list(forms(opt, model[0].weight).values()) == expected
    assert set(forms(opt, model[4].weight).values()) == {FP32}, "it is small"
    assert_same(changes(model, start), changes(plain, start), 0.03)
    assert step.trace_count == 2 and torch.equal(torch.get_rng_state(), draws)


def test_state_whose_root_is_taken_behind_a_clamp_keeps_its_sign():
    weight = nn.Parameter(torch.zeros(8192))
    opt = optim.SGD([weight], momentum=0.5)

    @compact
    def step():
        weight.sum().neg().backward()
        opt.step()
        opt.zero_grad()
        return opt.state[weight]["momentum_buffer"].clamp(min=0).sqrt().sum()

    step(), step()
    assert opt.state[weight]["momentum_buffer"].tolist() == [-1.5] * 8192


def test_the_report_gives_each_reason():
    step, *_ = training(compact, Own)
    train(step, range(2))
    rows = [" ".join(line.split()) for line in str(step.explain()).splitlines()]
    for start, end in [
        ("a of 2 parameters 8 bits with a sign 16.2 kB", "it may be negative"),
        ("b of 2 parameters 8 bits without a sign", "its root is taken"),
        ("c of 2 parameters float32 57.6 kB", "so its rounding errors would add up"),
        ("d of 2 parameters float32", "it is a copy or an average of weights"),
        ("a of 3 parameters float32", "it is small"),
    ]:
        assert any(row.startswith(start) and row.endswith(end) for row in rows), start


@backends
@pytest.mark.slow
def test_16_bit_weights_follow_fp32_and_a_skipped_call_changes_no_bit(backend, monkeypatch):
    monkeypatch.setattr(update_drivers, "SLICE", 64)
    step, _, opt = run = training(compact(backend=backend), stored=BF16)
    plain_step, plain, plain_opt = training(lambda step: step, stored=BF16, dtype=FP32)
    start = weights(plain)
    train(step, range(8)), train(plain_step, range(8))
    masters = step.state_dict()["masters"]
    moved = [masters[f"model.{n}"] - x for (n, _), x in zip(plain.named_parameters(), start)]  # noqa: B905
    assert_same(moved, changes(plain, start), 0.03)
    assert_same(opt.state_dict()["state"], plain_opt.state_dict()["state"], 0.03)
    before, seed = everything(*run), step.state_dict()["rounding_seed"]
    step(data(0)[0], data(0)[1] * torch.inf)
    assert step.skipped and step.state_dict()["rounding_seed"] == seed
    assert_same(everything(*run), before)


@pytest.mark.parametrize("stored", [BF16, FP16])
def test_updates_far_below_the_8_bits_of_a_master_add_up(stored):
    weight = nn.Parameter(torch.linspace(1, 1.9, 8192).to(stored))
    start, rate = weight.detach().float(), torch.finfo(stored).eps / 2560
    opt = optim.SGD([weight], rate)
    step = compact(lambda: (weight.sum().backward(), opt.step(), opt.zero_grad()))
    for _ in range(200):
        step()
    moved = start - next(iter(step.state_dict()["masters"].values()))
    assert moved.mean().item() == pytest.approx(200 * rate, rel=0.05)


def test_a_slow_average_of_squares_moves_as_in_fp32():
    """Each step changes it by a twentieth of a code."""
    weight, target = nn.Parameter(torch.zeros(8192)), torch.rand(8192) + 0.5
    opt = optim.RMSprop([weight], alpha=0.999)
    step = compact(lambda g: ((weight * g).sum().backward(), opt.step(), opt.zero_grad()))
    step(torch.full((8192,), 1000**0.5))
    for _ in range(300):
        step(target)
    want = 0.999**300 + (1 - 0.999**300) * target**2
    assert_same(opt.state[weight]["square_avg"].clone(), want, 0.08)
    assert (opt.state[weight]["square_avg"] - want).mean().abs() < 0.01


def test_state_that_8_bits_harm_is_widened_by_an_audit():
    weight = nn.Parameter(torch.zeros(256, 32))
    opt, sizes = optim.Adam([weight], eps=1e-12), torch.full((32,), 1e-5)
    sizes[0] = 1  # so the first moment of all other columns is lost
    step = compact(lambda g: ((weight * g).sum().backward(), opt.step(), opt.zero_grad()))
    step(torch.randn(256, 32) * sizes)
    with pytest.warns(RuntimeWarning, match="stays in float32.*exp_avg, .*exp_avg_sq"):
        step(torch.randn(256, 32) * sizes)
    assert {type(each) for each in opt.state[weight].values()} == {torch.Tensor}
    resumed = compact(step.__wrapped__)
    resumed.load_state_dict(step.state_dict())
    resumed(sizes.expand(256, 32))
    assert set(forms(opt, weight).values()) == {FP32}
    assert "8 bits spoil the update" in str(resumed.explain())


def through_a_file(*parts):
    torch.save([part.state_dict() for part in parts], file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("stored", [FP32, BF16])
def test_a_resume_is_exact(stored):
    whole, resumed = (training(compact(dtype=BF16), stored=stored) for _ in range(2))
    train(whole[0], range(4))
    for part, saved in zip(resumed, through_a_file(*whole), strict=True):
        part.load_state_dict(saved)
    train(whole[0], range(4, 12)), train(resumed[0], range(4, 12))
    assert_same(everything(*resumed)[:2], everything(*whole)[:2])
    assert resumed[0].trace_count == 1


def test_checkpoints_and_plain_steps_pass_both_ways():
    ours, plain, oracle = (training(wrap) for wrap in (compact, *[lambda step: step] * 2))
    start = weights(oracle[1])
    for calls, (giver, taker) in zip([(0, 1), (2, 3)], [(ours, plain), (plain, ours)], strict=True):
        train(giver[0], calls)
        for part, saved in zip(taker[1:], through_a_file(*giver[1:]), strict=True):
            part.load_state_dict(saved)
    assert {type(x) for x in plain[2].state[plain[1][0].weight].values()} == {torch.Tensor}
    train(ours[0], [4]), train(ours[0].__wrapped__, [5]), train(ours[0], [6])
    train(oracle[0], range(7))
    assert_same(changes(ours[1], start), changes(oracle[1], start), 0.03)
    assert type(ours[2].state[ours[1][0].weight]["exp_avg"]) is ir.CompactTensor
    assert ours[0].trace_count == 2


def test_a_large_bf16_weight_trains_as_in_fp32_with_16_more_bits():
    step, model, _ = training(eager, stored=BF16)
    plain_step, plain, _ = training(lambda step: step, stored=BF16, dtype=FP32)
    train(step, range(4)), train(plain_step, range(4))
    masters = step.state_dict()["masters"]
    assert_same(masters["model.2.weight"], plain[2].weight.detach(), 1e-6)
    kept = [x.dtype for x in step.graph.inputs_for(*data(0)) if x.shape == model[2].weight.shape]
    assert sorted(map(str, kept)) == ["torch.bfloat16", *["torch.float32"] * 2, "torch.int16"]


@pytest.mark.slow
def test_a_whole_run_takes_under_half_of_the_memory_of_fp32():
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(24))).bfloat16()
    opt, x = optim.AdamW(model.parameters(), fused=True), torch.randn(2, 512).bfloat16()

    @amppass.compile(dtype=BF16, compact_state=True, audit=3)
    def step():
        opt.zero_grad()
        model(x).sum().backward()
        opt.step()

    added = peak_bytes(lambda: [step() for _ in range(3)])
    assert 2 + added / (24 * 512 * 512) < 0.5 * 16
