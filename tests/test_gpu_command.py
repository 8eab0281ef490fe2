"""`./run gpu`, with small scripts in the place of its parts."""

import json
import sys

import pytest

from gpu import __main__ as command
from gpu.parts import Part, on_device

SCRIPTS = {
    "fails": "print('before'); raise SystemExit(1)",
    "hangs": "print('started'); import time; time.sleep(600)",
    "passes": "print('a figure')",
}


def test_it_goes_on_past_a_failure_and_adds_each_part_to_one_file(tmp_path, monkeypatch):
    parts = {name: Part(["-c", script]) for name, script in SCRIPTS.items()}
    monkeypatch.setattr(command, "on_device", lambda *_: parts)
    results = tmp_path / "results.json"

    def run(*patterns):
        monkeypatch.setattr(sys, "argv", ["", "--device", "cpu", f"--results={results}", *patterns])
        command.main()

    with pytest.raises(SystemExit, match="These did not: fails"):
        run("fails", "pass*")
    monkeypatch.setattr(command, "MAX_SECONDS", 1)
    with pytest.raises(SystemExit, match="These did not: hangs"):
        run("hangs")
    [found] = json.loads(results.read_text()).values()
    outcomes = {name: result["outcome"] for name, result in found.items()}
    assert outcomes == {"fails": "failed", "passes": "passed", "hangs": "ran out of time"}
    assert found["passes"]["output"] == ["a figure"]
    with pytest.raises(SystemExit, match="No part is called 'typo'"):
        run("typo")


def test_the_corpus_has_parts_only_if_its_folder_is_given(tmp_path):
    without, given = (set(on_device("cuda", folder)) for folder in (None, tmp_path))
    assert {"tests-steps", "speed-bfloat16-gpt2", "speed-float16-gpt2"} <= without < given
