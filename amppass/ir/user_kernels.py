"""The op for one launch of a user's Triton kernel.

    [y] = triton_launch("softmax 3fa9...", [x], [empty], [0, 0, columns, rows, 1, 1], [], None)

A kernel knows only pointers. So an operand is a whole block of memory, with its elements in
row-major order, and each pointer is an offset into one. The op returns the new contents of those
that the kernel writes. A pass may thus lay the operands out as it likes.

A graph can hold no kernel. It names a `Launch` by a key that is the same in every process.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amppass.errors import AmpError

_launches: dict[str, Launch] = {}
# The keywords of a launch that a `triton.Config` holds apart from the kernel's parameters.
_CONFIG_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")


class Pointer(NamedTuple):
    name: str
    # Its place among the operands, which are those that are read and then those that are written.
    memory: int
    dtype: torch.dtype
    is_written: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    """All that is the same each time.

    The op's `sizes` are the offsets of the `pointers`, then the `integers`, and then three for the
    grid of each of the `choices`.
    """

    # A `triton.JITFunction`.
    kernel: Any
    pointers: tuple[Pointer, ...]
    integers: tuple[str, ...]
    # The arguments that the op gets as 0-d tensors on the CPU, each with its Python type.
    numbers: tuple[tuple[str, type], ...]
    # Any other arguments, and the options for Triton's compiler.
    constants: Mapping[str, Any]
    # Further constants for each configuration. If there are several, they are timed again whenever
    # one of the arguments in `tuned_for` changes.
    choices: tuple[Mapping[str, Any], ...]
    tuned_for: tuple[str, ...]

    def register(self) -> str:
        """Returns its key."""
        parts = [getattr(self, field.name) for field in dataclasses.fields(self)]
        digest = hashlib.sha256(repr(_spelled(parts)).encode()).hexdigest()
        _launches.setdefault(key := f"{self.kernel.__name__} {digest[:20]}", self)
        return key

    def run(
        self,
        memories: Sequence[Tensor],
        sizes: Sequence[Any],
        numbers: Sequence[Tensor],
        wrap: Callable[[Any], Any] = lambda kernel: kernel,
    ) -> None:
        """Launch the kernel on contiguous tensors, in place."""
        rest = iter(sizes)
        given: dict[str, Any] = {
            each.name: _address(memories[each.memory], each.dtype, next(rest))
            for each in self.pointers
        }
        given |= {name: next(rest) for name in self.integers}
        for (name, kind), number in zip(self.numbers, numbers, strict=True):
            given[name] = kind(number.item())
        grids = [(next(rest), next(rest), next(rest)) for _ in self.choices]
        with torch.cuda.device_of(memories[0]):
            if len(grids) == 1:
                wrap(self.kernel)[grids[0]](**given, **self.constants, **self.choices[0])
            else:
                grid = functools.partial(self._chosen, grids)
                wrap(self._tuner)[grid](**given, **self.constants)

    def _chosen(self, grids: list[Any], arguments: Mapping[str, Any]) -> Any:
        names = self.kernel.arg_names
        return next(
            grid
            for grid, choice in zip(grids, self.choices, strict=True)
            if all(arguments.get(name, x) == x for name, x in choice.items() if name in names)
        )

    @functools.cached_property
    def _tuner(self) -> Any:
        """Its trial runs leave no mark on the memory that the kernel writes."""
        import triton

        configs = [
            triton.Config(
                {name: x for name, x in choice.items() if name not in _CONFIG_OPTIONS},
                **{name: x for name, x in choice.items() if name in _CONFIG_OPTIONS},
            )
            for choice in self.choices
        ]
        written = [each.name for each in self.pointers if each.is_written]
        return triton.autotune(configs, list(self.tuned_for), restore_value=written)(self.kernel)


def _spelled(value: Any) -> Any:
    """A function of Triton's is known by a hash of its source, and of all that this uses."""
    if isinstance(value, Mapping):
        return [(name, _spelled(each)) for name, each in value.items()]
    if isinstance(value, (list, tuple)):
        return list(map(_spelled, value))
    return getattr(value, "cache_key", value)


def _address(memory: Tensor, dtype: torch.dtype, offset: Any) -> Tensor:
    """A tensor that starts at this offset, which counts elements of the `dtype`."""
    if dtype == memory.dtype and type(offset) is int and not offset:
        return memory
    flat, surplus = memory.view(-1), memory.numel() % max(1, dtype.itemsize // memory.itemsize)
    return flat[: memory.numel() - surplus].view(dtype)[offset:]


def launch_named(key: str) -> Launch:
    if key not in _launches:
        raise AmpError(
            f"This graph launches the Triton kernel {key.split()[0]}, which only a process that "
            "has traced the step can do."
        )
    return _launches[key]


def contiguous_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.clone(memory_format=torch.contiguous_format) for each in tensors]


def _launch(
    key: str,
    reads: list[Tensor],
    writes: list[Tensor],
    sizes: list[int],
    numbers: list[Tensor],
    condition: Tensor | None,
) -> list[Tensor]:
    """The kernel does not run if there is a `condition` that is false."""
    results = contiguous_copies(writes)
    if condition is None or condition:
        launch_named(key).run([*(x.contiguous() for x in reads), *results], sizes, numbers)
    return results


# In a namespace of its own, since the passes must treat it as they do any custom op.
library = torch.library.Library("amppass_triton", "DEF")
library.define(
    "triton_launch(str key, Tensor[] reads, Tensor[] writes, SymInt[] sizes, Tensor[] numbers,"
    " Tensor? condition) -> Tensor[]"
)
library.impl("triton_launch", _launch, "CompositeExplicitAutograd")
triton_launch = torch.ops.amppass_triton.triton_launch.default
torch.library.register_fake(
    triton_launch, lambda key, reads, writes, *_: contiguous_copies(writes), lib=library
)
