"""The values that an op accepts, for the ops that check their operands.

On a GPU such a check is an assert in the kernel, which ends the CUDA context. In one of Inductor's
parallel loops on a CPU, it ends the process. So an op never gets an operand beyond these limits.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from amppass import _torch
from amppass.errors import AmpError, BadIndex, BadMatrix
from amppass.ir.nodes import val
from amppass.ir.operands import arguments, ops
from amppass.ir.ops import aten
from amppass.symbols import known_equal, known_positive

# Calls an op: in a graph, or on real tensors.
Emit = Callable[..., Any]


def _itself(emit: Emit, x: Any) -> Any:
    return x


def _as_long(emit: Emit, x: Any) -> Any:
    """A narrower dtype may not hold the bounds."""
    is_long = (val(x) if isinstance(x, fx.Node) else x).dtype == torch.int64
    return x if is_long else emit(aten._to_copy.default, x, dtype=torch.int64)


def _row_sums(emit: Emit, x: Any) -> Any:
    return emit(aten.sum.dim_IntList, x, [-1], True)


def _count(emit: Emit, x: Any) -> Any:
    return emit(aten.sum.default, x)


def _least_step(emit: Emit, x: Any) -> Any:
    padded = emit(aten.constant_pad_nd.default, x, [1, 0])
    steps = emit(aten.sub.Tensor, x, emit(aten.slice.Tensor, padded, 0, 0, -1))
    return emit(aten.min.default, steps)


class Limit(NamedTuple):
    """What an op demands of one operand: that `measure` of it lies between two bounds."""

    # The argument's name, and the operand's place in it if it is a list.
    argument: str
    low: Any
    high: Any
    # It completes "got 12, but".
    demand: str
    error: type[AmpError] = AmpError
    position: int | None = None
    # A value that passes outside the bounds, and one that fails inside them.
    ignored: int | None = None
    banned: int | None = None
    measure: Callable[[Emit, Any], Any] = _itself
    # What the op gets in the place of the elements that fail.
    substitute: int = 0

    def operand(self, given: dict[str, Any]) -> Any:
        found = given[self.argument]
        return found if self.position is None else found[self.position]

    def test(self, emit: Emit, operand: Any) -> tuple[Any, Any]:
        """The measured values, and which of them fail. A NaN is outside any bounds."""
        values = self.measure(emit, operand)
        tests = (aten.ge, self.low), (aten.le, self.high), (aten.ne, self.banned)
        passes, *others = (emit(op.Scalar, values, n) for op, n in tests if n is not None)
        for other in others:
            passes = emit(aten.logical_and.default, passes, other)
        if self.ignored is not None:
            is_ignored = emit(aten.eq.Scalar, values, self.ignored)
            passes = emit(aten.logical_or.default, passes, is_ignored)
        return values, emit(aten.logical_not.default, passes)


@dataclasses.dataclass(frozen=True)
class OperandCheck:
    """A limit at one place of the user's code."""

    op: str
    limit: Limit
    where: str
    # The operand comes from an op in 16 bits, so it may pass in fp32.
    is_rounded: bool = False

    def error(self, value: float, outcome: str = "This call has changed nothing.") -> AmpError:
        shown = int(value) if float(value).is_integer() and abs(value) < 2**63 else f"{value:.9g}"
        name = self.op.strip("_").removesuffix("_forward")
        text = f"{name} got {shown}, but {self.limit.demand} ({self.where}).\n{outcome}"
        return self.limit.error(text)


def has_limits(op: Any) -> bool:
    return getattr(op, "overloadpacket", None) in _RULES


def limits_of(node: fx.Node) -> list[Limit]:
    """The bounds may be symbolic sizes."""
    if not has_limits(node.target):
        return []
    return _limits(node.target, dict(fx.map_arg(arguments(node), val)))


def _limits(op: Any, given: dict[str, Any]) -> list[Limit]:
    limits = _RULES[op.overloadpacket](given)
    return [limit for limit in limits if isinstance(limit.operand(given), Tensor)]


