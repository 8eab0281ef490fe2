"""A Llama with `flex_attention`. It has a file to itself, since a file gets nine minutes."""

import copy

import pytest
import torch
from support import FP16, assert_same, nodes
from transformers import LlamaConfig, LlamaForCausalLM

import amppass

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "eager", "audit": 1},
        pytest.param({"mode": "reduce-overhead", "memory_budget": 0.9}, marks=pytest.mark.slow),
    ],
)
def test_a_llama_with_padding(options):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 2}
    plain = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, use_cache=False)).cuda()
    model = copy.deepcopy(plain)
    model.set_attn_implementation("flex_attention")

    def gradient(model, tokens, mask):
        loss = model(tokens, mask, labels=tokens.masked_fill(~mask, -100)).loss
        return torch.autograd.grad(loss, model.model.layers[0].self_attn.k_proj.weight)

    step = amppass.compile(gradient, dtype=FP16, loss_scale=1024.0, **options)
    for padding in (3, 70, 20):
        tokens = torch.randint(32, (2, 140)).cuda()
        mask = (torch.arange(140) >= torch.tensor([[0], [padding]])).flip(1).cuda()
        assert_same(step(model, tokens, mask), gradient(plain, tokens, mask), 0.01)
    # The first call in a process makes a singleton of the library's, which the second then finds.
    assert step.trace_count <= 2 and len(nodes(step.graph, "flex_attention_backward")) == 2
