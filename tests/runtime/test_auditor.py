"""When a call is audited, and that an audit leaves no other mark on a run."""

import io
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, FP32, assert_same, batch, eager, nan_batch, sgd, state_of, textbook
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import amppass
from amppass.audit import schedule
from amppass.runtime import auditor

pytestmark = pytest.mark.filterwarnings("ignore:.*16 bits spoil")


@pytest.fixture
def audits(monkeypatch):
    """The numbers of the calls that have been audited."""
    numbers, audit = [], auditor.Auditor.audit

    def noting(*args):
        numbers.append((report := audit(*args)).call)
        return report

    monkeypatch.setattr(auditor.Auditor, "audit", noting)
    return numbers


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 10, 100, 110]),
        ({"audit": 50, "accumulation_steps": 3}, [50, 100]),
        ({"audit": False}, []),
        ({"dtype": FP32}, []),
    ],
)
def test_the_schedule_counts_the_calls_that_train(options, expected, audits, monkeypatch):
    monkeypatch.setattr(schedule, "INTERVAL", 110)
    model, opt = sgd()
    train = textbook(model, opt)
    step = eager(lambda x, y: model(x) if y is None else train(x, y), **{"dtype": BF16} | options)
    for _ in range(112):
        step(batch()[0], None), step(*batch())
    assert audits == expected and step.trace_count == 2


def test_each_path_through_the_step_is_audited_once_also_across_a_resume(audits):
    model, _ = sgd()

    def train(x, task):
        if task == "first":
            model(x).sum().backward()
        else:
            model(x).square().sum().backward()

    step, resumed = eager(train, dtype=BF16), eager(train, dtype=BF16)
    for size, task in enumerate(["first", "first", "first", "second", "first"], 2):
        step(batch(size)[0], task)
    resumed.load_state_dict(step.state_dict())
    resumed(batch()[0], "second"), resumed(batch()[0], "first")
    assert audits == [1, 4]


@pytest.mark.parametrize("bad_calls", [1, 7])
@pytest.mark.filterwarnings("ignore:Training has stalled")
def test_an_audit_that_learns_nothing_is_made_up_for_once(bad_calls, audits):
    step = eager(textbook(*sgd()), dtype=BF16, max_consecutive_skips=None)
    for call in range(12):
        step(*(nan_batch() if call < bad_calls else batch()))
    assert audits == [1, 6, 10]


@pytest.mark.parametrize("wrong", [0, -1, 2.0, "yes", None])
def test_a_wrong_option_is_refused(wrong):
    with pytest.raises(ValueError, match="audit must be True, False or a positive integer"):
        amppass.compile(audit=wrong)


@pytest.mark.parametrize(("dtype", "stored"), [(BF16, BF16), (FP16, FP32)])
def test_a_run_is_the_same_with_an_audit_in_every_call(dtype, stored, audits):
    def run(audit):
        torch.manual_seed(0)
        layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.TransformerEncoderLayer(8, 2, 16, 0.2)
        model, log, own = nn.Sequential(*layers).to(stored), [], torch.Generator().manual_seed(1)
        opt = torch.optim.SGD(model.parameters(), 0.1)

        @eager(dtype=dtype, audit=audit, loss_scale=64.0, accumulation_steps=2)
        def step(x):
            loss = F.mse_loss(model(x.to(stored)).float(), x + torch.rand(8, generator=own))
            (loss if x[0, 0] > 0 else 2 * loss).backward()
            opt.step(), opt.zero_grad(), log.append(loss.detach())

        for sign in (1, 1, 1, -1, 1, -1):
            step(sign * torch.rand(9, 8))
        saved = step.state_dict() | {"audits": None}
        return state_of(model, opt), saved, log, torch.get_rng_state(), own.get_state()

    assert_same(run(1), run(False))
    assert audits == [1, 2, 3, 4, 5, 6]


