"""Models of transformers and PEFT skip their padding, with no edit."""

import pytest
from padded import WORDS, is_packed, padded, training
from support import both_ways, nodes

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": WORDS}


def built(kind, head, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | {"num_hidden_layers": 1} | settings)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).train()


def checkpointed(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def loss_of(model, tokens, mask, labels):
    return model(input_ids=tokens, attention_mask=mask.long(), labels=labels).loss


def with_lora_and_checkpoints():
    peft = pytest.importorskip("peft")
    model = checkpointed(built("qwen2", "CausalLM", num_key_value_heads=1))
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


MODELS = {
    "lora": with_lora_and_checkpoints,
    "window": lambda: built("mistral", "CausalLM", num_key_value_heads=1, sliding_window=3),
    "eager": lambda: built("llama", "CausalLM", attn_implementation="eager"),
    "masked": lambda: built("roberta", "MaskedLM"),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_model_with_its_own_mask_and_loss(name):
    step = both_ways(training(loss_of, lambda: [padded(11)], MODELS[name]), 1e-3)
    assert is_packed(step) == (name in ("lora", "window"))  # RoBERTa's attention has a dropout
    report = step.explain()
    assert report.share_skipped > 0.4 and "Padding is computed" not in str(report)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("kind", "head"), [("llama", "CausalLM"), ("roberta", "MaskedLM")])
def test_checkpoints_are_undone_on_a_padded_batch(kind, head):
    def model():
        return built(kind, head, num_hidden_layers=2)

    def work(make, **options):
        step = both_ways(training(loss_of, lambda: [padded(11)], make), 1e-3, **options)
        return is_packed(step), sum(len(nodes(step.graph, op)) for op in ("mm", "addmm", "bmm"))

    assert work(lambda: checkpointed(model()), memory_budget="auto") == work(model)
