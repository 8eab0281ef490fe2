import pytest
import torch
from small_graphs import linear_step

from amppass.passes.check_gradients import check_gradients
from amppass.passes.find_skip_cause import find_skip_cause
from amppass.runtime.suspects import Suspects


@pytest.mark.parametrize(("x", "cause"), [(1.0, None), (torch.nan, "input"), (-torch.inf, "loss")])
def test_the_first_value_that_is_not_finite_is_the_cause(x, cause):
    g = linear_step([[x, 1.0]]).after_passes(check_gradients, find_skip_cause)
    kinds = {-1: None} | dict(enumerate(each.kind for each in Suspects(g).causes))
    assert kinds[g.run()["first_cause"].item()] == cause
