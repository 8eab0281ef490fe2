"""Marks where each backward pass starts, and where its gradients end."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from amppass import _torch, ir
from amppass.capture.frames import refuse
from amppass.capture.values import is_fake

if TYPE_CHECKING:
    from amppass.capture.tracer import Tracer


class Backward:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._marked: set[int] = set()

    def run(
        self, engine: Callable[..., Any], roots: Any, seeds: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Stands in for the call that starts the autograd engine."""
        tracer = self._tracer
        # A backward inside another, as in a reentrant checkpoint, only carries the outer one on.
        nested = _torch.current_autograd_node() is not None
        accumulates = kwargs["accumulate_grad"]
        if not nested:
            seeds = tuple(seed if seed is None else self._mark(ir.seed, seed) for seed in seeds)
        with contextlib.ExitStack() as hooks:
            for leaf in self._leaves(roots) if accumulates else ():
                if id(leaf) not in self._marked and not (nested and is_fake(leaf)):
                    hooks.enter_context(self._marking(leaf))
            # Handling backward() has switched the function mode off, but hooks need it.
            with tracer.functions:
                grads = engine(roots, seeds, *args, **kwargs)
        if accumulates or nested:
            return grads
        return tuple(grad if grad is None else self._mark(ir.gradient, grad) for grad in grads)

    def _mark(self, marker: Any, tensor: Tensor) -> Tensor:
        return self._tracer.recorder.mark(marker, tensor)

    def _leaves(self, roots: Any) -> list[Tensor]:
        tracer = self._tracer
        outside = {t.grad_fn: t.source for t in tracer.tensors.touched.values() if t.grad_fn}
        leaves = [root for root in roots if isinstance(root, Tensor) and root.is_leaf]
        pending = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
        seen = set()
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            if node in outside:
                refuse(
                    f"The backward pass leaves the step through {outside[node].path}, which was "
                    "computed before the call.",
                    "Detach that tensor, or compute it inside the step.",
                )
            seen.add(node)
            leaves += [node.variable] if hasattr(node, "variable") else []
            pending += [parent for parent, _ in node.next_functions]
        return leaves

    @contextlib.contextmanager
    def _marking(self, leaf: Tensor) -> Iterator[None]:
        """Mark a leaf's gradient before any hook of the user's sees it."""

        def mark(grad: Tensor | None) -> Tensor | None:
            if not is_fake(leaf):
                self._tracer.tensors.note_grad_read(leaf)
            return grad if grad is None else self._mark(ir.gradient, grad)

        if not is_fake(leaf):
            self._tracer.tensors.touch(leaf)
        with self._tracer.paused():
            handle = leaf.register_hook(mark)
            hooks = getattr(leaf, _torch.TENSOR_HOOK_TABLES[0])
            for key in list(hooks)[:-1]:  # the engine goes by the order of insertion
                hooks[key] = hooks.pop(key)
        self._marked.add(id(leaf))
        try:
            yield
        finally:
            self._marked.discard(id(leaf))
            handle.remove()


def check_seed_count(original: Callable[..., Any], seeds: Any, count: int) -> Any:
    """Stands in for the function that pairs seeds with outputs. Torch drops surplus ones."""
    paired = original(seeds, count)
    if len(paired) != count:
        raise RuntimeError(f"backward got {len(paired)} seeds for {count} outputs: give one each")
    return paired
