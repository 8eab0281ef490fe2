import torch
from small_graphs import Graph, aten

from amppass.passes.add_masters import add_masters


def test_a_step_too_small_for_16_bits_adds_up_in_the_master():
    g = Graph()
    w = g.given("w", torch.ones(1, dtype=torch.bfloat16), "parameter")
    g.write(w, g.emit(aten.add.Tensor, w, 2**-10))
    g.after_passes(add_masters).run(w_master=[1.0])
    assert (g.values["w"].item(), g.values["w_master"].item()) == (1, 1 + 2**-10)
    for _ in range(7):
        g.run()
    assert g.values["w"].item() == 1 + 2**-7