def narrowing_policy(**options):
    """The spread shrinks with each call, until 16 bits cannot resolve it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    nn.init.constant_(model[2].bias, 2.0)
    opt = torch.optim.Adam(model.parameters(), 1e-5)

    @eager(dtype=BF16, **options)
    def step(x, actions, spread):
        ((model(x) - actions) / spread).square().mean().backward()
        opt.step(), opt.zero_grad()

    def train(calls):
        for call in calls:
            x, noise = batch(16 + call % 3)
            step(x, model(x).detach() + 0.5**call * noise, torch.tensor(0.5**call))

    return train, (model, opt, step)


@pytest.mark.parametrize("stop", [4, 11])
def test_a_run_that_is_resumed_before_or_after_a_repair_is_bit_exact(stop):
    train, whole = narrowing_policy(accumulation_steps=3)
    train(range(stop))
    torch.save((state_of(*whole), torch.get_rng_state()), file := io.BytesIO())
    assert bool(whole[2].state_dict()["repairs"]) == (stop > 10)
    train(range(stop, 15))
    train, resumed = narrowing_policy(accumulation_steps=3)
    saved, draws = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for part, state in zip(resumed, saved, strict=True):
        part.load_state_dict(state)
    torch.set_rng_state(draws)
    train(range(stop, 15))
    assert_same(state_of(*resumed), state_of(*whole))
    assert len(whole[2].state_dict()["repairs"]) == 1


def test_an_op_that_starts_to_raise_between_audits_is_repaired_at_once():
    model, x = nn.Linear(8, 3), torch.randn(16, 8)

    def train(jitter):
        model.zero_grad()
        z = model(x)
        torch.linalg.cholesky(z @ z.T + jitter * torch.eye(16)).diagonal().log().sum().backward()
        return model.weight.grad

    step = eager(train, dtype=BF16)
    step(torch.tensor(10.0))
    assert not step.state_dict()["repairs"]
    assert_same(step(torch.tensor(1e-3)), train(torch.tensor(1e-3)), 0.05)
    with pytest.raises(torch.linalg.LinAlgError):
        step(torch.tensor(-1.0))


def test_a_check_in_python_that_fails_in_16_bits_alone_is_repaired():
    weight, mixing = nn.Parameter(torch.randn(16, 5)), torch.randn(5, 5).softmax(1)

    def train(total):
        shares = total * weight.softmax(1) @ mixing
        weight.grad = None
        prior = torch.distributions.Dirichlet(torch.full((5,), 2.0), validate_args=True)
        prior.log_prob(shares).sum().backward()
        return weight.grad

    step = eager(train, dtype=BF16)
    assert_same(step(torch.tensor(1.0)), train(torch.tensor(1.0)), 0.05)
    with pytest.raises(ValueError, match="Simplex"):
        step(torch.tensor(2.0))


def test_a_repair_of_the_first_call_costs_no_second_compile(graphs):
    weight, x = nn.Parameter(torch.ones(8, 8)), torch.randn(4, 8)
    step = amppass.compile(lambda: (500 * (x @ weight)).sin().sum().backward(), dtype=BF16)
    step()
    assert step.state_dict()["repairs"] and len(graphs) == 1


def test_a_late_audit_comes_before_the_run_s_age_doubles_and_within_1000_calls():
    due = [n for n in range(100, 6000) if schedule.AuditSchedule(n - 1).is_due(True, None)]
    assert all(later - last <= min(last, 1000) for last, later in itertools.pairwise(due))
    assert due[0] == 100 and due[-1] == 5000 and len(due) < 10


def test_the_reference_is_true_fp32_where_tf32_is_allowed(request):
    matmuls, seen = torch.backends.cuda.matmul, set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.addmm.default and type(args[1]) is torch.Tensor:
                seen.add(matmuls.fp32_precision)
            return op(*args, **kwargs or {})

    request.addfinalizer(partial(setattr, matmuls, "fp32_precision", matmuls.fp32_precision))
    matmuls.fp32_precision = "tf32"
    step, given = eager(textbook(*sgd()), dtype=BF16), batch()
    with Watch():
        step.audit(*given)
    assert "ieee" in seen and matmuls.fp32_precision == "tf32"
