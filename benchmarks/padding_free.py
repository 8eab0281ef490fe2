"""Times amppass on padded batches beside the padding-free mode of the Hugging Face `Trainer`.

That mode joins the sequences of a batch into one row, and tells them apart by their positions.
Every contender runs the `Trainer`'s whole loop, on the same sequences in the same order.
"""

import argparse
import os
from functools import partial
from pathlib import Path

import torch
import trainers
import transformers
import workloads
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

OURS = trainers.OURS
CONTENDERS = (OURS, "padded, compiled", "padding-free", "padding-free, compiled")
FILLERS = {"input_ids": workloads.PAD_TOKEN, "attention_mask": 0, "labels": -100}
Row = dict[str, Tensor]


def rows_of(workload: workloads.Workload) -> list[Row]:
    """Its sequences without their padding, as a tokenizer gives them."""
    return [
        {
            name: values[mask.bool()]
            for name, values in zip(FILLERS, (ids, mask, labels), strict=True)
        }
        for batch in workload.batches
        for ids, mask, labels in zip(*batch, strict=True)
    ]


def padded(rows: list[Row]) -> Row:
    return {
        name: pad_sequence([row[name] for row in rows], batch_first=True, padding_value=filler)
        for name, filler in FILLERS.items()
    }


def train(name: str, attention: str, contender: str, after_step: trainers.AfterStep) -> None:
    workload, collate = workloads.build(name, torch.device("cpu")), padded
    if contender.startswith("padding-free"):
        workload.model.set_attn_implementation(attention)
        # Given the cumulative lengths, flash attention need not find them again in each layer.
        is_flash = "flash" in attention
        collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=is_flash)
    trainers.run_trainer(
        workload.model,
        rows_of(workload),
        after_step,
        {} if contender == OURS else None,
        collate,
        per_device_train_batch_size=len(workload.batches[0][0]),
        train_sampling_strategy="sequential",
        torch_compile=contender.endswith("compiled"),
        # With a cache, the model would let the sequences of a row attend to each other.
        use_cache=False,
    )


def main() -> None:
    has_flash = transformers.utils.is_flash_attn_2_available()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workload", choices=("llama-padded", "qwen-padded", "qwen-chat"), default="llama-padded")
    add("--attention", default="flash_attention_2" if has_flash else "sdpa", help="without padding")
    add("--rounds", type=int, default=6)
    add("--cache", type=Path, help="keep compiled code here")
    args = parser.parse_args()
    if args.cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(args.cache)
    loops = {each: partial(train, args.workload, args.attention, each) for each in CONTENDERS}
    times = trainers.measure(loops, args.rounds, 2 * workloads.BATCHES, workloads.BATCHES)
    print(f"{args.workload} in {trainers.DTYPE}, padding-free with {args.attention}")
    for contender, each in times.items():
        ratio = (
            "" if contender == OURS else f"  amppass runs at {each / times[OURS]:.2f}x its speed"
        )
        print(f"  {contender:24}{each:8.1f} ms{ratio}")


if __name__ == "__main__":
    main()
