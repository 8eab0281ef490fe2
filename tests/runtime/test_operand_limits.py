"""Ops that check their operands never get one that would trip them."""

import copy
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    FP16,
    assert_same,
    backends,
    both_ways,
    eager,
    line_marked,
    nodes,
    sgd,
    state_of,
    textbook,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import amppass

aten = torch.ops.aten
ONES = torch.ones(3, 5)


def ints(*values):
    return torch.tensor(values)


def floats(*values):
    return torch.tensor(values, dtype=torch.float32)


def factored(x, diagonal):
    return torch.linalg.cholesky(x[:, :3].diagonal().abs().diag() + diagonal.diag())


# What each op makes of a 3 x 5 weight, a good operand and a bad one, and the value to be named.
CASES = {
    "index": (lambda w, i: w[:, i], ints(-5, 4), ints(0, -6), "-6"),
    "index behind a mask": (lambda w, i: w[floats(1, 0, 1) > 0, i], ints(0, 4), ints(5, 0), "5"),
    "index_put": (lambda w, i: w.index_put([i], w[:2] * 2), ints(-1, 0), ints(3, 0), "3"),
    "index_select": (lambda w, i: w.index_select(1, i), ints(4), ints(-1), "-1"),
    "index_add": (lambda w, i: w.index_add(0, i, w[:1]), ints(2), ints(3), "3"),
    "index_copy": (lambda w, i: w.index_copy(0, i, w[:1]), ints(2), ints(7), "7"),
    "index_fill": (lambda w, i: w.index_fill(1, i, 2), ints(-5), ints(5), "5"),
    "gather": (lambda w, i: w.gather(1, i[None]), ints(4, 0), ints(4, -100), "-100"),
    "scatter": (lambda w, i: w.scatter(1, i[None], 2), ints(4), ints(5), "5"),
    "scatter_add": (lambda w, i: w.scatter_add(0, i[None], w[:1, :2]), ints(2, 0), ints(0, 3), "3"),
    "scatter_reduce": (
        lambda w, i: w.scatter_reduce(0, i[None], w[:1, :1], "amax"),
        ints(2),
        ints(3),
        "3",
    ),
    "take": (lambda w, i: w.take(i), ints(14, -15), ints(15, 0), "15"),
    "masked_scatter": (
        lambda w, i: w.masked_scatter(i > 0, w[:2, :3]),
        ints(1, 1, 0, 0, 0),
        ints(1, 1, 1, 0, 0),
        "3",
    ),
    "embedding": (lambda w, i: F.embedding(i, w), ints(2, 0), ints(2**40, 0), str(2**40)),
    "int32": (lambda w, i: F.embedding(i, w), ints(2).int(), ints(3).int(), "3"),
    "bag": (lambda w, i: F.embedding_bag(i, w, ints(0, 1)), ints(2, 0), ints(2, 3), "3"),
    "offsets": (lambda w, i: F.embedding_bag(ints(0, 1), w, i), ints(0, 1), ints(0, 4), "4"),
    "labels": (F.cross_entropy, ints(4, -100, 0), ints(4, -1, 0), "-1"),
    "bytes": (F.cross_entropy, ints(4, 1, 0).byte(), ints(156, 1, 0).byte(), "156"),
    "pixels": (
        lambda w, i: F.cross_entropy(w[:, :, None, None], i[:, None, None], ignore_index=255),
        ints(255, 4, 0),
        ints(255, 5, 0),
        "5",
    ),
    "margin": (F.multi_margin_loss, ints(4, 1, 0), ints(5, 1, 0), "5"),
    "one_hot": (lambda w, i: w * F.one_hot(i, 5), ints(4, 1, 0), ints(4, 5, 0), "5"),
    "unpool": (lambda w, i: F.max_unpool1d(w[:1, :2], i[None], 2), ints(1, 3), ints(1, 4), "4"),
    "bce": (
        lambda w, p: F.binary_cross_entropy(w.sigmoid() * p, ONES),
        floats(1),
        floats(math.nan),
        "nan",
    ),
    "bce target": (
        lambda w, p: F.binary_cross_entropy(w.sigmoid(), ONES * p),
        floats(0.5),
        floats(1.5),
        "1.5",
    ),
    "multinomial": (lambda w, p: w[p.multinomial(1)], floats(1, 2), floats(1, -2), "-2"),
    "no chance": (lambda w, p: w[p.multinomial(1)], floats(0, 2), floats(0, 0), "0"),
    "bernoulli": (lambda w, p: w * p.bernoulli(), floats(1), floats(2), "2"),
    "poisson": (lambda w, p: w * torch.poisson(p), floats(9), floats(-1), "-1"),
    "division": (lambda w, i: w * (ints(7) // i), ints(2), ints(0), "0"),
    "assert": (lambda w, i: torch._assert_async(i > 0, "{0}") or w * 2, ints(1), ints(0), "0"),
    "cholesky": (factored, floats(1, 1, 1), floats(1, -99, 1), "2"),
    "svd": (lambda w, p: torch.linalg.svdvals(w * p), floats(1), floats(math.nan), "nan"),
}


class Tripped(TorchDispatchMode):
    """Notes each op that raises, since on a GPU that would be a device-side assert."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        try:
            return op(*args, **kwargs or {})
        except Exception:
            self.ops += [op] * (op.namespace == "aten")
            raise


@pytest.mark.parametrize("case", CASES)
def test_a_bad_operand_is_named_and_reaches_no_op(case):
    function, good, bad, shown = CASES[case]

    def scenario(wrap):
        model = nn.Linear(5, 3, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        step = wrap(textbook(model, optimizer, lambda x, _: function(model.weight, x).sum()))
        for _ in range(2):
            step(good, None)
        before, draws = state_of(model, optimizer), torch.get_rng_state()
        with Tripped() as tripped, pytest.raises((IndexError, RuntimeError)) as raised:
            step(bad, None)
        if hasattr(step, "graph"):
            assert f" got {shown}, but " in str(raised.value) and ", line " in str(raised.value)
            assert not tripped.ops
        assert_same(state_of(model, optimizer), before)
        torch.set_rng_state(draws)
        return step(good, None), state_of(model), isinstance(raised.value, torch.linalg.LinAlgError)

    both_ways(scenario)


def classifier():
    return sgd(nn.Sequential(nn.Embedding(10, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)), momentum=0.9)


@pytest.mark.parametrize(
    "options",
    [{"dtype": FP16}, {"dtype": BF16, "accumulation_steps": 3}, {"skip_nonfinite": False}],
)
@pytest.mark.parametrize("good_calls", [0, 2, 4])
def test_the_call_leaves_the_state_of_the_step_as_it_was(options, good_calls):
    model, optimizer = classifier()

    def loss(ids, labels):
        return F.cross_entropy(model(ids), labels)  # here

    step, ids = eager(textbook(model, optimizer, loss), **options), ints(1, 2, 9)
    for _ in range(good_calls):
        step(ids, ints(0, 1, 3))
    before, own = state_of(model, optimizer), copy.deepcopy(step.state_dict())
    with pytest.raises(IndexError, match=r"got 4, but that label .* between 0 and 3") as raised:
        step(ids, ints(0, 4, 3))
    assert line_marked(loss) in str(raised.value)
    assert_same(state_of(model, optimizer), before)
    for key in ("scale", "_growth_tracker", "consecutive_skips", "window"):
        assert_same(step.state_dict()[key], own[key])


@backends
def test_a_wrong_guess_trips_no_op(backend):
    model, optimizer = classifier()

    def loss(ids, labels):
        if ids.max() >= 10:
            ids = ids.clamp(max=9)
        return F.cross_entropy(model(ids), labels)

    twin, labels = copy.deepcopy((model, optimizer)), ints(0, 1, 3)
    step = eager(textbook(model, optimizer, loss), backend=backend)
    plain = textbook(*twin, lambda ids, y: F.cross_entropy(twin[0](ids.clamp(max=9)), y))
    for top in (9, 9, 12):
        assert_same(step(ints(1, 2, top), labels), plain(ints(1, 2, top), labels), 1e-5)
    assert_same(step(ints(1, 2, 3), labels), plain(ints(1, 2, 3), labels), 1e-5)
    if backend == "eager":
        with Tripped() as tripped:
            step(ints(1, 2, 12), labels)
        assert not tripped.ops


def test_a_branch_that_protects_a_size_from_the_data():
    def scenario(wrap):
        step = wrap(lambda x: x[x > 0].topk(2).values.sum() if (x > 0).sum() > 1 else x.sum())
        return [step(floats(1, second)) for second in (2, -2, 3, -3)]

    both_ways(scenario)


def test_an_overflow_of_the_gradients_is_a_skip_for_an_update_that_factorizes_them():
    weight = nn.Parameter(torch.eye(4))

    def train(x):
        (gradient,) = torch.autograd.grad((x @ weight).sum(), weight)
        with torch.no_grad():
            u, _, v = torch.linalg.svd(gradient)
            weight.sub_(0.1 * u @ v)

    step = eager(train, dtype=FP16)
    step(torch.ones(8, 4))
    assert step.skipped and step.get_scale() == 2**15
    assert_same(weight.detach(), torch.eye(4))


def test_the_discriminator_s_overflow_is_a_skip_for_the_generator_s_loss():
    (maker, of_maker), (judge, of_judge) = sgd(nn.Linear(8, 8)), sgd(nn.Linear(8, 1))

    def train(noise):
        for optimizer, wanted in ((of_judge, 0.0), (of_maker, 1.0)):
            optimizer.zero_grad()
            verdict = judge(maker(noise)).sigmoid()
            F.binary_cross_entropy(verdict, torch.full_like(verdict, wanted)).backward()
            optimizer.step()

    step = eager(train, dtype=FP16, loss_scale=amppass.DynamicScale(2.0**24))
    with Tripped() as tripped:
        step(torch.randn(4, 8))
    assert step.skipped and step.get_scale() == 2**23 and not tripped.ops


def test_an_index_that_an_op_has_made_is_not_checked():
    step = eager(lambda x: x.gather(1, x.topk(2).indices) + x[torch.arange(3), x.argmax(1), None])
    step(torch.randn(3, 5))
    assert not nodes(step.graph, "where") and "findings" not in step.graph.meta["reports"]


def test_no_index_at_all_is_in_range():
    def scenario(wrap):
        step = wrap(lambda table, ids: table[ids[ids > 0]].sum())
        return [step(floats(1, 2, 3), ids) for ids in (ints(1, 2), ints(0, -7))]

    both_ways(scenario)


BAD_LABEL_ON_TWO_THREADS = """
import torch, amppass
torch.set_num_threads(2)
scores = torch.nn.Parameter(torch.zeros(2048, 64))

@amppass.compile(dtype=torch.bfloat16)
def step(labels):
    scores.grad = None
    torch.nn.functional.cross_entropy(scores, labels).backward()

labels = torch.randint(64, (2048,))
step(labels)
labels[-1] = 64
try:
    step(labels)
except IndexError as error:
    print(error)
"""


def test_a_bad_label_does_not_end_a_process_with_two_threads(tmp_path):
    (script := tmp_path / "train.py").write_text(BAD_LABEL_ON_TWO_THREADS)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert "got 64, but that label is out of range" in done.stdout and "line 9" in done.stdout
