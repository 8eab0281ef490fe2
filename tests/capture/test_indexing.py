"""Indexing a tensor by values that change from call to call."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import BF16, both_ways, eager, matmul_dtypes, sgd, state_of, textbook
from torch import nn


def draw():
    return torch.randint(40, (3,))


def crop(data):
    top, left = torch.randint(40, ()).item(), int(torch.randint(3, (1,)))
    return data[None][..., top : top + 5, left : left + 2]


def cut_out(data):
    data, i = data.clone(), torch.randint(40, ())
    data[i : i + 4, 1] = 0
    data[i + 5] += 1
    return data


def bounds_from_two_tensors(data):
    starts = draw()
    return torch.cat([data[a:b] for a, b in zip(starts, starts + 4, strict=True)])


DRAWN = {
    "windows": lambda data: torch.stack([data[i : i + 4] for i in draw()]),
    "targets": lambda data: torch.stack([data[i + 1 : i + 1 + 4] for i in draw()]),
    "as_list": lambda data: torch.stack([data[i : i + 6 : 2] for i in draw().tolist()]),
    "blocks": lambda data: torch.stack([data[4 * i : (i + 1) * 4] for i in torch.randperm(9)[:2]]),
    "before": lambda data: torch.stack([data[i - 4 : i] for i in torch.randint(4, 50, (3,))]),
    "narrow": lambda data: torch.stack([data.narrow(0, i, 4) for i in draw()]),
    "select": lambda data: torch.stack([data.select(0, i) for i in draw()]),
    "rows": lambda data: torch.stack([data[i.item() - 20, 1:] for i in draw()]),
    "list_of_ints": lambda data: data[draw().tolist()],
    "two_tensors": bounds_from_two_tensors,
    "crop": crop,
    "cut_out": cut_out,
}


@pytest.mark.parametrize("use", DRAWN)
def test_a_position_that_the_step_draws_is_no_branch(use):
    def scenario(wrap):
        data = torch.randn(50, 4, requires_grad=use != "cut_out")

        @wrap
        def step():
            data.grad = None
            picked = DRAWN[use](data)
            if picked.requires_grad:
                picked.square().sum().backward()
            return picked.detach(), data.grad

        return [step() for _ in range(10)]

    step = both_ways(scenario, tolerance=1e-6)
    assert step.trace_count == 1 and "branches" not in step.graph.meta["reports"]


@pytest.mark.parametrize("kind", ["tensor", "array", "memmap"])
def test_the_batches_of_nanogpt(kind, tmp_path):
    def scenario(wrap):
        tokens = np.random.default_rng(0).integers(16, size=200).astype(np.uint16)
        tokens.tofile(tmp_path / "train.bin")
        data = {
            "tensor": torch.from_numpy(tokens.astype(np.int64)),
            "array": tokens,
            "memmap": np.memmap(tmp_path / "train.bin", dtype=np.uint16, mode="r"),
        }[kind]
        model, opt = sgd(nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16)))

        def window(i):
            part = data[i : i + 8]
            return part if kind == "tensor" else torch.from_numpy(part.astype(np.int64))

        def loss_fn(*_):
            starts = torch.randint(len(data) - 8, (4,))
            x, y = (torch.stack([window(i + shift) for i in starts]) for shift in (0, 1))
            return F.cross_entropy(model(x).flatten(0, 1), y.flatten())

        step = wrap(textbook(model, opt, loss_fn))
        return [step(None, None) for _ in range(8)], state_of(model)

    assert both_ways(scenario).trace_count == 1


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list])
def test_starts_that_are_given_and_a_slice_that_is_cut_short(kind):
    def scenario(wrap):
        data = torch.randn(20)
        step = wrap(lambda starts: torch.cat([data[i : i + 4] for i in starts]))
        inside = [step(kind([n % 3, 16 - n, n])) for n in range(12)]
        counts.append(getattr(step, "trace_count", 0))
        return inside, step(kind([18, 2, -6])), step(kind([1, 0, 16]))

    counts = []
    both_ways(scenario)
    assert counts[-1] <= 2


def test_windows_are_gathered_by_inductor():
    def scenario(wrap):
        data = np.arange(50, dtype=np.uint16)
        step = wrap(lambda ix: [torch.from_numpy(data[i : i + 4].astype(np.int64)) for i in ix + 0])
        rows = torch.randn(50, 2)
        cut = wrap(lambda x: rows[(i := (x @ x).long()) : i + 4] * 2)
        return [(step(draw()), cut(torch.rand(3) * n)) for n in (1, 2, 3, 4)]

    assert both_ways(scenario, backend="inductor").trace_count == 1


def test_a_slice_of_symbolic_length():
    def scenario(wrap):
        table = torch.randn(40, 2)
        step = wrap(lambda x: x + table[(i := torch.randint(20, ())) : i + len(x)])
        return [step(torch.randn(n, 2)) for n in (3, 4, 5, 6, 7, 8)]

    assert both_ways(scenario).trace_count == 2


@pytest.mark.parametrize("trains", [False, True])
def test_a_drawn_slice_is_a_view(trains):
    def scenario(wrap):
        weight, totals = nn.Parameter(torch.randn(6), trains), torch.zeros(6)

        @wrap
        def step():
            i, h = torch.randint(3, ()), weight * 2
            totals[i : i + 2].add_(1)
            totals[i].mul_(2)
            h[i : i + 2].mul_(3)
            seen = h[i + 1 : i + 3]
            h.mul_(h.detach() + 1)
            if trains:
                (seen.sum() + h.sum()).backward()
            return seen.detach() + 0

        return [step() for _ in range(8)], totals, weight.grad

    both_ways(scenario)


def test_an_assignment_to_a_drawn_slice_passes_gradients_on():
    def scenario(wrap):
        weight, patch = nn.Parameter(torch.randn(9, 2)), nn.Parameter(torch.randn(3))

        @wrap
        def step():
            weight.grad = patch.grad = None
            i, h = torch.randint(6, ()), weight * 2
            h[i : i + 3, torch.randint(2, ())] = patch
            h.square().sum().backward()
            return weight.grad, patch.grad

        return [step() for _ in range(8)]

    assert both_ways(scenario).trace_count == 1


GIVEN = {
    "array": lambda t, rows: t[rows],
    "int32": lambda t, rows: t[rows.astype(np.int32), 1],
    "second_axis": lambda t, rows: t.T[:, rows],
    "pairs": lambda t, rows: t[rows, rows % 4],
    "minibatch": lambda t, rows: t[rows[1:3]],
    "mask": lambda t, rows: t[:4][rows % 2 == rows[0] % 2].sum(0),
    "scalars": lambda t, rows: t[rows[0]] + t[rows[1], 2],
    "list": lambda t, rows: t[rows.tolist()],
    "assignment": lambda t, rows: t.__setitem__(rows, t[rows[0]] + 1),
}


@pytest.mark.parametrize("use", GIVEN)
def test_indices_from_numpy(use):
    def scenario(wrap):
        random, observations = np.random.default_rng(0), torch.randn(9, 4)
        step = wrap(lambda rows: GIVEN[use](observations, rows))
        return [step(random.permutation(9)[:4]) for _ in range(12)], observations

    assert both_ways(scenario).trace_count <= 2


@pytest.mark.parametrize("count", [5, 50])
def test_indices_in_a_list(count):
    def scenario(wrap):
        observations = torch.randn(9, 4)
        step = wrap(lambda rows: observations[rows])
        return [step([(n + k) % 9 for k in range(count)]) for n in range(12)]

    assert both_ways(scenario).trace_count <= 2


def test_an_index_out_of_range_raises():
    data = torch.randn(5)
    step = eager(lambda rows: data[rows] + data[rows[0]])
    step(np.array([1, 2]))
    for rows in ([5, 0], [0, 5]):
        with pytest.raises(IndexError):
            step(np.array(rows))


def test_a_drawn_window_widens_no_matmul():
    data, (model, opt) = torch.randn(50, 8), sgd()
    loss_fn = lambda *_: model(data[(i := torch.randint(40, ())) : i + 4]).sum()  # noqa: E731
    step = eager(textbook(model, opt, loss_fn), dtype=BF16)
    step(None, None)
    assert set(matmul_dtypes(step.graph)) == {BF16}


def test_a_drawn_range_and_bounds_of_one_element():
    def scenario(wrap):
        data = torch.randn(50)

        @wrap
        def step():
            i, j = torch.randint(40, (1,)), torch.randint(40, ()).item()
            return data[i : i + 4], data[torch.arange(j, j + 3)]

        return [step() for _ in range(6)]

    assert both_ways(scenario).trace_count == 1


def test_a_slice_object_that_changes():
    def scenario(wrap):
        data = torch.randn(50)
        step = wrap(lambda part: (data[part] * 2, part))
        return [step(slice(n, n + 4)) for n in range(2, 10)]

    assert both_ways(scenario).trace_count == 2


def test_a_list_of_tensors_is_indexed_from_an_array():
    def scenario(wrap):
        items = [torch.randn(2) for _ in range(50)]
        step = wrap(lambda rows: torch.stack([items[i] for i in rows]))
        return [step(np.array([n, 49 - n, 2 * n + 20])) for n in range(6)]

    assert both_ways(scenario).trace_count == 1


def test_indices_from_numpy_stay_an_input_in_a_later_trace():
    table = torch.arange(9.0)
    step = eager(lambda rows, flip: -table[rows] if flip else table[rows])
    for n in range(8):
        assert step(np.array([n, 8]), n > 3).abs().tolist() == [n, 8]
    assert step.trace_count == 2
