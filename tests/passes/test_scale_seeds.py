from small_graphs import linear_step

from amppass.passes.scale_seeds import scale_seeds


def test_the_seed_is_scaled_and_the_meaning_stays():
    g = linear_step().after_passes(scale_seeds)
    assert "seed scale unscale" in " ".join(g.ops())
    assert g.run(loss_scale=1024.0)["loss"] == 11 and g.values["w"].tolist() == [[2.0], [2.0]]
