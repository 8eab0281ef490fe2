import pytest
import torch
from small_graphs import linear_step

from amppass.passes.check_gradients import check_gradients
from amppass.passes.gate_writes import gate_writes


@pytest.mark.parametrize(("x", "weights"), [(1.0, [2.0, 2.0]), (torch.nan, [3.0, 4.0])])
def test_one_bad_element_withholds_the_whole_write(x, weights):
    g = linear_step([[x, 2.0]]).after_passes(check_gradients, gate_writes)
    g.run()
    assert g.values["w"].flatten().tolist() == weights
