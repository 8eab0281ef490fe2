"""A decorated step in an Accelerate loop, against the same loop without the decorator."""

import functools

import pytest
import torch
from accelerate_runs import Loop, plain
from support import BF16, FP16, assert_same, eager, matmul_dtypes

import amppass

pytestmark = pytest.mark.usefixtures("fresh_accelerate")
with_its_dtype = functools.partial(eager, dtype=None)


def scaler(scale=64.0):
    return torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=4)


def test_accumulation_with_a_short_last_window():
    def run(wrap):
        loop = Loop(wrap, gradient_accumulation_steps=4, count=29)
        return loop.epoch()[0], *loop.epoch()

    torch.testing.assert_close(run(eager), run(plain))


@pytest.mark.parametrize(("setting", "dtype"), [("fp16", FP16), ("bf16", BF16)])
def test_the_dtype_is_the_accelerators(setting, dtype):
    loop = Loop(with_its_dtype, mixed_precision=setting, count=3)
    loop.epoch()
    assert set(matmul_dtypes(loop.step.graph)) == {dtype}
    assert set(matmul_dtypes(loop.step.traces["capture"])) == {torch.float32}
    assert (loop.step.get_scale() > 1) == (dtype == FP16)


@pytest.mark.parametrize("spoiled", [2, 3])
def test_an_overflow_does_what_it_does_under_the_scaler(spoiled):
    def run(wrap):
        settings = {"mixed_precision": "fp16", "gradient_accumulation_steps": 2}
        loop = Loop(wrap, scaler(), spoiled, count=18, **settings)
        log, weights = loop.epoch()
        return loop, [entry[2:] for entry in log], weights

    (stock, *want), (ours, *got) = run(plain), run(with_its_dtype)
    assert [skipped for _, skipped in want[0]] == [False] * 3 + [True] * 2 + [False]
    torch.testing.assert_close(got, want, rtol=0, atol=2e-3)
    assert ours.step.get_scale() == stock.accelerator.scaler.get_scale() == 32.0


def test_the_step_itself_can_ask_whether_it_was_skipped():
    def run(wrap):
        def asking(train_step):
            def step(x, y):
                train_step(x, y)
                seen.append(loop.accelerator.optimizer_step_was_skipped)

            return wrap(step)

        seen, settings = [], {"mixed_precision": "fp16", "gradient_accumulation_steps": 2}
        loop = Loop(asking, scaler(), 3, count=18, **settings)
        for x, y in loop.data:
            loop.step(x, y)
        return seen, loop.scheduler.get_last_lr(), loop.model.state_dict()

    want, got = run(plain), run(with_its_dtype)
    assert got[0] == want[0] == [False] * 3 + [True] * 2 + [False]
    torch.testing.assert_close(got, want, rtol=0, atol=2e-3)


def test_resuming_is_exact(tmp_path):
    def make():
        loop = Loop(with_its_dtype, scaler(), mixed_precision="fp16", gradient_accumulation_steps=2)
        loop.accelerator.register_for_checkpointing(loop.step)
        return loop

    whole = make()
    whole.epoch()
    whole.accelerator.save_state(tmp_path)
    want, resumed = whole.epoch(), make()
    resumed.accelerator.load_state(tmp_path)
    assert_same(resumed.epoch(), want)
    assert resumed.step.get_scale() == whole.step.get_scale() == 256.0


def test_checkpoints_pass_between_a_gradscaler_and_us(tmp_path):
    def make(wrap, scale):
        return Loop(wrap, scaler(scale), mixed_precision="fp16", count=9)

    stock, ours, again = make(plain, 32.0), make(with_its_dtype, 1.0), make(plain, 1.0)
    stock.epoch()
    stock.accelerator.save_state(tmp_path / "stock")
    ours.accelerator.load_state(tmp_path / "stock")
    ours.accelerator.register_for_checkpointing(ours.step)
    ours.epoch()
    assert ours.step.get_scale() == 64.0  # it grew after the fourth update
    ours.accelerator.save_state(tmp_path / "ours")
    again.accelerator.register_for_checkpointing(again.accelerator.scaler)
    again.accelerator.load_state(tmp_path / "ours")
    again.epoch()
    assert again.accelerator.scaler.get_scale() == 128.0


def test_deepspeed_is_refused_by_name():
    loop = Loop(eager)
    kind = type(loop.accelerator.distributed_type).DEEPSPEED
    loop.accelerator.state.distributed_type = kind  # the fixture resets that state
    with pytest.raises(amppass.CaptureError, match="distributed_type=DEEPSPEED"):
        loop.step(torch.randn(3, 8), torch.randn(3, 4))


def test_a_loader_that_is_left_early_in_each_epoch_causes_no_trace():
    def run(wrap):
        loop, counts = Loop(wrap, gradient_accumulation_steps=2, count=9), []
        samples = loop.accelerator.prepare(torch.utils.data.DataLoader(torch.arange(8)))
        for _ in range(5):
            log = loop.epoch()
            next(iter(samples))
            counts.append(getattr(loop.step, "trace_count", None))
        return log, counts

    (got, counts), (want, _) = run(eager), run(plain)
    torch.testing.assert_close(got, want)
    assert counts[1] == counts[-1]
