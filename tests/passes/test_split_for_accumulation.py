from functools import partial

import torch
from small_graphs import linear_step

from amppass.passes.split_for_accumulation import keep_update_alone, split_for_accumulation


def after(split, total):
    """The weights and the sum after one call, whose own gradient is (1, 2)."""
    g = linear_step().after_passes(split)
    g.run(w_sum=torch.tensor(total)[:, None], loss_sum=0.0, loss_count=2.0)
    return [g.values[name].flatten().tolist() for name in ("w", "w_sum")]


def test_an_early_call_adds_to_the_sum_and_leaves_the_weights():
    split = partial(split_for_accumulation, steps=2, accumulates=True)
    assert after(split, [3.0, 6.0]) == [[3, 4], [4, 8]]


def test_the_last_call_updates_from_the_mean():
    split = partial(split_for_accumulation, steps=2, accumulates=False)
    assert after(split, [3.0, 6.0]) == [[1, 0], [0, 0]]


def test_a_flush_updates_from_the_earlier_calls_alone():
    assert after(partial(keep_update_alone, outputs=frozenset()), [3.0, 6.0]) == [[1.5, 1], [0, 0]]
