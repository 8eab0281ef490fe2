"""Saving, resuming, and state dicts that must be refused."""

import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import resumable
import torch
from support import BF16, FP16, assert_same, batch, eager, mlp, sgd, state_of, textbook

import amppass

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAN = torch.full([1], torch.nan)


def dynamic_step(**scale):
    return eager(textbook(*sgd()), dtype=FP16, loss_scale=amppass.DynamicScale(**scale))


def test_a_state_dict_resumes_the_schedule():
    first = dynamic_step(init_scale=8.0, growth_factor=4.0, growth_interval=3)
    first(*batch()), first(*batch())
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    second = dynamic_step(init_scale=2.0)
    second(*batch())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    second(*batch())
    assert (second.get_scale(), second.trace_count) == (32, 1)


def test_a_grad_scaler_and_a_step_load_each_other():
    scaler, step = torch.amp.GradScaler("cpu", 2.0**30, growth_interval=7), dynamic_step()
    step.load_state_dict(scaler.state_dict())
    assert step.state_dict().items() >= scaler.state_dict().items()
    scaler.load_state_dict(dynamic_step(init_scale=4.0).state_dict())
    assert (scaler.get_scale(), scaler.get_growth_interval()) == (4, 2000)


def test_a_checkpoint_without_a_scale_leaves_the_schedule_alone():
    step = dynamic_step(init_scale=64.0)
    step.load_state_dict(eager(print, dtype=BF16).state_dict())
    assert step.get_scale() == 64


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: [d], "it is a list"),
        (lambda d: {}, "it lacks scale"),
        (lambda d: sgd()[0].state_dict(), "it lacks scale"),
        (lambda d: d | {"extra": 1}, "unknown keys extra"),
        (lambda d: d | {"format_version": 99}, "needs a newer amppass"),
        (lambda d: d | {"scale": float("nan")}, "scale must be"),
        (lambda d: d | {"repairs": [{"action": "widen"}]}, "a repair lacks targets"),
        (lambda d: d | {"audits": d["audits"] | {"calls": -1}}, "audits must be"),
        (lambda d: d | {"widened": "head#1"}, "widened must be a list of strings"),
        (lambda d: d | {"backoff_factor": 2.0}, "backoff_factor must be"),
        (lambda d: d | {"masters": {"w": torch.ones(1).half()}}, "masters are not tensors of 32"),
        (lambda d: d | {"masters": {"w": torch.ones(1).double()}}, "master of w must be float32"),
        (lambda d: d | {"window": d["window"] | {"sums": {"w": NAN}}}, "sum for w is not finite"),
        (lambda d: d | {"window": d["window"] | {"steps": 4, "position": 1}}, "window of 4 calls"),
        (lambda d: d | {"_growth_tracker": "3"}, "_growth_tracker must be"),
    ],
)
def test_a_bad_state_dict_loads_nothing(damage, message):
    step = dynamic_step(init_scale=64.0)
    before = step.state_dict()
    with pytest.raises(amppass.AmpError, match=message):
        step.load_state_dict(damage(dynamic_step(init_scale=8.0).state_dict()))
    assert step.state_dict() == before


@pytest.mark.parametrize("stop", [4, 8, 9])
def test_a_run_resumed_in_a_new_process_equals_the_uninterrupted_one(stop, tmp_path):
    """It stops in a window that has overflowed, in a clean one, and between two."""
    torch.save(resumable.run(None, stop), tmp_path / "stopped.pt")
    command = [
        sys.executable,
        resumable.__file__,
        tmp_path / "stopped.pt",
        tmp_path / "end.pt",
        "17",
    ]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    assert_same(torch.load(tmp_path / "end.pt", weights_only=True), resumable.run(None, 17))


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5, 6])
def test_each_released_format_still_opens(version):
    """A fixture is `resumable.run(None, 8)` as that release saved it, with a site and a repair."""
    saved = torch.load(FIXTURES / f"checkpoint_v{version}.pt", weights_only=True)
    old, window = saved["step"], saved["step"]["window"]
    assert (old["format_version"], window["position"]) == (version, 2)
    new = resumable.run(saved, 8)["step"]
    assert (new["format_version"], new["widened"]) == (6, ["model.3#1"] * (version > 1))
    assert [each["targets"] for each in new["repairs"]] == [["model.0#1/forward"]] * (version > 2)
    assert_same({key: new["window"][key] for key in window}, window)
    assert new["audits"].items() >= old.get("audits", {}).items()
    kept = old.keys() - {"format_version", "window", "audits"}
    assert_same([new[key] for key in kept], [old[key] for key in kept])
    masters = resumable.run(saved, 17)["step"]["masters"]
    assert_same(masters, resumable.run(None, 17)["step"]["masters"], 0.01)


