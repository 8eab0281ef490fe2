"""`step.explain()`: the report, and the page that it saves."""

import json
import math
import sys
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, batch, eager, nan_batch, nodes, sgd, textbook
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import amppass
from amppass.report import Explanation, Facts, Retrace, views
from amppass.runtime.variants import TRACE_LIMIT


def trained(model, *data, **options):
    step = eager(textbook(*sgd(model)), **{"dtype": BF16} | options)
    step(*data or batch())
    return step


def section(report, title):
    """The lines under a title, with single spaces."""
    block = next(part for part in str(report).split("\n\n") if part.startswith(title))
    return [" ".join(line.split()) for line in block.splitlines()[1:]]


def test_before_the_first_call(tmp_path):
    report = eager(textbook(*sgd()), dtype=FP16).explain()
    assert "has not run yet" in str(report) and "has not run yet" in report._repr_html_()
    assert "65536 (dynamic)" in repr(report) and math.isnan(report.share_in_16_bits)
    with pytest.raises(amppass.AmpError, match="Call it once"):
        report.save(tmp_path / "report.html")


def test_the_share_is_that_of_torchs_flop_counter():
    model = nn.Sequential(
        nn.Conv1d(2, 4, 3), nn.ConvTranspose1d(4, 2, 3), nn.Flatten(), nn.Linear(16, 4)
    )
    x, y = torch.randn(5, 2, 8), torch.randn(5, 4)
    with FlopCounterMode(display=False) as counter:
        F.mse_loss(model(x), y).backward()
    linear = 3 * 2 * 5 * 16 * 4
    share = trained(model, x, y, keep_fp32=nn.Linear).explain().share_in_16_bits
    assert share == pytest.approx(1 - linear / counter.get_total_flops())


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x[:, :1], x[:, :1], enable_gqa=True)


def test_attention_with_symbolic_sizes():
    model, opt = sgd(nn.Sequential(nn.Linear(8, 8), Attention()))
    step = eager(textbook(model, opt), dtype=BF16, keep_fp32=Attention)
    for length in (4, 6):
        step(*torch.randn(2, 1, 2, length, 8))
    # Attention makes two products forward and five backward. The first layer makes one each way.
    attention, linear = 7 * 2 * (2 * 6 * 6 * 8), 2 * 2 * (2 * 6 * 8 * 8)
    report = step.explain()
    assert report.share_in_16_bits == pytest.approx(linear / (linear + attention))
    assert section(report, "Modules")[1].startswith("model.1 float32 72.4% keep_fp32 names 1 (")
    step(*torch.randn(2, 1, 2, 9, 8))
    assert step.trace_count == 2


def test_a_size_that_depends_on_data():
    model, opt = sgd(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    step = eager(
        textbook(model, opt, lambda x, y: model[1](model[0](x)[y[:, 0] > 0]).sum()),
        dtype=BF16,
        keep_fp32="1",
    )
    step(*batch())
    assert step.explain().share_in_16_bits == pytest.approx(2 / 5)  # as if every row were chosen


def test_like_siblings_are_folded_and_fp32_modules_are_named():
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(6))
    step = trained(nn.Sequential(*blocks), *torch.randn(2, 4, 8), keep_fp32=["2.*", "3.*"])
    rows = [line.split() for line in section(step.explain(), "Modules")[1:]]
    assert [row[:2] for row in rows] == [
        *([f"model.{name}", "float32"] for name in ("2.0", "2.1", "3.0", "3.1")),
        ["model.{0-1,4-5}.{0-1}", "bfloat16"],
    ]
    assert rows[0][3:6] == ["keep_fp32", "names", "2.0"]
    assert rows[-1][2] == f"{23 / 35:.1%}"


def test_steps_with_nothing_in_16_bits():
    report = trained(None, dtype=torch.float32).explain()
    assert report.share_in_16_bits == 0 and "All are in float32" in str(report)
    report = trained(nn.LayerNorm(4), *torch.randn(2, 3, 4)).explain()
    assert math.isnan(report.share_in_16_bits) and "no matmul" in str(report)


def test_inserted_nodes_retraces_and_skips():
    step = trained(None, dtype=FP16, loss_scale=amppass.DynamicScale(64.0))
    step(*nan_batch())
    x, y = batch(size=5)
    step(x * torch.nan, y)
    report = step.explain()
    for kind in ("cast", "scale", "unscale", "finite_check", "commit", "update_scale"):
        counts = section(report, "Inserted nodes")[0].split(", ")
        assert f"{len(nodes(step.graph, kind))} {kind}" in counts
    summary, _, retrace = section(report, "Traces")
    assert summary == "2 traces in 3 calls." and retrace.startswith("3 x") and "16" in retrace
    skips = section(report, "Loss scale and skips")
    assert skips[0] == "The loss scale is 16 (dynamic)."
    assert "Skips in a row, up to now: 2." in skips


