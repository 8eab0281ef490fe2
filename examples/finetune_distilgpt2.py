"""Fine-tune Hugging Face's pretrained distilgpt2 in bf16 on Python's own manual."""

from collections.abc import Callable

import torch
from gpt import python_manual, sample_batches
from torch import Tensor, nn
from training import DEVICE, compare, parse_steps, train
from transformers import AutoModelForCausalLM, AutoTokenizer

import amppass

MODEL = "distilbert/distilgpt2"


def make_step() -> Callable[[Tensor], Tensor]:
    # Inductor draws other dropout masks than eager mode, so the two runs compare best without it.
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = AutoModelForCausalLM.from_pretrained(MODEL, **no_dropout).to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    def train_step(tokens: Tensor) -> Tensor:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return train_step


def main() -> None:
    steps = parse_steps(__doc__, default=30)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(python_manual()[:200_000], return_tensors="pt", verbose=False).input_ids[0]
    batches = [batch[:1] for batch in sample_batches(tokens.to(DEVICE), steps, size=2, length=64)]

    mixed = train("amppass bf16", amppass.compile(make_step(), dtype=torch.bfloat16), batches)
    compare(mixed, train("plain fp32", make_step(), batches))


if __name__ == "__main__":
    main()
