"""Compact state and short masters in the multi-tensor kernels, against the same ops in ATen."""

import copy
from functools import partial

import pytest
import torch
from support import BF16, FP16, FP32, assert_same, eager, nodes, textbook
from torch import nn
from torch.utils.checkpoint import checkpoint

import amppass
from amppass.ir.compact_tensor import Parts, tensors_behind

SHAPES = [(65, 65), (128, 64), (33, 15, 3, 3), (4100,)]


def trained(backend, stored, is_compact):
    torch.manual_seed(0)
    values = [torch.randn(shape).cuda().to(stored) for shape in SHAPES]
    values[2] = values[2].contiguous(memory_format=torch.channels_last)
    held = list(map(nn.Parameter, values))
    opt = torch.optim.AdamW(held, 0.01)

    @amppass.compile(dtype=FP32, backend=backend, compact_state=is_compact)
    def step(gradients):
        sum((x * g).sum() for x, g in zip(held, gradients, strict=True)).backward()
        opt.step()
        opt.zero_grad()

    def contents():
        state = [x for each in opt.state.values() for x in list(each.values())[1:]]
        parts = [part.clone() for x in state for part in tensors_behind(x)]
        return parts, [x.clone() for x in state], step.state_dict()["masters"]

    start = [x.float().clone() for x in values]
    for _ in range(4):
        step([torch.empty_like(x, dtype=FP32).normal_() for x in held])
    before = contents()
    step([torch.full_like(x, torch.inf, dtype=FP32) for x in held])
    assert_same(contents(), before)
    now = [before[2].get(f"held[{i}]", x.detach()).cuda() for i, x in enumerate(held)]
    return [new - old for new, old in zip(now, start, strict=True)], *before[:2]


@pytest.mark.parametrize(("stored", "is_compact"), [(BF16, True), (FP16, True), (BF16, False)])
def test_the_update_decodes_and_encodes_in_its_own_kernel(stored, is_compact, graphs):
    (got, parts, state), (want, *_) = (
        trained(x, stored, is_compact) for x in ("inductor", "eager")
    )
    assert_same(got, want, 0.02 if is_compact else 1e-4)
    left = [name for name in ("decode", "encode", "remainder") if nodes(graphs[-1], name)]
    assert left == ["remainder"] * is_compact, "that of the seed"
    if is_compact:  # a resume encodes the decoded state again
        for wide, codes, scales in zip(state, parts[::2], parts[1::2], strict=True):
            assert_same(vars(Parts.encoded(wide, codes.dtype)), vars(Parts(codes, scales)))


def test_a_save_and_a_resume_put_no_fp32_state_on_the_device():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16)))
        opt = torch.optim.AdamW(model.cuda().bfloat16().parameters())
        return eager(textbook(model, opt), compact_state=True, audit=False), model, opt

    def added_bytes(call):
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), call()
        return (torch.cuda.max_memory_allocated() - before) / (16 * 256 * 256), result

    whole, resumed, x = build(), build(), torch.randn(2, 256).cuda().bfloat16()
    whole[0](x, x)
    saving, saved = added_bytes(lambda: [part.state_dict() for part in whole])
    saved[2] = copy.deepcopy(saved[2])  # or the two would share their step counts
    loading, _ = added_bytes(lambda: [p.load_state_dict(s) for p, s in zip(resumed, saved)])  # noqa: B905
    assert saving < 2 and loading < 1
    whole[0](x, x), resumed[0](x, x)
    assert_same(*([part.state_dict() for part in run[1:]] for run in (resumed, whole)))


def test_a_checkpoint_with_dropout_is_undone_under_a_budget():
    layers = [nn.Linear(8, 8), nn.Dropout(0.1), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)]
    model, x = nn.Sequential(*layers).cuda(), torch.randn(4, 8).cuda()
    model.forward = partial(checkpoint, model.forward, use_reentrant=False)
    step = eager(textbook(model, torch.optim.SGD(model.parameters())), memory_budget="auto")
    step(x, x)
    assert len(nodes(step.graph, "addmm")) == 3
