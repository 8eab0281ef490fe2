"""The bottom layer, which knows about Python's frames and code but nothing about graphs.

`frames` tells whose code is running, and refuses a step at the user's line. `bytecode` lists the
names that a function mentions, and `source_lines` finds the line to show in a message. `history`
keeps what earlier traces have learned, and `tensor_refs` finds a tensor again without keeping it
alive. `journal` keeps the outcomes of one call's opaque calls, and `layer_plan` what is known of
layers that may be skipped. `optimizer_methods` shows an optimizer its 16-bit weights in fp32.
`registry` has the tables through which a lower layer calls a higher one.
"""

from amppass.capture.base.bytecode import Names, fields_in, is_identity_test, names_in, pads
from amppass.capture.base.frames import (
    PROGRAM,
    Owner,
    caller,
    cannot_follow,
    describe,
    describe_line,
    file_owner,
    innermost_line,
    instructions_left,
    is_assigned_to_a_slice,
    is_discarded,
    module_owner,
    owner,
    receiver_of,
    refuse,
    stack,
)
from amppass.capture.base.history import History, Restart, free_name
from amppass.capture.base.journal import Entry, Journal, Key
from amppass.capture.base.layer_plan import LayerPlan, OpKey
from amppass.capture.base.optimizer_methods import Widening
from amppass.capture.base.registry import (
    Caller,
    Handler,
    Rules,
    active_rules,
    chosen_by,
    is_capturing,
    outside_capture,
)
from amppass.capture.base.source_lines import (
    Position,
    line_for,
    on_one_line,
    running_frame,
    running_line,
    running_position,
)
from amppass.capture.base.tensor_refs import ByHome, Home, WeakHome, has_memory, memory_of
