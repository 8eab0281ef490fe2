"""Builds a `Program` by hand, so that a pass can be tested without capture."""

import torch

from amppass import ir
from amppass.pass_manager import PassManager

aten = torch.ops.aten


class Graph(ir.Program):
    """Remembers a real value for each input, and can be run on them."""

    def __init__(self):
        super().__init__()
        self.origin = {"stack_trace": '  File "train.py", line 1, in step\n'}
        self.output.meta.update(self.origin)
        self.values = {}

    def given(self, name, value, role="argument"):
        self.values[name] = torch.as_tensor(value)
        node = self.add_input(name, self.fake_like(self.values[name]))
        ir.notes(node).role, ir.notes(node).source = role, name
        return node

    def after_passes(self, *passes):
        """The manager verifies the graph after each."""
        PassManager(self).run(*passes)
        return self

    def run(self, **values):
        """The outputs by name, or by place if they have none. Writes go to `self.values`."""
        self.values |= {name: torch.as_tensor(value) for name, value in values.items()}
        outputs = self.copy().module()(*(self.values[node.name] for node in self.inputs))
        roles = enumerate(self.signature.outputs)
        return {role.name or place: outputs[place] for place, role in roles}

    def ops(self):
        calls = (node for node in self.nodes if node.op == "call_function")
        return [node.target.__name__.partition(".")[0] for node in calls]


def linear_step(x=((1.0, 2.0),), w=((3.0,), (4.0,))):
    """What capture makes of `(x @ w).sum().backward(); w -= w.grad`. The gradient is `x.T`."""
    g = Graph()
    x, w = g.given("x", x), g.given("w", w, "parameter")
    y = g.emit(aten.mm.default, x, w)
    g.loss = g.emit(aten.sum.default, y)
    seed = g.emit(ir.seed, g.emit(aten.ones_like.default, y))
    product = g.emit(aten.mm.default, g.emit(aten.t.default, x), seed)
    ir.notes(y).forward_op = ir.notes(product).forward_op = 1
    ir.notes(product).phase = "backward"
    gradient = g.emit(ir.gradient, product)
    ir.notes(gradient).parameter, ir.notes(gradient).accumulates = "w", True
    proposal = g.emit(ir.propose, g.emit(aten.sub.Tensor, w, gradient), w)
    ir.notes(proposal).in_update = ir.notes(proposal).has_update = True
    g.write(w, proposal)
    return g


def attention(mask=None):
    """A graph of one attention over four tokens, and its operands. `mask` builds that operand."""
    g, values = Graph(), torch.randn(3, 1, 2, 4, 8).unbind()
    qkv = [g.given(name, value.clone()) for name, value in zip("qkv", values, strict=True)]
    out = g.emit(ir.attention, *qkv, mask and mask(g), 0.0, False, None, False)
    g.add_output(out)
    return g, out, values
