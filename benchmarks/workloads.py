"""What the benchmark trains. Each workload has the same weights and batches on every run."""

import dataclasses
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vision import ViT, plain_conv_net, resnet18, resnet50

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gpt import GPT, encode, python_manual, sample_batches

Batch = tuple[Tensor, ...]
BATCHES = 8
# The median, the least and the greatest length of a padded workload's sequences.
SHORT, LONG = (55, 12, 192), (300, 16, 1024)
PAD_TOKEN, MASK_TOKEN = 1, 4
NARROW_QWEN = "narrow-qwen"
# Of the padded workloads that suit a CPU.
SMALL_SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 384,
    "num_attention_heads": 6,
    "vocab_size": 16384,
}


def cross_entropy(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


@dataclasses.dataclass
class Workload:
    model: nn.Module
    batches: list[Batch]
    optimizer: Callable[..., torch.optim.Optimizer]
    # The keyword that selects the fastest stock implementation of that optimizer.
    fastest: str = "fused"
    loss: Callable[..., Tensor] = cross_entropy
    clips: bool = False
    # The step begins with `zero_grad()`, so it leaves the gradients in `.grad`.
    clears_first: bool = False
    has_ema: bool = False
    channels_last: bool = False
    # Steps per timing, so that a timing is long enough for the clock and the caches.
    burst: int = 1


def labelled(size: int, *shape: int) -> list[Batch]:
    """Noise around one pattern per class."""
    patterns, labels = torch.randn(10, *shape), torch.randint(10, (BATCHES, size))
    return [(0.2 * patterns[y] + torch.randn(size, *shape), y) for y in labels]


def gpt(layers: int = 6) -> Workload:
    tokens, vocabulary = encode(python_manual())
    model = GPT(vocabulary, 128, width=384, heads=6, layers=layers)
    batches: Any = sample_batches(tokens, BATCHES, 4, 128)
    return Workload(model, batches, partial(torch.optim.AdamW, lr=3e-4), clips=True)


def deep_gpt() -> Workload:
    """Its peak is mostly activations."""
    tokens, vocabulary = encode(python_manual())
    model = GPT(vocabulary, 256, width=256, heads=4, layers=12)
    batches: Any = sample_batches(tokens, BATCHES, 16, 256)
    return Workload(model, batches, partial(torch.optim.AdamW, lr=3e-4), clips=True)


def language_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def pretrained(name: str, size: int, length: int, count: int = BATCHES) -> Workload:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # Without dropout, all contenders must reach the same loss.
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = AutoModelForCausalLM.from_pretrained(name, **no_dropout).train()
    text = AutoTokenizer.from_pretrained(name)(python_manual()[:200_000], verbose=False)
    windows = sample_batches(torch.tensor(text.input_ids), count, size, length)
    optimizer = partial(torch.optim.AdamW, lr=1e-5)
    batches = [window[:1] for window in windows]
    return Workload(model, batches, optimizer, loss=language_loss, clips=True)


def from_config(kind: str, head: str, size: int, length: int, **config: Any) -> Workload:
    """A model of `transformers` with fresh weights, on random tokens. It needs no network."""
    import transformers

    settings = transformers.AutoConfig.for_model(kind, **config)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(settings).train()
    batches = [(tokens,) for tokens in torch.randint(settings.vocab_size, (BATCHES, size, length))]
    optimizer = partial(torch.optim.AdamW, lr=1e-5)
    return Workload(model, batches, optimizer, loss=language_loss, clips=True)


def gpt2(dropout: float = 0.0, layers: int = 12, length: int = 1024) -> Workload:
    shares = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    return from_config("gpt2", "CausalLM", 8, length, n_layer=layers, **shares)


def llama(size: int = 4, length: int = 128, layers: int = 4) -> Workload:
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "vocab_size": 8000}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    return from_config(
        "llama", "CausalLM", size, length, num_hidden_layers=layers, **sizes, **heads
    )


