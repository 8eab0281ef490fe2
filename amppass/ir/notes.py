"""What capture and the passes say about a node, for the passes that follow."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import fx
from torch.nn.attention import SDPBackend

from amppass.ir.omission import Layer

# What an input is. "state" is any other tensor of the user's. The step itself keeps masters, the
# sums of a window, and "control" values such as the loss scale. A "number" is Python's, or a size.
# "rows" tells a packed graph which rows of the batch are live.
# "scales" go with the codes of the compact optimizer state that has the same name.
Role = Literal[
    "argument", "parameter", "buffer", "grad", "optimizer", "state",
    "master", "sum", "control", "number", "constant", "rows", "scales",
]  # fmt: skip
# The update is all that follows a backward pass until a module runs again, and every final write.
Phase = Literal["forward", "backward", "update"]
# The notes that only name something, and so differ between layers that are alike. No pass that
# works on an abridged graph may decide by how such a name is spelled.
NAME_KEYS = (
    "nn_module_stack", "source", "state_name", "forward_op", "parameter", "averages", "value_id",
    "site", "sites", "keeper",
)  # fmt: skip


class Notes:
    """A typed view of `node.meta`, where FX keeps and copies these. An absent one has its default.

    Nodes also have FX's usual `val`, `stack_trace` and `nn_module_stack`.
    """

    # Of an input.
    role: Role | None = None
    # How the user would spell it. For an input that the step keeps, its name in the step's state.
    source: str = ""
    # Whether training changes it, in place or by putting another tensor in its place.
    trains: bool = False
    # It is an optimizer's state, in whichever dtype the optimizer has chosen.
    of_optimizer: bool = False
    # It is a Python number that comes with the call: a size, a draw or an argument.
    is_given: bool = False
    # If it is the local part of a DTensor, the placements of that, as text.
    placements: str = ""
    # If it holds scales, the shape of their codes.
    groups_of: torch.Size | None = None
    # If it is an item of an optimizer's state, the name of that. An output may be one too.
    state_name: str = ""

    # Of a call, from capture. A node that a pass inserts has the phase of the node that it serves.
    phase: Phase = "forward"
    # This number is the same for a forward op and for its derivative.
    forward_op: int | None = None
    # The name of the autograd function that the node is a part of, unless it is recomputed.
    derivative: str | None = None
    # A checkpoint runs it for the second time.
    recomputed: bool = False
    in_optimizer: bool = False
    # In a method of an optimizer of 16-bit weights: "wide" for its own op, which sees them in fp32,
    # and "converts" for a cast to that form or back.
    view: str | None = None
    # With an accumulation window: the ids of the helper object and of its method that run the op.
    keeper: tuple[int, int] | None = None
    # It is a collective that broadcasts a model's buffers.
    syncs_buffers: bool = False
    # Under `detect_anomaly`: the derivative and the number of its output that this is.
    anomaly: tuple[str, int] | None = None
    # It is an opaque call that may make a discrete choice, as a matcher does.
    may_choose: bool = False
    # It says that a size from the data equals another, which the trace has assumed.
    equates_sizes: bool = False
    # It is a `False` that stands for whether the call is skipped, until a pass has decided that.
    is_skip: bool = False
    # The kernels that the user allows for an attention.
    attention_backends: list[SDPBackend]

    # Of a `gather` or `scatter_sum`: what those which travel together share, the place of its
    # parameter among them, and whether the gathered weight is to die after the forward pass.
    bucket: tuple[int, int] = (0, 0)
    place: int = 0
    reshards: bool = False
    # It is the collective by which the ranks agree on flags.
    is_vote: bool = False
    # Of an `average` that `process_group` has asked for: the name of its parameter.
    averages: str = ""

    # Of a `gradient` marker: the name of its parameter, whether it is added to `.grad`, and whether
    # `DistributedDataParallel` averages it. The checks of a parameter have its name too.
    parameter: str = ""
    accumulates: bool = False
    in_ddp: bool = False
    # Which call of `backward()` has made it, from 0.
    backward_pass: int = 0

    # Of a new value for a tensor. It replaces the tensor, and that may be an optimizer's.
    state: bool = False
    optimizer_state: bool = False
    # It is a `.grad` that the step will throw away unread.
    is_stale: bool = False
    # All of its writes belong to the update, or some do, or it is the result of only the first few.
    in_update: bool = False
    has_update: bool = False
    partial: bool = False

    # A name for its value that is the same in every precision.
    value_id: str = ""
    # It is the fp32 form of its last operand, which is stored in 16 bits.
    widens: bool = False
    # A low and a high that hold every value but NaN.
    range: tuple[float, float] | None = None
    # Why it must stay in fp32, if it must.
    keep_fp32: str | None = None
    # That is the result of an audit.
    is_repaired: bool = False
    # Of a matmul, convolution or attention: its dtype with the reason, and whether that is 16 bits.
    precision: str | None = None
    narrowed: bool = False
    # It has the overflow checks that it needs.
    is_watched: bool = False
    # Its operands are to be brought into range by powers of two.
    scaled: bool = False
    # With the option `fp8`: it is a matmul that is to run in that, or why it is not.
    fp8: bool = False
    not_fp8: str | None = None
    # Its name in the state dict. An overflow check has the sites of the ops that it guards.
    site: str = ""
    sites: tuple[str, ...] = ()

    # Of a `first_true`: the field of `Findings` that it gives. Of one of the values that it looks
    # through: what kind of `SkipCause` that is.
    finds: str = ""
    blames: str = ""

    # Of an op that checks its operands: they are within its limits by now. Of the value that says
    # whether one was not: the `OperandCheck`.
    has_safe_operands: bool = False
    check: Any = None
    # It is the `where` that puts a harmless value in the place of each bad one of its last operand.
    is_made_safe: bool = False

    # It helps to dequantize a weight, which must exist only while its own layer runs.
    dequantizes: bool = False
    # It is a 16-bit matmul that will convert its operands to fp32 when it runs.
    is_emulated: bool = False
    # In a probe: it carries a gradient.
    in_flow: bool = False
    # In an abridged graph: where it lies among the layers that are kept, and what analyses have
    # carried to it. See `note_carried`.
    layer: Layer | None = None
    carried: tuple[Any, ...] = ()
    # In the lowering: its part of a kernel's name, in place of its op's name.
    label: str | None = None
    # The graph is compiled in pieces, and one ends with it. Or it is stored for the next piece.
    ends_piece: bool = False
    is_stored: bool = False

    def __init__(self, node: fx.Node | dict[str, Any]) -> None:
        """A dict is the meta of nodes that are yet to be made, such as `Program.origin`."""
        self.__dict__ = node if isinstance(node, dict) else node.meta

    def keep_in_fp32(self, reason: str) -> None:
        """The first reason stands."""
        self.keep_fp32 = self.keep_fp32 or reason


notes = Notes
