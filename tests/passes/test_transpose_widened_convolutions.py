from functools import partial

import pytest
import torch
from small_graphs import Graph, aten

from amppass import ir
from amppass.passes.apply_precision_plan import apply_precision_plan
from amppass.passes.transpose_widened_convolutions import transpose_widened_convolutions


@pytest.mark.parametrize(("stride", "site", "reads_input"), [(1, "a", 0), (2, "a", 1), (1, "b", 1)])
def test_the_gradient_of_the_input_is_the_same_without_the_input(stride, site, reads_input):
    g, settings = Graph(), ([stride] * 2, [1, 2], [1, 2], False, [0, 0], 2)
    x, w = g.given("x", torch.randn(2, 4, 7, 9)), g.given("w", torch.randn(6, 2, 3, 2))
    output = aten.convolution(g.values["x"], g.values["w"], None, *settings)
    given = g.given("gradient", output), x, w, None, *settings, [True, False, False]
    ir.notes(node := g.emit(aten.convolution_backward.default, *given)).site = site
    g.add_output(g.item(node, 0))
    expected, plan = g.run(), ir.PrecisionPlan().adding(ir.Repair("widen", ("a",), "why"))
    repair = partial(apply_precision_plan, plan=plan, dtype=torch.bfloat16)
    g.after_passes(repair, transpose_widened_convolutions, ir.Program.remove_dead_code)
    assert len(x.users) == reads_input
    torch.testing.assert_close(g.run(), expected)
