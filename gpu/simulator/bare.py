"""The simulated GPU without its log, which would take more of the host's time than the step does.

ATen's kernels run up to their launch. A kernel of Inductor's costs nothing, where a real launch
takes some microseconds. One of amppass's goes through Triton's binding of its arguments.
"""

from amppass.runtime.host_copy import HostCopy
from gpu.simulator import kernels, stream


def install() -> None:
    stream.install()
    kernels.install()
    kernels.compiles = False
    kernels._log = lambda *_: None
    kernels._first_that_fits = lambda binaries: None
    # What the graph reports is unwritten memory, so it is read and then taken to be empty.
    read = HostCopy.__getitem__
    HostCopy.__getitem__ = lambda self, index: [] if isinstance(read(self, index), list) else 0
