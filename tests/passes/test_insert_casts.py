from functools import partial

import torch
from small_graphs import aten, linear_step

from amppass import ir
from amppass.passes.insert_casts import insert_casts

TO_BF16 = partial(insert_casts, dtype=torch.bfloat16)


def test_forward_and_backward_share_a_cast_and_see_its_rounding():
    g = linear_step([[1 + 2**-10, 2.0]]).after_passes(TO_BF16)
    assert [user.target for user in g.inputs[0].users] == [ir.cast]
    assert g.run()["loss"] == 11 and g.values["w"].tolist() == [[2.0], [2.0]]


def test_an_op_that_is_to_be_kept_stays_in_fp32_with_its_reason():
    g = linear_step()
    forward, backward = g.find(aten.mm.default)
    ir.notes(forward).keep_in_fp32("a reason")
    g.after_passes(TO_BF16)
    assert (ir.dtype_of(forward), ir.dtype_of(backward)) == (torch.float32, torch.bfloat16)
    assert ir.notes(forward).precision == "fp32: a reason"
