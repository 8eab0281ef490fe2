"""Fine-tune pretrained flan-t5-small in fp16, which its activations overflow."""

import statistics
from collections.abc import Callable

import torch
from gpt import python_manual, sample_batches
from torch import Tensor, nn
from tqdm import tqdm
from training import DEVICE, compare, parse_steps
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import amppass

MODEL, SOURCE, TARGET, STOCK_STEPS = "google/flan-t5-small", 32, 16, 5
Step = Callable[[Tensor, Tensor], Tensor]


def load() -> tuple[nn.Module, torch.optim.Optimizer]:
    # Inductor draws other dropout masks than eager mode, so the runs compare best without it.
    model = AutoModelForSeq2SeqLM.from_pretrained(MODEL, dropout_rate=0.0).to(DEVICE).train()
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4)


def plain_step() -> Step:
    model, optimizer = load()

    def train_step(source: Tensor, target: Tensor) -> Tensor:
        loss = model(input_ids=source, labels=target, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train_step


def stock_step() -> Step:
    (model, optimizer), scaler = load(), torch.amp.GradScaler(DEVICE.type)

    def train_step(source: Tensor, target: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, torch.float16):
            loss = model(input_ids=source, labels=target, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return train_step


def losses_of(label: str, step: Step, batches: list[tuple[Tensor, Tensor]]) -> list[float]:
    return [step(*batch).item() for batch in tqdm(batches, desc=label, unit="step")]


def main() -> None:
    steps = parse_steps(__doc__, default=40)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(python_manual()[:200_000], return_tensors="pt", verbose=False).input_ids[0]
    # The task is to go on with a piece of Python's manual.
    windows = sample_batches(tokens.to(DEVICE), steps, size=4, length=SOURCE + TARGET)
    end = torch.full((4, 1), tokenizer.eos_token_id, device=DEVICE)
    batches = [
        (torch.cat([text[:, :SOURCE], end], 1), torch.cat([text[:, SOURCE:], end], 1))
        for text, _ in windows
    ]

    # With retries, the batches that find the layers at fault and the loss scale are not lost.
    step = amppass.compile(plain_step(), dtype=torch.float16, retries=16)
    curves = {
        "autocast": losses_of("autocast + GradScaler", stock_step(), batches[:STOCK_STEPS]),
        "amppass": losses_of("amppass fp16", step, batches),
        "fp32": losses_of("plain fp32", plain_step(), batches),
    }

    print(f"\n{step.explain()}\n\nstep" + "".join(f"{name:>10}" for name in curves))
    for index in (i for i in range(steps) if i < STOCK_STEPS or i % 5 == 4):
        cells = (f"{c[index]:10.4f}" if index < len(c) else " " * 10 for c in curves.values())
        print(f"{index + 1:4}{''.join(cells)}")
    gaps = [abs(a - b) / b for a, b in zip(curves["amppass"], curves["fp32"], strict=True)]
    print(f"\namppass is never more than {max(gaps):.2%} from fp32")
    compare(*(statistics.fmean(curves[name][-5:]) for name in ("amppass", "fp32")))


if __name__ == "__main__":
    main()
