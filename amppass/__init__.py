"""amppass compiles an fp32 PyTorch training step into one mixed-precision graph."""

from amppass.api import compare, compile, host, rewrite
from amppass.errors import AmpError, CaptureError
from amppass.options import DynamicScale

__all__ = ["AmpError", "CaptureError", "DynamicScale", "compare", "compile", "host", "rewrite"]
