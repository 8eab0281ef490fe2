"""Computes a loss and its gradients in chunks of rows, so that the logits are never whole.

From the bottom: `loop` runs a graph on one chunk after another, and `frames` makes its operands.
`body` builds that graph, by the rules of `analysis.row_ops`. `logits` chooses the matmuls that are
worth it, and puts the loops in.
"""
