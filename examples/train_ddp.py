"""Train a GPT in two processes, and time it beside DistributedDataParallel + torch.compile.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_ddp.py
"""

import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpt import GPT, encode, python_manual, sample_batches
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm
from training import parse_steps

import amppass

LENGTH, WARMUP = 64, 5


def make_step(
    vocabulary: int, device: torch.device, dtype: torch.dtype, stock: bool
) -> Callable[[Tensor, Tensor], Tensor]:
    torch.manual_seed(0)
    model = DistributedDataParallel(
        GPT(vocabulary, LENGTH, width=128, heads=4, layers=2).to(device)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    forward = model
    if stock:
        forward = torch.compile(model)
        if dtype != torch.float32:
            forward = torch.autocast(device.type, dtype)(forward)

    def train_step(tokens: Tensor, targets: Tensor) -> Tensor:
        loss = F.cross_entropy(forward(tokens).float().flatten(0, 1), targets.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train_step if stock else amppass.compile(train_step, dtype=dtype)


def main() -> None:
    steps = parse_steps(__doc__, default=100)
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # Without native bf16, autocast is ten times slower than fp32, and beating it proves nothing.
    native = on_gpus or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    dtype = torch.bfloat16 if native else torch.float32

    tokens, vocabulary = encode(python_manual())
    batches = sample_batches(tokens.to(device), WARMUP + steps, size=8 * ranks, length=LENGTH)
    recipes = {
        "amppass": make_step(vocabulary, device, dtype, stock=False),
        "DDP + torch.compile": make_step(vocabulary, device, dtype, stock=True),
    }
    seconds: dict[str, list[float]] = {name: [] for name in recipes}
    losses: dict[str, list[float]] = {name: [] for name in recipes}
    for batch in tqdm(batches, unit="step", disable=rank > 0):
        for name, step in recipes.items():  # interleaved, so that noise hits both alike
            dist.barrier()
            start = time.perf_counter()
            losses[name].append(step(*(part.chunk(ranks)[rank] for part in batch)).item())
            seconds[name].append(time.perf_counter() - start)
    dist.destroy_process_group()

    if rank == 0:
        ours, stock = (statistics.median(each[WARMUP:]) for each in seconds.values())
        print(f"{ranks} ranks, {dtype} on {device.type}")
        for name, median in zip(recipes, (ours, stock), strict=True):
            loss = statistics.fmean(losses[name][-10:])
            print(f"{name:20} {1000 * median:6.1f} ms/step, final loss {loss:.4f}")
        print(f"amppass runs at {stock / ours:.2f}x the speed")


if __name__ == "__main__":
    main()
