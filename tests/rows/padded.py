"""Padded batches, and a small transformer in plain PyTorch to train on them."""

import torch
import torch.nn.functional as F
from support import nodes, weights
from torch import nn

WORDS, WIDTH, IGNORED = 23, 16, -100


def padded(length, size=4, side="right"):
    """Tokens, their mask and their labels. The first 40% of each sequence has no label."""
    lengths = torch.randint(2, length // 2 + 1, (size, 1)).index_fill(0, torch.tensor(0), length)
    places = torch.arange(length) if side == "right" else torch.arange(length) - length + lengths
    tokens, mask = torch.randint(WORDS, (size, length)), (places >= 0) & (places < lengths)
    return tokens, mask, tokens.where(mask & (places >= 0.4 * lengths), IGNORED)


def dense(length, size=4):
    tokens = torch.randint(WORDS, (size, length))
    return tokens, torch.ones(size, length, dtype=torch.bool), tokens.clone()


def causal(mask):
    length = mask.shape[1]
    return (
        mask[:, None, None]
        & torch.ones(length, length, dtype=torch.bool, device=mask.device).tril()
    )


def attend(qkv, mask=None, heads=2, **options):
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, mask, **options).transpose(1, 2).flatten(2)


# Each makes the scores that go into the softmax from the products, the mask and a weight.
WRITTEN_OUT = {
    "filled": lambda s, mask, w: s.masked_fill(~mask, -1e9),
    "capped": lambda s, mask, w: 3 * (s / 3).tanh() + torch.where(mask, 0.0, -1e9),
    "selected": lambda s, mask, w: s + torch.where(mask, w[0] * torch.arange(s.shape[-1]), -1e9),
    "biased": lambda s, mask, w: s + (w[:2, None, None] * torch.arange(s.shape[-1]) + ~mask * -1e4),
}


def attend_by_matmuls(qkv, mask, written, weight):
    q, k, v = qkv.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    weights = WRITTEN_OUT[written](q @ k.mT / 3, mask, weight).softmax(-1)
    return (torch.native_dropout(weights, 0.1, True)[0] @ v).transpose(1, 2).flatten(2), weights


class Block(nn.Module):
    def __init__(self, width=WIDTH, dropout=0.0):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False)
        up, down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.mlp = nn.Sequential(up, nn.GELU(), down, nn.Dropout(dropout))

    def forward(self, h, mask=None, **options):
        h = h + attend(self.qkv(self.norm(h)), mask, **options)
        return h + self.mlp(h)


class Transformer(nn.Module):
    def __init__(self, layers=2, width=WIDTH, words=WORDS, dropout=0.0):
        super().__init__()
        self.tokens, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))

    def hidden(self, tokens, mask=None, **options):
        h = self.tokens(tokens)
        for block in self.blocks:
            h = block(h, mask, **options)
        return h

    def forward(self, tokens, mask, labels):
        return cross_entropy(self.head(self.hidden(tokens, causal(mask))), labels)


class Summing(Transformer):
    """Its loss is zero, and not NaN, for a batch without labels."""

    def forward(self, tokens, mask, labels):
        logits = self.head(self.hidden(tokens, causal(mask)))
        return cross_entropy(logits, labels, reduction="sum") / 10


def for_rank(rank):
    """In the first call, one rank has nothing to skip. In the second, one has no live row."""
    first, second, third = [
        [padded(11), dense(11)],
        [padded(11), padded(11)],
        [padded(11), padded(11)],
    ]
    second[0][2].fill_(IGNORED)
    return first[rank], second[rank], third[rank]


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def step_of(model, loss_of=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(*batch):
        optimizer.zero_grad()
        results = loss_of(model, *batch) if loss_of else model(*batch)
        (results[0] if isinstance(results, tuple) else results).backward()
        optimizer.step()
        return torch.utils._pytree.tree_map(torch.Tensor.detach, results)

    return step


def training(loss_of=None, batches=None, make=Transformer):
    """A scenario for `both_ways`, which observes the results and the changes of all weights."""

    def scenario(wrap):
        model = make()
        start, step = weights(model), wrap(step_of(model, loss_of))
        results = [step(*batch) for batch in (batches or (lambda: [padded(11), padded(11)]))()]
        moved = [(new - old).flatten() for new, old in zip(weights(model), start, strict=True)]
        return results, torch.cat(moved)

    return scenario


def is_packed(step):
    """Whether each attention of the last call ran on packed sequences."""
    unpacked = [n for n in step.graph.graph.nodes if "scaled_dot_product" in str(n.target)]
    return bool(nodes(step.graph, "packed_attention")) and not unpacked
