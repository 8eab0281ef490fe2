"""The settings that Inductor gets on CUDA."""

from __future__ import annotations

from typing import Any

import torch

from amppass import ir, symbols

_ALWAYS = {
    # Kernels that share only a scalar are fused too.
    "score_fusion_memory_threshold": 1,
    # Inductor stores an expression once it is this long. That is in fp32, in front of the cast, and
    # the gradient of the logits must not be.
    "realize_opcount_threshold": 100,
    "realize_acc_reads_threshold": 16,
    # It would move the weights' gradients down to the update. The order that Inductor then picks
    # to mend that brings what the backward pass computes again into the forward.
    "reorder_for_locality": False,
}


def cuda_settings(program: ir.Program) -> dict[str, Any]:
    if program.device.type != "cuda":
        return {}
    # Inductor cannot split a loop of n * n into two of n if n is a quotient, as in a block mask of
    # varying length. It sees that in time only if it merges loops before it fuses them.
    is_square = any(map(_has_a_derived_size_twice, map(ir.val, program.nodes)))
    settings = _ALWAYS | ({"loop_ordering_after_fusion": False} if is_square else {})
    # Inductor joins a norm's two reductions from a certain number of rows on, and would compile the
    # whole step again for a batch on the other side of it.
    if program.has_changing_sizes:
        settings["triton.mix_order_reduction"] = False
    # This kernel's seed is on the CPU, but its fake one is not. Inductor would use it again for a
    # number on the GPU.
    has_seed_on_host = program.find(ir.aten._scaled_dot_product_efficient_attention.default)
    return settings | ({"allow_buffer_reuse": False} if has_seed_on_host else {})


def _has_a_derived_size_twice(value: Any) -> bool:
    shape = value.shape if isinstance(value, torch.Tensor) else ()
    sizes = [symbols.expression(size) for size in shape if isinstance(size, torch.SymInt)]
    return any(sizes.count(size) > 1 for size in sizes if not size.is_polynomial())
