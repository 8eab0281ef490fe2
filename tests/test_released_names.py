"""The names that programs are written against. They may be added to, and never taken from."""

import inspect
import pickle

import pytest
import torch
from support import FP16, batch, eager, sgd, textbook

import amppass

EXPORTS = "AmpError CaptureError DynamicScale compare compile host rewrite"
OPTIONS = {
    "dtype": None,
    "loss_scale": "auto",
    "keep_fp32": (),
    "skip_nonfinite": True,
    "max_consecutive_skips": 1000,
    "retries": 0,
    "accumulation_steps": 1,
    "process_group": None,
    "backend": "inductor",
    "mode": None,
    "options": None,
    "passes": None,
    "audit": True,
    "fallback": False,
    "memory_budget": None,
    "fp8": False,
}
MEMBERS = """graph traces trace_count skipped status flush explain get_scale set_scale
override_scale state_dict load_state_dict audit"""
STAGES = """capture masters widen ranges dataflow cast scale unscale average finite_check watch
blame window verdict check_update gate update_scale assumptions all_reduce attention cleanup"""


@pytest.fixture(scope="module")
def step():
    step = eager(textbook(*sgd()), dtype=FP16, loss_scale=amppass.DynamicScale(4.0))
    step(*batch())
    return step


def test_the_exports_and_the_options():
    assert sorted(amppass.__all__) == EXPORTS.split()
    _, *options = inspect.signature(amppass.compile).parameters.values()
    assert {each.kind for each in options} == {inspect.Parameter.KEYWORD_ONLY}
    assert OPTIONS.items() <= {each.name: each.default for each in options}.items()


def test_the_members_of_a_step(step):
    assert {name for name in dir(step) if not name.startswith("_")} == set(MEMBERS.split())
    assert step.status._fields == (
        "found_inf",
        "applied",
        "scale",
        "mean_loss",
        "consecutive_skips",
    )
    assert step.state_dict().keys() >= torch.amp.GradScaler("cpu").state_dict().keys()


def test_the_stages_and_the_reports(step):
    assert [name for name in step.traces if name in STAGES.split()] == STAGES.split()
    assert step.graph.meta["reports"].keys() >= {"loss", "skipped", "findings"}


@pytest.mark.parametrize(
    "path",
    [
        *("runtime.step\nStep", "runtime.step\n_bind", "options\nOptions", "options\nDynamicScale"),
        "runtime.optimizers\nwrapped_copy",
    ],
)
def test_what_the_pickle_of_a_step_refers_to(path):
    assert callable(pickle.loads(f"camppass.{path}\n.".encode()))
