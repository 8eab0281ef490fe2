"""Turns a rewritten graph into a callable, which takes the inputs as a list and may empty it.

`eager` runs the graph op by op, and `inductor` compiles it. The passes in `rewrites` make its code
faster on any device, and those in `cpu` and `cuda` on one. `pipeline` says in which order they run.
`budget` is the user's limit on memory, and `one_run` fits a graph that runs once into the step's.
"""
