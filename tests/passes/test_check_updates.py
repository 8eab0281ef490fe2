import pytest
import torch
from small_graphs import linear_step

from amppass.passes.check_gradients import check_gradients
from amppass.passes.check_updates import check_updates
from amppass.runtime.suspects import Suspects


@pytest.mark.parametrize(("w", "spoiled"), [(3.0, False), (-3e38, True), (torch.inf, False)])
def test_a_weight_is_reported_if_the_update_makes_it_infinite(w, spoiled):
    g = linear_step([[3e38, 1.0]], [[w], [1.0]]).after_passes(check_gradients, check_updates)
    assert Suspects(g).weights == ["w"] and g.run()["spoiled"].tolist() == [spoiled]
