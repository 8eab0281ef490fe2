from functools import partial

import pytest
import torch
from small_graphs import Graph, aten

from amppass import ir
from amppass.passes.keep_out_of_range_ops import keep_out_of_range_ops


@pytest.mark.parametrize(
    ("factor", "dtype", "is_kept"),
    [(1e6, torch.float16, True), (1e3, torch.float16, False), (1e6, torch.bfloat16, False)],
)
def test_a_matmul_is_kept_if_an_operand_is_known_to_outgrow_the_dtype(factor, dtype, is_kept):
    g = Graph()
    x = g.given("x", torch.ones(2, 2))
    large = g.emit(aten.mul.Tensor, g.emit(aten.sigmoid.default, x), factor)
    g.add_output(product := g.emit(aten.mm.default, large, x))
    g.after_passes(partial(keep_out_of_range_ops, dtype=dtype))
    assert bool(ir.notes(product).keep_fp32) == is_kept
    assert ir.notes(large).range == pytest.approx((0, factor), rel=1e-3, abs=1e-3)