def wide_llama(layers: int = 8) -> Workload:
    """Its weights, their gradients and the optimizer's state are nearly all of its peak."""
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "vocab_size": 8000}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 4}
    return from_config("llama", "CausalLM", 2, 128, num_hidden_layers=layers, **sizes, **heads)


def large_llama(layers: int = 16) -> Workload:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32000}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return from_config("llama", "CausalLM", 4, 2048, num_hidden_layers=layers, **sizes, **heads)


def padded_loss(model: nn.Module, tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=tokens, attention_mask=mask, labels=labels, use_cache=False).loss


def padded_tokens(vocabulary: int, median: int, least: int, most: int) -> tuple[Tensor, Tensor]:
    """8 sequences of log-normal length, padded on the right to the longest, and their mask."""
    lengths = torch.empty(8, 1).log_normal_(math.log(median), 0.6).clamp(least, most).long()
    mask = torch.arange(int(lengths.max())) < lengths
    return torch.randint(vocabulary, mask.shape), mask


def chat_batch(tokens: Tensor, mask: Tensor) -> Batch:
    """The first 40% of each sequence is its prompt, and has no label."""
    is_answer = torch.arange(mask.shape[1]) >= 0.4 * mask.sum(1, keepdim=True)
    return tokens, mask.long(), tokens.where(mask & is_answer, -100)


def masked_batch(tokens: Tensor, mask: Tensor) -> Batch:
    """15% of the real tokens are hidden and have a label."""
    is_hidden = mask & (torch.rand(mask.shape) < 0.15)
    inputs = tokens.masked_fill(is_hidden, MASK_TOKEN).where(mask, PAD_TOKEN)
    return inputs, mask.long(), tokens.where(is_hidden, -100)


def on_padded_batches(
    dense: Workload, label: Callable[[Tensor, Tensor], Batch], lengths: tuple[int, int, int]
) -> Workload:
    """Each batch has another length, so a timing goes through all of them."""
    torch.manual_seed(0)  # models of one vocabulary get the same batches
    drawn = [padded_tokens(dense.model.config.vocab_size, *lengths) for _ in range(BATCHES)]
    batches = [label(tokens, mask) for tokens, mask in drawn]
    return dataclasses.replace(dense, batches=batches, loss=padded_loss, burst=BATCHES)


def qwen_chat() -> Workload:
    sizes = {"intermediate_size": 1024, "num_key_value_heads": 2, "tie_word_embeddings": True}
    dense = from_config("qwen2", "CausalLM", 1, 1, **SMALL_SIZES, **sizes)
    return on_padded_batches(dense, chat_batch, SHORT)


def with_lora(make: Callable[..., Workload], base: torch.dtype, **sizes: int) -> Workload:
    """The adapters are in fp32, whichever dtype the frozen weights have."""
    from peft import LoraConfig, get_peft_model

    full = make(**sizes)
    full.model.to(base)
    adapters = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    return dataclasses.replace(full, model=get_peft_model(full.model, adapters).train())


def roberta_masked() -> Workload:
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    sizes = {"intermediate_size": 1536, "pad_token_id": PAD_TOKEN}
    dense = from_config("roberta", "MaskedLM", 1, 1, **SMALL_SIZES, **sizes, **no_dropout)
    return on_padded_batches(dense, masked_batch, SHORT)


def padded_qwen(layers: int = 24) -> Workload:
    """The architecture of Qwen2.5-0.5B, on batches of which each has another length."""
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "vocab_size": 151936}
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
    dense = from_config("qwen2", "CausalLM", 1, 1, num_hidden_layers=layers, **sizes, **heads)
    return on_padded_batches(dense, chat_batch, LONG)


def padded_llama(layers: int = 12) -> Workload:
    """Small enough for the four contenders of padding_free.py to share a GPU."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 32000}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    dense = from_config("llama", "CausalLM", 1, 1, num_hidden_layers=layers, **sizes, **heads)
    return on_padded_batches(dense, chat_batch, LONG)


def narrow_qwen(layers: int = 24) -> Workload:
    """So narrow that start-up is all that it takes. Its six batches have three lengths."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    dense = from_config("qwen2", "CausalLM", 1, 1, num_hidden_layers=layers, **sizes, **heads)
    batches: list[Batch] = [(torch.randint(512, (4, length)),) for length in (16, 24, 32) * 2]
    return dataclasses.replace(dense, batches=batches, burst=len(batches))


