"""The README's snippet, as it stands there, on the default backend."""

import contextlib
import copy
import io
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from support import assert_same, changes, mlp, weights
from torch import nn


def test_the_snippet_trains_as_plain_pytorch_does():
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    snippet = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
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
