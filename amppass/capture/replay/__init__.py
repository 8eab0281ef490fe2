"""Plans what every call has to do after the graph has run, so that no effect of the step is lost.

`reconstruction` makes templates, which rebuild a Python value from the outputs of a call, and
`strings` does so for formatted text. `side_effects` repeats the step's assignments and the calls
that are put off, and `exceptions` the error in which it ends. `update_writes` decides which writes
are made only once in an accumulation window, and `sequel` takes the work that follows an untraced
optimizer out of the graph.
"""

from amppass.capture.replay.exceptions import (
    ends_the_trace,
    is_deliberate,
    raising,
    rule_out_the_trace,
)
from amppass.capture.replay.reconstruction import (
    CallValues,
    Gate,
    Template,
    Templates,
    constant,
    once,
)
from amppass.capture.replay.sequel import Sequel
from amppass.capture.replay.side_effects import Effect, Effects, When
from amppass.capture.replay.strings import Strings
from amppass.capture.replay.update_writes import mark_update
