"""An audit keeps within the memory that is free."""

import warnings

import pytest
import torch
from support import BF16, assert_same, batch, eager, sgd, textbook, weights

from amppass.audit import interpreter


def trained(**options):
    torch.manual_seed(0)
    model, opt = sgd()
    step = eager(textbook(model, opt), dtype=BF16, **options)
    for _ in range(3):
        step(*batch())
    return step, weights(model)


def exhaust_allocator(*_):
    return torch.empty(2**60)


@pytest.mark.parametrize("replacement", [lambda _: 100, exhaust_allocator])
def test_an_audit_that_does_not_fit_is_left_out_and_says_so_once(replacement, monkeypatch):
    monkeypatch.setattr(interpreter, "free_bytes", replacement)
    with warnings.catch_warnings(record=True) as said:
        step, found = trained(audit=1)
    assert sum("left out, because it does not fit" in str(w.message) for w in said) == 1
    assert_same(found, trained(audit=False)[1])
    assert "Nothing was measured, because it does not fit" in str(step.audit(*batch()))
