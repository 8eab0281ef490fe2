from functools import partial

import pytest
import torch
from small_graphs import linear_step

from amppass.passes.check_forward_overflow import check_forward_overflow
from amppass.passes.check_gradients import check_gradients
from amppass.passes.insert_casts import insert_casts


@pytest.mark.parametrize(
    ("x", "overflowed"),
    [(1.0, []), (7e4, ["x"]), (3e4, ["result"]), (torch.inf, []), (torch.nan, [])],
)
def test_only_the_first_value_that_fp16_spoils_is_named(x, overflowed):
    cast = partial(insert_casts, dtype=torch.float16)
    g = linear_step([[x, 2.0]]).after_passes(cast, check_gradients, check_forward_overflow)
    outputs = g.run()
    flags = zip(["x", "w", "result"], outputs["overflowed"], strict=True)
    assert [name for name, flag in flags if flag] == overflowed
    assert outputs["fits"] == (not overflowed)
