"""The contenders: amppass on the plain step, and the stock recipes as an expert writes them."""

import copy
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from workloads import Workload

import amppass
from amppass.lowering.repeats import cuts
from amppass.passes.chunks import logits

Step = Callable[..., Tensor]
WHOLE_STEP, EACH_LAYER = "compile step", "compile layers"
_OPTIONS: dict[str, dict[str, Any]] = {
    "compact": {"compact_state": True},
    "auto": {"memory_budget": "auto"},
    "reduce-overhead": {"mode": "reduce-overhead"},
    "unchecked": {"skip_nonfinite": False},
    "audited": {"audit": 1},
    "half": {"memory_budget": 0.5},
    "fp8": {"fp8": True},
    "float32": {"dtype": torch.float32},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16, "loss_scale": 256.0},
    "float16 unchecked": {"dtype": torch.float16, "loss_scale": 256.0, "skip_nonfinite": False},
}
# By flag: what costs something, and the contenders with and without it.
COSTS = {
    "check": ("the check and the gate", ("amppass", "amppass, unchecked")),
    "audit": ("an audit in every call", ("amppass, audited", "amppass")),
    "pieces": ("calls of pieces over one graph", ("amppass", "amppass, one graph")),
    "emulation": ("bfloat16 over float32", ("amppass, bfloat16", "amppass, float32")),
    "watch": (
        "the overflow watch, the check and the gate",
        ("amppass, float16", "amppass, float16 unchecked"),
    ),
}


def _checkpoint_each_block(model: Any) -> None:
    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _convert_with_torchao(model: Any) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(model.model, config=Float8LinearConfig.from_recipe_name("rowwise"))


def _keep_logits_whole(model: Any) -> None:
    """In this contender's process."""
    logits.MIN_BYTES = 2**63


def _keep_graph_whole(model: Any) -> None:
    """In this contender's process."""
    cuts.MIN_SAVED = 2**63


_EDITS = {
    "one graph": _keep_graph_whole,
    "checkpointed": _checkpoint_each_block,
    "bf16 weights": lambda model: model.bfloat16(),
    "torchao": _convert_with_torchao,
    "whole logits": _keep_logits_whole,
}


IN_8_BITS = {"bitsandbytes": "bitsandbytes.optim", "torchao AdamW": "torchao.optim"}


def swap_optimizer(workload: Workload, library: str) -> None:
    """If it is one of `IN_8_BITS`, its AdamW takes the place of torch's."""
    if library in IN_8_BITS:
        kind = importlib.import_module(IN_8_BITS[library]).AdamW8bit
        rate = workload.optimizer.keywords["lr"]  # type: ignore[attr-defined]
        workload.optimizer = lambda parameters, **_: kind(parameters, rate)


def peers(device: torch.device, dtype: torch.dtype) -> list[str]:
    names = ["eager fp32", *["eager autocast"] * (dtype != torch.float32), "compile model"]
    graphed = ["compile model, reduce-overhead", "compile step, reduce-overhead"]
    return [*names, WHOLE_STEP, *graphed * (device.type == "cuda")]


def ours(device: torch.device) -> list[str]:
    return ["amppass", *["amppass, reduce-overhead"] * (device.type == "cuda")]


def make_step(workload: Workload, contender: str, dtype: torch.dtype, **options: Any) -> Step:
    """The workload's model becomes this contender's own."""
    recipe, *flags = contender.split(", ")
    for flag in filter(_EDITS.__contains__, flags):
        _EDITS[flag](workload.model)
    for flag in flags:
        swap_optimizer(workload, flag)
    modes = [flag for flag in flags if flag not in _EDITS | IN_8_BITS]
    if recipe == "amppass":
        chosen = {key: value for mode in modes for key, value in _OPTIONS[mode].items()}
        return amppass.compile(plain_step(workload), **{"dtype": dtype} | chosen | options)
    dtype = torch.float32 if recipe == "eager fp32" else dtype
    return stock_step(workload, recipe, "".join(modes), dtype)


def averager(workload: Workload) -> Callable[[], None]:
    if not workload.has_ema:
        return lambda: None
    weights = list(workload.model.parameters())
    averages = list(copy.deepcopy(workload.model).requires_grad_(False).parameters())
    update = get_ema_multi_avg_fn(0.999)
    return lambda: update(averages, weights, None)


def plain_step(workload: Workload) -> Step:
    """What a user of amppass writes: no tuning at all."""
    model, average = workload.model, averager(workload)
    optimizer = workload.optimizer(model.parameters())
    loss_of, clips = workload.loss, workload.clips

    def train_step(*batch: Tensor) -> Tensor:
        if workload.clears_first:
            optimizer.zero_grad()
        loss = loss_of(model, *batch)
        loss.backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if not workload.clears_first:
            optimizer.zero_grad()
        average()
        return loss.detach()

    return train_step


def stock_step(workload: Workload, recipe: str, mode: str, dtype: torch.dtype) -> Step:
    model, device = workload.model, workload.batches[0][0].device.type
    if workload.channels_last:
        model.to(memory_format=torch.channels_last)
        workload.batches = [
            (x.contiguous(memory_format=torch.channels_last), y) for x, y in workload.batches
        ]
    optimizer = workload.optimizer(model.parameters(), **{workload.fastest: True})
    average, parameters = averager(workload), list(model.parameters())
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    loss_of, clips, mixed = workload.loss, workload.clips, dtype != torch.float32
    # Torch remembers which sizes have changed, even from another workload in another process.
    dynamic = None if len({batch[0].shape for batch in workload.batches}) > 1 else False
    if recipe == "compile model":
        loss_of = torch.compile(loss_of, mode=mode or None, dynamic=dynamic)
    if recipe == EACH_LAYER:
        stacks = (each for each in model.modules() if isinstance(each, nn.ModuleList))
        for layer in max(stacks, key=len):
            layer.compile(mode=mode or None, dynamic=dynamic)

    def train_step(*batch: Tensor) -> Tensor:
        if workload.clears_first:
            optimizer.zero_grad()
        with torch.autocast(device, dtype if mixed else torch.bfloat16, enabled=mixed):
            loss = loss_of(model, *batch)
        scaler.scale(loss).backward()
        if clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        if not workload.clears_first:
            optimizer.zero_grad()
        average()
        return loss.detach()

    if recipe == WHOLE_STEP:
        return torch.compile(train_step, mode=mode or None, dynamic=dynamic)
    return train_step
