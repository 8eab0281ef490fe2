"""Random models and options, with random events between the calls.

Events of one kind change the training: a call, an overflow, a flush, freezing, replacing or merging
weights, a fresh optimizer. The others must leave no mark: saving, loading, copying, evaluating. The
oracle sees the first kind alone. In fp32 it is plain PyTorch, and otherwise a compiled run that is
never interrupted.

The long mode: AMPPASS_SEQUENCES=2000 AMPPASS_SEED=1 pytest -s tests/whole_steps/test_sequences.py
"""

import copy
import gc
import io
import os
import pickle
import sys
import tempfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from runs import OPTIMIZERS, Compiled, Plain, Recipe
from support import BF16, FP16, FP32, assert_same, swapping

SEQUENCES = int(os.environ.get("AMPPASS_SEQUENCES", 30))
# A compile takes as long as twenty eager sequences.
INDUCTOR_EVERY = 15
# Only fp32 can be held against plain PyTorch, but users compile in bf16.
DTYPES = {"eager": [FP32, FP32, FP32, BF16, FP16], "inductor": [BF16]}
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@st.composite
def recipes(draw, backend):
    window, retries = draw(st.sampled_from([(3, 0), (2, 0), (1, 0), (1, 2)]))
    width, compact = draw(st.sampled_from([(65, True), (4, False), (65, False)]))
    return Recipe(
        *(draw(st.booleans()) for _ in range(4)),
        stored=draw(st.sampled_from([BF16, FP32, FP16])),
        optimizer=draw(st.sampled_from(sorted(OPTIMIZERS))),
        dtype=draw(st.sampled_from(DTYPES[backend])),
        window=window,
        retries=retries,
        backend=backend,
        width=width,
        compact=compact,
    )


def held_by(run):
    """Every parameter, buffer and optimizer tensor, under the step's name for it."""
    found = {f"self.{name}": x.detach() for name, x in run.named_parameters()}
    found |= {f"self.{name}": x for name, x in run.named_buffers()}
    for name, parameter in run.named_parameters():
        state = run.opt.state.get(parameter, {})
        found |= {f"self.{name}.{key}": x for key, x in state.items()}
    return {name: x.clone() for name, x in sorted(found.items())}


def in_full(run):
    """The same, with each 16-bit tensor's master in its place."""
    held, masters = held_by(run), run.step.state_dict()["masters"]
    # A replaced weight lives on in the old optimizers, and several may have had one place there.
    own = [name for name in masters if not name.startswith("self.opt.")]
    assert not any("@" in name or name.startswith("None") for name in own), own
    # Adagrad has state from the start, and until a call the step knows only the last optimizer's.
    masters = {k: x for k, x in masters.items() if held.get(f"{k.rpartition('.')[0]}.step", 1)}
    for name in held.keys() & masters.keys():
        assert_same(masters[name].to(held[name].dtype), held[name])
    return {
        name: masters.get(name, x).float() if x.is_floating_point() else x
        for name, x in held.items()
    }


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def load_with_dcp(target, saved):
    with tempfile.TemporaryDirectory() as folder:
        dcp.save({"part": saved}, checkpoint_id=folder)
        dcp.load({"part": target}, checkpoint_id=folder)


def replacements(log):
    return [args for name, *args in log if name == "replace"]


