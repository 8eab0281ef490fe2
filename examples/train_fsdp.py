"""Train a small GPT that `fully_shard` has spread over several processes, and save it.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_fsdp.py
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from gpt import GPT, encode, python_manual, sample_batches
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from training import parse_steps

import amppass

LENGTH, SIZE, FOLDER = 64, 8, "build/fsdp_checkpoint"


def main() -> None:
    steps, has_gpu = parse_steps(__doc__, default=100), torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu else torch.device("cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpu else "gloo", device_id=device if has_gpu else None)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    tokens, vocabulary = encode(python_manual())
    model = GPT(vocabulary, LENGTH, width=128, heads=4, layers=2)
    for module in (*model.blocks, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    @amppass.compile(dtype=torch.bfloat16)
    def train_step(x: Tensor, y: Tensor) -> Tensor:
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    for index, batch in enumerate(sample_batches(tokens.to(device), steps, SIZE * ranks, LENGTH)):
        loss = train_step(*(each.chunk(ranks)[rank] for each in batch))
        if rank == 0 and (index % 20 == 0 or index == steps - 1):
            print(f"step {index}: loss {loss.item():.3f}")

    moments = get_optimizer_state_dict(model, optimizer)
    dcp.save({"model": model, "optimizer": moments, "step": train_step}, checkpoint_id=FOLDER)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
