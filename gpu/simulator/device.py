"""Importing this switches the simulated GPU on. It also serves as a plugin for pytest."""

from gpu.simulator import aten, kernels, stream

stream.install()
aten.install()
kernels.install()
