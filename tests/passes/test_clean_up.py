import pytest
import torch
from small_graphs import Graph, linear_step
from support import both_ways

from amppass import ir
from amppass.passes.clean_up import clean_up


def test_markers_and_held_values_go():
    g = linear_step().after_passes(clean_up)
    assert g.ops() == ["mm", "ones_like", "t", "mm", "sub", "clone", "copy_"]
    assert g.run() == {} and g.values["w"].tolist() == [[2.0], [2.0]]


def test_a_result_does_not_come_to_share_an_input_s_memory():
    g = Graph()
    g.add_output(g.emit(ir.gradient, g.given("x", [1.0])))
    assert g.after_passes(clean_up).run()[0].data_ptr() != g.values["x"].data_ptr()


@pytest.mark.parametrize("copy", [torch.clone, lambda x: x.to(copy=True)])
def test_a_copy_of_a_slice_starts_at_its_own_first_element(copy):
    both_ways(lambda wrap: wrap(lambda x: copy(x[2:]).as_strided([2], [1], 0) * 1)(torch.arange(6)))
