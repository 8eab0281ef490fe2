"""The quantized weights and optimizers of torchao and bitsandbytes, against plain PyTorch."""

import io
import re
from pathlib import Path

import pytest
import torch
from support import (
    BF16,
    assert_same,
    both_ways,
    changes,
    eager,
    if_thorough,
    matmul_dtypes,
    nodes,
    textbook,
    weights,
)
from torch import nn
from wrapper_classes import adapted, contents, wrap_weights

import amppass

pytest.importorskip("torchao")
from torchao import optim, quantization
from torchao.prototype.quantized_training import int8_weight_only_quantized_training

WIDTH = 64


@pytest.fixture(autouse=True)
def uncompiled_oracle():
    """The optimizers call torch.compile for each parameter."""
    with torch.compiler.set_stance("force_eager"):
        yield


def batch(size=16, dtype=None):
    return torch.randn(2, size, WIDTH, dtype=dtype).unbind()


def lora(quantize):
    quantize(model := adapted(WIDTH))
    trained = [p for p in model.parameters() if p.requires_grad]
    # With the usual eps, a gradient near zero that rounds to the other sign moves by a whole step.
    return model, torch.optim.AdamW(trained, 0.01, eps=1e-3)


def int8(model, **options):
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(**options))


def nf4(model):
    wrap_weights(model, lambda weight: quantization.to_nf4(weight, 64, 16))


def fp8(model):
    quantization.quantize_(model, quantization.Float8WeightOnlyConfig())


def bitsandbytes_nf4(model):
    kind = pytest.importorskip("bitsandbytes").nn.Linear4bit
    for layer in model:
        base = kind(WIDTH, WIDTH, quant_type="nf4")
        base.load_state_dict(layer.base.state_dict())
        layer.base = base.to("cpu").requires_grad_(False)


def whole(kind, config=None, dtype=None):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH, dtype=dtype), nn.Tanh())
    if config:
        quantization.quantize_(model, config)
    return model, kind(model.parameters(), 0.01)


SETUPS = {
    "int8": lambda: lora(int8),
    "int8 in groups": lambda: lora(lambda x: int8(x, granularity=quantization.PerGroup(32))),
    "nf4": lambda: lora(nf4),
    "fp8": lambda: lora(fp8),
    "bitsandbytes": lambda: lora(bitsandbytes_nf4),
    "AdamW8bit": lambda: whole(optim.AdamW8bit),
    "AdamW4bit": lambda: whole(optim.AdamW4bit),
    "AdamWFp8": lambda: whole(optim.AdamWFp8),
    "trained int8": lambda: whole(optim.AdamW8bit, int8_weight_only_quantized_training()),
}


@pytest.mark.parametrize("name", SETUPS)
def test_it_equals_plain_pytorch_with_a_schedule_and_sizes_that_change(name):
    def scenario(wrap):
        model, optimizer = SETUPS[name]()
        step, losses = wrap(textbook(model, optimizer)), []
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for size in (16, 5, 6, 7, 8):
            losses.append(step(*batch(size)))
            schedule.step()
        return losses, contents(model, optimizer)

    step = both_ways(scenario)
    assert step.trace_count == 2 and not nodes(step.graph, "opaque")


@pytest.mark.parametrize("name", ["AdamWFp8", *if_thorough("nf4", "int8", "fp8", "AdamW8bit")])
def test_with_default_options_it_learns_the_same_and_a_skip_changes_nothing(name):
    def run(wrap):
        torch.manual_seed(0)
        model, optimizer = SETUPS[name]()
        trained = nn.ParameterList(optimizer.param_groups[0]["params"])
        step, start = wrap(textbook(model, optimizer)), weights(trained)
        for _ in range(4):
            step(*batch())
        return step, (model, optimizer), changes(trained, start)

    (_, _, want), (step, holders, got) = run(lambda step: step), run(amppass.compile)
    assert_same(got, want, 0.05)
    assert set(matmul_dtypes(step.graph)) == {BF16}
    before, (x, y) = contents(*holders), batch()
    step(x * torch.nan, y)
    assert_same(contents(*holders), before)


@pytest.mark.parametrize(
    "setup",
    [SETUPS["nf4"], SETUPS["trained int8"], lambda: whole(optim.AdamW8bit, dtype=BF16)],
    ids=["nf4", "trained int8", "AdamW8bit for bf16 weights"],
)
def test_a_resume_after_a_skip_is_exact(setup):
    def start():
        model, optimizer = setup()
        return model, optimizer, eager(textbook(model, optimizer), dtype=BF16)

    def go_on(model, optimizer, step):
        torch.manual_seed(1)
        return [step(*batch(dtype=dtype)) for _ in range(2)], contents(model, optimizer)

    first, file = start(), io.BytesIO()
    dtype = next(first[0].parameters()).dtype
    go_on(*first)
    torch.save([each.state_dict() for each in first], file)
    first[2](*(each * torch.nan for each in batch(dtype=dtype)))
    second, saved = start(), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for holder, state in zip(second, saved, strict=True):
        holder.load_state_dict(state)
    assert_same(go_on(*second), go_on(*first))


@pytest.mark.parametrize("name", ["nf4", "AdamW8bit", "AdamW4bit"])
def test_codes_pick_from_their_table_without_a_check(name):
    step = eager(textbook(*SETUPS[name]()))
    for _ in range(2):
        step(*batch())
    assert nodes(step.graph, "index") and not nodes(step.graph, "max")


def test_attention_takes_the_mix_of_dtypes_that_an_adapter_makes_for_autocast():
    """PEFT leaves the sum of a bf16 base and an fp32 adapter in fp32 if autocast is on."""
    query, (key, value) = torch.randn(1, 2, 4, 8), torch.randn(2, 1, 2, 4, 8, dtype=BF16)
    attend = nn.functional.scaled_dot_product_attention
    got = eager(lambda *given: attend(*given), dtype=BF16)(query, key, value)
    assert_same(got, attend(query, key.float(), value.float()), 0.01)


@pytest.mark.parametrize(
    "setup",
    [SETUPS["AdamW8bit"], lambda: whole(torch.optim.SGD, int8_weight_only_quantized_training())],
    ids=["a beta for lerp", "a learning rate for add"],
)
def test_a_number_that_changes_may_meet_a_wrapper_that_knows_few_ops(setup):
    def scenario(wrap):
        model, optimizer = setup()
        cycles = "betas" in optimizer.defaults
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 20, cycle_momentum=cycles)
        step = wrap(textbook(model, optimizer))
        for _ in range(7):
            step(*batch())
            schedule.step()
        return contents(model, optimizer)

    assert both_ways(scenario).trace_count <= 4


def test_the_page_s_snippet_trains():
    page = (Path(__file__).parents[2] / "docs/quantized.md").read_text(encoding="utf-8")
    scope = {"torch": torch, "nn": nn, "F": nn.functional, "amppass": amppass}
    exec(compile(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], "page.md", "exec"), scope)
    state = scope["optimizer"].state[scope["head"].weight]
    assert state["step"] == 1 and state["exp_avg"].codes.any()
