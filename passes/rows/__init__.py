"""Computes only the rows that a result, a gradient or stored state depends on.

The analysis, from the bottom:

- `known` finds the values that follow from the batch alone, and `sets` describes sets of rows in
  terms of those.
- `picks` says which rows a slice, an index or a mask lets through, and `attention` which rows an
  attention reads. `written_attention` finds the ones that a step has as matmuls.
- `zeros` goes forwards, and finds the rows in which a value is zero.
- `liveness` goes backwards, and gives each op the rows that it must compute. `logits` keeps the
  work on large logits together.

The rewrite:

- `demands` says which lists of rows a packed graph takes. `probe` and `sequences` work those out
  for a batch, before the step runs.
- `lists` moves values between those lists of rows, and `pack` rewrites the step with them.
- `readers` finds the op for which padding has to be computed.
"""
