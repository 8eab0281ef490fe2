"""The public names, the options, and the state dict."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from support import (
    BF16,
    FP16,
    assert_same,
    batch,
    eager,
    matmul_dtypes,
    nan_batch,
    sgd,
    state_of,
    textbook,
)

import amppass


def test_the_public_names():
    assert amppass.__all__ == [
        "AmpError",
        "CaptureError",
        "DynamicScale",
        "compare",
        "compile",
        "host",
        "rewrite",
    ]
    assert issubclass(amppass.CaptureError, amppass.AmpError)
    assert issubclass(amppass.AmpError, RuntimeError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "dtype must be torch.float16"),
        ({"dtype": torch.float64}, "dtype must be"),
        ({"loss_scale": "dynamic"}, 'loss_scale must be "auto"'),
        ({"loss_scale": 0}, "loss_scale must be a positive number"),
        ({"loss_scale": float("inf")}, "loss_scale must be"),
        ({"loss_scale": True}, "loss_scale must be"),
        ({"keep_fp32": [torch.matmul]}, "each entry of keep_fp32 must be a module"),
        ({"keep_fp32": 3}, "each entry of keep_fp32"),
        ({"skip_nonfinite": "no"}, "skip_nonfinite must be True or False"),
        ({"skip_nonfinite": False, "dtype": FP16}, "cannot go with a dynamic loss scale"),
        ({"backend": "triton"}, 'backend must be "inductor" or "eager"'),
        ({"mode": "fastest"}, "mode=fastest, should be one of"),
        ({"options": {"no_such": 1}}, "option no_such"),
        ({"mode": "max-autotune", "backend": "eager"}, "settings of Inductor"),
    ],
)
def test_a_wrong_option_is_rejected_at_once(options, message):
    with pytest.raises(ValueError, match=message) as error:
        amppass.compile(**options)
    assert len(str(error.value)) < 300


def test_a_misspelt_or_positional_option():
    with pytest.raises(TypeError, match="dtpye"):
        amppass.compile(dtpye=FP16)
    with pytest.raises(TypeError, match="Options go by keyword"):
        amppass.compile(FP16)


@pytest.mark.parametrize(
    "wrong",
    [
        {"init_scale": 0.5},
        {"init_scale": 2.0**30},
        {"growth_factor": 1},
        {"backoff_factor": 1.0},
        {"growth_interval": 0},
        {"growth_interval": 2.5},
        {"min_scale": 0},
        {"hysteresis": 0},
    ],
)
def test_a_wrong_dynamic_scale(wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))} must be"):
        amppass.DynamicScale(**wrong)


def test_the_defaults():
    step = amppass.compile(textbook(*sgd()), backend="eager")
    assert (step.trace_count, bool(step.skipped), step.__name__) == (0, False, "train_step")
    with pytest.raises(amppass.AmpError, match="Call it once"):
        _ = step.graph
    step(*batch())
    assert set(matmul_dtypes(step.graph)) == {BF16} and step.get_scale() == 1
    assert amppass.compile(print, dtype=FP16).get_scale() == 65536


def test_the_traces_show_each_pass():
    step = eager(textbook(*sgd()), dtype=FP16)
    step(*batch())
    names = list(step.traces)
    assert (names[0], names[-1]) == ("capture", "recompute")
    firsts = {"cast": "cast", "scale": "scale", "finite_check": "finite_check", "gate": "commit"}
    for name, op in (firsts | {"update_scale": "update_scale"}).items():
        before = step.traces[names[names.index(name) - 1]]
        assert f"amppass.{op}." in step.traces[name].code and f"amppass.{op}." not in before.code
    assert step.traces[names[-1]].code == step.graph.code


def test_rewrite_trains_nothing_and_its_graph_can_be_called():
    model, opt = sgd()
    twin, data, before = sgd(copy.deepcopy(model)), batch(), state_of(model, opt)
    graph = amppass.rewrite(textbook(model, opt), *data, dtype=torch.float32)
    assert_same(state_of(model, opt), before)
    assert all(p.grad is None for p in model.parameters())
    outputs = graph(*graph.inputs_for(*data))
    loss, skipped = outputs[0], outputs[graph.meta["reports"]["skipped"]]
    assert_same((loss, state_of(model)), (textbook(*twin)(*data), state_of(twin[0])))
    assert not skipped
    with pytest.raises(amppass.AmpError, match="does not fit"):
        graph.inputs_for(*batch(size=3))


class Trainer:
    def __init__(self):
        self.model, self.opt = sgd()

    @amppass.compile(dtype=FP16, loss_scale=amppass.DynamicScale(64.0), backend="eager")
    def step(self, x, y):
        return textbook(self.model, self.opt)(x, y)


def test_each_instance_has_its_own_step():
    first, second = Trainer(), Trainer()
    first.step(*nan_batch())
    second.step(*batch())
    assert (first.step.get_scale(), second.step.get_scale()) == (32, 64)
    assert first.step is first.step and first.step.trace_count == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_instance_trains_its_own_model(duplicate):
    original = Trainer()
    original.step(*nan_batch())
    clone, before = duplicate(original), state_of(original.model)
    clone.step(*batch())
    assert clone.step.get_scale() == 32
    assert_same(state_of(original.model), before)
    assert not torch.equal(clone.model[0].weight, original.model[0].weight)


def test_a_step_inside_a_step_is_inlined():
    model, opt = sgd()
    inner = eager(textbook(model, opt))
    outer = eager(lambda x, y: inner(x, y) + inner(x, y))
    outer(*batch())
    assert (inner.trace_count, len(matmul_dtypes(outer.graph))) == (0, 10)


def test_importing_amppass_imports_no_training_library():
    code = "import amppass, sys; print(*{name.partition('.')[0] for name in sys.modules})"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    libraries = {"transformers", "lightning", "pytorch_lightning", "accelerate", "triton"}
    assert "torch" in imported and not libraries & {*imported}
