import torch
from small_graphs import linear_step

from amppass.passes.check_gradients import check_gradients
from amppass.passes.scale_seeds import scale_seeds
from amppass.passes.update_loss_scale import update_loss_scale


def test_the_scale_grows_after_two_clean_calls_and_backs_off_after_a_bad_one():
    g = linear_step().after_passes(scale_seeds, check_gradients, update_loss_scale)
    # The growth, the backoff, the interval, the two bounds and the hysteresis.
    schedule = torch.tensor([2, 0.25, 2, 1, 100, 1], dtype=torch.float64)
    g.run(loss_scale=8.0, clean_calls=0, budget=1, schedule=schedule)
    scales = [g.values["loss_scale"].item()]
    for x in (1.0, torch.inf):
        g.run(x=[[x, 1.0]])
        scales.append(g.values["loss_scale"].item())
    assert scales == [8, 16, 4]
