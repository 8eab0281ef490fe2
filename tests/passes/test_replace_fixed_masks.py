import pytest
import torch
from small_graphs import aten, attention

from amppass.passes.replace_fixed_masks import replace_fixed_masks


def ones(g):
    return g.emit(aten.ones.default, [4, 4], dtype=torch.bool)


@pytest.mark.parametrize(
    ("mask", "stays", "causal"),
    [
        (ones, False, False),
        (lambda g: g.emit(aten.tril.default, ones(g)), False, True),
        (lambda g: g.emit(aten.triu.default, ones(g)), True, False),
        (lambda g: g.given("mask", torch.ones(4, 4, dtype=torch.bool).tril()), True, False),
    ],
)
def test_a_mask_goes_only_if_it_is_fixed_and_the_flag_can_say_it(mask, stays, causal):
    g, out, _ = attention(mask)
    before = g.run()[0]
    g.after_passes(replace_fixed_masks)
    assert (out.args[3] is not None, out.args[5]) == (stays, causal)
    torch.testing.assert_close(g.run()[0], before)
