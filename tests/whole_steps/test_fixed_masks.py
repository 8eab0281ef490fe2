"""A mask that is the same in every call becomes attention's causal flag."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, both_ways, eager, nodes


def future():
    return torch.arange(6)[:, None] < torch.arange(6)


# Each with the flag that replaces it, or None if it must stay.
MASKS = {
    "bools": (lambda x: ~future().expand(2, 1, 6, 6), True),
    "infinities": (lambda x: torch.zeros(6, 6).masked_fill(future(), -torch.inf), True),
    "nothing hidden": (lambda x: torch.ones(1, 6, dtype=torch.bool), False),
    "a window": (lambda x: ~future() & future().T.tril(-3).logical_not(), None),
    "a finite penalty": (lambda x: -2.0 * future(), None),
    "from the data": (lambda x: ~future() | (x[0, 0, :, :6] > 100), None),
    "drawn": (lambda x: ~future() | (torch.rand(6, 6) > 2), None),
}


def flash(graph, suffix=""):
    return nodes(graph, f"_scaled_dot_product_flash_attention_for_cpu{suffix}")


@pytest.mark.parametrize("name", MASKS)
def test_which_masks_become_a_flag(name):
    make, flag = MASKS[name]

    def scenario(wrap):
        @wrap
        def step(x):
            out = F.scaled_dot_product_attention(x, x.cos(), x.sin(), make(x))
            return out.detach(), torch.autograd.grad(out.square().sum(), x)

        return step(torch.randn(2, 2, 6, 8, requires_grad=True))

    graph = both_ways(scenario).graph
    for node in (*flash(graph), *flash(graph, "_backward")):
        assert (node.kwargs["attn_mask"] is None, node.args[-1]) == (flag is not None, bool(flag))


def test_a_decoder_of_transformers_gets_the_flag():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, attn_pdrop=0.0))
    step = eager(lambda ids: model(ids, labels=ids, use_cache=False).loss.backward(), dtype=BF16)
    step(torch.randint(100, (2, 32)))  # the last token has no label, which is too few to pack
    [attention] = flash(step.graph)
    assert attention.args[-1] is True and attention.kwargs["attn_mask"] is None
