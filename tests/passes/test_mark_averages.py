from functools import partial

import pytest
from small_graphs import linear_step

from amppass import ir
from amppass.passes.mark_averages import mark_averages


@pytest.mark.parametrize(("in_ddp", "user"), [(False, "amppass.average"), (True, "aten.sub")])
def test_a_gradient_is_averaged_before_the_update_unless_ddp_does_that(in_ddp, user):
    g = linear_step()
    (gradient,) = g.find(ir.gradient)
    ir.notes(gradient).in_ddp = in_ddp
    g.after_passes(partial(mark_averages, group="group", ranks=2))
    assert [str(ir.packet(each)) for each in gradient.users] == [user] and g.groups == {"group": 2}
