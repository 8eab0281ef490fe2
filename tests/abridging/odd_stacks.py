"""Deep models whose layers are alike, apart from the oddities that each is asked for."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, CLASSES = 8, 5
# A stack with one of these can still be abridged.
HARMLESS = (
    *("attention", "batch_norm", "dropout", "checkpoints", "first_value", "summed_penalty"),
    *("stacked_penalty", "returns_each", "two_groups", "layerwise_rates", "average", "two_turns"),
    *("bf16_weights", "padding", "alternating", "frozen_start", "two_stacks", "constants"),
)
# One of these sets some layer apart, or ties layers together.
DISTURBING = (
    *("odd_layer", "odd_gradient", "frozen_layer", "tied_pair", "tied_throughout", "second_loss"),
    *("long_skips", "two_back", "all_states", "weighted_penalty", "one_penalty", "counter"),
    *("numbered", "odd_weight_in_loss", "half_dropout", "widening_mask", "own_masks"),
    *("bounded_sum", "best_layer"),
)


class Block(nn.Module):
    def __init__(self, has, activation):
        super().__init__()
        self.has, self.activation, self.drops = has, activation, "dropout" in has
        self.norm = nn.BatchNorm1d(WIDTH) if "batch_norm" in has else nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        if "own_masks" in has:
            self.register_buffer("visible", (torch.rand(8, 8) < 0.5) | (torch.arange(8) == 0))

    def forward(self, x, mask):
        h = self.norm(x.mT).mT if "batch_norm" in self.has else self.norm(x)
        h = self.activation(self.up(h))
        if "own_masks" in self.has:
            mask = mask & self.visible[: x.shape[1], : x.shape[1]]
        if self.has & {"attention", "widening_mask", "own_masks"}:
            h = F.scaled_dot_product_attention(*[h[:, None]] * 3, mask)[:, 0]
        return x + F.dropout(self.down(h), 0.1, self.drops) / 4


class Stack(nn.Module):
    def __init__(self, has, depth, odd):
        """`odd` is the place of the layer that an oddity picks."""
        super().__init__()
        self.has, self.odd = has, odd
        kinds = (F.gelu, torch.tanh) if "alternating" in has else (F.gelu,)
        layers = [Block(has, kind) for _ in range(depth) for kind in kinds]
        layers += [Block(has, F.silu) for _ in range(depth * ("two_stacks" in has))]
        if "odd_layer" in has:
            layers[odd].activation = F.relu
        if "tied_pair" in has:
            layers[odd].up = layers[odd - 2].up
        if "odd_gradient" in has:
            layers[odd].up.weight.register_hook(lambda gradient: 2 * gradient)
        for layer in layers[: len(layers) // 2 * ("half_dropout" in has)]:
            layer.drops = True
        for layer in layers[: 2 * ("frozen_start" in has)] + [layers[odd]] * (
            "frozen_layer" in has
        ):
            layer.requires_grad_(False)
        self.layers = nn.ModuleList(layers[:1] * depth if "tied_throughout" in has else layers)
        self.embed, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens, is_real):
        has, states, penalties = self.has, [self.embed(tokens)], []
        mask, count = is_real[:, None, None], torch.ones(())
        for number, layer in enumerate(self.layers):
            x = states[-1]
            x = x + states[1] if "first_value" in has and number else x
            x = x + states[-2] / 2 if "two_back" in has and number else x
            if "long_skips" in has and 2 * number > len(self.layers):
                x = x + states[len(self.layers) - number]
            mask = mask | mask.roll(1, -1) if "widening_mask" in has else mask
            x = x * torch.tensor([1.0, -1.0] * (WIDTH // 2)).to(x) if "constants" in has else x
            count = count * 3 if "counter" in has else count
            if "bounded_sum" in has:
                x = (x if number else x.tanh()) + 9000 * layer(x, mask).sigmoid()
            elif "checkpoints" in has:
                x = checkpoint(layer, x, mask, use_reentrant=False)
            else:
                x = layer(x, mask)
            states.append(x / (number + 1) if "numbered" in has else x)
            if any(each.endswith(("penalty", "each", "best_layer")) for each in has):
                penalties.append(states[-1].square().mean())
        bounded = states[-1].tanh() * count if "counter" in has else states[-1]
        return self.head(bounded) / count, states, penalties

    def loss(self, tokens, is_real):
        has, odd, (logits, states, penalties) = self.has, self.odd, self(tokens, is_real)
        labels = tokens.masked_fill(~is_real, -100)
        terms = {
            "second_loss": lambda: states[odd].mean(),
            "all_states": lambda: torch.stack(states).square().mean(),
            "summed_penalty": lambda: sum(penalties),
            "stacked_penalty": lambda: torch.stack(penalties).detach().norm(),
            "weighted_penalty": lambda: torch.stack(penalties).detach().cumsum(0).mean(),
            "one_penalty": lambda: torch.stack(penalties).detach()[odd],
            "best_layer": lambda: self.embed(torch.stack(penalties).argmax() % CLASSES).sum(),
            "odd_weight_in_loss": lambda: self.layers[odd].down.weight.square().sum(),
        }
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        loss = loss + sum(term() / 100 for name, term in terms.items() if name in has)
        return loss, [each.detach() for each in penalties if "returns_each" in has]


def training(oddities, depth, odd):
    """A step, and the modules that it changes."""
    torch.manual_seed(0)
    has = set(oddities)
    model = Stack(has, depth, odd).to(torch.bfloat16 if "bf16_weights" in has else torch.float32)
    trained, mean = [p for p in model.parameters() if p.requires_grad], copy.deepcopy(model)
    groups = [{"params": trained}]
    if "two_groups" in has:
        groups = [{"params": [p for p in trained if p.ndim == n]} for n in (1, 2)]
    elif "layerwise_rates" in has:
        size = len(list(model.layers[0].parameters()))
        starts = range(0, len(trained), size)
        groups = [{"params": trained[i : i + size], "lr": 0.1 / (i + 1)} for i in starts]
    optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9)

    def step(tokens, is_real):
        for part in zip(
            *(x.chunk(1 + ("two_turns" in has)) for x in (tokens, is_real)), strict=True
        ):
            loss, seen = model.loss(*part)
            loss.backward()
        nn.utils.clip_grad_norm_(trained, 0.5)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for old, new in zip(mean.parameters(), model.parameters(), strict=True):
                if "average" in has:
                    old.lerp_(new, 0.1)
        return loss.detach(), seen

    return step, (model, mean)


def batches(oddities):
    generator, is_padded = torch.Generator().manual_seed(0), {"padding", "own_masks"} & {*oddities}
    for length in (6, 7):
        lengths = torch.tensor([length, 2, 3, 1] if is_padded else [length] * 4)
        tokens = torch.randint(CLASSES, (4, length), generator=generator)
        yield tokens, torch.arange(length) < lengths[:, None]


def random_case(seed):
    draw = random.Random(seed)
    oddities = draw.sample(HARMLESS, draw.randint(0, 3)) + draw.sample(DISTURBING, seed % 3)
    depth = draw.randint(7, 14)
    return oddities, depth, draw.randrange(depth)
