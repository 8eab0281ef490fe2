"""A training run that can stop and go on in another process: `resumable.py IN OUT STOP`."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import amppass


def build(width=16):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, width), nn.Dropout(0.1), nn.Tanh(), nn.Linear(width, 4)
    ).half()
    opt = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 2, 0.5)
    scale = amppass.DynamicScale(256.0, growth_interval=2, hysteresis=2)

    @amppass.compile(dtype=torch.float16, loss_scale=scale, accumulation_steps=3, backend="eager")
    def step(x, y):
        F.mse_loss(model(x.half()).float(), y).backward()
        opt.step()
        scheduler.step()
        opt.zero_grad()

    return {"step": step, "model": model, "opt": opt, "scheduler": scheduler}


def run(saved, stop):
    parts = build()
    for name, part in parts.items() if saved else ():
        part.load_state_dict(saved[name])
    if saved:
        torch.set_rng_state(saved["rng"])
    for call in range(saved["calls"] if saved else 0, stop):
        x, y = torch.randn(16, 8), torch.randn(16, 4)
        parts["step"](x * torch.inf if call in (3, 10) else x, y)
    return {name: part.state_dict() for name, part in parts.items()} | {
        "calls": stop,
        "rng": torch.get_rng_state(),
    }


if __name__ == "__main__":
    torch.save(run(torch.load(sys.argv[1], weights_only=True), int(sys.argv[3])), sys.argv[2])
