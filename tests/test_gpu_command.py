"""`./run gpu`, with small scripts in the place of its parts."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from gpu import __main__ as command
from gpu import parts as known
from gpu import processes, smoke
from gpu.parts import ROOT, Part, on_device, simulated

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
    assert {"tests-cuda", "speed-bfloat16-gpt2", "speed-float16-gpt2"} <= without < given


def test_a_new_file_of_tests_is_a_part(tmp_path, monkeypatch):
    (tmp_path / "tests/gpu").mkdir(parents=True)
    (tmp_path / "tests/gpu/test_new_kind.py").touch()
    monkeypatch.setattr(known, "ROOT", tmp_path)
    for parts in (on_device("cuda", None), simulated("t4", True, None)):
        assert parts["tests-new-kind"].arguments[-1] == "tests/gpu/test_new_kind.py"


def test_a_card_leaves_out_what_it_cannot_do_and_says_why():
    h100, t4 = (simulated(card, False, None) for card in ("h100", "t4"))
    assert not any(part.left_out for part in h100.values())
    assert "8.9" in t4["smoke-chunks-fp8"].left_out and "bf16" in t4["count-bfloat16-bert"].left_out
    assert not any(t4[name].left_out for name in ("smoke-chunks", "count-float16-bert"))


def test_the_smoke_run_comes_first_and_has_one_time_limit():
    parts = on_device("cuda", None)
    first, tests, *rest = command.batches(command.chosen(parts, []))
    assert first == command.chosen(parts, ["smoke"]) and next(iter(first)) == "smoke-left-padding"
    assert len(first) == len(smoke.ITEMS) and all(len(batch) == 1 for batch in rest)
    assert tests == command.chosen(parts, ["tests-*"])  # they time nothing


def test_parts_run_side_by_side_until_the_deadline():
    names = ("hangs", "passes", "hangs too", "comes late")
    parts = {name: Part(["-c", SCRIPTS.get(name, SCRIPTS["hangs"])]) for name in names}
    parts["cannot"] = Part(["-c", SCRIPTS["fails"]], left_out="a reason")
    found = dict(processes.run(parts, time.time() + 3, lanes=2))
    assert {name: (each["outcome"], each["output"]) for name, each in found.items()} == {
        "hangs": ("ran out of time", ["started"]),
        "passes": ("passed", ["a figure"]),
        "hangs too": ("ran out of time", ["started"]),
        "comes late": ("had no time to start", []),
        "cannot": ("left out", ["a reason"]),
    }


def test_a_run_that_is_stopped_keeps_what_it_has_found_and_ends_its_part(tmp_path):
    results, script = (
        tmp_path / "results.json",
        f"import os; print(os.getpid()); {SCRIPTS['hangs']}",
    )
    start = (
        "import runpy; from gpu import parts; "
        f"parts.on_device = lambda *_: {{'hangs': parts.Part(['-c', {script!r}])}}; "
        "runpy.run_module('gpu', run_name='__main__')"
    )
    arguments = [sys.executable, "-c", start, "--device=cpu", f"--results={results}"]
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE, text=True) as run:
        while run.poll() is None and not (results.exists() and "started" in results.read_text()):
            time.sleep(0.1)
        run.send_signal(signal.SIGTERM)
        assert "started" in run.stdout.read() and run.wait() == 1
    [found] = json.loads(results.read_text()).values()
    assert found["hangs"]["outcome"] == "stopped"
    with pytest.raises(ProcessLookupError):
        os.kill(int(found["hangs"]["output"][0]), 0)


def test_the_llamas_are_shown_side_by_side_as_far_as_they_have_got():
    ours = ["a warning", smoke.line_for(1, 12.0, 2.5e9, 10.5)]
    stock = [smoke.line_for(1, 30.0, 3e9, 10.25), smoke.line_for(2, 0.125, 4e9, 10.0)]
    _, first, second = smoke.side_by_side({"smoke-llama": ours, "smoke-llama-stock": stock})
    assert " ".join(first.split()) == "1 12.000 s 2.50 GB loss 10.500 30.000 s 3.00 GB loss 10.250"
    assert " ".join(second.split()) == "2 - 0.125 s 4.00 GB loss 10.000"
    assert smoke.side_by_side({"tests-cuda": []}) == []
