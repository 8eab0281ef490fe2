"""The errors that amppass raises on its own account."""


class AmpError(RuntimeError):
    """amppass cannot go on. The message names the cause and the cure."""


class CaptureError(AmpError):
    """The step does something that a graph cannot repeat. The message names the line."""
