from functools import partial

import pytest
import torch
from small_graphs import aten, linear_step

from amppass import ir
from amppass.passes.apply_precision_plan import apply_precision_plan
from amppass.passes.name_values import name_values

EMPTY = ir.PrecisionPlan()


@pytest.mark.parametrize(
    ("plan", "dtype", "marks"),
    [
        (EMPTY.with_overflows(["#1"]), torch.float16, ["it overflows float16"] * 2),
        (EMPTY.with_overflows(["#2"]), torch.float16, [False, False]),
        (EMPTY.with_overflows(["#1"]), torch.bfloat16, [False, False]),
        (EMPTY.adding(ir.Repair("widen", ("#1/forward",), "why")), torch.bfloat16, ["why", False]),
        (EMPTY.adding(ir.Repair("scale", ("#1/backward",), "why")), torch.float16, [False, True]),
    ],
)
def test_a_repair_marks_the_forward_op_its_derivative_or_both(plan, dtype, marks):
    apply = partial(apply_precision_plan, plan=plan, dtype=dtype)
    products = map(ir.notes, linear_step().after_passes(name_values, apply).find(aten.mm.default))
    assert [each.keep_fp32 or each.scaled for each in products] == marks
