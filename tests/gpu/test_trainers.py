"""The training libraries on CUDA, where their own fp16 and its scaler exist."""

import pytest
from cuda_support import HAS_BF16
from support import BF16, FP16, FP32, assert_same, matmul_dtypes

import amppass

# On a card that only emulates bf16, a trainer's bf16 gives fp16.
PRECISIONS = [("fp16", FP16, 0.01), ("bf16", BF16 if HAS_BF16 else FP16, 0.05)]


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "dtype", "tolerance"), PRECISIONS)
def test_the_trainer_follows_fp32(setting, dtype, tolerance, tmp_path, fresh_accelerate):
    runs = pytest.importorskip("hf_runs", exc_type=ImportError)

    def make(**settings):
        model = runs.language_model(dropout=0.0)
        common = {
            "use_cpu": False,
            "gradient_accumulation_steps": 2,
            "dataloader_pin_memory": False,
        }
        return runs.trainer_for(tmp_path, model, **common, **settings)

    stock = make()
    stock.train()
    ours = make(**{setting: True}, save_strategy="epoch")
    step = runs.attach(ours, backend="eager")
    ours.train()
    assert set(matmul_dtypes(step.graph)) - {FP32} == {dtype} and step.skipped.is_cuda
    assert_same(runs.outcome(ours), runs.outcome(stock), tolerance)

    for attaches in (True, False):
        resumed = make(**{setting: True})
        if attaches:
            runs.attach(resumed, backend="eager")
        resumed.train(str(tmp_path / "checkpoint-3"))
        assert_same(runs.outcome(resumed)[0], runs.outcome(ours)[0], 0 if attaches else tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "dtype", "tolerance"), PRECISIONS)
def test_lightning_follows_fp32(setting, dtype, tolerance, tmp_path):
    runs = pytest.importorskip("lightning_runs", exc_type=ImportError)
    settings = {"accelerator": "cuda", "devices": 1, "gradient_clip_val": 0.5}
    scale = amppass.DynamicScale(init_scale=256) if dtype == FP16 else None
    plugin = runs.plugin(dtype=dtype, loss_scale=scale)
    stock, ours = (
        runs.fit(runs.Classifier, tmp_path, plugins=p, **settings) for p in (None, plugin)
    )
    assert dtype in matmul_dtypes(plugin.step.graph) and plugin.step.skipped.is_cuda
    losses = [
        [row["loss_step"] for row in x.logger.rows if "loss_step" in row] for x in (ours, stock)
    ]
    assert len(losses[0]) == 10
    assert_same(*losses, tolerance)


@pytest.mark.parametrize(("setting", "dtype", "tolerance"), PRECISIONS)
def test_accelerate_follows_its_own_mixed_precision(setting, dtype, tolerance, fresh_accelerate):
    runs = pytest.importorskip("accelerate_runs", exc_type=ImportError)
    settings = {"cpu": False, "mixed_precision": setting, "gradient_accumulation_steps": 2}
    want = runs.Loop(runs.plain, **settings).epoch()
    loop = runs.Loop(amppass.compile(backend="eager"), **settings)
    assert_same(loop.epoch(), want, tolerance)
    assert set(matmul_dtypes(loop.step.graph)) == {dtype} and loop.step.skipped.is_cuda
