"""Writes the Triton kernel that does many tasks in one launch.

Tasks that differ only in their tensors and lengths have one form, and share their code. Each
program of the launch finds its task by a binary search over its own number, which sets the form's
variables. The pointers are arguments of the kernel, so a CUDA graph can replay it.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import textwrap
from typing import Any

from torch import fx

from amppass import _torch, ir
from amppass.ir import ALIGNMENT, aten
from amppass.lowering.cuda import codecs
from amppass.lowering.cuda.expressions import TRITON_DTYPES, expression
from amppass.lowering.rewrites.tasks import REDUCTIONS, Task, groups_of

BLOCK, WARPS = 2048, 8
# A reduction leaves one partial result per program, in a row of this length.
PARTIALS = 1024

_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)

"""


@dataclasses.dataclass(frozen=True)
class TensorSlot:
    """Where a task finds a value, or puts one."""

    tensor: fx.Node
    # Where the task goes through a matrix of these sizes, the tensor holds its transpose.
    transposed: tuple[int, int] | None = None
    # For a scalar that shares its tensor, or a reduction's partial results, where they start.
    offset: int | None = None


@dataclasses.dataclass
class Job:
    """A task with its places: the code of its form, and the values of the form's variables."""

    code: str
    pointers: list[fx.Node]
    numbers: dict[str, int]
    programs: int
    ops: list[str]

    @property
    def form(self) -> Any:
        """Triton loads whole vectors only if all of a form's lengths and addresses allow it."""
        values = map(ir.val, self.pointers)
        kinds = [(x.dtype, misalignment(x) == 0 or not x.ndim) for x in values]
        return self.code, tuple(kinds), self.numbers.get("length", 0) % ALIGNMENT == 0


def misalignment(value: Any) -> int:
    offset = value.storage_offset()
    return offset * value.element_size() % ALIGNMENT if type(offset) is int else 1


def job_for(
    task: Task, sources: dict[fx.Node, TensorSlot], targets: dict[fx.Node, TensorSlot]
) -> Job:
    """In the code, `@` stands for a prefix that keeps the variables of two forms apart."""
    nodes, length = [*task.borrowed, *task.nodes], task.shape.numel()
    names = {node: f"@v{i}" for i, node in enumerate([*sources, *nodes])}
    pointers = list(dict.fromkeys(p.tensor for p in (*sources.values(), *targets.values())))
    programs = math.ceil(length / (2 * BLOCK))
    programs = min(programs, PARTIALS) if task.reductions else programs
    numbers = {"length": length, "programs": programs} if task.shape else {}
    before: list[str] = []
    inside: list[str] = []
    after: list[str] = []

    def address(node: fx.Node, place: TensorSlot) -> str:
        pointer = f"@p{pointers.index(place.tensor)}"
        if place.offset is not None:
            numbers[f"{names[node][1:]}_offset"] = place.offset
            return f"{pointer} + {names[node]}_offset"
        if groups_of(node):
            return f"{pointer} + @i // {ir.GROUP}"
        if not place.transposed:
            return f"{pointer} + @i" if ir.val(node).ndim else pointer
        rows, columns = (f"{names[node]}_{side}" for side in ("rows", "columns"))
        numbers.update(zip((rows[1:], columns[1:]), place.transposed, strict=True))
        start = f"@i - @i % ({rows} * {columns})"
        return f"{pointer} + ({start} + @i % {columns} * {rows} + @i // {columns} % {rows})"

    mask = ", mask=@mask" if task.shape else ""
    for node, place in sources.items():
        lines, masked = (inside, mask) if ir.val(node).ndim else (before, "")
        lines.append(f"{names[node]} = tl.load({address(node, place)}{masked})")
    for node in nodes:
        name = names[node]
        if node.target not in REDUCTIONS:
            inside.append(f"{name} = {expression(node, names.__getitem__)}")
            continue
        # A maximum is only taken of absolute values, so zero is neutral for both kinds.
        term = f"tl.where(@mask, {names[node.all_input_nodes[0]]}, 0.0)"
        is_sum = node.target is aten.sum.default
        total = f"tl.sum({name})" if is_sum else f"tl.reduce({name}, 0, larger)"
        row, slots = address(node, targets[node]), f"tl.arange(0, {PARTIALS})"
        before.append(f"{name} = tl.zeros([{BLOCK}], tl.float32)")
        inside.append(f"{name} = {name} + {term}" if is_sum else f"{name} = larger({name}, {term})")
        after.append(f"tl.store({row} + (program - @first), {total})")
        clear_the_rest = f"tl.store({row} + {slots}, 0.0, mask={slots} >= @programs)"
        after += ["if program == @first:", _indented(clear_the_rest)]
    if task.grouping:  # all lanes of a group must have read its old scale
        inside.append("tl.debug_barrier()")
    for node, place in targets.items():
        if node.target not in REDUCTIONS:
            once = f" & (@i % {ir.GROUP} == 0)" if groups_of(node) else ""
            inside.append(f"tl.store({address(node, place)}, {names[node]}{mask}{once})")
    if task.shape:
        inside[:0] = [f"@i = @start + tl.arange(0, {BLOCK})", "@mask = @i < @length"]
        loop = f"for @start in range((program - @first) * {BLOCK}, @length, @programs * {BLOCK}):"
        inside = [loop, _indented("\n".join(inside))]
    ops = [ir.notes(node).label or _torch.op_name(node.target).strip("_") for node in nodes]
    return Job("\n".join([*before, *inside, *after]), pointers, numbers, programs, ops)


