"""Has Inductor compile once what a graph repeats: a layer, its derivative, a turn of a loop.

`cuts` chooses where the graph falls into equal pieces, and `numbers` evens out their constants.
`pieces` says what belongs to each, and `outline` makes a body of it. Equal pieces share one.
"""
