"""`torch.distributed.checkpoint` in one process. The scenarios on several ranks have the rest."""

from pathlib import Path

import pytest
import resumable
import torch
import torch.distributed.checkpoint as dcp
from support import BF16, OptimizerState, assert_same, batch, eager, sgd, textbook
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import amppass

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def released(version):
    return torch.load(FIXTURES / f"checkpoint_v{version}.pt", weights_only=True)["step"]


def loaded(saved):
    step = resumable.build()["step"]
    step.load_state_dict(saved)
    return step


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("as_dict", [False, True])
def test_each_released_format_opens_whole(version, as_dict, tmp_path):
    """A release gave `dcp.save` just this dict. Format 3 has a repair, and all have a window."""
    dcp.save({"run": {"step": released(version)}}, checkpoint_id=tmp_path / "nested")
    dcp.save({"step": released(version)}, checkpoint_id=tmp_path / "flat")
    step = resumable.build()["step"]
    if as_dict:
        state = {"run": {"step": step.state_dict()}}
        dcp.load(state, checkpoint_id=tmp_path / "nested")
        step.load_state_dict(state["run"]["step"])
    else:
        dcp.load({"step": step}, checkpoint_id=tmp_path / "flat")
    assert_same(step.state_dict(), loaded(released(version)).state_dict())
    assert_same(step.state_dict()["masters"], released(version)["masters"])


def test_a_repair_of_an_audit_is_resumed_and_rolled_back(tmp_path):
    def build():
        model, opt = sgd(lr=1e-6)
        torch.nn.init.constant_(model[2].bias, 400.0)
        loss_fn = lambda x, _: (model(x) - model(x.roll(1, 0)).detach()).square().mean()  # noqa: E731
        return eager(textbook(model, opt, loss_fn), dtype=BF16)

    step, resumed = build(), build()
    dcp.save({"step": step}, checkpoint_id=tmp_path / "before")
    with pytest.warns(RuntimeWarning, match="spoil a gradient"):
        step(*batch())
    dcp.save({"step": step}, checkpoint_id=tmp_path / "after")
    dcp.load({"step": resumed}, checkpoint_id=tmp_path / "after")
    assert resumed.state_dict() == step.state_dict() and step.state_dict()["repairs"]
    dcp.load({"step": step}, checkpoint_id=tmp_path / "before")
    assert step.state_dict() == build().state_dict()


def test_a_16_bit_model_resumes_exactly_inside_a_window(tmp_path):
    def state_of(parts):
        return parts | {"opt": OptimizerState(parts["model"], parts["opt"])}

    def train(parts, calls):
        for call in calls:
            torch.manual_seed(call)
            parts["step"](*batch())
        return dict(sorted(parts["step"].state_dict()["masters"].items()))

    first, second = resumable.build(), resumable.build()
    train(first, range(5))
    dcp.save(state_of(first), checkpoint_id=tmp_path)
    dcp.load(state_of(second), checkpoint_id=tmp_path)
    assert_same(train(second, range(5, 6)), train(first, range(5, 6)))


def test_a_checkpoint_that_was_turned_into_one_file_loads(tmp_path):
    saver, step = (eager(textbook(*sgd()), loss_scale=scale) for scale in (8.0, 2.0))
    dcp.save({"step": saver}, checkpoint_id=tmp_path)
    dcp_to_torch_save(tmp_path, tmp_path / "one.pt")
    step.load_state_dict(torch.load(tmp_path / "one.pt")["step"])
    assert step.get_scale() == 8


def test_the_windows_of_other_ranks_are_refused(tmp_path):
    saved, step = released(3), resumable.build()["step"]
    own = {key: saved["window"].pop(key) for key in ("finite", "fits", "loss_sum", "sums")}
    saved["window"]["ranks"] = {"0 of 2": own, "1 of 2": own}
    dcp.save({"step": saved}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"each of 2 ranks.*flush\(\)"):
        dcp.load({"step": step}, checkpoint_id=tmp_path)
    with pytest.raises(amppass.AmpError, match=r"each of 2 ranks.*flush\(\)"):
        step.load_state_dict(saved)


def test_a_planner_that_would_drop_the_masters_is_refused(tmp_path):
    class OwnSetUp(dcp.DefaultLoadPlanner):
        def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
            self.original_state_dict, self.metadata = state_dict, metadata
            self.state_dict = {f"step.{key}": value for key, value in state_dict["step"].items()}

    dcp.save({"step": released(2)}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"would leave out.*set_up_planner"):
        dcp.load({"step": resumable.build()["step"]}, checkpoint_id=tmp_path, planner=OwnSetUp())
