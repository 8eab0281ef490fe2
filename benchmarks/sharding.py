"""Each rank's peak and step time under `fully_shard`: stock, with each block compiled, and ours.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/sharding.py

All contenders live in the same processes and take turns. With `--simulate`, one process stands for
64 ranks of a Llama with 8B parameters, whose step is captured and rewritten, and never run. That
fails if the step has more than twice the collectives that FSDP2 issues by itself.
"""

import argparse
import collections
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import workloads
from measure import added_bytes
from recipes import plain_step
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import amppass
from amppass import ir
from amppass._torch import cpu_is_native

CONTENDERS = STOCK, COMPILED, OURS = "FSDP2", "FSDP2, blocks compiled", "amppass"
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}


def shard(model: Any, **settings: Any) -> None:
    for module in (*model.model.layers, model):
        fully_shard(module, **settings)


def contender(
    name: str, workload: str, device: torch.device, dtype: torch.dtype
) -> Callable[[], Any]:
    built = workloads.build(workload, device)
    for block in built.model.model.layers if name == COMPILED else ():  # type: ignore[union-attr]
        block.compile()
    shard(built.model, mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32))
    if name != OURS:
        optimizer = built.optimizer
        built.optimizer = lambda parameters: optimizer(parameters, fused=True)
    step = amppass.compile(plain_step(built), dtype=dtype) if name == OURS else plain_step(built)
    return lambda: step(*built.batches[dist.get_rank() % workloads.BATCHES]).item()


def race(workload: str, rounds: int) -> None:
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu else torch.device("cpu")
    if has_gpu:  # or else `fully_shard` puts every rank's shards on the first GPU
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpu else "gloo", device_id=device if has_gpu else None)
    dtype = torch.bfloat16 if has_gpu or cpu_is_native(torch.bfloat16) else torch.float32
    steps = {name: contender(name, workload, device, dtype) for name in CONTENDERS}
    times, losses = collections.defaultdict(list), {}
    for index in range(3 + rounds):
        for name in CONTENDERS[:: -1 if index % 2 else 1]:
            dist.barrier()
            start, losses[name] = time.perf_counter(), steps[name]()
            times[name] += [time.perf_counter() - start] * (index >= 3)
    # The shards of the weights and of the optimizer's state are the same for all.
    peaks = {name: added_bytes(step, device.type) / 1e6 for name, step in steps.items()}
    for name in CONTENDERS:
        speed = statistics.median(a / b for a, b in zip(times[COMPILED], times[name], strict=True))
        milliseconds = 1000 * statistics.median(times[name])
        print(
            f"rank {dist.get_rank()}, {dtype}, {name:24}{milliseconds:7.0f} "
            f"ms, {speed:.2f}x, a step adds {peaks[name]:.0f} MB, loss {losses[name]:.4f}"
        )
    dist.destroy_process_group()


def sharded_llama(
    layers: int, sizes: dict[str, int], device: str
) -> tuple[torch.nn.Module, Callable[..., Any]]:
    """A model whose weights have no values, and its plain step."""
    import transformers

    with torch.device("meta"):
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, num_key_value_heads=8)
        model = transformers.LlamaForCausalLM(config)
    shard(model, mesh=dist.init_device_mesh(device, (dist.get_world_size(),)))
    model.to_empty(device=device)
    loss = workloads.language_loss
    return model, plain_step(
        workloads.Workload(model, [], torch.optim.AdamW, loss=loss, clips=True)
    )


def stock_collectives(layers: int) -> int:
    """How many a plain step issues. No size changes that, so the model is narrow."""
    _, step = sharded_llama(layers, dict.fromkeys(LLAMA_8B, 64), "cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(torch.zeros(1, 2, dtype=torch.long))
    return sum(event.name.startswith("c10d::") for event in profile.events())


def simulate(layers: int = 32, ranks: int = 64, length: int = 8192) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, step = sharded_llama(layers, LLAMA_8B, device)
    count = sum(p.numel() for p in model.parameters())
    tokens, start = torch.zeros(1, length, dtype=torch.long, device=device), time.perf_counter()
    graph, peak = predicted(amppass.compile(step, dtype=torch.bfloat16), tokens)
    print(f"{count / 1e9:.2f}B parameters on {ranks} ranks, 1 x {length} tokens on each")
    print(
        f"{len(graph.nodes)} nodes, captured and rewritten in {time.perf_counter() - start:.0f} s"
    )
    found = collections.defaultdict(list)
    for node in (node for node in graph.nodes if ir.is_collective(node) and ir.group_of(node)):
        whole = max(ir.val(node), ir.val(node.args[0]), key=torch.numel)
        found[node.target.__name__.partition(".")[0], whole.dtype].append(
            whole.numel() * whole.itemsize
        )
    for (name, dtype), sent in found.items():
        print(f"{len(sent):4} x {name} in {dtype}, of {sum(sent):,} bytes in all")
    print(
        "predicted peak:", ", ".join(f"{kind} {size / 1e9:.2f} GB" for kind, size in peak.items())
    )
    ours, stock = sum(map(len, found.values())), stock_collectives(layers)
    dist.destroy_process_group()
    print(f"collectives in a step: {ours}, and {stock} under FSDP2 alone")
    if ours > 2 * stock:
        sys.exit("Missed: at most twice as many collectives as FSDP2")


def predicted(step: Any, tokens: torch.Tensor) -> tuple[torch.fx.Graph, dict[str, int]]:
    """What `explain()` would say after a call."""
    from amppass.capture import Request
    from amppass.lowering.inductor.backend import Inductor
    from amppass.report.memory import at_peak

    runner = step._runner
    launcher, fetched = runner.prepare(step.__wrapped__, Request((tokens,), {}))
    launcher.fit(Inductor(runner.options, runner.name, print), None, fetched, runner.state)
    return launcher.program.graph, at_peak(launcher.versions.timeline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=("llama", "llama-1b"), default="llama")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--simulate", action="store_true")
    args = parser.parse_args()
    simulate() if args.simulate else race(args.workload, args.rounds)


if __name__ == "__main__":
    main()
