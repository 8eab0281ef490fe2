"""Rolling back, assigning, swapping and copying leave no mark on a run."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, assert_same, batch, eager, mlp, parameter, state_of, swapping
from test_state_dict import FIXTURES
from torch import nn, optim, tensor

import amppass


class Learner(nn.Module):
    def __init__(self, dtype=BF16):
        super().__init__()
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 4), nn.LayerNorm(4)).to(dtype)
        self.new_optimizer()

    def new_optimizer(self):
        self.opt = optim.Adam(self.model.parameters(), lr=1e-3)

    @amppass.compile(dtype=torch.float32, backend="eager", accumulation_steps=2)
    def step(self, x, y):
        F.mse_loss(self.model(x.type_as(self.model[0].weight)).float(), y).backward()
        self.opt.step()
        self.opt.zero_grad()

    def run(self, start, stop):
        for call in range(start, stop):
            torch.manual_seed(call)
            self.step(*batch())
        return self

    def saved(self):
        return state_of(self.model, self.opt, self.step)

    def load(self, saved, assign=False):
        model, opt, step = copy.deepcopy(saved)
        self.model.load_state_dict(model, assign=assign)
        if assign:
            self.new_optimizer()
        self.opt.load_state_dict(opt)
        self.step.load_state_dict(step)


@pytest.fixture(scope="module")
def uninterrupted():
    return Learner().run(0, 8).saved()


@pytest.mark.parametrize("stop", [0, 2, 3])
@pytest.mark.parametrize("how", ["in place", "assigned", "swapped"])
def test_rolling_back_is_exact(how, stop, uninterrupted):
    learner = Learner().run(0, stop)
    saved, old = learner.saved(), learner.opt
    learner.run(stop, stop + 4)
    with swapping(how == "swapped"):
        learner.load(saved, assign=how == "assigned")
    assert_same(learner.step.state_dict(), saved[2])
    assert_same(learner.run(stop, 8).saved(), uninterrupted)
    assert old.state  # it was alive all the while


def test_rolling_back_does_not_trace_again():
    learner = Learner().run(0, 4)
    learner.load(learner.saved())
    assert learner.run(4, 6).step.trace_count == 2


def test_assignment_keeps_the_masters_without_the_steps_state_dict(uninterrupted):
    learner = Learner().run(0, 3)
    model, opt, step = learner.saved()
    learner.model.load_state_dict(model, assign=True)
    learner.new_optimizer()
    learner.opt.load_state_dict(opt)
    assert_same(learner.step.state_dict(), step)
    assert_same(learner.run(3, 8).saved(), uninterrupted)


def test_a_model_that_is_replaced_whole(uninterrupted):
    learner = Learner().run(0, 3)
    saved, learner.model = learner.saved(), Learner().model
    learner.new_optimizer()
    gc.collect()
    learner.load(saved)
    assert_same(learner.run(3, 8).saved(), uninterrupted)


def test_a_checkpoint_with_the_stale_entries_of_an_earlier_release():
    """The fixture is call 5 of a `Learner` that was loaded by assignment after call 2."""
    *parts, old = torch.load(FIXTURES / "checkpoint_v2_assigned.pt", weights_only=True)

    def live(table):
        return {name.replace("@2", ""): x for name, x in table.items() if "@2" in name}

    window = old["window"] | {"sums": live(old["window"]["sums"])}
    assert len(old["masters"]) == 2 * len(live(old["masters"])) and window["sums"]
    stray = {"None.exp_avg": torch.ones(3)}
    learner, clean = Learner(), Learner()
    learner.load([*parts, old | {"masters": old["masters"] | stray}])
    clean.load([*parts, old | {"masters": live(old["masters"]), "window": window}])
    got, want = learner.run(5, 8).saved(), clean.run(5, 8).saved()
    got[2]["masters"] = {name: got[2]["masters"][name] for name in want[2]["masters"]}
    assert_same(got, want)


def test_models_that_are_passed_in_turn_resume_each_with_its_own_masters():
    def train(model, opt, x):
        model(x).sum().backward()
        opt.step()
        opt.zero_grad()

    def build():
        torch.manual_seed(0)
        models = [mlp().bfloat16() for _ in range(2)]
        return eager(train), [(each, optim.Adam(each.parameters(), 1e-4)) for each in models]

    x, (first, pairs), (second, twins) = batch()[0].bfloat16(), build(), build()
    for pair in 2 * pairs:
        first(*pair, x)
    for source, target in zip(sum(pairs, (first,)), sum(twins, (second,)), strict=True):
        target.load_state_dict(*state_of(source))
    for pair, twin in zip(pairs, twins, strict=True):
        first(*pair, x), second(*twin, x)
    assert_same(second.state_dict(), first.state_dict())


def test_two_steps_on_one_weight_resume_in_any_order():
    def build():
        w = parameter(1, dtype=FP16)
        opt = optim.SGD([w], lr=2.0**-13)
        return [eager(lambda: (w.sum().backward(), opt.step(), opt.zero_grad())) for _ in range(2)]

    steps, resumed = build(), build()
    steps[0](), steps[1]()
    for source, target in zip(steps, resumed, strict=True):
        target.load_state_dict(source.state_dict())
    resumed[1](), resumed[0]()
    assert [x.item() for x in resumed[0].state_dict()["masters"].values()] == [1 - 4 * 2**-13]


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_of_a_module_goes_on_with_a_step_of_its_own(duplicate, uninterrupted):
    original = Learner().run(0, 3)
    clone, before = duplicate(duplicate(original)), original.saved()
    assert_same(clone.run(3, 8).saved(), uninterrupted)
    assert_same(original.saved(), before)
    flushed = duplicate(original)
    flushed.step.flush(), original.step.flush()
    assert_same(flushed.saved(), original.saved())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_that_starts_from_the_step(duplicate):
    original = Learner().run(0, 1)
    step, clone = duplicate((original.step, original))
    assert step is clone.step and step is not original.step
    assert step.state_dict()["window"]["position"] == 1


def test_a_copy_may_be_given_another_head():
    clone = copy.deepcopy(Learner().run(0, 2))
    clone.model = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 4)).bfloat16()
    clone.new_optimizer()
    masters = clone.run(2, 4).step.state_dict()["masters"]
    assert masters["self.model.0.weight"].shape == (2, 8)


def test_a_window_does_not_outlast_a_change_of_shape():
    learner = Learner().run(0, 1)
    learner.model = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 4)).bfloat16()
    learner.new_optimizer()
    with pytest.raises(amppass.AmpError, match="before you change the model"):
        learner.run(1, 2)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("in_module", [False, True])
def test_swap_tensors(in_module, backend):
    w = parameter(1, 1)
    holder, opt = nn.ParameterList([w]) if in_module else [w], optim.SGD([w], lr=1)

    @eager(dtype=FP16, loss_scale=8.0, backend=backend)
    def step(x):
        opt.zero_grad()
        (holder[0] * x).sum().backward()
        opt.step()

    step(tensor([1.0, 2.0]))
    torch.utils.swap_tensors(w, parameter(5, 5))
    w.register_hook(lambda grad: 2 * grad)
    step(tensor([1.0, 2.0]))
    step(tensor([torch.inf, 2.0]))
    assert w.tolist() == [3, 1] and step.skipped


def test_conversion_by_swapping_after_all_that_a_step_offers():
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)).bfloat16()
    opt, (x, y) = optim.Adam(model.parameters()), batch()

    @eager(dtype=BF16)
    def step(x, y, trains=True):
        loss = F.mse_loss(model(x.type_as(model[0].weight)).float(), y)
        if trains:
            opt.zero_grad()
            loss.backward()
            opt.step()
        return loss

    step(x, y), step(x, y), step(x * torch.nan, y), amppass.compare(step, x, y), step(x, y, False)
    step.explain(), step.state_dict(), step.graph
    assert not any(map(weakref.getweakrefs, (*model.parameters(), *model.buffers())))
    with swapping():
        model.float()
    assert step(x, y).isfinite() and not step.state_dict()["masters"]


def test_a_step_keeps_no_model_alive():
    step, model = eager(lambda model, x: model(x).sum().backward()), mlp().bfloat16()
    step(model, batch()[0].bfloat16())
    memory = weakref.ref(model[0].weight.untyped_storage())
    del model
    gc.collect()
    assert memory() is None and not step.state_dict()["masters"]
