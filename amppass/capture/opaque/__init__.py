"""Opaque calls: code that capture cannot follow, and that runs in Python on real values instead.

`calls` records one, and decides whether it is made before the launch, by a node of the graph, or
after the graph. `operands` plans what it gets, `sites` makes it, and `forms` describes its results.
`generators` saves the random generators around it, and `real_state` takes the stand-ins out of the
user's objects if it is made during a trace. `c_functions` finds code that cannot be followed,
`escalation` chooses which call around it becomes opaque, `stand_ins` intercepts that, and `objects`
follows what it returns. `kernels` runs torch's own ops this way. `watch` finds the state that a
call changes by itself, and `tripwire` the tensors that it reads.
"""

from amppass.capture.opaque.c_functions import BYSTANDERS, OUTSIDE, CFunctions
from amppass.capture.opaque.calls import OpaqueCalls
from amppass.capture.opaque.escalation import Escalation
from amppass.capture.opaque.kernels import RealKernels
from amppass.capture.opaque.objects import Host, Opaque, holds_opaque
from amppass.capture.opaque.operands import Operands
from amppass.capture.opaque.real_state import RealState
from amppass.capture.opaque.stand_ins import StandIns
from amppass.capture.opaque.watch import WatchPlanner
