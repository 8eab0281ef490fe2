"""Which rows an attention reads, and whether a kernel for packed rows can take its place."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import fx
from torch.nn.attention import SDPBackend

from amppass import _torch, ir
from amppass.ir import Program
from amppass.ir.attention_kernels import backend_for
from amppass.passes.analysis.placements import Placement, along, formula
from amppass.passes.rows.known import Known
from amppass.passes.rows.sets import Sight


class Attention(NamedTuple):
    """An `attention` or its derivative, with the rows of its queries and of its keys."""

    args: tuple[Any, ...]
    sight: Sight
    queries: Placement
    keys: Placement

    @property
    def is_square(self) -> bool:
        return self.queries == self.keys


def attention_at(node: fx.Node, known: Known | None) -> Attention | None:
    """A mask that is not known counts as hiding nothing."""
    if node.target not in ir.MASK_POSITIONS or not known:
        return None
    args: Any = node.args[ir.MASK_POSITIONS[node.target] - 3 :]
    q, k, v, *others = (ir.val(x).shape for x in (*args[:3], *node.args[: -len(args)]))
    if args[8:] or _torch.depends_on_data((q, k)) or formula(q[0]) != formula(k[0]):
        return None
    # Sizes that are equal may have symbols of their own.
    pairs = (k, v), *((q, each) for each in others)
    if any(along(a, (0, 2)) != along(b, (0, 2)) for a, b in pairs):
        return None
    grid = formula(q[0]), formula(q[2]), formula(k[2])
    has_rows = 0 not in grid and 1 not in grid[1:]
    sight = Sight(known.first.get(args[3]), args[5], grid)
    return Attention(args, sight, along(q, (0, 2)), along(k, (0, 2))) if has_rows else None


def has_packed_kernel(program: Program, node: fx.Node, attention: Attention) -> bool:
    """Torch's flash kernels take sequences of any length, and have no use for a mask then."""
    q, k, v, mask, dropout, causal, *rest = attention.args
    allowed, value = ir.notes(node).attention_backends, ir.val(q)
    if not attention.is_square or (mask and not attention.sight.mask):
        return False
    if SDPBackend.FLASH_ATTENTION not in allowed or (value.is_cuda and value.shape[-1] % 8):
        return False
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
    found = backend_for(program, (q, k, v, None, dropout, causal, *rest), backends)
    return found == SDPBackend.FLASH_ATTENTION
