"""The passes make the same graph from a few of a model's layers as they do from all."""

import logging
import os

import odd_stacks
import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, assert_same, both_ways, nodes, state_of
from torch import nn

import amppass
from amppass import ir, pipeline, symbols, verify
from amppass.abridging import stacks
from amppass.drafts import Draft
from amppass.ir import aten
from amppass.ir.structure import calls_in
from amppass.pass_manager import Stage

CASES, FIRST = int(os.environ.get("AMPPASS_STACKS", "4")), int(os.environ.get("AMPPASS_SEED", "0"))


@pytest.fixture(autouse=True)
def small_layers(monkeypatch):
    monkeypatch.setattr(stacks, "MIN_OMITTED", 50)


@pytest.fixture
def omitted(monkeypatch, graphs):
    """Compares each rewrite with that of the full graph. Has the layers that each has left out."""
    counts, after = {}, Draft.after

    def comparing(draft, stages):
        result = after(draft, stages)
        if draft.program.omissions or result.program.omissions:
            wanted = after(draft.unabridged(), stages).program
            for got, want in zip(described(result.in_full()), described(wanted), strict=True):
                assert got == want
            counts[list(stages)[-1]] = [each.layers for each in result.checked().program.omissions]
        return result

    monkeypatch.setattr(Draft, "after", comparing)
    return counts


def described(program):
    calls = calls_in(program.inputs, program.nodes[len(program.inputs) :])
    nodes = [(calls.get(n), n.meta | {"val": layout_of(ir.val(n))}) for n in program.nodes]
    return [*nodes, program.signature]


def layout_of(value):
    """Each packing makes symbols of its own."""
    if isinstance(value, (tuple, list)):
        return list(map(layout_of, value))
    if torch.is_tensor(value):
        return value.dtype, list(map(symbols.hint, (*value.shape, *value.stride())))
    return type(value)


def train(oddities, depth=9, odd=4, **options):
    function, _ = odd_stacks.training(oddities, depth, odd)
    step = amppass.compile(function, **{"dtype": BF16, "audit": False} | options)
    for batch in odd_stacks.batches(oddities):
        step(*batch)
    return step


@pytest.mark.parametrize("first", range(6))
def test_most_layers_are_left_out(first, omitted):
    dtype = FP16 if first in (1, 3) else BF16
    train(odd_stacks.HARMLESS[first::6], depth=10, dtype=dtype, audit=not first)
    assert omitted["recompute"] and min(omitted["recompute"]) >= 2


@pytest.mark.parametrize("oddity", odd_stacks.DISTURBING)
def test_layers_that_are_not_all_alike(oddity, omitted):
    def scenario(wrap):
        function, modules = odd_stacks.training([oddity], depth=9, odd=4)
        return wrap(function)(*next(odd_stacks.batches([oddity]))), state_of(*modules)

    both_ways(scenario)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + CASES))
def test_random_oddities(seed, omitted):
    """The fixture makes the comparison."""
    step = train(*odd_stacks.random_case(seed), dtype=(BF16, FP16)[seed % 2], audit=seed % 4 == 0)
    assert step.trace_count == 2


@pytest.mark.parametrize("options", [{"accumulation_steps": 2}, {"memory_budget": "auto"}])
def test_options_that_bring_stages_of_their_own(options, omitted):
    train(["checkpoints", "padding"], **options)
    assert omitted["recompute"]


def test_the_passes_and_the_verifier_see_no_more_of_a_deeper_model(monkeypatch):
    sizes, check = {}, verify.Verifier.check

    def measuring(verifier, program, stage, *args):
        if "insert_casts" in stage or "pack_rows" in stage or "recompute_activations" in stage:
            sizes[depth].add(len(program.nodes) - len(program.inputs))
        check(verifier, program, stage, *args)

    monkeypatch.setattr(verify.Verifier, "check", measuring)
    for depth in (14, 28):
        sizes[depth] = set()
        function, _ = odd_stacks.training(["attention"], depth, 0)
        graph = amppass.rewrite(function, *next(odd_stacks.batches([])), dtype=BF16)
        assert len(nodes(graph, "gelu_backward")) == depth
    assert sizes[14] and sizes[14] == sizes[28]


def numbering(program):
    for number, node in enumerate(program.find(aten.gelu.default)):
        with program.after(node):
            program.replace_uses(node, aten.add.Tensor, node, number)


