"""Builds the function that fetches a trace's inputs and checks that the trace still applies.

A slot is a place that holds a Python value, such as an attribute or an item, and a `Source` says
how to get at one. `builder` has that class and collects the checks. `differences` compares values
and words what has changed, and `printing` spells a call for such a message. `global_state` guards
torch's settings. `reachable` lists the objects that have been found so far. `proxy` has the object
that stands in for a value which the step is not expected to use, and is the base of the others.
"""

from amppass.capture.guards.builder import Check, Guards, Known, Miss, Source
from amppass.capture.guards.differences import change_of_array, change_of_members, show
from amppass.capture.guards.proxy import Pending, Proxy, on_values
from amppass.capture.guards.reachable import Reachable