@pytest.mark.filterwarnings("ignore:.*traced again")
def test_only_the_latest_retraces_are_kept():
    step = trained(None)
    variants = step._runner.variants
    for _ in range(TRACE_LIMIT + 6):
        variants.calls += 1000
        variants.note_retrace("a cause")
    _, limit, _, row = section(step.explain(), "Traces")
    assert limit == f"These are the last {TRACE_LIMIT} of {TRACE_LIMIT + 6} retraces."
    assert row.startswith("7001,")


def test_the_diagnosis_of_skips_is_shown():
    facts = Facts("step", calls=9, skipped_calls=2, last_skip="x was NaN.", widened=("fc1", "fc2"))
    report = Explanation(facts)
    assert section(report, "Widened at run time") == ["fc1", "fc2"]
    assert section(report, "Loss scale and skips")[1:] == ["Skipped: 2 of 9 calls.", "x was NaN."]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data
        if data.startswith('{"passes"'):
            self.data = json.loads(data)

    def views(self, name):
        """By place: the labels of its boxes, and its layout."""
        shared, layouts = self.data["shared"], self.data["layouts"]
        found = next(each for each in self.data["passes"] if each["name"] == name)
        return {
            tuple(view["place"]): ([shared[i] for i in view["boxes"]], layouts[view["layout"]])
            for view in (shared[index] for index in found["views"])
        }


def saved(report, tmp_path):
    pytest.importorskip("pygraphviz")
    report.save(tmp_path / "report.html")
    return Page((tmp_path / "report.html").read_text("utf-8"))


def test_the_page_holds_every_call_of_every_pass_within_reach(tmp_path, monkeypatch):
    monkeypatch.setattr(views, "UNFOLDED_NODES", 8)
    monkeypatch.setattr(views, "MOST_BOXES", 10)
    step = trained(None, dtype=FP16)
    page = saved(step.explain(), tmp_path)
    assert [each["name"] for each in page.data["passes"]] == list(step.traces)
    assert not {"src", "href"} & page.attributes
    for name, module in step.traces.items():
        by_place, pending, drawn = page.views(name), [()], {}
        while pending:
            labels, layout = by_place[pending.pop()]
            assert len(labels) == len(layout["boxes"])
            assert sum(kind != "neighbour" for kind, *_ in labels) <= 10
            pending += [tuple(rest["place"]) for kind, *_, rest in labels if kind == "group"]
            drawn |= {rest["name"]: rest for kind, *_, rest in labels if kind == "node"}
        for node in module.graph.nodes:
            if node.op == "call_function":
                assert drawn[node.name]["inserted"] == str(node.target).startswith("amppass.")


def test_the_page_folds_by_phase_and_module_and_colours_by_dtype(tmp_path):
    page = saved(trained(None, keep_fp32="2").explain(), tmp_path)

    def colours(name, op, *place):
        return [rest["colour"] for _, title, _, rest in page.views(name)[place][0] if title == op]

    assert colours("capture", "addmm", "forward", "model", "0") == ["float32"]
    assert colours("cleanup", "addmm", "forward", "model", "0") == ["bfloat16"]
    assert colours("cleanup", "mm", "backward", "model", "2") == ["float32"] * 2
    # One for the parameter, and one for its .grad.
    assert colours("cleanup", "commit", "update", "model", "0", "bias") == ["float32"] * 2


def test_names_from_user_code_are_escaped(tmp_path):
    markup = '</script><!--<img src=x onerror="alert(1)">&amp;$data'
    model = nn.Sequential()
    model.add_module(markup, nn.Linear(8, 4))

    def loss_fn(x, y):
        return F.mse_loss(model(x), y)  # </script><img src=x>

    loss_fn.__code__ = loss_fn.__code__.replace(co_name="<img>")
    function = textbook(*sgd(model), loss_fn)
    function.__name__ = "</title><img>"
    step = eager(function, dtype=BF16, keep_fp32=nn.Linear)
    step(*batch())
    page = saved(step.explain(), tmp_path)
    assert "img" not in page.tags and page.tags.count("script") == 2
    assert f"keep_fp32 names {markup}" in page.text
    assert ("forward", "model", markup) in page.views("cast")
    assert any(str(each).endswith("# </script><img src=x>") for each in page.data["shared"])
    texts = {"retraces": (Retrace(1, markup),), "last_skip": markup, "widened": (markup,)}
    cell = Page(Explanation(Facts(markup, calls=1, **texts))._repr_html_())
    assert "img" not in cell.tags and cell.text.count(markup) == 4


def test_saving_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(amppass.AmpError, match=r'pip install "\.\[report\]"'):
        trained(None).explain().save(tmp_path / "report.html")
    assert not list(tmp_path.iterdir())
