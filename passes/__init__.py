"""Graph rewrites, one per file. `amppass.pipeline` puts them in order.

`flow`, `degrees` and `formulas` are analyses that the passes and the verifier share.
"""
