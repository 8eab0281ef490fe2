from functools import partial

import pytest
import torch
from small_graphs import Graph, aten
from support import assert_same

from amppass import ir
from amppass.passes.insert_casts import insert_casts
from amppass.passes.scale_operands import scale_operands

SETTINGS = [1], [1], [1], False, [0], 1
OPS = {
    "mm": (aten.mm.default, [(4, 8), (8, 5)], ()),
    "addmm": (aten.addmm.default, [(5,), (4, 8), (8, 5)], ()),
    "bmm": (aten.bmm.default, [(2, 4, 8), (2, 8, 5)], ()),
    "convolution": (aten.convolution.default, [(2, 3, 8), (4, 3, 3), (4,)], SETTINGS),
    "its backward": (
        aten.convolution_backward.default,
        [(2, 4, 8), (2, 3, 8), (4, 3, 3)],
        ([4], *SETTINGS, [True] * 3),
    ),
}


@pytest.mark.parametrize("size", [0.0, 1e-12, 1e9])
@pytest.mark.parametrize("name", OPS)
def test_operands_of_any_size_are_multiplied_in_fp16(name, size):
    g, (op, shapes, settings) = Graph(), OPS[name]
    sizes = [size**2 if len(shape) == 1 else size for shape in shapes]  # a bias is like a product
    operands = [g.given(f"x{i}", sizes[i] * torch.randn(shape)) for i, shape in enumerate(shapes)]
    node = g.emit(op, *operands, *settings)
    for result in [node] if ir.dtype_of(node) else [g.item(node, i) for i in range(3)]:
        g.add_output(result)
    exact, ir.notes(node).scaled = g.run(), True
    g.after_passes(scale_operands, partial(insert_casts, dtype=torch.float16))
    assert [ir.dtype_of(n.args[0]) for n in g.nodes if ir.is_heavy(n)] == [torch.float16]
    assert_same(g.run(), exact, 2e-3)


@pytest.mark.parametrize(
    ("values", "factor"),
    [([3.0, 4.0], 16), ([2.0**-100], 2.0**107), ([], 1), ([0.0], 1), ([torch.inf], 1)],
)
def test_the_factor_is_a_power_of_two(values, factor):
    assert ir.range_factor(torch.tensor(values), 7) == factor
