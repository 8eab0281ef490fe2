"""Checks amppass on a GPU, or on a simulated one. `./run gpu` starts it."""
