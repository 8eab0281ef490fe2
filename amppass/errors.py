"""The errors that amppass raises on its own account."""

from torch.linalg import LinAlgError


class AmpError(RuntimeError):
    """amppass cannot go on. The message names the cause and the cure."""


class CaptureError(AmpError):
    """The step does something that a graph cannot repeat. The message names the line."""


class BadIndex(AmpError, IndexError):
    """An index or a label is out of range. Torch raises either kind for that, by the op."""


class BadMatrix(AmpError, LinAlgError):
    """A matrix cannot be factorized."""
