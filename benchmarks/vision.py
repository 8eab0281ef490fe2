"""The image models, so that the benchmark needs no torchvision."""

import itertools

import torch
from torch import Tensor, nn


def normed_convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = normed_convolution(inputs, outputs, 3, stride)
        self.second = normed_convolution(outputs, outputs, 3, 1)
        self.shortcut = normed_convolution(inputs, outputs, 1, 2) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def resnet18(classes: int) -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        *(normed_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1)),
        *map(Residual, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)),
    )


class ViT(nn.Module):
    def __init__(self, side: int, patch: int, width: int, layers: int, classes: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, stride=patch)
        self.summary = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, (side // patch) ** 2 + 1, width))
        style = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 3, 4 * width, **style) for _ in range(layers))
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.summary.expand(len(images), -1, -1), patches], dim=1)
        return self.head(self.blocks(tokens + self.positions)[:, 0])


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(normed_convolution(inputs, width, 1, 1), nn.ReLU()),
            *(normed_convolution(width, width, 3, stride), nn.ReLU()),
            normed_convolution(width, 4 * width, 1, 1),
        )
        is_wider = inputs != 4 * width
        self.shortcut = (
            normed_convolution(inputs, 4 * width, 1, stride) if is_wider else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def resnet50(classes: int, most_blocks: int = 6) -> nn.Module:
    """`most_blocks` shortens each of its four stages."""
    blocks, inputs = [], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(min(count, most_blocks)):
            blocks.append(Bottleneck(inputs, width, 2 if width > 64 and not index else 1))
            inputs = 4 * width
    return nn.Sequential(
        *(normed_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1), *blocks),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)),
    )


def plain_conv_net(classes: int, widths: tuple[int, ...]) -> nn.Module:
    """For images of 32 pixels a side, which each stage halves."""
    stages = (
        nn.Sequential(normed_convolution(inputs, outputs, 3, 1), nn.ReLU(), nn.MaxPool2d(2))
        for inputs, outputs in itertools.pairwise((3, *widths))
    )
    side = 32 >> len(widths)
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(widths[-1] * side * side, classes))
