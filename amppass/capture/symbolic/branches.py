"""Branches on tensor data.

The graph so far is run to guess the answer, and the guess becomes an assumption that the graph
checks on every call. The graph is pure, so running it changes nothing.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from amppass import ir, symbols
from amppass.capture.base import (
    Position,
    innermost_line,
    on_one_line,
    running_frame,
    running_position,
)
from amppass.capture.guards import Source
from amppass.capture.recording import TraceContext, Values, is_fake
from amppass.capture.symbolic.expressions import Expr, HasExpr
from amppass.ir import aten
from amppass.lowering.one_run import a_third, fitted
from amppass.passes.analysis.costs import bytes_of
from amppass.randomness import RandomState

_MOST_PATHS = 4
# A number that has had more values than this is not one of a few choices.
_MOST_VALUES = 2
# If the values on the way to an answer add up to less, they cannot be what runs out of memory.
_LARGE_BYTES = 2**24


class Question(NamedTuple):
    """Where the step needs a value from the graph."""

    # Words a change from one answer to another.
    describe: Callable[[int, int], str]
    position: Position | None

    def change(self, before: int, now: int) -> str:
        text = self.describe(before, now)
        return f"{text} ({on_one_line(*self.position)})" if self.position else text


def _change_of_value(name: str, is_branch: bool, before: int, now: int) -> str:
    if is_branch:
        return f"a condition on {name} was {bool(before)}, and is now {bool(now)}"
    return f"an integer read from {name} was {before}, and is now {now}"


class Branches:
    def __init__(self, context: TraceContext, values: Values, known: Sequence[int]) -> None:
        self._context, self._values, self._program = context, values, context.program
        # The graph inputs that carry host expressions: as 0-d tensors, and as ints used as sizes.
        self.number_inputs: dict[fx.Node, Expr] = {}
        self.size_inputs: dict[fx.Node, Expr] = {}
        # The first answers, where a run of another trace has found them already.
        self._known = known
        self._answers: dict[fx.Node, int] = {}
        self._scalars: dict[fx.Node, Any] = {}
        self.questions: list[Question] = []

    def assume(self, node: fx.Node) -> int:
        """The value of a one-element node that holds an integer or a bool."""
        if node not in self._answers:
            is_branch = ir.dtype_of(node) == torch.bool
            past = ir.ancestors(node, stop=_is_of_the_model) if is_branch else set()
            if is_branch and not any(map(_is_of_the_model, past)):
                is_drawn = any(map(ir.is_random, past))
                decide = self._context.rules.decide
                self._answers[node] = decide(
                    lambda: node, lambda: bool(self._guess(node)), is_drawn
                )
            else:
                self._answers[node] = self._guess(node)
        return self._answers[node]

    def _guess(self, node: fx.Node) -> int:
        program, answer = self._program, self.next_answer()
        answer = int(self.value(node)) if answer is None else answer
        is_branch = ir.dtype_of(node) == torch.bool
        if not is_branch:
            self.note_pinned(answer)
        elif len(program.assumptions) == len(self._known) - 1:  # it has caused this trace
            self._note_wrong_guess()
        scalar = program.convert(program.emit(aten.reshape.default, node, []), dtype=torch.int64)
        self.add(scalar, answer, functools.partial(_change_of_value, self._name(node), is_branch))
        return answer

    def next_answer(self) -> int | None:
        index = len(self._program.assumptions)
        return self._known[index] if index < len(self._known) else None

    def add(self, node: fx.Node, answer: int, describe: Callable[[int, int], str]) -> None:
        """Assume the value of a 0-d int64 node."""
        self._program.assume(node, answer)
        self.questions.append(Question(describe, running_position()))

    def note_pinned(self, value: Any) -> None:
        """The trace holds for one value of a number that data or chance decides."""
        if self._context.history.count_values(innermost_line(), value) > _MOST_VALUES:
            self._context.rules.escalation.avoid_retraces()

    def note_pinned_setting(self, value: Any) -> None:
        """The same for a number in Python that may change, such as a count of steps."""
        if (count := self._context.history.count_values(innermost_line(), value)) > 1:
            reason = "It would be traced again for each value of a number that changes."
            self._context.rules.leave_optimizer(reason, count > _MOST_VALUES)

    def _note_wrong_guess(self) -> None:
        """A line that sorts values, say, takes another path in nearly every call."""
        paths = self._context.history.wrong_guesses.setdefault(innermost_line(), set())
        paths.add(tuple(self._known))
        if len(paths) > _MOST_PATHS:
            self._context.rules.escalation.avoid_retraces()

    def before_launch(self, node: fx.Node) -> Source | None:
        """Have the guard code read a node's value, if a few cheap ops on the inputs give it."""
        needed = sorted(ir.ancestors(node))
        sources = {buffer.input: buffer.source for buffer in self._values.inputs}
        sources |= {each: expr.source for each, expr in self.size_inputs.items()}
        inputs = [each for each in needed if each.op == "placeholder"]
        if any(map(_needs_the_graph, needed)) or not sources.keys() >= set(inputs):
            return None
        # The guards run before any branch is checked, and one may be there to protect such an op.
        if self._program.assumptions and any(map(ir.limits_of, needed)):
            return None
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for each in needed:
            copies[each] = graph.node_copy(each, copies.__getitem__)
        graph.output(copies[node])
        function = torch.no_grad()(fx.GraphModule(self._program.constants, graph).forward)
        arguments = ", ".join(str(sources[each]) for each in inputs)
        return self._context.guards.fetch(
            f"{self._context.guards.constant(function)}({arguments}).item()",
            f"the number read from {self._name(node)}",
        )

    def _name(self, node: fx.Node) -> str:
        """The nearest of the user's variables that the node is computed from."""
        names = {b.input: b.source.path for b in self._values.inputs if b.source}
        frame = running_frame()
        for name, value in frame.f_locals.items() if frame else ():
            if issubclass(type(value), HasExpr) and name.isidentifier():
                names[value.expr.node] = name
            elif is_fake(value) and hasattr(value, "amppass_alias") and name.isidentifier():
                names[value.amppass_alias.node] = name
        pending, seen = collections.deque([node]), {node}
        while pending:
            if (each := pending.popleft()) in names:
                return names[each]
            pending += [arg for arg in each.all_input_nodes if arg not in seen]
            seen.update(each.all_input_nodes)
        return "a tensor"

    def value(self, wanted: fx.Node) -> Any:
        """What a one-element node holds in this call."""
        with self.computed([wanted]) as (found,):
            return found.item()

    @contextlib.contextmanager
    def computed(self, wanted: list[fx.Node], with_draws: bool = False) -> Iterator[list[Any]]:
        """Yields the nodes' values. Meanwhile, the generators stand where the draws leave them."""
        program = self._program
        needed = ir.ancestors(*wanted, stop=self._scalars.__contains__)
        if with_draws or any(map(ir.is_random, needed)):  # each draw depends on those before it
            needed |= ir.ancestors(*filter(ir.is_random, program.nodes))
        order = [node for node in program.nodes if node in needed]
        scalars = [n for n in order if n.op == "call_function" and _is_scalar(ir.val(n))]
        inputs, results = self._real_inputs(), [*wanted, *scalars]
        given = inputs | {n: x for n, x in self._scalars.items() if not ir.is_random(n)}
        if sum(bytes_of(ir.val(n)) for n in order if n not in given) > _LARGE_BYTES:
            order, given, results = self._fitted(order, given, results)
        with RandomState(program, with_draws).preserved(), torch.no_grad():
            found = _run(order, given, results)
            self._scalars |= {
                n: x.clone() for n, x in zip(scalars, found[len(wanted) :], strict=True)
            }
            yield found[: len(wanted)]

    def _fitted(
        self, order: list[fx.Node], given: dict[fx.Node, Any], results: list[fx.Node]
    ) -> tuple[list[fx.Node], dict[fx.Node, Any], list[fx.Node]]:
        """The same three for a graph that takes less memory. What is given are its inputs."""
        part = self._program.copy()
        twins = dict(zip(self._program.nodes, part.nodes, strict=True))
        part.device = ir.main_device(part.graph)
        part.output.meta.update(self._program.origin)
        part.return_only([twins[node] for node in results])
        values = [given[node] for node in self._program.inputs]
        for node in (n for n in order if n in given and n.op != "placeholder"):
            with part.before(twins[node]):
                twins[node].replace_all_uses_with(part.add_input("known", ir.val(node)))
            values.append(given[node])
        part.reduce_to(part.outputs, [twins[node] for node in order if node not in given])
        part, _ = fitted(part, a_third)
        return part.nodes[:-1], dict(zip(part.inputs, values, strict=True)), part.outputs

    def _real_inputs(self) -> dict[fx.Node, Any]:
        program = self._program
        found = {
            buffer.input: buffer.real.detach() for buffer in self._values.inputs if buffer.input
        }
        for node, expr in self.number_inputs.items():
            found[node] = torch.tensor(
                float(expr.hint), dtype=torch.float64, device=ir.val(node).device
            )
        found |= {node: expr.hint for node, expr in self.size_inputs.items()}
        for node in program.graph.find_nodes(op="get_attr"):
            found[node] = program.constants[node.target]
        return found


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and symbols.known_equal(value.numel(), 1)


