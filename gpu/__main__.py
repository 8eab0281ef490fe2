"""Runs a smoke run, the tests, the corpus and the benchmark on a GPU, or on a simulated one.

The work comes in parts of at most nine minutes, and all of `smoke` takes no longer than that. Each
part can be run alone, and adds its outcome and its output to one results file. A part that fails
does not stop the others. Nothing needs a network.
"""

import argparse
import contextlib
import fnmatch
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch

from gpu import processes, smoke
from gpu.parts import Part, on_device, simulated
from gpu.simulator.cards import CARDS, DEFAULT_CARD

# Of nine minutes, the rest is for this process to start and to end.
MAX_SECONDS = 9 * 60 - 20


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("./run gpu", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help="names or patterns, such as smoke or 'speed-*-gpt2'. Default: all")
    add("--list", action="store_true", help="print the parts and their commands, and run none")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses the commands")
    add("--corpus", type=Path, help="the folder of the acceptance corpus")
    add("--results", type=Path, default=Path("gpu-results.json"))
    add("--simulate", action="store_true", help="needs a CUDA build of torch, and no GPU")
    add("--card", choices=CARDS, help=f"the card to simulate. Default: {DEFAULT_CARD}")
    add("--quick", action="store_true", help="simulate fewer layers, kernels and tests, as CI does")
    args = parser.parse_args()
    if (args.card or args.quick) and not args.simulate:
        parser.error("--card and --quick go with --simulate")
    if args.corpus and not (args.corpus / "run_idioms.py").is_file():
        parser.error(f"{args.corpus} does not hold the corpus")
    if args.device == "cuda" and not (args.simulate or args.list or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} finds no GPU. Try --simulate or --device cpu")
    return args


def chosen(parts: dict[str, Part], patterns: list[str]) -> dict[str, Part]:
    patterns = ["smoke-*" if each == "smoke" else each for each in patterns]
    for pattern in patterns:
        if not fnmatch.filter(parts, pattern):
            sys.exit(f"No part is called {pattern!r}. The parts are: {', '.join(parts)}")
    return {name: parts[name] for each in patterns or "*" for name in fnmatch.filter(parts, each)}


def batches(parts: dict[str, Part]) -> list[dict[str, Part]]:
    """The parts that share nine minutes."""
    found: dict[str, dict[str, Part]] = {}
    for name, part in parts.items():
        found.setdefault(part.group or name, {})[name] = part
    return list(found.values())


def save(path: Path, results: Any) -> None:
    """In one step, since this process may be killed at any time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    new = path.with_name(f"{path.name}.new")
    new.write_text(json.dumps(results, indent=1))
    new.replace(path)


def show(name: str, result: processes.Result) -> None:
    ending = f"{result['outcome']} in {result['seconds']} s"
    print(f"== {name}", *result["output"][-40:], ending, sep="\n", flush=True)


def run(parts: dict[str, Part], path: Path, key: str) -> dict[str, processes.Result]:
    results, found = json.loads(path.read_text()) if path.exists() else {}, {}
    # A process traces and lowers on one core, and compiles its kernels on others.
    lanes = max(1, 2 * (os.cpu_count() or 1) // 3)
    try:
        for batch in batches(parts):
            print(f"Running {', '.join(batch)}", flush=True)
            reports = processes.run(batch, time.time() + MAX_SECONDS, lanes)
            with contextlib.closing(reports):
                for name, result in reports:
                    found[name] = results.setdefault(key, {})[name] = result
                    save(path, results)
                    if result["outcome"] != processes.STOPPED:
                        show(name, result)
    finally:
        for name, result in found.items():
            if result["outcome"] == processes.STOPPED:
                show(name, result)
        print(*smoke.side_by_side({n: each["output"] for n, each in found.items()}), sep="\n")
    return found


def main() -> None:
    args = parse()
    corpus, card = args.corpus and args.corpus.resolve(), args.card or DEFAULT_CARD
    known = simulated(card, args.quick, corpus) if args.simulate else on_device(args.device, corpus)
    parts = chosen(known, args.parts)
    if args.list:
        for name, part in parts.items():
            command = f"python {' '.join(part.arguments)}"
            print(f"{name:28} {f'left out: {part.left_out}' if part.left_out else command}")
        return
    if args.simulate:
        device = CARDS[card].name
    else:
        device = torch.cuda.get_device_name() if args.device == "cuda" else "cpu"
    found = run(parts, args.results, f"{device}, torch {torch.__version__}")
    ran = {name: each["outcome"] for name, each in found.items() if each["outcome"] != "left out"}
    failed = [name for name, outcome in ran.items() if outcome != "passed"]
    print(f"{len(ran) - len(failed)} of {len(ran)} parts passed. See {args.results}.")
    if failed:
        sys.exit(f"These did not: {', '.join(failed)}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that the parts end too
    main()
