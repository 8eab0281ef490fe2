"""Long containers and NumPy arrays: what the step reads of them, and what it changes."""

import collections
import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import batch, both_ways, eager, mlp, nan_batch, state_of, textbook


def numbers(kind, size):
    if issubclass(kind, dict):
        pairs = {f"k{n}": n / 2 for n in range(size)}
        return kind(float, pairs) if kind is collections.defaultdict else kind(pairs)
    return kind(n / 2 for n in range(size))


def move_to_end(table):
    table["k0"] = table.pop("k0")


@pytest.mark.parametrize("size", [3, 40, 2000])
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.defaultdict])
def test_a_dict_that_is_reordered(kind, size):
    table = numbers(kind, size)
    step = eager(lambda x: (x * next(iter(table.values())), next(iter(table))))
    assert step(torch.ones(())) == (0, "k0")
    move_to_end(table)
    assert step(torch.ones(())) == (0.5, "k1")


class Bag:
    def __init__(self, **attributes):
        vars(self).update(attributes)


# In each pair, the two are equal to Python, and the step can tell them apart.
LOOKALIKES = {
    "int_and_float": ([1] * 40, [1.0] * 40, lambda v: list(v)[0]),  # noqa: RUF015
    "int_and_bool": ((1,) * 40, (True,) * 40, lambda v: max(v)),
    "zeros": (0.0, -0.0, lambda v: math.copysign(1, v)),
    "zeros_in_a_list": ([0.0] * 2000, [-0.0] * 2000, lambda v: math.copysign(1, max(v))),
    "dict_values": (dict.fromkeys(range(40), 1), dict.fromkeys(range(40), 1.0), lambda v: v[3]),
    "dict_keys": ({1: 0}, {1.0: 0}, list),
    "dict_type": (numbers(dict, 40), numbers(collections.Counter, 40), lambda v: type(v).__name__),
    "set_order": (set([0, 8]), set([8, 0]), list),
    "frozenset_order": (frozenset([0, 8]), frozenset([8, 0]), list),
    "maxlen": (collections.deque([1], 2), collections.deque([1], 3), lambda v: v.maxlen),
    "factory": (
        collections.defaultdict(int),
        collections.defaultdict(float),
        lambda v: v.default_factory(),
    ),
    "attribute_order": (Bag(a=1, b=2), Bag(b=2, a=1), lambda v: list(vars(v))),
    "new_attribute": (Bag(a=1), Bag(a=1, unheard_of=2), lambda v: sum(vars(v).values())),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_values_that_compare_equal_are_told_apart(name):
    first, second, read = LOOKALIKES[name]
    step = eager(lambda v: read(v))
    assert repr(read(first)) != repr(read(second))
    for value in (first, second, first):
        assert repr(step(value)) == repr(read(value))


def test_the_order_of_keywords_is_guarded():
    step = eager(lambda **named: list(named))
    assert (step(a=1, b=2), step(b=2, a=1)) == (["a", "b"], ["b", "a"])


def assign(table, i, x):
    table[0] = x.item()


def smooth(table, i, x):
    table[0] = 0.9 * table[0] + x.item()
    return x * table[0] + table[1]


def ring(table, i, x):
    table[i % 7] += x.item()
    return table[i % 7], table[3], len(table)


def count_a_label(table, i, x):
    table[int(x * 30)] += 1


def go_through_all(table, i, x):
    table[0] = x.item()
    return max(table.values() if isinstance(table, dict) else table)


@pytest.mark.parametrize(
    ("use", "size", "most_traces"),
    [
        *((use, size, 2) for use in (assign, smooth, count_a_label) for size in (33, 5000)),
        *((ring, size, 3) for size in (33, 5000)),
        (go_through_all, 33, 2),
    ],
)
@pytest.mark.parametrize("kind", [list, collections.deque, dict, collections.Counter])
def test_a_long_container_that_the_step_changes(kind, use, size, most_traces):
    def scenario(wrap):
        halves = [n / 2 for n in range(size)]
        table = kind(dict(enumerate(halves)) if issubclass(kind, dict) else halves)
        step = wrap(lambda i, x: use(table, i, x))
        return [step(i, torch.rand(())) for i in range(16)], list(table), table[0], table[3]

    assert both_ways(scenario).trace_count <= most_traces


DICT_USES = {
    "update": lambda d, name, v: d.update({"k0": v}, k1=2 * v) or d["k1"],
    "get": lambda d, name, v: (d.__setitem__("k0", v), d.get(name), d.get("none", 7), d.get("k0")),
    "setdefault": lambda d, name, v: d.__setitem__("k0", d.setdefault("new", v) + v),
    "contains": lambda d, name, v: (d.__setitem__("new", v), name in d, "new" in d, len(d)),
    "changing_key": lambda d, name, v: d.__setitem__(name, d[name] + v),
    "copy": lambda d, name, v: (d.__setitem__("k0", v), copy.copy(d), {**d}),
}


@pytest.mark.parametrize("use", DICT_USES)
def test_the_methods_of_a_long_dict(use):
    def scenario(wrap):
        table = numbers(dict, 40)
        step = wrap(lambda name, x: DICT_USES[use](table, name, x.item()))
        return [step(f"k{n + 1}", torch.rand(())) for n in range(12)], table

    assert both_ways(scenario).trace_count <= 3


def test_a_missing_key_or_index_raises_and_changes_nothing():
    table, items = dict.fromkeys(range(2000), 1.0), [0.0] * 40
    step = eager(lambda i, j: items.__setitem__(j, table[i]))
    step(0, 0), step(1, 1)
    with pytest.raises(IndexError):
        step(2, 40)
    with pytest.raises(KeyError):
        step(2000, 2)
    assert items == [1.0] * 2 + [0.0] * 38


def test_a_running_mean_over_a_ring_and_over_a_queue():
    def scenario(wrap):
        slots, queue = [0.0] * 2000, []

        @wrap
        def step(i, x):
            slots[i % len(slots)] = x.item()
            queue.append(x.item())
            if len(queue) > 12:
                queue.pop(0)
            return sum(slots) / len(slots), sum(queue) / len(queue), queue[-1]

        return [step(i, torch.rand(())) for i in range(20)], queue

    assert both_ways(scenario).trace_count == 3


@pytest.mark.parametrize("item", [float, str, lambda n: (n, n), lambda n: torch.tensor([n])])
def test_only_the_item_that_is_read_of_a_huge_dict_is_looked_at(item):
    table = {n: item(n) for n in range(5000)}
    step = eager(lambda i: table[i])
    assert [step(i) for i in range(4)] == [item(i) for i in range(4)]
    traces = step.trace_count
    table[4000], table[5] = None, item(77)
    assert step(5) == item(77) and step.trace_count == traces <= 3


def test_a_list_of_batches_is_indexed_by_the_call():
    def scenario(wrap):
        model, batches = mlp(), [batch() for _ in range(40)]
        update = textbook(model, torch.optim.SGD(model.parameters(), lr=0.1))
        step = wrap(lambda i: update(*batches[i]))
        return [step(i) for i in range(12)], state_of(model)

    assert both_ways(scenario).trace_count == 2


def test_the_counts_of_a_handwritten_optimizer_stand_still_on_a_skip():
    class Counting:
        def __init__(self, parameters):
            self.weights, self.counts = list(parameters), [0] * 40

        @torch.no_grad()
        def step(self):
            for n, p in enumerate(self.weights):
                self.counts[n] += 1
                p -= p.grad / self.counts[n]

    model = mlp()
    opt = Counting(model.parameters())
    step = eager(lambda x, y: (model.zero_grad(), F.mse_loss(model(x), y).backward(), opt.step()))
    for make in (batch, batch, nan_batch, batch, nan_batch, batch):
        step(*make())
    assert opt.counts[:5] == [4, 4, 4, 4, 0] and step.trace_count == 2


def test_averages_in_a_huge_dict_are_kept_through_a_skip():
    model = mlp()
    averages = {n: torch.zeros(16) for n in range(1100)}
    update = textbook(model, torch.optim.SGD(model.parameters(), lr=0.1))

    @eager
    def step(x, y):
        update(x, y)
        averages[0] = 0.5 * averages[0] + model[0].bias.detach()

    step(*batch())
    before = averages[0].clone()
    step(*nan_batch())
    assert before.any() and averages[0].equal(before)


ARRAY_USES = {
    "rows": lambda a, rows: torch.from_numpy(a[rows]),
    "columns": lambda a, rows: torch.tensor(a[rows, 1:], dtype=torch.float32),
    "part_of_the_rows": lambda a, rows: torch.as_tensor(a[rows[1:3]].astype(np.float32)),
    "mask": lambda a, rows: torch.from_numpy(a[:4][rows >= rows[0]]).sum(),
    "arithmetic": lambda a, rows: torch.from_numpy((a[rows] - a.mean(axis=0)) / np.abs(a).max()),
    "loop": lambda a, rows: torch.from_numpy(np.stack([a[i : i + 2] for i in rows])),
    "number": lambda a, rows: torch.ones(2) * a[rows[0], 1] / len(rows) / a.shape[1],
    "returned": lambda a, rows: a[rows].T.reshape(-1).tolist(),
    "list": lambda a, rows: torch.from_numpy(a[rows.tolist()]),
}


@pytest.mark.parametrize("use", ARRAY_USES)
def test_numpy_arrays_are_indexed_and_combined_on_every_call(use):
    def scenario(wrap):
        random = np.random.default_rng(0)
        array, results = random.random((50, 3)), []
        step = wrap(lambda rows: ARRAY_USES[use](array, rows))
        for _ in range(12):
            results.append(step(random.integers(48, size=4)))
            array += 1
        return results

    assert both_ways(scenario).trace_count <= (3 if use == "mask" else 2)


def test_a_step_may_write_to_its_own_copy_of_an_array():
    def scenario(wrap):
        array = np.arange(4.0)

        @wrap
        def step():
            own = array * 2
            own += 1
            own[0] = 9
            return torch.from_numpy(own)

        return step(), step(), array.tolist()

    both_ways(scenario)


REDUCTIONS = {
    "sum": lambda v: sum(v),
    "extremes": lambda v: max(v) - min(v),
    "mean": np.mean,
    "loop": lambda v: sum(2 * each for each in v) + max(each for each in v),
}


@pytest.mark.parametrize(
    ("name", "size"),
    [*((name, size) for name in ("sum", "extremes", "mean") for size in (12, 3000)), ("loop", 600)],
)
def test_a_reduction_over_what_the_step_has_just_stored(name, size):
    def scenario(wrap):
        slots, recent = [0.25] * size, collections.deque(maxlen=size)

        @wrap
        def step(i, x):
            slots[i % size] = x.item()
            if name == "loop":
                return x * REDUCTIONS[name](slots)
            recent.append(x.item())
            return x * REDUCTIONS[name](slots), REDUCTIONS[name](recent)

        return [step(i if name != "loop" else 0, torch.rand(())) for i in range(16)]

    assert both_ways(scenario).trace_count == 2


def test_a_reduction_over_the_values_of_a_huge_dict():
    def scenario(wrap):
        table = numbers(dict, 3000)

        @wrap
        def step(x):
            table["k2999"] = table["new"] = x.item()
            return sum(table.values()), max(table.values())

        return [step(torch.rand(())) for _ in range(6)]

    assert both_ways(scenario).trace_count == 1


CONVERSIONS = {
    "array": lambda a, rows: np.array([a[i] for i in rows]),
    "asarray": lambda a, rows: np.asarray(a[rows], dtype=np.float32),
    "contiguous": lambda a, rows: np.ascontiguousarray(a[rows][::-1]),
    "drawn": lambda a, rows: np.stack([a[i : i + 3] for i in torch.randint(40, (3,))]),
    "drawn_rows": lambda a, rows: a[torch.randint(40, (3,))],
}


@pytest.mark.parametrize("use", CONVERSIONS)
def test_a_batch_that_is_put_together_in_numpy(use):
    def scenario(wrap):
        random = np.random.default_rng(0)
        array = random.random(50)
        step = wrap(lambda rows: torch.from_numpy(CONVERSIONS[use](array, rows)))
        return [step(random.integers(50, size=4)) for _ in range(6)]

    assert both_ways(scenario).trace_count == 1


def test_an_error_that_the_step_catches_is_not_frozen():
    def scenario(wrap):
        items = [1.0] * 40

        @wrap
        def step(i):
            try:
                return items[i]
            except IndexError:
                return -1.0

        return [step(i) for i in (0, 50, 1, 60, 2)]

    both_ways(scenario)


def test_a_number_from_an_array_keeps_its_dtype_in_a_tensor():
    def scenario(wrap):
        step = wrap(lambda a: (torch.tensor(a[0]), torch.tensor([a.astype(np.int32)[1]])))
        return [step(np.arange(3.0) + n) for n in range(3)]

    both_ways(scenario)


def test_a_function_with_many_defaults_costs_no_retrace():
    def scenario(wrap):
        def weighted(x, gain=2.0):
            return x * gain

        weighted.__defaults__ = (*map(float, range(40)), 2.0)
        weighted.__kwdefaults__ = {f"unused{i}": float(i) for i in range(40)}
        log = []
        step = wrap(lambda x: log.append(weighted(x)))
        for _ in range(5):
            step(torch.randn(2))
        return log

    assert both_ways(scenario).trace_count == 2
