import gc

import pytest
import torch

from amppass import _torch
from amppass.runtime import recheck


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_timed_rechecks(monkeypatch):
    """Whether a trace is captured again after its 100th use would depend on the machine's speed."""
    monkeypatch.setattr(recheck, "SHARE_OF_TIME", 0.0)


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that Inductor would get. They run op by op instead, which is quick."""
    given = []

    def interpret(module, *_):
        def run(inputs):
            module.meta["inputs"] = inputs
            return module(*inputs)

        given.append(module)
        return run

    monkeypatch.setattr(_torch, "inductor_compile", interpret)
    return given


@pytest.fixture
def fresh_accelerate(monkeypatch):
    """Accelerate keeps its settings for the whole process, and in the environment."""
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Each full collection would walk all that earlier tests have imported and cached."""
    gc.collect()
    gc.freeze()
