import torch
from small_graphs import Graph, aten

from amppass import ir
from amppass.passes.keep_sensitive_ops import keep_sensitive_ops


def test_the_matmul_that_positions_feed_is_kept_and_no_other():
    g = Graph()
    w = g.given("w", torch.ones(1, 4), "parameter")
    positions = g.convert(g.emit(aten.arange.default, 1000), dtype=torch.float32)
    angles = g.emit(aten.mm.default, g.emit(aten.unsqueeze.default, positions, 1), w)
    later = g.emit(aten.mm.default, g.emit(aten.sin.default, angles), g.emit(aten.t.default, w))
    g.add_output(later)
    g.after_passes(keep_sensitive_ops)
    assert ir.notes(angles).keep_fp32 == "it is fed by integer positions"
    assert ir.notes(later).keep_fp32 is None
