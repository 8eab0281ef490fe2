"""Two real processes on gloo. One pair runs all the scenarios in two_ranks.py."""

import os
import subprocess
import sys

import pytest
import torch
import two_ranks


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": loopback}
    ranks = [
        subprocess.Popen([sys.executable, two_ranks.__file__, str(r), folder], env=env)
        for r in range(2)
    ]
    try:
        for rank in ranks:
            rank.wait(timeout=600)
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", two_ranks.SCENARIOS)
def test_scenario(results, name):
    outcomes = [result.get(name, "not reached") for result in results]
    assert outcomes == ["passed"] * 2, "\n".join(outcomes)
