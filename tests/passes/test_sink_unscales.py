from small_graphs import Graph, aten, linear_step

from amppass import ir
from amppass.passes.scale_seeds import scale_seeds
from amppass.passes.sink_unscales import sink_unscales


def test_the_scale_passes_through_a_matmul():
    g = linear_step().after_passes(scale_seeds, sink_unscales)
    assert "scale t mm unscale gradient" in " ".join(g.ops())
    g.run(loss_scale=1024.0)
    assert g.values["w"].tolist() == [[2.0], [2.0]]


def test_the_scale_comes_off_before_a_clamp_and_the_gradient_is_marked_there():
    g = Graph()
    doubled = g.emit(aten.mul.Tensor, g.emit(ir.seed, g.given("x", [0.25, 3.0])), 2)
    g.add_output(g.emit(aten.clamp.default, doubled, -1, 1))
    g.after_passes(scale_seeds, sink_unscales)
    assert g.ops() == ["seed", "scale", "mul", "unscale", "gradient", "clamp"]
    assert g.run(loss_scale=1024.0)[0].tolist() == [0.5, 1.0]