class Training(RuleBasedStateMachine):
    backend = "eager"
    finished = 0

    def __init__(self):
        super().__init__()
        self.run = self.checkpoint = None
        # What the oracle has to do, and what has been replaced but is still alive.
        self.log, self.leftovers = [], []

    # Few runs vary their batch size, since a trace with symbolic sizes takes four times as long.
    @initialize(data=st.data(), calls=st.integers(0, 3), varies=st.sampled_from([0, 0, 0, 1]))
    def start(self, data, calls, varies):
        self.recipe, self.varies_size = data.draw(recipes(self.backend)), bool(varies)
        self.run, self.size = Compiled(self.recipe), (3, 2)
        self.train(calls)

    def do(self, name, *args):
        self.log.append((name, *args))
        getattr(self.run, name)(*args)

    def replayed(self, run):
        for name, *args in self.log:
            getattr(run, name)(*args)
        return run

    @property
    def follows_plain_pytorch(self):
        # A 16-bit weight that is frozen is read as it is stored, without its master.
        is_rounded = self.recipe.stored != FP32 and ("freeze_or_thaw",) in self.log
        # Muon rounds to bf16, where the order of a window's sum would show.
        is_touchy = self.recipe.optimizer == "Muon" and self.recipe.window > 1
        return self.recipe.dtype == FP32 and not (is_rounded or is_touchy or self.recipe.compact)

    def compare(self):
        if self.follows_plain_pytorch:
            want = held_by(self.replayed(Plain(self.recipe)))
            torch.testing.assert_close(in_full(self.run), want, rtol=1e-5, atol=1e-6)

    @rule(calls=st.integers(1, 3))
    def train(self, calls):
        for _ in range(calls):
            self.do("train_on", len(self.log), self.size, False)
        if calls:
            self.compare()

    @rule()
    def overflow(self):
        self.do("train_on", len(self.log), self.size, True)
        assert self.run.step.skipped
        self.compare()

    @precondition(lambda self: self.varies_size)
    @rule(more_columns=st.integers(0, 1))
    def new_sizes(self, more_columns):
        self.size = self.size[0] + 1, self.size[1] + more_columns
        self.train(1)

    @precondition(lambda self: self.recipe.window > 1)
    @rule(calls=st.integers(0, 1))
    def flush(self, calls):
        self.train(calls)
        self.log.append(("flush",))
        # A window that has been loaded comes without its last call.
        self.run.step.flush(*(() if calls else self.run.batch(0, self.size)))
        self.compare()

    @rule(calls=st.integers(0, 1))
    def freeze_or_thaw(self, calls):
        self.do("freeze_or_thaw")
        self.train(calls)

    @rule(keeps_state=st.booleans())
    def new_optimizer(self, keeps_state):
        self.leftovers.append(old := self.run.opt)
        if keeps_state:
            self.run.new_optimizer()
            self.run.opt.load_state_dict(through_a_file(old.state_dict()))
        else:
            self.do("new_optimizer")

    @rule(how=st.sampled_from(["the head", "all weights", "by merging"]), calls=st.integers(0, 2))
    def replace(self, how, calls):
        self.flush(0)
        self.do("replace", how, len(self.log))
        gc.collect()  # or the old head's masters are saved too, under numbered names
        self.train(calls)
        self.new_optimizer(keeps_state=False)

    @rule(by_the_step=st.booleans())
    def evaluate(self, by_the_step):
        run = self.run.eval()
        with torch.no_grad():
            (run.step if by_the_step else run.loss)(*run.batch(0, self.size))
        run.train()

    @rule(pickles=st.booleans())
    def copy(self, pickles):
        self.leftovers.append(old := self.run)
        self.run = pickle.loads(pickle.dumps(old)) if pickles else copy.deepcopy(old)

    @rule(calls=st.integers(0, 2))
    def save(self, calls):
        run = self.run
        saved = {"run": run.state_dict(), "opt": run.opt.state_dict()}
        self.checkpoint = through_a_file(saved | {"step": run.step.state_dict()}), self.log.copy()
        self.train(calls)

    @rule(
        how=st.sampled_from(["in place", "by assignment", "by swapping", "into new objects"]),
        order=st.permutations(["run", "opt", "step"]),
        calls_lost=st.none() | st.integers(0, 2),
        is_distributed=st.booleans(),
    )
    def load(self, how, order, calls_lost, is_distributed):
        """From a checkpoint that is so many calls old, or else from the last one."""
        if calls_lost is not None or not self.checkpoint:
            self.save(calls_lost or 0)
        if replacements(self.checkpoint[1]) != replacements(self.log):
            how = "into new objects"
        saved, self.log = copy.deepcopy(self.checkpoint)
        self.leftovers.append(self.run.opt)
        if how == "into new objects":
            self.run = Compiled(self.recipe)
            for args in replacements(self.log):
                self.run.replace(*args)
                self.run.new_optimizer()
        run = self.run
        if how == "by assignment":  # the optimizer is made from the new parameters
            order = sorted(order, key="opt".__eq__)
        for part in order:
            if part == "run":
                with swapping(how == "by swapping"):
                    run.load_state_dict(saved["run"], assign=how == "by assignment")
                for net in run.nets():
                    net.tie()
                if how == "by assignment":
                    run.new_optimizer()
            elif part == "step" and is_distributed:
                load_with_dcp(run.step, saved["step"])
            else:
                getattr(run, part).load_state_dict(saved[part])
        is_frozen = self.log.count(("freeze_or_thaw",)) % 2
        next(run.model.parameters()).requires_grad_(not is_frozen)

    def teardown(self):
        if self.run is None or sys.exc_info()[0]:
            return
        self.train(self.recipe.window)  # what has been lost shows in the next update
        if not self.follows_plain_pytorch:
            self.compare_with_an_uninterrupted_run()
        Training.finished += 1
        if not Training.finished % 100:
            print(f"{Training.finished} sequences so far", flush=True)

    def compare_with_an_uninterrupted_run(self):
        other = self.replayed(Compiled(self.recipe))
        # Inductor rounds otherwise than a first call, which runs op by op, and otherwise by size.
        rounding = {"eager": 0, "inductor": torch.finfo(self.recipe.dtype).eps}[self.backend]
        tolerance = max(rounding, 1e-5) if rounding else 0
        got, want = in_full(self.run), in_full(other)
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
        for key in ("scale", "_growth_tracker", "consecutive_skips", "widened"):
            assert self.run.step.state_dict()[key] == other.step.state_dict()[key]


class TrainingWithInductor(Training):
    backend = "inductor"


def run_sequences(machine, count, events):
    before = Training.finished
    chosen = settings(
        max_examples=count,
        stateful_step_count=events,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # shrinking would take minutes, and a sequence is short
    )
    seeded = seed(int(os.environ.get("AMPPASS_SEED", 0)))(lambda: machine())
    run_state_machine_as_test(seeded, settings=chosen)
    print(f"{Training.finished - before} sequences with the {machine.backend} backend")
    assert Training.finished - before >= count


def test_sequences_of_events():
    run_sequences(Training, SEQUENCES - SEQUENCES // INDUCTOR_EVERY, events=6)


def test_sequences_of_events_with_inductor():
    run_sequences(TrainingWithInductor, max(1, SEQUENCES // INDUCTOR_EVERY), events=6)
