"""Times TRL's SFT and DPO trainers with LoRA on padded batches, with and without amppass.

Every contender runs the trainer's whole loop, on the same sequences in the same order.
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import padding_free
import peft
import tokenizers
import torch
import trainers
import transformers
import trl
import workloads

from amppass.integrations.transformers import attach

OURS, OURS_AS_IT_IS = trainers.OURS, "amppass, with checkpoints"
# TRL checkpoints each layer by default, which saves memory and costs time.
FAST = {"activation_checkpointing": False}
CONTENDERS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "no checkpoints": FAST,
    "no checkpoints, compiled": FAST | {"torch_compile": True},
    OURS_AS_IT_IS: {},
    OURS: FAST,
}


def word_tokenizer(size: int) -> transformers.PreTrainedTokenizerFast:
    words = {str(token): token for token in range(size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=str(workloads.PAD_TOKEN), eos_token="2"
    )


def texts_of(workload: workloads.Workload, method: str) -> datasets.Dataset:
    """For DPO, the rejected answer is that of the sequence before."""

    def texts(is_answer: bool) -> list[str]:
        rows = padding_free.rows_of(workload)
        parts = (row["input_ids"][(row["labels"] != -100) == is_answer] for row in rows)
        return ["".join(f" {token}" for token in part.tolist()) for part in parts]

    answers = texts(is_answer=True)
    columns = {"completion": answers}
    if method == "DPO":
        columns = {"chosen": answers, "rejected": answers[-1:] + answers[:-1]}
    return datasets.Dataset.from_dict({"prompt": texts(is_answer=False), **columns})


def train(method: str, name: str, contender: str, after_step: trainers.AfterStep) -> None:
    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            after_step()

    workload = workloads.build(name, torch.device("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        settings = getattr(trl, f"{method}Config")(
            folder,
            per_device_train_batch_size=len(workload.batches[0][0]),
            train_sampling_strategy="sequential",
            num_train_epochs=1000,
            logging_strategy="no",
            save_strategy="no",
            disable_tqdm=True,
            bf16=trainers.IN_BF16,
            use_cpu=trainers.DEVICE.type == "cpu",
            **CONTENDERS[contender],
        )
        trainer = getattr(trl, f"{method}Trainer")(
            model=workload.model,
            args=settings,
            train_dataset=texts_of(workload, method),
            processing_class=word_tokenizer(workload.model.config.vocab_size),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"),
            callbacks=[Clock()],
        )
        if contender.startswith(OURS):
            attach(trainer, dtype=trainers.DTYPE)
        trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--methods", nargs="+", choices=("SFT", "DPO"), default=["SFT", "DPO"])
    add("--workload", choices=("qwen-chat", "llama-padded", "qwen-padded"), default="qwen-chat")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--rounds", type=int, default=3)
    add("--cache", type=Path, help="keep compiled code here")
    args = parser.parse_args()
    if args.cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(args.cache)
    for method in args.methods:
        loops = {each: partial(train, method, args.workload, each) for each in args.contenders}
        times = trainers.measure(loops, args.rounds, 2 * workloads.BATCHES, workloads.BATCHES)
        best = min((t for each, t in times.items() if not each.startswith(OURS)), default=None)
        print(f"{method} on {args.workload} in {trainers.DTYPE}")
        for contender, each in times.items():
            ratio = f"  {best / each:.2f}x the speed of the best stock settings" if best else ""
            print(f"  {contender:28}{each:8.1f} ms{ratio}", flush=True)


if __name__ == "__main__":
    main()
