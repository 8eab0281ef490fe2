"""The kernels that Inductor writes for an H100. They are compiled, but nothing here runs them."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, batch, textbook
from torch import nn

pytestmark = pytest.mark.skipif(
    not torch.version.cuda or not importlib.util.find_spec("triton"),
    reason="needs a CUDA build of torch, but no GPU",
)


def warmed_up(layers):
    hidden = (part for _ in range(layers) for part in (nn.Linear(64, 64), nn.ReLU()))
    model = nn.Sequential(nn.Linear(8, 64), *hidden, nn.Linear(64, 4))
    opt = torch.optim.AdamW(model.parameters())

    def step(x, y):
        loss = F.mse_loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
        return loss.detach()

    step(*batch())
    return step


def test_the_whole_fp16_step_is_fit_for_one_cuda_graph():
    from imagined_gpu import compile_ahead, emit

    program, [main] = emit(warmed_up(1), *batch(), dtype=FP16, mode="reduce-overhead")
    assert main.graph.disable_cudagraphs_reason is None and main.graph.device_types == {"cuda"}
    assert ".item()" not in main.source and main.source.count("def partition_") <= 1
    assert set(main.graph.mutated_input_idxs) <= set(main.static_inputs)
    assert len(main.graph.mutated_input_idxs) == len(program.writes) > 6 * 4

    updates = [name for name in main.launches if "addcdiv" in name]
    assert 3 < len(updates) <= 6 and all("commit" in name and "unscale" in name for name in updates)
    assert sum("*fp16" in main.kernels[name] for name in updates) == 3, "the weights' gradients"
    for name, source in main.kernels.items():
        assert ".target sm_90" in compile_ahead(name, source)


def test_one_vectorized_kernel_updates_every_weight_from_its_bf16_gradient():
    from imagined_gpu import compile_ahead, emit

    _, [*shared, main] = emit(warmed_up(7), *batch(), dtype=BF16)
    updates = [(n, source) for s in shared for n, source in s.kernels.items() if "addcdiv" in n]
    [(name, source)] = [update for update in updates if "*bf16" in update[1]]
    assert sum("addcdiv" in name for name in main.launches) == 1, "the bias of 4 elements"
    assert "libdevice.pow" not in source, "scalars are computed once"
    assert "ld.global.v" in compile_ahead(name, source)


def test_dropout_keeps_no_random_numbers():
    from imagined_gpu import emit

    model = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 4))
    opt = torch.optim.SGD(model.parameters())

    def loss(x, y):
        return F.mse_loss(model[1](torch.native_dropout(model[0](x), 0.1, True)[0]), y)

    _, [main] = emit(textbook(model, opt, loss), *batch(), dtype=BF16)
    assert "(16, 256), (256, 1), torch.bool" in main.source
    assert "(16, 256), (256, 1), torch.float32" not in main.source
