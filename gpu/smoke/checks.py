"""The small items of the smoke run. Each compares a step with itself in plain PyTorch in fp32."""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import amppass
from amppass.passes.chunks import logits
from gpu import simulator

FP16, BF16 = torch.float16, torch.bfloat16
TOLERANCES = {FP16: 0.01, BF16: 0.03}
Step = Callable[..., Tensor]


def require(holds: Any, claim: str) -> None:
    print(f"{'ok' if holds else 'WRONG'}: {claim}")
    if not holds:
        sys.exit(1)


def compare(what: str, got: Sequence[Tensor], want: Sequence[Tensor], tolerance: float) -> None:
    errors = [(a - b).norm() / b.norm() for a, b in zip(got, want, strict=True)]
    error = torch.stack(errors).max().item()
    require(error <= tolerance, f"{what}: a relative error of {error:.2g}, of at most {tolerance}")


def training(model: nn.Module, loss_of: Step, optimizer: torch.optim.Optimizer) -> Step:
    def train_step(*batch: Tensor) -> Tensor:
        loss = loss_of(model, *batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train_step


class Twins:
    """Two copies of a model, one for amppass and one for plain PyTorch."""

    def __init__(self, model: nn.Module, loss_of: Step, lr: float = 1e-3, **options: Any) -> None:
        self.models, self._start = (model.cuda(), copy.deepcopy(model)), _flat(model)
        # With a smaller eps, the rounding of a gradient near zero would flip its whole update.
        optimizers = [torch.optim.AdamW(each.parameters(), lr, eps=0.01) for each in self.models]
        ours, self.plain = map(training, self.models, [loss_of] * 2, optimizers)
        self.step = amppass.compile(ours, dtype=FP16, loss_scale=256.0, **options)

    def train(self, batches: Sequence[Sequence[Tensor]]) -> None:
        losses = ([step(*batch) for batch in batches] for step in (self.step, self.plain))
        compare("the losses", *losses, TOLERANCES[FP16])
        changes = ([_flat(model) - self._start] for model in self.models)
        compare("the change of the weights", *changes, TOLERANCES[FP16])


def _flat(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def _squared_error(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(model(x), y)


def left_padding(quick: bool) -> None:
    """At 64 and 192 keys, cuDNN's backward has half a tile left over."""
    cases = []
    for length in (64, 192) if quick else (64, 100, 128, 192):
        places = torch.arange(length, device="cuda")
        is_token = places >= torch.tensor([0, 23], device="cuda").view(2, 1, 1, 1)
        qkv = [torch.randn(2, 2, length, 64, device="cuda", requires_grad=True) for _ in range(3)]
        cases.append((*qkv, is_token & (places <= places[:, None])))

    def attend() -> list[Tensor]:
        found = []
        for *qkv, mask in cases:
            out = F.scaled_dot_product_attention(*qkv, mask)
            found += [out.detach(), *torch.autograd.grad(out.sin().sum(), qkv)]
        return found

    with sdpa_kernel(SDPBackend.MATH):
        want = attend()
    for dtype, tolerance in TOLERANCES.items():
        step = amppass.compile(attend, dtype=dtype, loss_scale=None, audit=False)
        got = step()
        print(
            "kernels:", [k for k in ("cudnn", "flash", "efficient", "bmm") if k in step.graph.code]
        )
        require(not any(out[1, :, :23].any() for out in got[::4]), "padded rows are zeros")
        compare(f"results and gradients in {dtype}", got, want, tolerance)


def branch_before_embedding(quick: bool) -> None:
    """The branch that a trace has guessed would give the embedding an id out of range."""

    def loss_of(model: nn.Module, ids: Tensor) -> Tensor:
        if ids.max() >= 10:
            ids = ids.clamp(max=9)
        return model(ids).square().mean()

    twins = Twins(nn.Sequential(nn.Embedding(10, 16), nn.Linear(16, 16)), loss_of)
    twins.train([[torch.arange(32, device="cuda") % end] for end in (10, 10, 10, 30, 10, 30)])


def overflow_before_bce(quick: bool) -> None:
    """In fp16 the first layer gives inf, the norm makes that NaN, and the loss refuses NaN."""
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 1), nn.Sigmoid())
    x, y = torch.randn(32, 16, device="cuda"), torch.rand(32, 1, device="cuda")
    # It strikes the first call, which runs op by op, or the compiled graph.
    for harmless_calls in (0,) if quick else (0, 3):
        twins = Twins(copy.deepcopy(model), lambda m, x, y: F.binary_cross_entropy(m(x), y), lr=0.0)
        for call in range(harmless_calls + 8):
            loss = twins.step(x if call < harmless_calls else x * 1e5, y)
        require(not twins.step.skipped, "the overflow is repaired within eight calls")
        compare("the loss", [loss], [twins.plain(x * 1e5, y)], TOLERANCES[FP16])


def many_parameters(quick: bool) -> None:
    """Their update takes several of our own kernels, each with hundreds of pointers."""
    heights = [1 + index % 7 * 13 for index in range(40 if quick else 300)]
    model = nn.ParameterList(torch.randn(height, 24) / 5 for height in heights)
    twins = Twins(model, lambda m, x: F.linear(x, torch.cat(list(m))).square().mean())
    batches = torch.randn(3, 1, 32, 24, device="cuda")
    twins.train(batches)
    before = _flat(model)
    twins.step(batches[0, 0] * torch.nan)
    require(twins.step.skipped and _flat(model).equal(before), "a skipped call changes no bit")


def chunks(quick: bool, fp8: bool = False) -> None:
    """In bf16 on any card, and with a vocabulary that needs padding."""
    rows, vocabulary = (512, 1031) if simulator.is_running() else (4096, 50257)
    model = nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, vocabulary)).cuda()
    x = torch.randn(rows, 512, device="cuda", requires_grad=True)
    labels = torch.randint(vocabulary, (rows,), device="cuda")

    def gradients(x: Tensor) -> list[Tensor]:
        loss = F.cross_entropy(model(x), labels)
        return [loss.detach(), *torch.autograd.grad(loss, (x, model[0].weight, model[2].weight))]

    step = amppass.compile(gradients, dtype=BF16, fp8=fp8, audit=False)
    # A step that is hardly more than its loss could not afford the time of chunks.
    with mock.patch.multiple(logits, MIN_BYTES=0, MAX_SLOWDOWN=torch.inf):
        got, code = step(x), step.graph.code
    require("chunked_loss" in code, "the loss runs in chunks")
    require(("scaled_mm" in code) == fp8, f"fp8 is {'on' if fp8 else 'off'}")
    compare("the loss and gradients", got, gradients(x), 0.08 if fp8 else TOLERANCES[BF16])


def chunks_fp8(quick: bool) -> None:
    chunks(quick, fp8=True)


def reduce_overhead(quick: bool) -> None:
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
    twins, graph = Twins(model, _squared_error, mode="reduce-overhead"), torch.cuda.CUDAGraph
    batches = torch.randn(20, 2, 32, 64, device="cuda")
    twins.train(batches[:14])  # past the audit of call 10
    with (
        mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay,
        mock.patch.object(
            graph, "capture_end", autospec=True, side_effect=graph.capture_end
        ) as end,
    ):
        twins.train(batches[14:])
    counts = replay.call_count, end.call_count
    require(counts == (6, 0), "6 steady calls are {} replays and {} recordings".format(*counts))
