"""Train a conv net with BatchNorm in fp16 on scikit-learn's handwritten digits."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from training import DEVICE, compare, parse_steps, train

import amppass

HELD_OUT = 300


def make_step() -> tuple[Callable[[Tensor, Tensor], Tensor], nn.Module]:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    ).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    def train_step(images: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    return train_step, model


def main() -> None:
    steps = parse_steps(__doc__, default=300)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32, device=DEVICE).unsqueeze(1)
    labels = torch.tensor(digits.target, device=DEVICE)
    picks = torch.randint(HELD_OUT, len(images), (steps, 64), generator=torch.manual_seed(0))
    batches = [(images[pick], labels[pick]) for pick in picks.to(DEVICE)]

    train_step, model = make_step()
    mixed = train("amppass fp16", amppass.compile(train_step, dtype=torch.float16), batches)
    plain = train("plain fp32", make_step()[0], batches)

    with torch.no_grad():  # the model is still an ordinary fp32 module
        right = model.eval()(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
    print(f"\naccuracy on {HELD_OUT} held-out digits: {right.float().mean():.1%}")
    compare(mixed, plain)


if __name__ == "__main__":
    main()
