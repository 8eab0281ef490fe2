"""A small character-level GPT and real text for it, shared by the examples and the benchmarks."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def python_manual() -> str:
    """About 700 kB of English that ships with Python: the pages behind `help()`."""
    return "\n".join(topics.values())


def encode(text: str) -> tuple[Tensor, int]:
    """The text as token ids, and the size of its alphabet."""
    ids = {character: index for index, character in enumerate(sorted(set(text)))}
    return torch.tensor([ids[character] for character in text]), len(ids)


def sample_batches(
    tokens: Tensor, count: int, size: int, length: int
) -> list[tuple[Tensor, Tensor]]:
    """Windows of the text, each with the tokens that follow. The same ones on every run."""
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(len(tokens) - length - 1, (count, size, 1), generator=generator)
    windows = tokens[(starts + torch.arange(length + 1)).to(tokens.device)]
    return [(window[:, :-1].contiguous(), window[:, 1:].contiguous()) for window in windows]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions(positions))))