def test_a_resumed_step_expects_the_sizes_that_have_changed():
    """So it gets the kernels of the uninterrupted run, which add up in the same order."""
    first, resumed = (eager(textbook(*sgd())) for _ in range(2))
    first(*batch(5)), first(*batch(6))
    resumed.load_state_dict(first.state_dict())
    resumed(*batch(7)), resumed(*batch(9))
    assert resumed.trace_count == 1
    assert resumed.state_dict()["changing_sizes"] == ["x.shape[0]#1", "y.shape[0]#1"]


def test_the_first_form_of_format_3_still_opens():
    """It counts the calls for the audits in `training_calls`."""
    saved = torch.load(FIXTURES / "checkpoint_v3_first.pt", weights_only=True)
    old, new = dict(saved["step"]), resumable.run(saved, 8)["step"]
    assert new["audits"]["calls"] == old.pop("training_calls") == 8
    assert (old.pop("format_version"), new["format_version"]) == (3, 6)
    assert_same({key: new[key] for key in old}, old)
    masters = resumable.run(saved, 17)["step"]["masters"]
    assert_same(masters, resumable.run(None, 17)["step"]["masters"], 0.01)


@pytest.mark.parametrize("version", [2, 3])
def test_a_step_that_an_earlier_release_pickled_still_opens(version):
    """A fixture is `torch.sin`, compiled for fp16 and given a scale of 128.

    The release that wrote format 1 could not pickle a step.
    """
    step = pickle.loads((FIXTURES / f"step_v{version}.pickle").read_bytes())
    assert step.get_scale() == 128
    assert_same(step(torch.ones(2)), torch.ones(2).sin())


@pytest.mark.parametrize("called", [False, True])
def test_the_state_dict_of_another_model_is_refused_whole(called):
    other = resumable.build(width=12)["step"]
    if called:
        other(*batch())
    before = other.state_dict()
    with pytest.raises(amppass.AmpError, match=r"another model's: model.0.weight is \[16, 8\]"):
        other.load_state_dict(resumable.run(None, 8)["step"])
    assert_same(other.state_dict(), before)


def test_a_model_that_only_the_call_shows_is_checked_then():
    def train(model, opt):
        return textbook(model, opt)(*(x.half() for x in batch()))

    saver, loader = (eager(train, loss_scale=amppass.DynamicScale(s)) for s in (8.0, 64.0))
    first = sgd(mlp().half())
    saver(*first)
    loader.load_state_dict(saver.state_dict())
    model, opt = sgd(torch.nn.Linear(8, 4).half())
    before = state_of(model)
    with pytest.raises(amppass.AmpError, match="another model's"):
        loader(model, opt)
    assert_same(state_of(model), before)
    assert loader.get_scale() == 64 and loader(model, opt).isfinite()


def test_the_model_may_go_by_another_variable():
    model, net = mlp().half(), mlp().half()
    first, second = (torch.optim.Adam(each.parameters(), 1e-5) for each in (model, net))
    x = batch()[0].half()
    saver = eager(lambda: (model.zero_grad(), model(x).sum().backward(), first.step()))
    loader = eager(lambda: (net.zero_grad(), net(x).sum().backward(), second.step()))
    saver()
    for target, source in ((loader, saver), (net, model), (second, first)):
        target.load_state_dict(*state_of(source))
    saver(), loader()
    assert_same(*(list(step.state_dict()["masters"].values()) for step in (loader, saver)))


def test_a_model_that_the_first_resumed_call_does_not_reach():
    def build():
        torch.manual_seed(0)
        parts = [part for _ in range(2) for part in sgd(mlp().bfloat16(), lr=1e-4, momentum=0.9)]
        first, second = textbook(*parts[:2]), textbook(*parts[2:])
        return eager(lambda x, y, both: (first(x, y), both and second(x, y))), *parts

    data, original, resumed = [x.bfloat16() for x in batch()], build(), build()
    original[0](*data, True)
    for part, saved in zip(resumed, state_of(*original), strict=True):
        part.load_state_dict(saved)
    for both in (False, True):
        original[0](*data, both), resumed[0](*data, both)
    assert_same(
        *(dict(sorted(run[0].state_dict()["masters"].items())) for run in (resumed, original))
    )


def test_an_open_window_without_its_sums_is_refused():
    step = eager(textbook(*sgd()), accumulation_steps=2)
    step(*batch())
    saved = step.state_dict()
    with pytest.raises(amppass.AmpError, match="flush"):
        step.load_state_dict(saved | {"window": saved["window"] | {"sums": {}}})
