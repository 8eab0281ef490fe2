"""Runs the tests, the corpus and the benchmark on a GPU, or what of that a simulated one can.

The work comes in parts of at most nine minutes. Each can be run alone, and adds its outcome and its
output to one results file. A part that fails does not stop the others. Nothing needs a network.
"""

import argparse
import contextlib
import fnmatch
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from gpu.parts import ROOT, Part, on_device, simulated

MAX_SECONDS = 9 * 60


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("./run gpu", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help="names or patterns, such as 'speed-*-gpt2'. Default: all")
    add("--list", action="store_true", help="print the parts and their commands, and run none")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses the commands")
    add("--corpus", type=Path, help="the folder of the acceptance corpus")
    add("--results", type=Path, default=Path("gpu-results.json"))
    add("--simulate", action="store_true", help="needs a CUDA build of torch, and no GPU")
    add("--quick", action="store_true", help="simulate fewer layers, kernels and tests, as CI does")
    args = parser.parse_args()
    if args.corpus and not (args.corpus / "run_idioms.py").is_file():
        parser.error(f"{args.corpus} does not hold the corpus")
    if args.device == "cuda" and not (args.simulate or args.list or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} finds no GPU. Try --simulate or --device cpu")
    return args


def chosen(parts: dict[str, Part], patterns: list[str]) -> dict[str, Part]:
    for pattern in patterns:
        if not fnmatch.filter(parts, pattern):
            sys.exit(f"No part is called {pattern!r}. The parts are: {', '.join(parts)}")
    return {name: parts[name] for each in patterns or "*" for name in fnmatch.filter(parts, each)}


def run(part: Part) -> dict[str, Any]:
    start, env = time.perf_counter(), os.environ | {"HF_HUB_OFFLINE": "1"} | part.environment()
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [env.get("PYTHONPATH")])])
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *part.arguments],
            cwd=ROOT,
            env=env,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            outcome = "failed" if process.wait(MAX_SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:  # its workers would hold on to the GPU
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read().splitlines()
    return {"outcome": outcome, "seconds": round(time.perf_counter() - start), "output": output}


def main() -> None:
    args = parse()
    corpus = args.corpus and args.corpus.resolve()
    known = simulated(args.quick, corpus) if args.simulate else on_device(args.device, corpus)
    parts, outcomes = chosen(known, args.parts), {}
    if args.list:
        for name, part in parts.items():
            print(f"{name:28} python {' '.join(part.arguments)}")
        return
    is_real = args.device == "cuda" and not args.simulate
    device = torch.cuda.get_device_name() if is_real else "simulated" if args.simulate else "cpu"
    args.results.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    for name, part in parts.items():
        print(f"== {name}", flush=True)
        result = results.setdefault(f"{device}, torch {torch.__version__}", {})[name] = run(part)
        args.results.write_text(json.dumps(results, indent=1))
        outcomes[name] = result["outcome"]
        print(*result["output"][-40:], f"{result['outcome']} in {result['seconds']} s", sep="\n")
    failed = [name for name, outcome in outcomes.items() if outcome != "passed"]
    print(f"\n{len(outcomes) - len(failed)} of {len(outcomes)} parts passed. See {args.results}.")
    if failed:
        sys.exit(f"These did not: {', '.join(failed)}")


if __name__ == "__main__":
    main()
