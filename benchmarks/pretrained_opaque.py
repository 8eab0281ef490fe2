"""Fine-tunes pretrained models whose augmentation or loss leaves torch, in bf16 beside fp32.

The data is made up. Both runs make the same random draws, so their losses can be compared.
DETR needs timm and torchvision.
"""

import argparse
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

import amppass

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WORDS, RATE, LARGEST_GAP = ("LOW", "MIDDLE", "HIGH"), 16_000, 0.1
Batch = dict[str, Any]


def tones() -> tuple[list[np.ndarray], list[str]]:
    """Two clips of three tones each, and the names of those."""
    pitches = np.random.randint(len(WORDS), size=(2, 3))
    time = np.arange(RATE // 3) / RATE
    clips = [np.concatenate([np.sin(1400 * 2.0**n * time) for n in row]) for row in pitches]
    return clips, [" ".join(WORDS[n] for n in row) for row in pitches]


def speech(name: str, head: str, **settings: Any) -> tuple[nn.Module, Callable[[], Batch]]:
    processor = transformers.AutoProcessor.from_pretrained(name)

    def batch() -> Batch:
        clips, texts = tones()
        heard = processor.feature_extractor(clips, sampling_rate=RATE, return_tensors="pt")
        said = processor.tokenizer(texts, padding=True, return_tensors="pt")
        return {**heard, "labels": said.input_ids.masked_fill(said.attention_mask == 0, -100)}

    return getattr(transformers, head).from_pretrained(name, **settings), batch


def detection() -> tuple[nn.Module, Callable[[], Batch]]:
    photos = torch.stack([torch.tensor(x) for x in load_sample_images().images]) / 64 - 1.8
    squares = photos.unfold(1, 160, 1).unfold(2, 160, 1)

    def objects(count: int) -> dict[str, Tensor]:
        return {"class_labels": torch.randint(3, (count,)), "boxes": 0.2 + torch.rand(count, 4) / 3}

    def batch() -> Batch:
        places = (torch.randint(size, (2,)) for size in squares.shape[:3])
        labels = [objects(random.randint(2, 5)) for _ in range(2)]
        return {"pixel_values": squares[tuple(places)].contiguous(), "labels": labels}

    return transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50"), batch


MODELS = {
    "whisper": lambda: speech(
        "openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", apply_spec_augment=True, use_cache=False
    ),
    "wav2vec2": lambda: speech("facebook/wav2vec2-base-960h", "AutoModelForCTC"),
    "detr": detection,
}


def on_device(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: on_device(item) for key, item in value.items()}
    return list(map(on_device, value)) if isinstance(value, list) else value.to(DEVICE)


def fine_tune(label: str, steps: int, wrap: Callable[[Any], Any]) -> tuple[Tensor, Any]:
    transformers.set_seed(0)
    model, batch = MODELS[label]()
    batches = [on_device(batch()) for _ in range(steps)]
    optimizer = torch.optim.AdamW(model.train().to(DEVICE).parameters(), lr=1e-5)

    @wrap
    def train_step(inputs: Batch) -> Tensor:
        loss = model(**inputs).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return torch.stack([train_step(each) for each in batches]), train_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, default=20)
    args, gaps = parser.parse_args(), []
    for label in args.models:
        # Inductor would draw other dropout masks.
        compiled = amppass.compile(dtype=torch.bfloat16, backend="eager")
        mixed, step = fine_tune(label, args.steps, compiled)
        plain, _ = fine_tune(label, args.steps, lambda function: function)
        gaps.append(((mixed - plain).abs() / plain).mean().item())
        print(
            f"{label}: the loss goes from {mixed[0]:.4g} to {mixed[-1]:.4g}, and in fp32 from "
            f"{plain[0]:.4g} to {plain[-1]:.4g}. They differ by {gaps[-1]:.2%} on average. "
            f"{step.trace_count} traces, {step.explain().share_in_16_bits:.1%} in 16 bits.",
            flush=True,
        )
    if not max(gaps) <= LARGEST_GAP:
        raise SystemExit(f"a model's loss is more than {LARGEST_GAP:.0%} from that of fp32")


if __name__ == "__main__":
    main()
