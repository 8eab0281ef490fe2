"""Records the ATen ops of the step as a functional graph, without running them.

`context` has what all parts of one trace share, and `dispatch_mode` turns each op into nodes.
`aliasing` knows which node holds each tensor's value, and relies on `views` and `mutations` for the
pure forms of views and in-place ops. `fakes` makes the tensors that the step holds, `real_tensors`
guards and restores the user's own, and `rng` follows random draws. `provenance` notes each node's
line, module and phase, and `keep_fp32` matches the option of that name against them. `subclasses`
is about tensors of other classes.
"""

from amppass.capture.recording.aliasing import Buffer, Values, tensors_in
from amppass.capture.recording.context import TraceContext
from amppass.capture.recording.dispatch_mode import Recorder, is_size_error, refuse_value_read
from amppass.capture.recording.real_tensors import RealTensors, Touched
from amppass.capture.recording.rng import Draws
from amppass.capture.recording.subclasses import cannot_hold, is_fake, overrides_functions
from amppass.capture.recording.views import View
