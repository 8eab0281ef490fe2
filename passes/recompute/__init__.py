"""Has the backward pass compute values of the forward again instead of holding them.

`copies` rewrites the graph for that, and three passes tell it which values. `activations` picks
those that are cheaper to compute than to hold, and `quantized` picks dequantized weights. `to_fit`
meets a limit on memory, with those of `choice`.
"""
