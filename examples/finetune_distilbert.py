"""Fine-tune pretrained DistilBERT with all that a real step holds inside the compiled function.

The task is to tell a line of Python's manual from the same words in another order. Batches are
padded to their longest line, so their length varies.
"""

import logging
import random
import re
import statistics
from collections.abc import Iterator

import torch
from gpt import python_manual
from torch import nn
from tqdm import tqdm
from training import DEVICE, parse_steps
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BatchEncoding,
    get_linear_schedule_with_warmup,
)

import amppass

MODEL = "distilbert/distilbert-base-uncased"
logger = logging.getLogger("finetune")


def batches(count: int, size: int) -> Iterator[BatchEncoding]:
    tokenizer, rng = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    lines = [line.split() for line in re.findall(r"^[A-Za-z ,]{40,}$", python_manual(), re.M)]
    for _ in range(count):
        labels = [rng.randrange(2) for _ in range(size)]
        picked = zip(rng.sample(lines, size), labels, strict=True)
        texts = [
            " ".join(rng.sample(words, len(words)) if shuffled else words)
            for words, shuffled in picked
        ]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        batch["labels"] = torch.tensor(labels)
        yield batch.to(DEVICE)


class AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage())


def main() -> None:
    steps, log = parse_steps(__doc__, default=200), AboveProgressBar()
    for each in (logger, logging.getLogger("amppass")):
        each.setLevel(logging.INFO)
        each.addHandler(log)
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5)
    scheduler = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    progress, losses, lengths = tqdm(total=steps, unit="step"), [], set()

    @amppass.compile(dtype=torch.bfloat16)
    def train_step(index: int, batch: BatchEncoding) -> None:
        loss = model(**batch).loss
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        progress.set_postfix(loss=loss.item(), norm=norm)
        if index % 20 == 0:
            lr = scheduler.get_last_lr()[0]
            logger.info(
                "step %d: loss %.3f, gradient norm %.2f, lr %.1e", index, loss.item(), norm, lr
            )

    with progress:
        for index, batch in enumerate(batches(steps, size=8)):
            train_step(index, batch)
            lengths.add(batch["input_ids"].shape[1])
            progress.update()

    first, last = statistics.fmean(losses[:20]), statistics.fmean(losses[-20:])
    print(f"mean loss: {first:.3f} in the first 20 steps, {last:.3f} in the last 20")
    print(f"{len(lengths)} lengths, {train_step.trace_count} traces")


if __name__ == "__main__":
    main()
