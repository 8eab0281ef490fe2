"""How the code that Inductor writes is cached, and what a user sees if it cannot be built."""

import logging
import os
import re
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch._inductor.config
from support import assert_same, batch, both_ways, sgd, state_of, textbook, weights
from torch._inductor.custom_graph_pass import CustomGraphPass

import amppass

TRAIN = """
import logging, torch, amppass
from support import batch, both_ways, sgd, textbook, weights

logging.basicConfig(level=logging.INFO)

def scenario(wrap):
    model, opt = sgd()
    step = wrap(textbook(model, opt))
    return [step(*batch()) for _ in range(3)], weights(model)

both_ways(scenario, backend="inductor")
"""


def train_in_new_process(cache):
    env = {"PYTHONPATH": os.pathsep.join(sys.path), "TORCHINDUCTOR_CACHE_DIR": str(cache)}
    command = [sys.executable, "-c", TRAIN]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def compiles(caplog, call):
    with caplog.at_level(logging.INFO, "amppass"):
        caplog.clear()
        call()
    return any("compiling" in message for message in caplog.messages)


@pytest.mark.slow
def test_a_second_step_loads_the_first_one_s_compile_and_its_assumptions(caplog):
    def scenario(wrap):
        model, opt = sgd()
        step = wrap(textbook(model, opt))
        return [step(*batch(size)) for size in (3, 5, 5000, 2)], weights(model)

    both_ways(scenario, backend="inductor")
    assert not compiles(caplog, lambda: both_ways(scenario, backend="inductor"))


@pytest.mark.slow
def test_a_warm_start_compiles_nothing_and_a_damaged_cache_is_named(tmp_path):
    cold, warm = train_in_new_process(tmp_path), train_in_new_process(tmp_path)
    assert cold.returncode == warm.returncode == 0, cold.stderr + warm.stderr
    assert "compiling" in cold.stderr and "compiling" not in warm.stderr

    def works_or_names(cache):
        run = train_in_new_process(cache)
        return run.returncode == 0 or f"delete {cache} or" in run.stderr

    for pattern, kept in (("*.py", 0.5), ("*.main.so", 0)):
        whole = {file: file.read_bytes() for file in tmp_path.rglob(pattern)}
        for file, content in whole.items():
            file.write_bytes(content[: int(kept * len(content))])
        assert whole and works_or_names(tmp_path)
        for file, content in whole.items():
            file.write_bytes(content)
    # Nothing can be written under a file. Unlike a folder's permissions, that stops root too.
    for folder in filter(Path.is_dir, list(tmp_path.iterdir())):
        shutil.rmtree(folder)
        folder.touch()
    assert works_or_names(tmp_path)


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
    x = torch.randn(7)

    def run(name):
        with torch._inductor.config.patch(post_grad_custom_post_pass=SineTo(name)):
            assert_same(amppass.compile(lambda x: x.sin())(x), getattr(x, name)(), 1e-6)

    assert_same(amppass.compile(lambda x: x.sin())(x), x.sin(), 1e-6)
    run("cos"), run("exp")
    assert not compiles(caplog, lambda: run("cos"))


def test_a_failed_compile_is_a_short_error_with_a_log_and_changes_nothing():
    class Failing(SineTo):
        def __call__(self, graph):
            raise ValueError("the cause" + "\nand a line of the compiler's output" * 500)

    model, opt = sgd()
    step, data = amppass.compile(textbook(model, opt)), batch()
    textbook(model, opt)(*data)
    before = state_of(model), model[0].weight.grad.clone()
    with (
        torch._inductor.config.patch(post_grad_custom_post_pass=Failing("failing")),
        pytest.raises(amppass.AmpError, match=r'(?s)the cause.*backend="eager"') as raised,
    ):
        step(*data)
    shown = "".join(traceback.format_exception(raised.value))
    assert torch.__version__ in shown and "compiler's output" not in shown
    log = Path(re.search(r"log is in (.+\.log)", shown)[1])
    assert log.read_text().count("\nand a line of the compiler's output") >= 500
    assert_same((state_of(model), model[0].weight.grad), before)
