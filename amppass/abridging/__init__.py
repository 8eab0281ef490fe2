"""Lets the passes work on a few of a deep model's layers, in the place of all.

`abridged` leaves out the middle of each stack of equal layers. The result is the graph of a
shallower model, with the inputs of the deep one. `in_full` then repeats what the passes have made
of the layer that stands for those left out. It can only do so if they have treated that layer like
its neighbour, and raises `Irregular` if they have not.

`listing` writes a graph as lines that can be compared, and `runs` finds where those repeat.
`middles` says where layers can come or go, `resizing` writes the graph with more or fewer, and
`stacks` drives all that.
"""

from amppass.abridging.middles import Irregular
from amppass.abridging.stacks import abridged, in_full, require_regular

__all__ = ["Irregular", "abridged", "in_full", "require_regular"]
