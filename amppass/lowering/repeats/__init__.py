"""Has Inductor compile once what a graph repeats: a layer, its derivative, a turn of a loop.

`cuts` chooses where the graph falls into equal pieces, `pieces` says what belongs to each, and
`outline` makes a called body of it. Equal pieces share one body.
"""
