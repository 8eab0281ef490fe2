"""Marks where each backward pass starts, and where its gradients end."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from amppass import _torch, ir
from amppass.capture.base import Rules, refuse
from amppass.capture.parts import Parts, Rule
from amppass.capture.recording import is_fake
from amppass.capture.rules.anomaly_mode import Anomalies, autograd_nodes
from amppass.capture.rules.distributed import Distributed
from amppass.capture.rules.fsdp import Fsdp
from amppass.capture.rules.function_mode import FunctionMode
from amppass.capture.state import TensorNames
from amppass.ir import aten


class Backward(Rule):
    def __init__(
        self,
        parts: Parts,
        mode: FunctionMode,
        distributed: Distributed,
        fsdp: Fsdp,
        anomalies: Anomalies,
        absent: frozenset[tuple[str, int]],
        sums_gradients: bool,
    ) -> None:
        super().__init__(parts)
        self._mode, self._distributed = mode, distributed
        self._anomalies, self._fsdp = anomalies, fsdp
        # Parameters that must get a gradient, if only zeros, since the open window holds one.
        self._absent, self._passes = absent, 0
        self._has_accumulated, self._sums_gradients = False, sums_gradients
        self._marked: set[int] = set()
        self._reached: set[int] = set()
        # For each gradient marker, the tensor whose gradient it is.
        self.leaves: dict[fx.Node, Tensor] = {}

    def register(self, rules: Rules) -> None:
        rules.patches[torch.autograd, _torch.ENGINE_ENTRY] = self._run
        rules.patches[torch.autograd, _torch.SEED_PAIRING] = _check_seed_count
        rules.patches[torch.autograd, _torch.SEED_CHECK] = _check_seed_shapes

    def _run(
        self, engine: Callable[..., Any], roots: Any, seeds: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Stands in for the call that starts the autograd engine."""
        # A backward inside another, as in a reentrant checkpoint, only carries the outer one on.
        nested = _torch.current_autograd_node() is not None
        accumulates = kwargs["accumulate_grad"]
        if not nested:
            self._report_loss(roots[0], accumulates)
            mark = self._recorder.mark
            seeds = tuple(seed if seed is None else mark(ir.seed, seed) for seed in seeds)
        with contextlib.ExitStack() as hooks:
            if not nested:
                hooks.enter_context(self._fsdp.during_backward())
            if accumulates and not nested:
                extra = self._take_absent(hooks)
                roots, seeds = (*roots, *extra), (*seeds, *map(torch.zeros_like, extra))
                self._reached = set()
            for leaf in self._leaves(roots) if accumulates else ():
                if id(leaf) not in self._marked and not (nested and is_fake(leaf)):
                    hooks.enter_context(self._marking(leaf))
            # Handling backward() has switched the function mode off, but hooks need it.
            with self._mode:
                grads = self._anomalies.around(engine)(roots, seeds, *args, **kwargs)
                if accumulates and not nested:
                    if late := self._fsdp.late_gradients():
                        for leaf in (leaf for leaf in late if id(leaf) not in self._marked):
                            hooks.enter_context(self._marking(leaf))
                        engine((*late,), (*late.values(),), False, False, (), **kwargs)
                    self._distributed.after_backward(self._reached)
        self._passes += accumulates and not nested
        if accumulates or nested:
            return grads
        inputs = zip(grads, args[2], strict=True)
        return tuple(self._mark_gradient(grad, leaf, accumulates=False) for grad, leaf in inputs)

    def _take_absent(self, undo: contextlib.ExitStack) -> list[Tensor]:
        """One that has been frozen since it got its gradient is thawed for this pass."""
        names = sorted(name for name, number in self._absent if number == self._passes)
        with self._context.paused():
            known = TensorNames(self._context, self._walker).parameters() if names else {}
            found = [known[name] for name in names if name in known]
            for parameter in found:
                self._tensors.touch(parameter)
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(True)
        return found

    def _report_loss(self, root: Any, accumulates: bool) -> None:
        """The root of the first `backward()`, or of the first `autograd.grad` if there is none."""
        program = self._context.program
        if (
            not isinstance(root, Tensor)
            or _torch.is_transformed(root)
            or self._has_accumulated
            or (program.loss and not accumulates)
        ):
            return
        self._has_accumulated = accumulates
        with self._context.internal():
            node = self._values.read(_torch.wrappers.plain_tensors(root)[0])
            if root.is_complex():
                node = program.emit(aten.abs.default, node)
            program.loss = program.emit(aten.mean.default, node, dtype=torch.float32)

    def _mark_gradient(self, grad: Tensor | None, leaf: Any, accumulates: bool) -> Tensor | None:
        if grad is None:
            return None
        marked = self._recorder.mark(ir.gradient, grad)
        markers = self._recorder.markers
        if not markers or (len(markers) > 1 and self._sums_gradients):
            refuse(
                f"A gradient is a {type(grad).__name__}, which is not one tensor that amppass can "
                "check, or sum over calls and ranks.",
                "Have the backward pass give ordinary gradients.",
            )
        for node in markers:
            ir.notes(node).accumulates, ir.notes(node).backward_pass = accumulates, self._passes
            self.leaves[node] = _torch.untransformed(leaf)
        return marked

    def _leaves(self, roots: Any) -> list[Tensor]:
        outside = {t.grad_fn: t.source for t in self._tensors.touched.values() if t.grad_fn}
        leaves = [x for x in roots if isinstance(x, Tensor) and x.is_leaf and x.requires_grad]
        for node in autograd_nodes(roots):
            if node in outside:
                refuse(
                    f"The backward pass leaves the step through {outside[node].path}, which was "
                    "computed before the call.",
                    "Detach that tensor, or compute it inside the step.",
                )
            leaves += [node.variable] if hasattr(node, "variable") else []
        return [leaf for leaf in leaves if leaf.requires_grad]  # one may have been frozen since

    @contextlib.contextmanager
    def _marking(self, leaf: Tensor) -> Iterator[None]:
        """Mark a leaf's gradient before any hook of the user's sees it."""

        def mark(grad: Tensor | None) -> Tensor | None:
            if not is_fake(leaf):
                self._tensors.note_grad_read(leaf)
                self._reached.add(id(leaf))
            return self._mark_gradient(grad, leaf, accumulates=True)

        if not is_fake(leaf):
            self._tensors.touch(leaf)
        with self._context.paused():
            table = _torch.TENSOR_HOOK_TABLES[0]
            had_table = getattr(leaf, table) is not None
            handle, hooks = leaf.register_hook(mark), getattr(leaf, table)
            if had_table:  # swap_tensors leaves a table behind, but cuts it off from autograd
                setattr(leaf, table, hooks)
            for key in list(hooks)[:-1]:  # the engine goes by the order of insertion
                hooks[key] = hooks.pop(key)
        self._marked.add(id(leaf))
        try:
            yield
        finally:
            self._marked.discard(id(leaf))
            handle.remove()
            if not (had_table or hooks):  # or hooks that are added after a swap would never run
                with self._context.paused():
                    setattr(leaf, table, None)


def _check_seed_count(original: Callable[..., Any], seeds: Any, count: int) -> Any:
    """Stands in for the function that pairs seeds with outputs. Torch drops surplus ones."""
    paired = original(seeds, count)
    if len(paired) != count:
        raise RuntimeError(f"backward got {len(paired)} seeds for {count} outputs: give one each")
    return paired


def _check_seed_shapes(
    original: Callable[..., Any], outputs: Any, seeds: Any, is_grads_batched: bool
) -> Any:
    """Stands in for torch's own check, which fails to name any output but the first."""
    for index, (output, seed) in enumerate(zip(outputs, seeds, strict=True)):
        if (
            isinstance(output, Tensor)
            and isinstance(seed, Tensor)
            and seed.shape[is_grads_batched:] != output.shape
        ):
            batched = ", after its batch dimension," if is_grads_batched else ""
            raise RuntimeError(
                f"Mismatch in shape: grad_output[{index}] has the shape {list(seed.shape)}, but"
                f"{batched} must have that of output[{index}], {list(output.shape)}"
            )
    return original(outputs, seeds, is_grads_batched)