def bert(size: int, length: int, dropout: float = 0.0, layers: int = 12, **sizes: int) -> Workload:
    shares = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return from_config(
        "bert", "MaskedLM", size, length, num_hidden_layers=layers, **shares, **sizes
    )


def small_bert() -> Workload:
    widths = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 8000}
    return bert(8, 128, layers=4, num_attention_heads=4, **widths)


def resnet() -> Workload:
    optimizer = partial(torch.optim.SGD, lr=1e-4, momentum=0.9, weight_decay=1e-4)
    return Workload(resnet18(10), labelled(8, 3, 112, 112), optimizer, channels_last=True)


def large_resnet(layers: int = 6) -> Workload:
    optimizer = partial(torch.optim.SGD, lr=1e-4, momentum=0.9, weight_decay=1e-4)
    return Workload(
        resnet50(1000, layers), labelled(64, 3, 224, 224), optimizer, channels_last=True
    )


def conv_net(size: int = 64, widths: tuple[int, ...] = (32, 64, 128)) -> Workload:
    optimizer, batches = partial(torch.optim.RMSprop, lr=1e-5), labelled(size, 3, 32, 32)
    model = plain_conv_net(10, widths)
    return Workload(model, batches, optimizer, fastest="foreach", channels_last=True)


def vit() -> Workload:
    model = ViT(side=32, patch=4, width=192, layers=6, classes=10)
    optimizer = partial(torch.optim.NAdam, lr=1e-5)
    return Workload(model, labelled(16, 3, 32, 32), optimizer, fastest="foreach", has_ema=True)


def mlp() -> Workload:
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    return Workload(model, labelled(32, 64), partial(torch.optim.Adam, lr=1e-5), burst=50)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "gpt": gpt,
    "distilgpt2": partial(pretrained, "distilbert/distilgpt2", 2, 128),
    "resnet18": resnet,
    "vit": vit,
    "mlp": mlp,
    "llama": llama,
    "bert": small_bert,
    "convnet": conv_net,
    "convnet-wide": partial(conv_net, 32, (64, 128, 256, 256)),
    "qwen-chat": qwen_chat,
    "qwen-lora": partial(with_lora, qwen_chat, torch.float32),
    "roberta-masked": roberta_masked,
    "gpt2": gpt2,
    "resnet50": large_resnet,
    "bert-base": partial(bert, 32, 512),
    "llama-1b": large_llama,
    "llama-1b-lora": partial(with_lora, large_llama, torch.bfloat16),
    "qwen-padded": padded_qwen,
    "qwen-lora-padded": partial(with_lora, padded_qwen, torch.bfloat16),
    "llama-padded": padded_llama,
    NARROW_QWEN: narrow_qwen,
}
# Those of memory.py.
LARGE: dict[str, Callable[[], Workload]] = {
    "distilgpt2-8x512": partial(pretrained, "distilbert/distilgpt2", 8, 512),
    "deep-gpt": deep_gpt,
    "llama-wide": wide_llama,
}
TOO_LARGE_FOR_A_CPU = (
    *("gpt2", "resnet50", "bert-base", "llama-1b", "llama-1b-lora"),
    *("qwen-padded", "qwen-lora-padded", "llama-padded"),
)
# The padded workloads that suit a CPU.
PADDED = ("qwen-chat", "qwen-lora", "roberta-masked")


def is_padded(name: str) -> bool:
    return name in PADDED or name.endswith("-padded")


def build(name: str, device: torch.device, layers: int = 6) -> Workload:
    torch.manual_seed(0)
    make: Any = (WORKLOADS | LARGE)[name]
    workload = make(layers) if name in ("gpt", NARROW_QWEN) else make()
    workload.model.to(device)
    workload.batches = [tuple(x.to(device) for x in batch) for batch in workload.batches]
    return workload
