"""An optimizer of 16-bit weights works as it does for the same model in fp32, its twin."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, FP32, assert_same, batch, eager, parameter, state_of, textbook
from torch import nn, optim


class Averaging(optim.Optimizer):
    """It trains at a point between its fast weights and their average, and evaluates at that."""

    def __init__(self, parameters, lr=1e-3):
        super().__init__(parameters, {"lr": lr})

    def each(self):
        return [(p, self.state[p], g["lr"]) for g in self.param_groups for p in g["params"]]

    @torch.no_grad()
    def step(self):
        for p, state, lr in self.each():
            fast = state["fast"] = state["fast"] if state else p.clone()
            fast.sub_(p.grad.mul_(lr))
            p.lerp_(fast, 0.5)

    @torch.no_grad()
    def move(self, weight):
        for p, state, _ in self.each():
            p.lerp_(state["fast"], weight)

    def eval(self):
        self.move(-1.0)

    def train(self):
        self.move(0.5)


class NarrowMomentum(Averaging):
    @torch.no_grad()
    def step(self):
        for p, state, lr in self.each():
            if not state:
                state["momentum"] = torch.zeros_like(p, dtype=BF16)
            state["momentum"] = state["momentum"].to(BF16).lerp_(p.grad.to(BF16), 0.1)
            p.sub_(state["momentum"], alpha=lr)


class Inquisitive(Averaging):
    """In the old style, through `.data`, and with a question about each dtype."""

    def step(self, closure=None):
        for p, state, lr in self.each():
            assert p.dtype == p.data.dtype == p.grad.dtype == FP32 and p.element_size() == 4
            p.grad = p.grad * torch.finfo(p.dtype).eps * 2**23
            state["last"] = p.grad.float().mul_(2).clone()
            p.data.view(-1).sub_(p.grad.flatten(), alpha=lr)
            p.data = p.data.type_as(p.grad) * 0.9999


class Run:
    def __init__(self, make, stored=BF16, is_twin=False, factor=1.0, compiles=True):
        torch.manual_seed(0)
        self.model = nn.Linear(8, 4, bias=False).to(stored).to(FP32 if is_twin else stored)
        self.opt, self.factor = make(self.model.parameters()), factor
        self.step = eager(self.plain) if compiles and not is_twin else self.plain

    def loss(self, x, y):
        return self.factor * F.mse_loss(self.model(x.type_as(self.model.weight)).float(), y)

    def plain(self, x, y):
        textbook(self.model, self.opt, self.loss)(x, y)

    def train(self, *seeds):
        for seed in seeds:
            torch.manual_seed(seed)
            self.step(*batch())

    @property
    def weight(self):
        if not hasattr(self.step, "state_dict"):
            return self.model.weight.detach().clone()
        master = self.step.state_dict()["masters"]["self.model.weight"]
        assert_same(self.model.weight.detach(), master.to(self.model.weight.dtype))
        return master


def with_twin(make, stored=BF16, calls=3, **options):
    runs = Run(make, stored, **options), Run(make, stored, is_twin=True, **options)
    for run in runs:
        run.train(*range(calls))
    return runs


def assert_follows(run, twin):
    assert_same(run.weight, twin.weight, 1e-6)
    assert_same(run.opt.state_dict()["state"], twin.opt.state_dict()["state"], 1e-5)


@pytest.mark.parametrize(
    "make", [optim.Muon, optim.Adafactor, optim.Rprop, optim.ASGD, NarrowMomentum, Inquisitive]
)
def test_inside_the_step_it_sees_fp32(make):
    assert_follows(*with_twin(make))


def test_a_closure_sees_the_weights_as_they_are_stored():
    class Probing(Averaging):
        @torch.no_grad()
        def step(self, closure):
            w.add_(2.0**-12)
            closure()
            w.sub_(w.grad)

    w = parameter(1, dtype=BF16)
    opt = Probing([w])

    @torch.enable_grad()
    def closure():
        assert w.dtype == BF16
        (w.float().square().sum() / 4).backward()

    step = eager(lambda: opt.step(closure))
    step()
    assert [x.item() for x in step.state_dict()["masters"].values()] == [(1 + 2.0**-12) / 2]


def test_a_skipped_call_clears_what_the_optimizer_zeroes():
    class Clearing(Averaging):
        @torch.no_grad()
        def step(self):
            w.sub_(w.grad)
            self.zero_grad(set_to_none=False)

    w = parameter(1, dtype=BF16)
    w.grad, opt = torch.ones_like(w), Clearing([w])
    eager(lambda x: ((w * x).sum().backward(), opt.step()))(torch.tensor(torch.inf))
    assert (w.item(), w.grad.item()) == (1, 0)


def test_a_wrapper_that_is_no_optimizer():
    class Wrapper:
        def __init__(self, parameters):
            self.base = optim.SGD(parameters)
            self.param_groups, self.state = self.base.param_groups, self.base.state

        each, move = Averaging.each, Averaging.move

        @torch.no_grad()
        def step(self):
            for p, state, _ in self.each():
                state["fast"] = p.clone()
            self.base.step()

        def zero_grad(self):
            self.base.zero_grad()

    run, twin = with_twin(Wrapper, calls=1)
    run.opt.move(-1.0), twin.opt.move(-1.0)
    assert_same(run.weight, twin.weight, 1e-6)


def test_its_own_methods_work_on_the_masters_between_calls():
    runs = with_twin(Averaging)
    with torch.inference_mode():
        for run in runs:
            run.opt.eval()
    assert_follows(*runs)
    resumed = Run(Averaging)
    for name in ("step", "opt", "model"):
        getattr(resumed, name).load_state_dict(*state_of(getattr(runs[0], name)))
    for run in (*runs, resumed):
        run.opt.train()
        run.train(3)
    assert_follows(*runs)
    assert_same(resumed.weight, runs[0].weight)
    assert runs[0].step.trace_count == 2


def test_a_plain_step_works_between_calls():
    run, twin = with_twin(lambda parameters: optim.AdamW(parameters, 1e-4, foreach=True))
    for each in (run, twin):
        scheduler = optim.lr_scheduler.StepLR(each.opt, 1)
        each.model.weight.grad = torch.full_like(each.model.weight, 0.5)
        each.opt.step()
        scheduler.step()
    assert_follows(run, twin)
    assert run.opt.state_dict()["param_groups"] == twin.opt.state_dict()["param_groups"]


def test_the_methods_of_a_copy_work():
    run, twin = with_twin(Averaging, calls=1)
    copied = pickle.loads(pickle.dumps(copy.deepcopy(run.opt)))
    copied.eval(), twin.opt.eval()
    assert_same(copied.param_groups[0]["params"][0].float(), twin.weight, 2**-8)


def test_an_optimizer_is_freed_at_once():
    run = Run(optim.Adam)
    opt, run.opt = run.opt, None
    alive = weakref.ref(opt)
    gc.disable()
    try:
        del opt
        assert alive() is None
    finally:
        gc.enable()


def test_bf16_state_of_fp32_weights_has_no_master_and_resumes_exactly():
    run, twin = with_twin(NarrowMomentum, FP32)
    assert_same(state_of(run.model, run.opt), state_of(twin.model, twin.opt))
    assert "master" not in {each.role for each in run.step.graph.meta["signature"].inputs}
    resumed = Run(NarrowMomentum, FP32)
    for name in ("model", "opt", "step"):
        getattr(resumed, name).load_state_dict(*state_of(getattr(run, name)))
    run.train(3), resumed.train(3)
    assert_same(state_of(resumed.model, resumed.opt), state_of(run.model, run.opt))


@pytest.mark.parametrize(
    ("make", "is_compiled_first", "low", "high"),
    [(optim.Adam, True, 0.99, 1.01), (optim.Adam, False, 0.4, 2.5), (optim.RMSprop, False, 0.1, 1)],
)
def test_a_resume_without_the_state_of_the_step_is_sound(make, is_compiled_first, low, high):
    """The squares of these gradients are zero in fp16."""
    twin = Run(make, FP16, is_twin=True, factor=5e-4)
    twin.train(*range(30))
    run = Run(make, FP16, factor=twin.factor, compiles=is_compiled_first)
    run.model.load_state_dict(twin.model.state_dict())
    run.opt.load_state_dict(*state_of(twin.opt))
    run.step = run.step if is_compiled_first else eager(run.plain)
    before = run.model.weight.detach().float(), twin.weight
    run.train(30), twin.train(30)
    ratio = (run.weight - before[0]).norm() / (twin.weight - before[1]).norm()
    assert low < ratio < high
