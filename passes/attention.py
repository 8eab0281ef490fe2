"""Gives each attention the kernel that suits its dtype, now that the dtype is known.

Torch chooses: its own attention and the derivative are traced on operands like the node's, and the
two halves replace the forward and the backward node. Chosen during the fp32 trace, flash attention
would never be picked on CUDA.

    out = attention(q, k, v)    ->    out, lse, ... = _scaled_dot_product_flash_attention(q, k, v)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import sdpa_kernel

from amppass import ir
from amppass.ir import Program, aten


def choose_attention_kernels(program: Program) -> None:
    kernels: dict[str, _Kernel] = {}
    forwards: dict[fx.Node | None, tuple[_Kernel, dict[fx.Node, Any]]] = {}
    results: dict[fx.Node, Any] = {}

    def splice_forward(node: fx.Node, args: Any) -> tuple[_Kernel, dict[fx.Node, Any]]:
        backends = node.meta["attention_backends"]
        key = repr((fx.map_arg(args, lambda arg: (ir.val(arg), ir.val(arg).stride())), backends))
        if key not in kernels:
            kernels[key] = _Kernel(program, args, backends)
        return kernels[key], kernels[key].splice(program, args, {})

    for node in program.nodes:
        if node.target is ir.attention:
            with program.before(node):
                kernel, made = forwards[node] = splice_forward(node, node.args)
            results[node] = made[kernel.results[0]]
            results[node].meta["precision"] = node.meta.get("precision")
        elif node.target is ir.attention_backward:
            grad, _, *args = node.args
            with program.before(node):
                kernel, made = forwards.get(ir.attention_of(node)) or splice_forward(node, args)
                made = kernel.splice(program, args, made, grad)
            results |= {item: made[kernel.results[1 + item.args[1]]] for item in node.users}  # type: ignore[operator]
    for old, new in results.items():
        old.replace_all_uses_with(new)
    for node in reversed(program.nodes):
        if node in results or node.target is ir.attention_backward:
            program.graph.erase_node(node)
    program.remove_dead_code()


class _Kernel:
    """Torch's attention and its derivative, for one kind of operands."""

    def __init__(self, program: Program, args: Any, backends: list[Any]) -> None:
        def joint(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grad: Tensor) -> Any:
            qkv = [x.detach().requires_grad_() for x in (q, k, v)]
            # Anomaly mode would read the values of fake tensors.
            with torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
                out = ir.attention(*qkv, mask, *args[4:])
                return out, *torch.autograd.grad(out, qkv, grad)

        operands = [arg and program.fake_like(ir.val(arg)) for arg in args[:4]]
        with sdpa_kernel(backends), program.faking():
            out = ir.attention(*operands, *args[4:])
            graph = make_fx(joint)(*operands, torch.empty_like(out)).graph
        *self._operands, self._grad = graph.find_nodes(op="placeholder")
        # The output, and the gradients of q, k and v.
        self.results: Any = graph.output_node().args[0]
        self._calls = [node for node in graph.nodes if node.op == "call_function"]
        self._backward = {self._grad}
        for node in self._calls:
            self._backward.update([] if self._backward.isdisjoint(node.all_input_nodes) else [node])

    def splice(
        self, program: Program, args: Any, forward: dict[fx.Node, Any], grad: Any = None
    ) -> dict[fx.Node, Any]:
        """Copy the forward half into the program, or the backward half if there is a gradient."""
        made = forward | dict(zip(self._operands, args, strict=False)) | {self._grad: grad}
        for node in self._calls:
            if node.target is aten.detach.default:
                made[node] = made.get(node.all_input_nodes[0])
            elif (node in self._backward) == (grad is not None):
                op = _PURE_FORMS.get(node.target, node.target)
                call_args, call_kwargs = fx.map_arg((node.args, node.kwargs), made.__getitem__)
                made[node] = program.emit(op, *call_args, **call_kwargs)
        return made


_PURE_FORMS = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.add_.Tensor: aten.add.Tensor,
}
