"""Runs one item of the smoke run. The exit status says whether it has passed."""

import argparse

import torch

from gpu import simulator
from gpu.smoke import ITEMS, LLAMAS, turns

if simulator.is_running():
    import gpu.simulator.device  # noqa: F401


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("item", choices=ITEMS)
    parser.add_argument("--quick", action="store_true", help="as for ./run gpu")
    args = parser.parse_args()
    turns.share()
    torch.manual_seed(0)
    if args.item in LLAMAS:
        from gpu.smoke import llama

        llama.train(LLAMAS[args.item], args.quick)
    else:
        from gpu.smoke import checks

        getattr(checks, args.item.replace("-", "_"))(args.quick)
    torch.cuda.synchronize()  # a kernel's assert shows only now


if __name__ == "__main__":
    main()
