"""`torch.save(step.graph)`."""

import copy
import io
import os
import subprocess
import sys

import torch
import torch.nn.functional as F
from support import BF16, FP16, assert_same, batch, eager, sgd, textbook
from torch import nn

import amppass

RUN = """
import sys, torch
graph, inputs = torch.load(sys.argv[1], weights_only=False)
torch.manual_seed(1)
torch.save([graph(*inputs), graph(*inputs), inputs], sys.argv[1])
"""


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_it_trains_in_a_new_process_and_draws_afresh_in_each_call(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten())
    opt = torch.optim.AdamW(model.parameters())

    def loss_of(x, y):
        return F.mse_loss(model(x) * torch.tensor([1.0, 2.0, 3.0]), y + torch.randn(4, 3))

    step = eager(textbook(model, opt, loss_of), dtype=FP16, loss_scale=amppass.DynamicScale(8.0))
    data, path = (torch.randn(4, 2, 3, 3), torch.randn(4, 3)), tmp_path / "graph.pt"
    step(*data), step(*data)
    torch.save((step.graph, inputs := step.graph.inputs_for(*data)), path)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", RUN, path], env=environment, check=True)
    torch.manual_seed(1)
    assert_same(torch.load(path), [step.graph(*inputs), step.graph(*inputs), inputs], 0)


def test_every_stage_keeps_its_code_its_signature_and_its_source_lines():
    step = eager(textbook(*sgd()), dtype=BF16)
    for size in (3, 5, 7):
        step(*batch(size))
    for graph in (step.graph, copy.deepcopy(step.graph), *step.traces.values()):
        loaded = reloaded(reloaded(graph))
        assert loaded.code == graph.code and loaded.meta == graph.meta
        lines = [[node.meta["stack_trace"] for node in g.graph.nodes] for g in (graph, loaded)]
        assert lines[0] == lines[1]


def test_the_signature_gives_the_role_of_every_input_and_output():
    model, opt = sgd(nn.Linear(4, 2, bias=False).half())
    x = torch.ones(3, 4, dtype=FP16)
    step = textbook(model, opt, lambda x, _: model(x).sum())
    signature = amppass.rewrite(step, x, None, dtype=BF16).meta["signature"]
    assert {("argument", "x"), ("parameter", "model.weight"), ("master", "model.weight")} < set(
        signature.inputs
    )
    assert signature.outputs[0].role == "result"
    assert signature.outputs[signature.reports["skipped"]][:2] == ("report", "skipped")
