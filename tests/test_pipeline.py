"""What the passes make of a graph, and what the verifier rejects."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    FP16,
    FP32,
    batch,
    both_ways,
    changes,
    eager,
    matmul_dtypes,
    mlp,
    nodes,
    sgd,
    textbook,
    weights,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import amppass
from amppass import ir
from amppass.passes.analysis.pointwise_degrees import Scaled, pointwise_degree
from amppass.passes.analysis.scale_degrees import Degrees
from amppass.verify import Verifier

aten = torch.ops.aten
G, X = Scaled(1), Scaled(0)


def rewritten(model=None, loss_fn=None, **options):
    model, opt = sgd(model)
    return amppass.rewrite(textbook(model, opt, loss_fn), *batch(), **{"dtype": FP16} | options)


@pytest.mark.parametrize(
    ("op", "args", "degree"),
    [
        (aten.add, [G, G, 0.5], 1),
        (aten.add, [G, X, 1], None),
        (aten.add, [G, 1e-8, 1], None),
        (aten.add, [G, 0, 1], 1),
        (aten.mul, [G, X], 1),
        (aten.mul, [G, G], 2),
        (aten.div, [G, X], 1),
        (aten.div, [X, G], None),
        (aten.div, [G, X, "floor"], None),
        (aten.pow, [G, 2.0], 2),
        (aten.pow, [G, 1], 1),
        (aten.pow, [G, 0.5], None),
        (aten.sqrt, [G], None),
        (aten.abs, [G], 1),
        (aten.relu, [G], 1),
        (aten.clamp_min, [G, 0.1], None),
        (aten.where, [X, G, 0], 1),
        (aten.masked_fill, [G, X, 1.0], None),
        (aten.lerp, [G, G, 0.3], 1),
        (aten.addcdiv, [G, G, X, 2], 1),
    ],
)
def test_sympy_derives_the_degree(op, args, degree):
    assert pointwise_degree(op, args) == degree


def test_the_textbook_step():
    graph = rewritten()
    assert matmul_dtypes(graph) == [FP16] * 5
    counts = [len(nodes(graph, op)) for op in ("scale", "unscale", "finite_check", "update_scale")]
    assert counts == [1, 4, 4, 1]
    assert all(write.args[1].target is ir.commit for write in nodes(graph, "copy_")[:4])
    for node in graph.graph.nodes:
        assert "val" in node.meta and "line" in node.meta["stack_trace"]
    assert "loss.backward()" in nodes(graph, "scale")[0].meta["stack_trace"]
    assert "F.mse_loss(model(x), y)" in nodes(graph, "mm")[0].meta["stack_trace"]


def test_each_value_is_cast_once():
    narrowed = [n.args[0] for n in nodes(rewritten(), "cast") if n.args[1] == FP16]
    # Four parameters, two layer inputs and two layer gradients.
    assert len(narrowed) == len(set(narrowed)) == 8


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_scale_is_taken_off_only_at_the_parameters(reentrant):
    model = nn.Sequential(
        nn.Linear(8, 8), nn.TransformerEncoderLayer(8, 2, 16, 0.1), nn.Linear(8, 4)
    )

    def loss_fn(x, y):
        return F.mse_loss(model[2](checkpoint(model[1], model[0](x), use_reentrant=reentrant)), y)

    graph = rewritten(model, loss_fn)
    assert len(nodes(graph, "scale")) == 1
    assert len(nodes(graph, "unscale")) == len(list(model.parameters()))
    assert set(matmul_dtypes(graph)) == {FP16}


def test_a_tiny_gradient_is_scaled_again_after_a_hook():
    def scenario(wrap):
        model, opt = sgd(lr=1e6)
        start = weights(model)

        def loss_fn(x, y):
            out = model(x)
            out.register_hook(lambda grad: grad.clamp(-1, 1))
            return 1e-7 * F.mse_loss(out, y)

        wrap(textbook(model, opt, loss_fn))(*batch())
        return changes(model, start)

    step = both_ways(scenario, 0.01, dtype=FP16, loss_scale=2.0**20)
    assert len(nodes(step.graph, "scale")) == 2


@pytest.mark.parametrize(
    ("keep", "in_fp32"),
    [
        (lambda m: m[2], 3),
        (lambda m: [m[0]], 2),
        (lambda m: "2", 3),
        (lambda m: ["model.0"], 2),
        (lambda m: "*", 5),
        (lambda m: nn.Linear, 5),
        (lambda m: m, 5),
        (lambda m: aten.mm, 3),
        (lambda m: [aten.linear.default], 5),
    ],
)
def test_keep_fp32_covers_the_backward_too(keep, in_fp32):
    model = mlp()
    assert matmul_dtypes(rewritten(model, keep_fp32=keep(model))).count(FP32) == in_fp32


def test_a_pattern_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="'haed' matches no module"):
        rewritten(keep_fp32="haed")


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_autocast_regions(reentrant):
    model = mlp()

    def forward(x):
        with torch.autocast("cpu", dtype=BF16):  # ignored
            hidden = model[:2](x)
        assert torch.is_autocast_enabled("cpu")  # what transformers asks before it switches off
        with torch.autocast("cpu", enabled=False):
            return model[2](hidden)

    def loss_fn(x, y):
        x = x.clone().requires_grad_()
        return F.mse_loss(
            forward(x) if reentrant is None else checkpoint(forward, x, use_reentrant=reentrant), y
        )

    graph = rewritten(model, loss_fn)
    for node in nodes(graph, "mm") + nodes(graph, "addmm"):
        in_region = "2" in node.meta["nn_module_stack"]
        assert node.meta["val"].dtype == (FP32 if in_region else FP16), node.meta["precision"]
    assert not torch.is_autocast_enabled("cpu")


def test_nothing_after_a_gradient_is_narrowed():
    model = nn.Linear(8, 4, bias=False)

    def step(x, y):
        F.mse_loss(model(x), y).backward()
        grad = model.weight.grad
        model.weight.data -= grad @ grad.T @ grad
        return model(x)

    assert matmul_dtypes(amppass.rewrite(step, *batch(), dtype=FP16)) == [
        FP16,
        FP16,
        FP32,
        FP32,
        FP16,
    ]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_wide_values_are_scaled_and_checked_but_not_narrowed(dtype):
    def scenario(wrap):
        model, opt = sgd(nn.Linear(8, 4, dtype=dtype))
        step = wrap(textbook(model, opt, lambda x, y: (model(x.to(dtype)) - y).abs().mean()))
        step(*batch())
        return weights(model)

    step = both_ways(
        scenario, 1e-12 if dtype == torch.float64 else 1e-6, dtype=FP16, loss_scale=100.0
    )
    assert not nodes(step.graph, "cast") and len(nodes(step.graph, "finite_check")) == 2


def test_attention_gets_its_kernel_after_the_cast():
    layer, opt = sgd(nn.MultiheadAttention(8, 2, batch_first=True))
    step = eager(
        textbook(layer, opt, lambda x, _: layer(x, x, x, need_weights=False)[0].sum()), dtype=BF16
    )
    step(torch.randn(2, 5, 8), None)
    assert nodes(step.traces["cast"], "attention")[0].meta["val"].dtype == BF16
    for suffix in ("", "_backward"):
        (kernel,) = nodes(step.graph, f"_scaled_dot_product_flash_attention_for_cpu{suffix}")
        assert kernel.meta["val"][0].dtype == BF16


def test_a_function_without_a_backward_just_gets_the_casts():
    graph = amppass.rewrite(mlp(), batch()[0], dtype=FP16)
    assert matmul_dtypes(graph) == [FP16] * 2
    assert not any(nodes(graph, op) for op in ("scale", "finite_check", "commit", "update_scale"))


def scaled_value():
    program = ir.Program()
    program.origin = program.output.meta = {"stack_trace": "", "val": None}
    x = program.add_input("x", program.fake_like(torch.ones(2, 2)))
    return program, x, program.emit(ir.scale, x, program.state_input("loss_scale", FP32))


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_cuda_attention_backward_carries_the_scale(kernel):
    program, x, scaled = scaled_value()
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention_backward").default
    others = [x if "Tensor" in str(arg.type) else [True] for arg in op._schema.arguments[1:-1]]
    assert Degrees({scaled: 1}).derive(program.add(op, (scaled, *others), {}, ())) == 1


def wrong_type(program, x, _):
    program.emit(aten.neg.default, x).meta["val"] = program.fake_like(torch.ones(3))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p, x, g: p.add_output(g), "output is given a scaled value"),
        (lambda p, x, g: p.write(x, g), "copy_ is given a scaled value"),
        (lambda p, x, g: p.emit(aten.exp.default, g), "exp is given a scaled value"),
        (lambda p, x, g: p.emit(ir.unscale, x, g.args[1]), "unscales a true one"),
        (lambda p, x, g: p.write(x, p.emit(ir.cast, x, FP16)), "writes .*float16"),
        (
            lambda p, x, g: p.add(aten.mm.default, (x, p.emit(ir.cast, x, FP16)), {}, ir.val(x)),
            "mixes",
        ),
        (lambda p, x, g: p.emit(aten.neg_.default, x), "mutates"),
        (wrong_type, "neg claims to be"),
    ],
)
def test_the_verifier_names_the_pass_and_the_node(damage, message):
    program, x, scaled = scaled_value()
    Verifier().check(program, "the good pass")
    damage(program, x, scaled)
    with pytest.raises(amppass.AmpError, match=f"After the bad pass, node .*{message}"):
        Verifier().check(program, "the bad pass")
