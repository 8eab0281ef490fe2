"""Predicts what a graph holds in memory, and brings that under a budget.

From the bottom: `kernels` says which values get memory of their own, and `timeline` adds up those
that are alive. `choice` picks the values that the backward pass computes again, and `recompute`
rewrites the graph for that. `trimming` joins the two, and `budget` is the user's limit.
"""