def _run(order: list[fx.Node], given: dict[fx.Node, Any], results: list[fx.Node]) -> list[Any]:
    found, kept = dict(given), set(results)
    last_use = {arg: node for node in order for arg in node.all_input_nodes}
    for node in order:
        if node not in found:
            args, kwargs = fx.map_arg((node.args, node.kwargs), found.__getitem__)
            found[node] = ir.call_checked(_alone(node), ir.line_of(node), *args, **kwargs)
            del args, kwargs
        for arg in node.all_input_nodes:
            if last_use[arg] is node and arg not in kept:
                found.pop(arg, None)
    return [found[node] for node in results]


def _is_of_the_model(node: fx.Node) -> bool:
    return ir.is_heavy(node) or node.target is ir.gradient


def _needs_the_graph(node: fx.Node) -> bool:
    return _is_of_the_model(node) or ir.is_random(node) or ir.is_exchange(node)


def _alone(node: fx.Node) -> Any:
    """The node's op. Tracing sends nothing, so a collective guesses that all ranks are alike."""
    if node.target is ir.collectives.all_gather_into_tensor.default:
        return lambda x, ranks, _: torch.cat([x] * ranks)
    if node.target is ir.collectives.reduce_scatter_tensor.default:
        return lambda x, _, ranks, __: x.chunk(ranks)[0]
    if node.target in (ir.gather, ir.scatter_sum):
        return lambda x, *_: _repeated(x, ir.val(node).shape)
    return (lambda x, *_: x) if ir.is_collective(node) else node.target


def _repeated(part: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    flat = part.flatten() if part.numel() else part.new_zeros(1)
    return flat.repeat(-(-shape.numel() // len(flat)))[: shape.numel()].view(shape)
