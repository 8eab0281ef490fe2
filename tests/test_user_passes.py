"""The option `passes`."""

import copy
import functools

import pytest
import torch
from support import BF16, FP16, FP32, assert_same, batch, eager, nodes, sgd, state_of, textbook
from torch import fx, nn

import amppass

aten = torch.ops.aten


def net(activation):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), activation, nn.Linear(8, 2))


def training(wrap, activation=None):
    """Four calls on a model whose gradients are clipped, of which the third has a NaN."""
    model, opt = sgd(net(activation or nn.ReLU()))
    step, batches = wrap(textbook(model, opt)), torch.randn(4, 5, 6)
    batches[2, 0, 0] = torch.nan
    for each in batches:
        step(each[:, :4].clone(), each[:, 4:].clone())
    return step, state_of(model, opt)


def eliminate_dead_code(module):
    module.graph.eliminate_dead_code()


def transform(module):
    return fx.Transformer(module).transform()


@pytest.mark.parametrize("neutral", [eliminate_dead_code, copy.deepcopy, transform])
def test_a_pass_that_changes_nothing_can_follow_every_stage(neutral):
    options = {"dtype": FP16, "accumulation_steps": 2, "keep_fp32": "2", "loss_scale": 8.0}
    plain, expected = training(functools.partial(eager, **options))
    passes = dict.fromkeys(plain.traces, neutral)
    step, found = training(functools.partial(eager, **options, passes=passes))
    assert_same(found, expected, 0)
    assert [n.target for n in step.graph.graph.nodes] == [n.target for n in plain.graph.graph.nodes]
    assert step.skipped and step.explain().share_in_16_bits == plain.explain().share_in_16_bits
    assert len(step.traces) == 2 * len(plain.traces)


def make_relu_leaky(module):
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=aten.relu.default):
        node.target, node.args = aten.leaky_relu.default, (node.args[0], 0.25)
    for node in graph.find_nodes(op="call_function", target=aten.threshold_backward.default):
        with graph.inserting_before(node):
            new = graph.call_function(
                aten.leaky_relu_backward.default, (*node.args[:2], 0.25, True)
            )
        node.replace_all_uses_with(new)
        graph.erase_node(node)


@pytest.mark.parametrize(
    ("backend", "dtype"), [("eager", FP32), ("eager", FP16), ("inductor", BF16)]
)
def test_the_step_trains_with_what_a_pass_has_changed(backend, dtype, graphs):
    wrap = functools.partial(amppass.compile, dtype=dtype, backend=backend, loss_scale=8.0)
    step, found = training(functools.partial(wrap, passes={"capture": make_relu_leaky}))
    assert_same(found, training(wrap, nn.LeakyReLU(0.25))[1])
    assert list(step.traces)[:3] == ["capture", "make_relu_leaky", "heads"]
    assert nodes(step.traces["capture"], "relu") and not nodes(
        step.traces["make_relu_leaky"], "relu"
    )
    assert "support.py" in nodes(step.graph, "leaky_relu_backward")[0].meta["stack_trace"]


def test_passes_run_in_their_order_and_may_add_a_constant():
    def appending(op):
        def append(module):
            graph, output = module.graph, module.graph.output_node()
            module.register_buffer(name := f"of_{op.__name__[:3]}", torch.tensor(3.0))
            with graph.inserting_before(output):
                output.args = (
                    (graph.call_function(op, (output.args[0][0], graph.get_attr(name))),),
                )

        return append

    passes = {"cleanup": [appending(aten.add.Tensor), appending(aten.mul.Tensor)]}
    step = eager(lambda x: -x, passes=passes)
    assert step(torch.tensor([1.0])).item() == 6
    assert "cleanup, append, append_2" in ", ".join(step.traces)


def first(module, op):
    return nodes(module, op)[0]


def retarget(module, op, target, *more):
    node = first(module, op)
    node.target, node.args = target, (*node.args, *more)


def bypass(module, op):
    node = first(module, op)
    node.replace_all_uses_with(node.args[0])
    module.graph.erase_node(node)


def set_outputs(module, choose):
    output = module.graph.output_node()
    output.args = (choose(output.args[0]),)


def decay_around_the_gate(module):
    write = first(module, "copy_")
    with module.graph.inserting_before(write):
        write.update_arg(1, module.graph.call_function(aten.mul.Tensor, (write.args[1], 0.99)))


