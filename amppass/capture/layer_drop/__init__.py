"""Gives a step one trace for all the ways in which it skips layers, as LayerDrop does.

The graph runs every layer, and a flag chooses between the layer's result and its operand. No code
is recognized for that. `search` traces the step with some layers left out, and compares the graphs.

    if torch.rand(()) > p: h = layer(h)      ->      h = where(torch.rand(()) > p, layer(h), h)

`survey` describes a trace for that comparison, `merging` puts the `where` in during a trace, and
`undoing` takes back all else that a skipped layer would have left alone.
"""

from amppass.capture.layer_drop.merging import OptionalLayers
from amppass.capture.layer_drop.search import lines_to_merge, plan_for
from amppass.capture.layer_drop.survey import Survey
