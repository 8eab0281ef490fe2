"""How the code that Inductor writes is built, kept on disk, and loaded."""

import logging
import os
import subprocess
import sys

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from support import FP32, assert_same, batch, both_ways, sgd, textbook, weights
from torch._inductor.custom_graph_pass import CustomGraphPass

import amppass
from amppass._torch import QuietShapeEnv, generated

TRAIN = """
import sys, torch, amppass
from support import FP32, batch, both_ways, textbook, weights

def scenario(wrap):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, n) for n in (8, 8, 8, 8, 4)))
    step = wrap(textbook(model, torch.optim.Adam(model.parameters())))
    return [step(*batch()) for _ in range(3)], weights(model)

both_ways(scenario, backend="inductor")
print([name for name in ("torch._inductor.lowering", "networkx") if name in sys.modules])
"""


def compiles(caplog, call):
    with caplog.at_level(logging.INFO, "amppass"):
        caplog.clear()
        call()
    return any("compiling" in message for message in caplog.messages)


def test_a_second_step_loads_the_first_one_s_compile_and_its_assumptions(caplog):
    def scenario(wrap):
        model, opt = sgd()
        step = wrap(textbook(model, opt))
        return [step(*batch(size)) for size in (3, 5, 5000, 2)], weights(model)

    both_ways(scenario, backend="inductor")
    assert not compiles(caplog, lambda: both_ways(scenario, backend="inductor"))


def test_a_new_process_trains_from_the_cache_without_importing_the_compiler():
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    # Pickle names some of torch's constants after the first module that has imported torch.
    scripts = (TRAIN, "import multiprocessing" + TRAIN)
    printed = [subprocess.check_output([sys.executable, "-c", each], env=env) for each in scripts]
    assert printed[1].strip() == b"[]"


def test_an_entry_serves_only_the_settings_that_it_was_compiled_with(caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    threads, x = torch.get_num_threads(), torch.randn(7)

    def run(**options):
        assert_same(amppass.compile(lambda x: x.abs(), options=options)(x), x.abs())

    assert [compiles(caplog, run) for _ in range(2)] == [True, False]
    assert compiles(caplog, lambda: run(size_asserts=False))
    with torch.compiler.config.patch(cache_key_tag="another"):
        assert compiles(caplog, run)
    torch.set_num_threads(threads + 1)
    try:
        assert compiles(caplog, run)
    finally:
        torch.set_num_threads(threads)


class SineTo(CustomGraphPass):
    def __init__(self, name):
        self.name = name

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = getattr(torch.ops.aten, self.name).default

    def uuid(self):
        return self.name


def test_a_custom_pass_is_part_of_the_key(caplog):
    """This takes Inductor's own key and loader, as a GPU does."""
    x = torch.randn(7)

    def run(name):
        with torch._inductor.config.patch(post_grad_custom_post_pass=SineTo(name)):
            assert_same(amppass.compile(lambda x: x.sin())(x), getattr(x, name)(), 1e-6)

    assert_same(amppass.compile(lambda x: x.sin())(x), x.sin(), 1e-6)
    run("cos"), run("exp")
    assert not compiles(caplog, lambda: run("cos"))


@pytest.mark.parametrize(("characters", "threads"), [(10**6, 1), (0, 2)])
@torch._inductor.config.patch(fx_graph_cache=False)
def test_each_kernel_of_a_bundle_does_its_own_work(characters, threads, monkeypatch):
    built, start = [], generated._Bundle.start
    monkeypatch.setattr(generated, "BUNDLE_CHARACTERS", characters)
    monkeypatch.setattr(generated._Bundle, "start", lambda *a: built.append(a[0]) or start(*a))

    def function(rows, x):
        return ((F.embedding(rows, x) @ x).cos() @ x).exp()

    step = amppass.compile(function, dtype=FP32, options={"compile_threads": threads})
    rows, x = torch.tensor([2, 0]), torch.rand(8 + threads, 8 + threads)
    assert_same(step(rows, x), function(rows, x), 1e-5)
    assert [len(bundle.sources) for bundle in built] == ([3] if characters else [1, 1, 1])
    with pytest.raises(RuntimeError, match="out of bounds"):
        step(rows + 100, x)


@pytest.mark.parametrize(
    ("call", "needs_compiler"),
    [
        ("extern_kernels.mm(a, b)", False),
        ("torch.ops.aten.sort.default(a)", False),
        ("extern_kernels.bias_addmm(a, b, c)", True),
        ("torch.ops.prims.inductor_seeds.default(1)", True),
    ],
)
def test_the_compiler_stays_imported_for_what_only_it_defines(call, needs_compiler):
    line = "from torch._inductor.select_algorithm import extern_kernels"
    assert (line in generated.with_our_header(f"{line}\n{call}")) == needs_compiler


def test_torch_can_say_where_a_size_was_assumed():
    """Torch 2.11 fails to compile without that place."""
    place, _ = QuietShapeEnv()._get_stack_summary()
    assert place.framework_loc.filename == __file__