def kernel_source(jobs: list[Job], arguments: dict[fx.Node, str]) -> str:
    """A module whose `kernel` takes the tensors in the order of `arguments`."""
    forms = collections.defaultdict(list)
    for job in sorted(jobs, key=lambda job: -job.numbers.get("length", 0)):  # long ones start first
        forms[job.form].append(job)
    branches, first = [], 0
    for number, alike in enumerate(forms.values()):
        starts = list(itertools.accumulate((job.programs for job in alike), initial=first))
        leaves = [
            (start, _assignments(job, start, arguments))
            for job, start in zip(alike, starts, strict=False)
        ]
        branches.append((first, f"{_search(leaves)}\n{alike[0].code}".replace("@", f"f{number}_")))
        first = starts[-1]
    name = "_".join(["multi_tensor", *sorted({op for job in jobs for op in job.ops})])
    body = _indented(f"program = tl.program_id(0)\n{_search(branches)}")
    signature = f"def {name}({', '.join(arguments.values())}):"
    dtypes = " ".join(TRITON_DTYPES[ir.val(tensor).dtype] for tensor in arguments)
    kernel = f"# For {dtypes}\n@triton.jit\n{signature}\n{body}"
    return f"{_HEADER}\n{codecs.SOURCE}\n{kernel}\n\n\nkernel = {name}\n"


def _assignments(job: Job, first: int, arguments: dict[fx.Node, str]) -> str:
    values = {f"p{i}": arguments[tensor] for i, tensor in enumerate(job.pointers)}
    # Without an instruction of its own in each branch, the compiler turns the search into selects.
    # Those hold every pointer of the launch in a register, which makes a kernel four times slower.
    own = f'tl.inline_asm_elementwise("// {first}", "=r,0", [{first}], tl.int32, False, 1)'
    numbers = {"first": own} | job.numbers
    return "\n".join(f"@{name} = {value}" for name, value in (values | numbers).items())


def _search(cases: list[tuple[int, str]]) -> str:
    """Runs the code of the last case whose first program is not beyond this one."""
    if len(cases) == 1:
        return cases[0][1]
    low, high = cases[: len(cases) // 2], cases[len(cases) // 2 :]
    return (
        f"if program < {high[0][0]}:\n{_indented(_search(low))}\nelse:\n{_indented(_search(high))}"
    )


def _indented(code: str) -> str:
    return textwrap.indent(code, "    ")