def _call(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def call_checked(op: Any, where: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run one op on real tensors, or raise in its place. If it has limits, the host waits."""
    given = _torch.by_name(op, args, kwargs) if has_limits(op) else {}
    for limit in _limits(op, given) if given else ():
        values, fails = limit.test(_call, limit.operand(given))
        if fails.any():
            check = OperandCheck(_torch.op_name(op), limit, where)
            raise check.error(values[fails][0].item())
    return op(*args, **kwargs)


Rule = Callable[[dict[str, Any]], Iterator[Limit]]
_RULES: dict[Any, Rule] = {}


def _for(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops(names), rule))
        return rule

    return register


def _index(argument: str, size: Any, wraps: bool = False, **rest: Any) -> Limit:
    """With `wraps`, a negative index counts from the end."""
    noun, low = "label" if argument == "target" else "index", -size if wraps else 0
    bounds = f": it must be between {low} and {size - 1}" if type(size) is int else ""
    demand = f"that {noun} is out of range{bounds}"
    return Limit(argument, low, size - 1, demand, BadIndex, measure=_as_long, **rest)


def _length(tensor: Tensor, dim: int) -> Any:
    return tensor.shape[dim] if tensor.ndim else 1


def _probability(argument: str) -> Limit:
    return Limit(argument, 0, 1, f"all elements of {argument} should be between 0 and 1")


@_for("index index_put")
def _indexing(given: dict[str, Any]) -> Iterator[Limit]:
    dim = 0
    for position, index in enumerate(given["indices"]):
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if not is_mask:
            yield _index("indices", given["self"].shape[dim], True, position=position)
        dim += index.ndim if is_mask else 1


@_for("index_select index_add index_copy index_reduce gather scatter scatter_add scatter_reduce")
def _along_a_dimension(given: dict[str, Any]) -> Iterator[Limit]:
    yield _index("index", _length(given["self"], given["dim"]))


@_for("index_fill")
def _from_either_end(given: dict[str, Any]) -> Iterator[Limit]:
    yield _index("index", _length(given["self"], given["dim"]), True)


@_for("take put")
def _among_all_elements(given: dict[str, Any]) -> Iterator[Limit]:
    yield _index("index", given["self"].numel(), True)


@_for("max_unpool2d max_unpool3d")
def _unpooling(given: dict[str, Any]) -> Iterator[Limit]:
    yield _index("indices", math.prod(given["output_size"]))


@_for("masked_scatter masked_scatter_backward")
def _filling_from_a_source(given: dict[str, Any]) -> Iterator[Limit]:
    filled, mask = next(iter(given.values())), given["mask"]
    source = given["sizes"] if "sizes" in given else given["source"].shape
    # A mask that is broadcast takes so many elements for each of its own.
    pairs = itertools.zip_longest(filled.shape[::-1], mask.shape[::-1], fillvalue=1)
    repeats = math.prod(size for size, own in pairs if known_equal(own, 1))
    demand = "the source is too short for a mask in which so many elements are true"
    most = math.prod(source) // torch.sym_max(repeats, 1)
    yield Limit("mask", None, most, demand, measure=_count)


@_for(
    "embedding embedding_renorm embedding_dense_backward _embedding_bag "
    "_embedding_bag_forward_only _embedding_bag_backward _embedding_bag_dense_backward "
    "_embedding_bag_per_sample_weights_backward"
)
def _embedding(given: dict[str, Any]) -> Iterator[Limit]:
    table: Any = given.get("weight", given.get("self"))
    yield _index("indices", given["num_weights"] if table is None else table.shape[0])
    if "offsets" in given and known_positive(given["offsets"].numel()):
        yield _index("offsets", given["indices"].numel() + 1)
        yield Limit("offsets", 0, None, "the offsets must not fall", measure=_least_step)


@_for(
    "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward "
    "multi_margin_loss multi_margin_loss_backward"
)
def _class_labels(given: dict[str, Any]) -> Iterator[Limit]:
    scores = given["self"]
    classes = _length(scores, int(scores.ndim > 1))
    yield _index("target", classes, ignored=given.get("ignore_index"))


@_for("multilabel_margin_loss_forward multilabel_margin_loss_backward")
def _lists_of_labels(given: dict[str, Any]) -> Iterator[Limit]:
    yield _index("target", _length(given["self"], -1), ignored=-1)


@_for("binary_cross_entropy")
def _probabilities(given: dict[str, Any]) -> Iterator[Limit]:
    yield _probability("self")._replace(demand=_probability("input").demand)
    yield _probability("target")


@_for("bernoulli")
def _chances(given: dict[str, Any]) -> Iterator[Limit]:
    yield _probability("p")._replace(argument="p" if "p" in given else "self")


@_for("multinomial")
def _weights_of_a_draw(given: dict[str, Any]) -> Iterator[Limit]:
    largest = torch.finfo(given["self"].dtype).max
    yield Limit("self", 0, largest, "a probability must be finite, and not negative")
    demand = "the probabilities of a row must have a positive sum"
    yield Limit("self", None, None, demand, banned=0, measure=_row_sums, substitute=1)


@_for("poisson normal")
def _rates_and_spreads(given: dict[str, Any]) -> Iterator[Limit]:
    argument, noun = ("std", "a standard deviation") if "std" in given else ("self", "a rate")
    yield Limit(argument, 0, None, f"{noun} must be 0 or more")


@_for("floor_divide remainder fmod div")
def _integer_division(given: dict[str, Any]) -> Iterator[Limit]:
    """A GPU gives some number, and goes on."""
    divisor = given["other"]
    if isinstance(divisor, Tensor) and given.get("rounding_mode", "floor"):
        tensors = [x for x in (given["self"], divisor) if isinstance(x, Tensor)]
        is_whole = not any(x.is_floating_point() or x.is_complex() for x in tensors)
        if is_whole and all(x.is_cpu for x in tensors) and not isinstance(given["self"], float):
            demand = "an integer cannot be divided by that (ZeroDivisionError)"
            yield Limit("other", None, None, demand, banned=0, substitute=1)


@_for("_assert_async")
def _assertion(given: dict[str, Any]) -> Iterator[Limit]:
    demand = f"it must get a true condition: {given.get('assert_msg', 'the assertion has failed')}"
    yield Limit("self", None, None, demand, banned=0, substitute=1)


@_for("_linalg_check_errors")
def _factorization(given: dict[str, Any]) -> Iterator[Limit]:
    demand = (
        f"{given['api_name']} reports 0 unless it has failed, as it does for a matrix that is "
        "singular or not positive-definite"
    )
    yield Limit("info", 0, 0, demand, BadMatrix)


@_for("_linalg_svd _linalg_eigh linalg_eig _linalg_eigvals linalg_pinv linalg_lstsq")
def _iterative_solver(given: dict[str, Any]) -> Iterator[Limit]:
    argument = "A" if "A" in given else "self"
    if given[argument].is_floating_point():
        largest, demand = torch.finfo(given[argument].dtype).max, "the matrix must be finite"
        yield Limit(argument, -largest, largest, demand, BadMatrix)
