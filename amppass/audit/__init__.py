"""Measures what 16 bits cost each gradient, finds where the error is made, and repairs it.

From the bottom: `interpreter` runs a graph op by op within the memory that is free, and `sketch`
boils a tensor down to a few numbers. `graphs` cuts a step down to its gradients, in fp32 and in
16 bits. `experiment` runs those on one batch and compares them. `diagnosis` reads a comparison, and
`repairs` tries precision plans until one works. `fp8_errors` judges the matmuls in fp8.
docs/audits.md describes the method.
"""
