"""Fine-tunes pretrained models in bf16, and shows what the audits measure and leave in 16 bits."""

import argparse
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from sklearn.datasets import load_sample_images
from torch import Tensor

import amppass

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gpt import python_manual
from training import DEVICE

MODELS = {
    "distilgpt2": ("CausalLM", "distilbert/distilgpt2"),
    "bert": ("MaskedLM", "google-bert/bert-base-uncased"),
    "vit": ("ImageClassification", "google/vit-base-patch16-224"),
    "resnet50": ("ImageClassification", "microsoft/resnet-50"),
}
BATCH, LENGTH, SIDE, LEAST_SHARE = 4, 64, 224, 0.99
Batches = Iterator[tuple[Tensor, Tensor]]


def texts(name: str, is_masked: bool) -> Batches:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(python_manual()[:200_000], verbose=False).input_ids)
    windows = tokens.unfold(0, LENGTH, 1)
    while True:
        batch = windows[torch.randint(len(windows), (BATCH,))]
        if is_masked:
            hidden = torch.rand(batch.shape) < 0.15
            yield batch.masked_fill(hidden, tokenizer.mask_token_id), batch.where(hidden, -100)
        else:
            yield batch, batch.clone()


def images() -> Batches:
    """Squares of two photos. A square's class is its photo and the quarter that it comes from."""
    photos = torch.stack([torch.tensor(x) for x in load_sample_images().images]) / 64 - 1.8
    squares = photos.unfold(1, SIDE, 1).unfold(2, SIDE, 1)
    while True:
        photo, top, left = (torch.randint(size, (BATCH,)) for size in squares.shape[:3])
        labels = 4 * photo + 2 * (2 * top // squares.shape[1]) + 2 * left // squares.shape[2]
        yield squares[photo, top, left].contiguous(), labels


def fine_tune(label: str, calls: int, backend: str) -> float:
    torch.manual_seed(0)
    head, name = MODELS[label]
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name).train().to(DEVICE)
    model.config.use_cache = False
    batches = images() if head == "ImageClassification" else texts(name, head == "MaskedLM")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5)

    @amppass.compile(dtype=torch.bfloat16, backend=backend)
    def train_step(inputs: Tensor, labels: Tensor) -> None:
        model(inputs, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(calls):
        train_step(*(x.to(DEVICE) for x in next(batches)))
    share, repairs = train_step.explain().share_in_16_bits, train_step.state_dict()["repairs"]
    errors = [x.before for x in train_step.audit(*(x.to(DEVICE) for x in next(batches))).layers]
    print(
        f"{label}: {share:.1%} of the FLOPs in 16 bits, and {len(repairs)} repairs. The error of "
        f"the median layer is {statistics.median(errors):.2g}, and of the worst {max(errors):.2g}.",
        flush=True,
    )
    return share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--calls", type=int, default=100)
    parser.add_argument("--backend", choices=("eager", "inductor"), default="eager")
    args = parser.parse_args()
    if min(fine_tune(label, args.calls, args.backend) for label in args.models) < LEAST_SHARE:
        raise SystemExit(f"a model has less than {LEAST_SHARE:.0%} of its FLOPs in 16 bits")


if __name__ == "__main__":
    main()
