"""An update that turns a finite weight into one that is not."""

import warnings

import pytest
import torch
from support import BF16, FP16, FP32, eager, nan_batch, parameter, sgd, textbook
from torch import nn

import amppass


def lookups(count, **options):
    """Only the last table has a row that no batch uses."""
    tables = nn.ModuleList(nn.Embedding(2 + (i == count - 1), 4 + i) for i in range(count))
    opt = torch.optim.AdamW(tables.parameters(), eps=1.0)

    @amppass.compile(**options)
    def step(rows):
        sum(table(rows).sum() for table in tables).backward()
        opt.step()
        opt.zero_grad()

    return step, tables, opt


@pytest.mark.parametrize(("backend", "count"), [("eager", 2), ("inductor", 2), ("inductor", 9)])
def test_it_is_reported_once_with_its_parameter_and_call(backend, count):
    (step, tables, opt), rows = lookups(count, dtype=BF16, backend=backend), torch.arange(2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        for eps in (1.0, 1.0, 0.0, 0.0, 0.0):
            opt.param_groups[0]["eps"] = eps
            step(rows)
    [message] = [str(each.message) for each in caught if "not finite" in str(each.message)]
    assert message.startswith(
        f"tables.{count - 1}.weight became not finite in the update of call 3"
    )
    assert "So did" not in message and tables[-1].weight[2].isnan().all()


def test_the_call_that_creates_the_state_is_checked_too():
    step, _, opt = lookups(1, dtype=FP32, backend="eager")
    opt.param_groups[0]["eps"] = 0.0
    with pytest.warns(RuntimeWarning, match="tables.0.weight became not finite"):
        step(torch.arange(2))


def test_a_weight_that_outgrows_its_16_bits():
    weight = parameter(65000.0, dtype=FP16)
    opt = torch.optim.SGD([weight], lr=1000.0)

    @eager
    def step():
        (-weight.sum()).backward()
        opt.step()

    with pytest.warns(RuntimeWarning, match="became not finite"):
        step()


@pytest.mark.filterwarnings("error:.*became not finite")
def test_neither_a_skipped_call_nor_a_weight_that_was_infinite_counts():
    step = eager(textbook(*sgd()))
    step(*nan_batch())
    assert step.skipped

    mask = parameter(0.0, -torch.inf)
    opt = torch.optim.SGD([mask], lr=1.0)
    eager(lambda: (mask.exp().sum().backward(), opt.step()))()
    assert mask.tolist() == [-1.0, -torch.inf]
