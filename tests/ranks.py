"""Runs a module's scenarios on several real processes, over the loopback device."""

import datetime
import gc
import os
import subprocess
import sys
import traceback

import pytest
import torch
import torch.distributed as dist

DEVICE = os.environ.get("AMPPASS_RANKS_ON", "cpu")


def registering(scenarios):
    return lambda function: scenarios.setdefault(function.__name__, function)


def launch(module, folder, count=2, device="cpu"):
    """Start the module as a script for each rank, and return what each has reported."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": loopback}
    env |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1"}
    env["AMPPASS_RANKS_ON"] = device
    processes = [
        subprocess.Popen(
            [sys.executable, module.__file__, folder], env=env | {"RANK": r, "LOCAL_RANK": r}
        )
        for r in map(str, range(count))
    ]
    try:
        for process in processes:
            process.wait(timeout=1200)
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(count)]


def assert_passed(results, name):
    outcomes = [result.get(name, "not reached") for result in results]
    assert set(outcomes) == {"passed"}, "\n".join(outcomes)


def main(scenarios):
    folder, rank, count = sys.argv[1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    timeout = datetime.timedelta(seconds=120)
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo",
        f"file://{folder}/store_{count}",
        timeout,
        count,
        rank,
    )
    results = {}
    for name, function in scenarios.items():
        torch.manual_seed(0)
        gc.collect()
        gc.freeze()  # as between tests
        try:
            function(rank)
            results[name] = "passed"
        except (Exception, pytest.fail.Exception):
            results[name] = traceback.format_exc()
            break  # the ranks may be out of step now
        finally:
            torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()
