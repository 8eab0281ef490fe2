"""The snippets of the README and of the page on passes, as they stand there, through Inductor."""

import contextlib
import copy
import io
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from support import assert_same, batch, changes, mlp, sgd, textbook, weights
from torch import nn


def first_snippet(page):
    text = (Path(__file__).parents[1] / page).read_text(encoding="utf-8")
    return re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]


def test_the_snippet_trains_as_plain_pytorch_does():
    snippet = first_snippet("README.md")
    plain = re.sub(r"^(@amppass|print).*\n", "", snippet, flags=re.MULTILINE)
    model, loader = mlp(), [(torch.randn(16, 8), torch.randint(4, (16,))) for _ in range(4)]
    start, trained, printed = weights(model), [], io.StringIO()
    for code, own in ((snippet, model), (plain, copy.deepcopy(model))):
        scope = {"torch": torch, "nn": nn, "F": F, "model": own, "loader": loader}
        scope["optimizer"] = torch.optim.SGD(own.parameters(), 0.1, 0.9)
        with contextlib.redirect_stdout(printed):
            exec(compile(code, "README.md", "exec"), scope)
        trained.append(changes(own, start))
    assert_same(*trained, 0.01)
    assert "amppass.cast" in printed.getvalue()


def test_the_page_s_pass_does_what_a_hook_on_each_weight_does(capsys):
    snippet, loader = first_snippet("docs/passes.md"), [batch() for _ in range(3)]
    model, optimizer = sgd()
    twin, start = copy.deepcopy(model), weights(model)
    scope = {"train_step": textbook(model, optimizer), "loader": loader}
    exec(compile(snippet, "passes.md", "exec"), scope)
    for layer in twin[::2]:
        layer.weight.register_hook(lambda grad: grad - grad.mean(1, keepdim=True))
    for each in loader:
        textbook(*sgd(twin))(*each)
    assert_same(changes(model, start), changes(twin, start), 0.01)
    assert "aten.mean.dim" in capsys.readouterr().out and len(snippet.splitlines()) < 30
