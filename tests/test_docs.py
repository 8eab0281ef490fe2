"""The docs' snippets as they stand there, and their links.

Those of the README and of the page on passes run through Inductor, and the others op by op.
"""

import contextlib
import copy
import functools
import io
import logging
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, batch, changes, sgd, textbook, weights
from torch import nn

import amppass

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# The snippets of the other pages need a GPU, several ranks or a trainer.
RUNNABLE = """accumulation audits checkpoints compact-state debugging explain fp8 loss-scaling
master-weights memory migrating opaque-calls padding precision python reference retracing
unsupported"""


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_snippet_trains_as_plain_pytorch_does():
    snippet = snippets("README.md")[0]
    plain = re.sub(r"^(@amppass|print).*\n", "", snippet, flags=re.MULTILINE)
    models, printed = [], io.StringIO()
    for code in (snippet.partition("@amppass")[0], snippet, plain):
        torch.manual_seed(0)
        scope = {}
        with contextlib.redirect_stdout(printed):
            exec(compile(code, "README.md", "exec"), scope)
        models.append(scope["model"])
    untrained, *trained = models
    assert_same(*(changes(model, weights(untrained)) for model in trained), 0.01)
    assert "run in 16 bits" in printed.getvalue()


def test_the_page_s_pass_does_what_a_hook_on_each_weight_does(capsys):
    snippet, loader = snippets("docs/passes.md")[0], [batch() for _ in range(3)]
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


def what_the_pages_assume():
    """The README's first step after one call, with a scheduler, and a layer that a page names."""
    scope = {"torch": torch, "nn": nn, "F": F, "amppass": amppass}
    exec(compile(snippets("README.md")[0].partition("\nfor ")[0], "README.md", "exec"), scope)
    scope["scheduler"] = torch.optim.lr_scheduler.StepLR(scope["optimizer"], 2)
    scope["model"].router = nn.Identity()
    scope["x"], scope["y"] = scope["loader"][0]
    scope["train_step"](scope["x"], scope["y"])
    return scope


@pytest.mark.parametrize("page", RUNNABLE.split())
def test_a_page_s_snippets_run_in_order(page, monkeypatch, tmp_path, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(amppass, "compile", functools.partial(amppass.compile, backend="eager"))
    # One page sets up logging, which must not outlast its test.
    monkeypatch.setattr(logging, "basicConfig", lambda: None)
    caplog.set_level(logging.NOTSET, "amppass")
    scope, found = what_the_pages_assume(), snippets(f"docs/{page}.md")
    assert found
    for snippet in found:
        # Drawing the HTML page is slow, needs an extra, and has tests of its own.
        if "report.html" not in snippet:
            exec(compile(snippet, f"{page}.md", "exec"), scope)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def test_each_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.is_file() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_readme_leads_to_every_page():
    readme = prose(ROOT / "README.md")
    assert not [page.name for page in PAGES[1:] if f"{page.name})" not in readme]
