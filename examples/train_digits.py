"""Train a conv net with BatchNorm in fp16 on scikit-learn's handwritten digits."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from digits import HELD_OUT, conv_net, digit_batches
from torch import Tensor, nn
from training import DEVICE, compare, parse_steps, train

import amppass


def make_step() -> tuple[Callable[[Tensor, Tensor], Tensor], nn.Module]:
    torch.manual_seed(0)
    model = conv_net().to(DEVICE)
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
    batches, (images, labels) = digit_batches(steps, size=64, device=DEVICE)

    train_step, model = make_step()
    mixed = train("amppass fp16", amppass.compile(train_step, dtype=torch.float16), batches)
    plain = train("plain fp32", make_step()[0], batches)

    with torch.no_grad():  # the model is still an ordinary fp32 module
        right = model.eval()(images).argmax(1) == labels
    print(f"\naccuracy on {HELD_OUT} held-out digits: {right.float().mean():.1%}")
    compare(mixed, plain)


if __name__ == "__main__":
    main()
