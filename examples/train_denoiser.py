"""Train a photo denoiser with an SSIM loss, in fp32, under bf16 autocast and with amppass in bf16.

SSIM takes a local variance as E[x*x] - E[x]*E[x]. In bf16, little but rounding is left of that.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from tqdm import tqdm
from training import DEVICE

import amppass

RECIPES = ("fp32", "autocast bf16", "amppass bf16")
SIDE, NOISE, STEPS_BETWEEN_SCORES = 40, 0.05, 10
Batch = tuple[Tensor, Tensor]


def patches(photos: Tensor, count: int) -> Batch:
    """Noisy squares of the photos, and the clean ones."""
    squares = photos.unfold(1, SIDE, 4).unfold(2, SIDE, 4)
    clean = squares[tuple(torch.randint(size, (count,)) for size in squares.shape[:3])][:, None]
    return (clean + NOISE * torch.randn_like(clean)).to(DEVICE), clean.to(DEVICE)


def ssim(a: Tensor, b: Tensor) -> Tensor:
    def local_mean(x: Tensor) -> Tensor:
        return F.conv2d(x, torch.full((1, 1, 7, 7), 1 / 49, device=x.device))

    mean_a, mean_b = local_mean(a), local_mean(b)
    variances = local_mean(a * a + b * b) - mean_a**2 - mean_b**2
    covariance = local_mean(a * b) - mean_a * mean_b
    brightness = (2 * mean_a * mean_b + 0.01**2) / (mean_a**2 + mean_b**2 + 0.01**2)
    return (brightness * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean()


def make_step(recipe: str) -> tuple[Callable[..., None], Callable[[Tensor], Tensor]]:
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 32, 3, padding=1), nn.GELU()]
    for _ in range(3):
        layers += [nn.Conv2d(32, 32, 3, padding=1), nn.GELU()]
    model = nn.Sequential(*layers, nn.Conv2d(32, 1, 3, padding=1)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)

    def denoise(noisy: Tensor) -> Tensor:
        return noisy + 0.1 * model(4 * (noisy - 0.5))

    def train_step(noisy: Tensor, clean: Tensor) -> None:
        loss = 1 - ssim(denoise(noisy), clean)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def under_autocast(noisy: Tensor, clean: Tensor) -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = 1 - ssim(denoise(noisy), clean)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    steps = train_step, under_autocast, amppass.compile(train_step, dtype=torch.bfloat16)
    return steps[RECIPES.index(recipe)], denoise


def scores(recipe: str, batches: list[Batch], held_out: Batch) -> list[float]:
    """The SSIM on the held-out patches, in fp32, as training goes on."""
    (step, denoise), found = make_step(recipe), []
    for index, batch in enumerate(tqdm(batches, desc=recipe, unit="step"), 1):
        step(*batch)
        if index % STEPS_BETWEEN_SCORES == 0:
            with torch.no_grad():
                found.append(ssim(denoise(held_out[0]), held_out[1]).item())
    return found


def draw(curves: dict[str, list[float]], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for (recipe, curve), style in zip(curves.items(), ("-", "-", "--"), strict=True):
        steps = [STEPS_BETWEEN_SCORES * (i + 1) for i in range(len(curve))]
        axes.plot(steps, curve, style, label=recipe, linewidth=2)
    axes.set(xlabel="step", ylabel="SSIM on held-out patches", title="A denoiser with an SSIM loss")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, default=Path("denoiser.png"))
    args = parser.parse_args()
    if args.steps < STEPS_BETWEEN_SCORES:
        parser.error(f"--steps must be {STEPS_BETWEEN_SCORES} or more")

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # TF32 has no more digits than fp16
    photos = torch.stack(
        [torch.tensor(x).float().mean(2) / 255 for x in load_sample_images().images]
    )
    batches = [patches(photos[:, :, :480], 16) for _ in range(args.steps)]
    held_out = patches(photos[:, :, 480:], 64)
    curves = {recipe: scores(recipe, batches, held_out) for recipe in RECIPES}
    draw(curves, args.plot)
    print(f"\nSSIM of the noisy patches: {ssim(*held_out):.4f}")
    for recipe, curve in curves.items():
        print(f"after training in {recipe}: {curve[-1]:.4f}")
    print(f"The curves are in {args.plot}.")


if __name__ == "__main__":
    main()