def marking_a_half(half):
    def marking(program):
        found = program.find(aten.gelu.default)
        for node in (found[: len(found) // 2], found[len(found) // 2 :])[half]:
            with program.after(node):
                program.replace_uses(node, aten.neg.default, node)

    return marking


def numbering_at_the_end(program):
    with program.epilogue():
        for number, write in enumerate(program.writes):
            program.add_output(program.emit(aten.add.Tensor, write.args[0], number))


@pytest.mark.parametrize(
    "uneven", [numbering, marking_a_half(0), marking_a_half(1), numbering_at_the_end]
)
def test_a_pass_that_tells_the_layers_apart_gets_them_all(uneven, caplog):
    function, _ = odd_stacks.training([], depth=12, odd=0)
    step = amppass.compile(function, backend="eager", audit=False)
    step(*next(odd_stacks.batches([])))
    captured = step._runner.last.launcher.trace.program
    stages = {"uneven": Stage([uneven], verify.Form.MIXED, abridges=True, needs_every_layer=False)}
    with caplog.at_level(logging.DEBUG, "amppass"):
        got = Draft(captured).after(stages).in_full()
    assert "the passes go through every layer" in caplog.text
    assert described(got) == described(Draft(captured, may_abridge=False).after(stages).program)


def test_a_users_pass_sees_every_layer(omitted):
    seen = []
    train([], passes={"cleanup": lambda module: seen.append(len(nodes(module, "gelu")))})
    assert set(seen) == {9}


def test_a_users_pass_runs_once_on_the_graph_without_checkpoints():
    """Two lengths that change are found to be equal between the two forwards."""

    def marking(module):
        [first, *_] = nodes(module, "gelu")
        with module.graph.inserting_before(first):
            first.update_arg(0, module.graph.call_function(aten.abs.default, first.args[:1]))

    step = train(["checkpoints"], backend="eager", memory_budget=10**9, passes={"hints": marking})
    assert len(nodes(step.graph, "gelu")) == 9 and len(nodes(step.graph, "abs")) == 1


def test_an_overflow_in_a_layer_that_is_left_out_is_blamed_on_that_layer(omitted):
    function, (model, _) = odd_stacks.training([], depth=12, odd=0)
    model.layers[6].up.weight.data *= 1e6
    model.layers[6].down.weight.data /= 1e6
    step = amppass.compile(function, dtype=FP16, loss_scale=1.0, audit=False)
    step(*next(odd_stacks.batches([])))
    assert omitted["recompute"] and "layers.6.up" in str(step.explain())
    widened = step._runner.state.plan.overflowed
    assert widened and all("layers.6." in each for each in widened)


def test_a_sum_that_overflows_only_after_many_layers_is_noticed():
    class Adding(nn.Linear):
        def forward(self, x):
            return x + 0.1 * super().forward(F.normalize(x))

    model = nn.Sequential(nn.Tanh(), *[Adding(4, 4) for _ in range(24)], nn.Linear(4, 1))
    for layer in model[1:-1]:
        layer.bias.data.fill_(6e4)
    # Infinities of both signs give NaN, which the check of the result does not notice.
    model[-1].weight.data = torch.tensor([[3e-4, 3e-4, 3e-4, -1e-4]])
    evaluate, x = torch.no_grad()(model), torch.ones(2, 4)
    assert_same(amppass.compile(evaluate, dtype=FP16, backend="eager")(x), evaluate(x), 1e-2)


def test_an_index_that_counts_the_layers_is_checked():
    model, table = nn.ModuleList(nn.Linear(4, 4) for _ in range(24)), torch.zeros(10, 1)

    def step(x):
        norms = [(x := layer(x) + 2 * x).norm() for layer in model]
        return F.embedding(torch.stack(norms).argmax(), table)

    with pytest.raises(amppass.AmpError, match="embedding got 23"):
        amppass.compile(torch.no_grad()(step), backend="eager")(torch.ones(2, 4))


def test_a_graph_that_is_made_again_in_full_keeps_the_symbols_of_its_rows(monkeypatch):
    monkeypatch.setattr(pipeline, "widen_late", numbering)
    versions = train(["padding"], backend="eager")._runner.last.launcher.versions
    lowered = versions.ready().footprint.program
    assert list(symbols.places_of(map(ir.val, lowered.inputs))) == list(versions._places)


def test_a_weight_that_is_spoiled_in_a_layer_that_is_left_out_is_named(omitted):
    _, (model, _) = odd_stacks.training([], depth=12, odd=0)
    optimizer = torch.optim.Adam(model.parameters(), eps=0.0)
    model.layers[7].down.weight.data[:, 0] = 0  # so a part of `up` gets no gradient

    @amppass.compile(dtype=BF16, audit=False)
    def step(*batch):
        model.loss(*batch)[0].backward()
        optimizer.step()

    with pytest.warns(match=r"model.layers.7.up.weight .* So did model.layers.7.up.bias\. "):
        step(*next(odd_stacks.batches([])))
    assert omitted["recompute"]
