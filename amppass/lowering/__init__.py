"""Turns a rewritten graph into a callable, which takes the inputs as a list and may empty it.

`eager` runs the graph op by op. `inductor` compiles it, after the rewrites that make its code
faster: those in `rewrites` on any device, and those in `cpu` or in `cuda`. Both have `chunks`
keep the logits small. `versions` stands between them and the runtime, and has `memory` fit the
graph into a budget.
"""
