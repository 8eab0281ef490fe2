from functools import partial

import pytest
from amppass.passes.widen_overflowed_ops import widen_overflowed_ops
from small_graphs import aten, linear_step

from amppass import ir


@pytest.mark.parametrize(("site", "reason"), [("#1", "it overflows float16"), ("#2", None)])
def test_an_op_and_its_derivative_share_a_site_and_are_widened_together(site, reason):
    g = linear_step().after_passes(partial(widen_overflowed_ops, sites=frozenset([site])))
    products = map(ir.notes, g.find(aten.mm.default))
    assert [(each.site, each.keep_fp32) for each in products] == [("#1", reason)] * 2
