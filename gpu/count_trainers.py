"""Counts one steady step of a training library's whole loop on the simulated GPU.

The contenders are those of benchmarks/trainers.py. The exit status is 1 unless amppass takes fewer
launches and moves fewer bytes than both of the library's own recipes, and waits no more often.
"""

import argparse
import contextlib
import multiprocessing
import sys
from typing import NamedTuple

from amppass.runtime import skips
from gpu.count import MB, MODELS, QUICK_LAYERS
from gpu.simulator import kernels, stream

import trainers  # isort: skip  `gpu.count` has put the benchmarks on the path

STEADY_STEP = 5


class Counts(NamedTuple):
    launches: int
    megabytes_moved: int
    waits: int


class Counted(Exception):
    """Ends the library's loop."""


def count(library: str, contender: str) -> Counts:
    totals: list[Counts] = []
    kernels.compiles = False
    skips.GPU_LAG = STEADY_STEP  # what the graph reports is unwritten memory here

    def after_step() -> None:
        moved = sum(launch.bytes_moved for launch in stream.log if not launch.heavy_dtype)
        totals.append(Counts(stream.launches.value, moved // MB, stream.waits.value))
        if len(totals) == STEADY_STEP:
            raise Counted

    workload = MODELS["llama"](layers=QUICK_LAYERS["llama"])
    with contextlib.suppress(Counted):  # no value is computed here, so there is nothing to audit
        trainers.LIBRARIES[library](workload, contender, after_step, audit=False)
    return Counts(*(now - before for before, now in zip(*totals[-2:], strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=trainers.LIBRARIES)
    library = parser.parse_args().library
    # Accelerate keeps its first settings for the whole process.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        counts = {each: pool.apply(count, (library, each)) for each in trainers.CONTENDERS}
    for contender, each in counts.items():
        print(f"{library}, {contender}: {each}")
    ours = counts.pop(trainers.OURS)
    launches, moved, waits = map(min, zip(*counts.values(), strict=True))
    if ours.launches >= launches or ours.megabytes_moved >= moved or ours.waits > waits:
        sys.exit("Missed: fewer launches and bytes than the library, and no more waits")


if __name__ == "__main__":
    main()
