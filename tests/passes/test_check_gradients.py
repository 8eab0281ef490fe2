import pytest
import torch
from small_graphs import Graph, linear_step

from amppass.passes.check_gradients import check_gradients


@pytest.mark.parametrize(("x", "finite"), [(3e38, True), (torch.inf, False), (torch.nan, False)])
def test_the_flag_says_whether_every_element_is_finite(x, finite):
    assert linear_step([[x, x]]).after_passes(check_gradients).run()["finite"] == finite


def test_a_graph_without_a_gradient_gets_no_flag():
    assert Graph().after_passes(check_gradients).finite is None
