"""Finds the Python state that the step can reach, guards it, and puts stand-ins into it.

`walker` decides which slots to enter, and `visitor` what to do with each value. `containers` does
that for tuples, lists, dicts and arrays. One that is large or keeps changing gets a proxy from
`container_proxy`, whose uses `container_access` and `array_access` follow. `snapshots` remembers
what each object held, so that it can be restored. `fixed_slots` guards what takes no stand-in,
and `blind_reads` what no code names. `tensor_names` names the user's tensors.
"""

from amppass.capture.state.array_access import CONVERSIONS, converting
from amppass.capture.state.container_proxy import ContainerProxy, Reader
from amppass.capture.state.containers import Containers
from amppass.capture.state.snapshots import (
    MISSING,
    DictSnapshot,
    SequenceSnapshot,
    Snapshot,
    read_field,
)
from amppass.capture.state.tensor_names import Lasting, TensorNames
from amppass.capture.state.visitor import (
    CONSTANTS,
    LRU_CACHE,
    OPEN_CONTAINERS,
    Visitor,
    is_array,
    is_followed,
)
from amppass.capture.state.walker import Walker
