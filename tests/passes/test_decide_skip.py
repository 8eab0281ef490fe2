from functools import partial

import torch
from small_graphs import linear_step

from amppass.passes.check_gradients import check_gradients
from amppass.passes.decide_skip import decide_skip


def decided(in_window):
    decide = partial(decide_skip, in_window=in_window, watches=False)
    return linear_step().after_passes(check_gradients, decide)


def test_skips_in_a_row_are_counted():
    g, bad, good = decided(in_window=False), [[torch.inf, 1.0]], [[1.0, 1.0]]
    g.run(skips=0, longest_skips=0)
    seen = [(g.run(x=x)["skipped"].item(), g.values["skips"].item()) for x in (bad, bad, good)]
    assert seen == [(True, 1), (True, 2), (False, 0)] and g.values["longest_skips"] == 2


def test_an_earlier_call_of_the_window_skips_the_update_once():
    g = decided(in_window=True)
    assert g.run(skips=0, longest_skips=0, carried=False)["skipped"]
    assert not g.run()["skipped"]


def test_a_librarys_window_in_grad_is_carried_like_ours():
    decide = partial(decide_skip, in_window=False, watches=False, in_grad=True)
    g = linear_step().after_passes(check_gradients, decide)
    assert g.run(skips=0, longest_skips=0, carried=False)["skipped"]
