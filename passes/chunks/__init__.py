"""Computes a loss and its gradients in chunks of rows, so that the logits are never whole.

From the bottom: `frames` says where a matmul's rows lie in another tensor, and `rules` which ops
treat each row by itself. `loop` runs a graph on one chunk after another, and `body`
builds that graph. `logits` finds the matmuls that are worth it, and puts the loops in.
"""