def decay_on_a_skip(module):
    gate = first(module, "copy_").args[1]
    with module.graph.inserting_before(gate):
        gate.update_arg(2, module.graph.call_function(aten.mul.Tensor, (gate.args[2], 0.99)))


def zero_on_a_skip(module):
    gate = first(module, "copy_").args[1]
    with module.graph.inserting_before(gate):
        gate.update_arg(2, module.graph.call_function(aten.full.default, ([], 0.0)))


def write_to_the_batch(module):
    x = next(n for n in module.graph.find_nodes(op="placeholder") if n.meta["role"] == "argument")
    with module.graph.inserting_before(first(module, "copy_")):
        negated = module.graph.call_function(aten.neg.default, (x,))
        module.graph.call_function(aten.copy_.default, (x, negated))


@pytest.mark.parametrize(
    ("stage", "damage", "message"),
    [
        ("cast", lambda m: retarget(m, "relu", aten.relu_.default), "node relu_? mutates"),
        ("cast", lambda m: retarget(m, "relu", torch.relu), "must call an overload"),
        ("cast", lambda m: retarget(m, "relu", aten.view.default, [3]), "cannot run, %relu"),
        ("cast", lambda m: m.graph, "must return a GraphModule or None, not Graph"),
        (
            "cast",
            lambda m: bypass(m, "gradient"),
            "must keep the 4 nodes that call amppass.gradient",
        ),
        ("cast", lambda m: first(m, "mm").append(first(m, "relu")), "broken graph"),
        ("unscale", lambda m: bypass(m, "unscale"), "is given a scaled value"),
        *(
            (stage, decay_around_the_gate, "around the gate, so a skipped call would change model")
            for stage in ("capture", "gate", "cleanup", "chunks")
        ),
        ("cleanup", decay_on_a_skip, "around the gate"),
        ("cleanup", zero_on_a_skip, "around the gate"),
        ("cleanup", write_to_the_batch, "around the gate"),
        ("gate", lambda m: set_outputs(m, lambda old: old[:1]), "outputs, and has left 1"),
        ("gate", lambda m: set_outputs(m, lambda old: (first(m, "relu"), *old[1:])), "output 0"),
    ],
)
def test_a_faulty_pass_is_named_and_nothing_is_trained(stage, damage, message):
    def faulty(module):
        return damage(module)

    model, opt = sgd(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)))
    step, before = eager(textbook(model, opt), dtype=FP16, passes={stage: faulty}), state_of(model)
    with pytest.raises(amppass.AmpError, match=f"our pass faulty.*{message}") as caught:
        step(*batch())
    assert "bug in amppass" not in str(caught.value)
    assert_same(state_of(model), before, 0)


def test_a_pass_cannot_clear_a_master():
    def faulty(module):
        write = next(n for n in nodes(module, "copy_") if n.args[0].meta["role"] == "master")
        with module.graph.inserting_before(nodes(module, "copy_")[0]):
            write.update_arg(1, module.graph.call_function(aten.zeros_like.default, write.args[:1]))

    step = eager(textbook(*sgd(nn.Linear(8, 4).half())), passes={"gate": faulty})
    with pytest.raises(amppass.AmpError, match=r"your pass faulty.*around the gate"):
        step(*batch())


def test_a_pass_cannot_take_assigned_state_from_behind_the_gate():
    model, opt = sgd(nn.Linear(8, 4))
    model.average, train = torch.zeros(4), textbook(model, opt)

    def step(*batch):
        train(*batch)
        model.average = 0.9 * model.average + 0.1 * model.bias.detach()

    def faulty(module):
        bypassed = next(
            n for n in module.graph.output_node().args[0] if n in nodes(module, "commit")
        )
        bypassed.replace_all_uses_with(bypassed.args[1])

    with pytest.raises(amppass.AmpError, match=r"Your pass faulty hands out .* around the gate"):
        eager(step, passes={"gate": faulty})(*batch())


@pytest.mark.parametrize(
    ("passes", "message"),
    [({"casts": print}, "one of capture, "), ({"cast": 3}, "a function"), ([print], "a dict")],
)
def test_wrong_passes_are_refused_at_once(passes, message):
    with pytest.raises(ValueError, match=message):
        amppass.compile(passes=passes)
