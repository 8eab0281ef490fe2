"""Small runs of the trainers for post-training, each with its own defaults."""

import importlib

import pytest
import torch
import transformers
from hf_runs import IDS, arguments

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
peft, tokenizers = pytest.importorskip("peft"), pytest.importorskip("tokenizers")
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(40)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="w0",
        bos_token="w1",
        eos_token="w2",
        model_input_names=["input_ids", "attention_mask"],
    )


def rows(*columns, count=12, **given):
    """Texts of several lengths."""
    generator = torch.Generator().manual_seed(2)

    def text():
        length = int(torch.randint(3, 9, (), generator=generator))
        return "".join(f" w{i}" for i in torch.randint(3, 40, (length,), generator=generator))

    return datasets.Dataset.from_dict({c: [text() for _ in range(count)] for c in columns} | given)


def saved(folder, kind=transformers.LlamaForCausalLM, bias=False, **loading):
    """TRL loads a reference model from where the model has come from."""
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        **IDS, **SIZES, num_hidden_layers=1, num_labels=1, attention_bias=bias
    )
    kind(config).save_pretrained(folder / "base")
    return kind.from_pretrained(folder / "base", **loading)


def in_4_bits(folder, dtype):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    return saved(
        folder, bias=True, quantization_config=config, device_map="cpu", dtype=torch.float32
    )


def _build(name, folder, model, data, settings, lora="CAUSAL_LM", **extras):
    model = saved(folder) if model is None else model
    kind, config = (getattr(trl, name + end) for end in ("Trainer", "Config"))
    settings = {"per_device_train_batch_size": 4, "learning_rate": 1e-3} | settings
    adapter = peft.LoraConfig(r=2, task_type=lora, init_lora_weights=False) if lora else None
    return kind(
        model=model,
        args=arguments(folder, config, **settings),
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        processing_class=tokenizer(),
        peft_config=adapter,
        **extras,
    )


def sft(folder, model=None, **settings):
    return _build("SFT", folder, model, rows("prompt", "completion"), settings)


def dpo(folder, model=None, **settings):
    return _build("DPO", folder, model, rows("prompt", "chosen", "rejected"), settings)


def dpo_with_a_reference(folder, **settings):
    data = rows("prompt", "chosen", "rejected")
    return _build("DPO", folder, None, data, settings, lora=None)


def kto(folder, **settings):
    data = rows("prompt", "completion", label=[i % 3 != 0 for i in range(12)])
    return _build("KTO", folder, None, data, settings)


def reward(folder, **settings):
    model = saved(folder, transformers.LlamaForSequenceClassification)
    return _build("Reward", folder, model, rows("chosen", "rejected"), settings, lora=None)


def _online(name, folder, settings):
    calls = []

    def low_words(completions, **_):
        calls.append(completions)
        return [float(text.count("w1")) + len(text) / 50 for text in completions]

    settings = {"num_generations": 2, "max_completion_length": 12, **settings}
    trainer = _build(name, folder, None, rows("prompt", count=6), settings, reward_funcs=low_words)
    trainer.reward_calls = calls
    return trainer


def grpo(folder, **settings):
    return _online("GRPO", folder, settings)


def rloo(folder, **settings):
    return _online("RLOO", folder, settings)


def qlora(folder, **settings):
    dtype = torch.bfloat16 if settings.get("bf16") else torch.float32
    trainer = sft(folder, in_4_bits(folder, dtype), **settings)
    # TRL may store the adapters in bf16. Without masters, its run is then no oracle for fp32.
    for adapter in (each for each in trainer.model.parameters() if each.requires_grad):
        adapter.data = adapter.data if settings.get("bf16") else adapter.data.float()
    # With AVX-512 BF16, an evaluation repacks the weights, and plain training then fails too.
    for layer in trainer.model.modules():
        vars(layer).update(support_avx512bf16_for_cpu=False)
    return trainer


def bitsandbytes_adam(folder, **settings):
    pytest.importorskip("bitsandbytes")
    data, settings = rows("prompt", "completion"), {"optim": "adamw_8bit", **settings}
    return _build("SFT", folder, None, data, settings, lora=None)


def torchao_adam(folder, **settings):
    pytest.importorskip("torchao")
    data, settings = rows("prompt", "completion"), {"optim": "adamw_torch_8bit", **settings}
    return _build("SFT", folder, None, data, settings, lora=None)


def sentences(folder, **settings):
    library = pytest.importorskip("sentence_transformers")
    transformers.set_seed(0)
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**IDS, **SIZES, **no_dropout, num_hidden_layers=1)
    transformers.BertModel(config).save_pretrained(folder / "base")
    tokenizer().save_pretrained(folder / "base")
    is_old = library.__version__ < "5.4"
    losses = importlib.import_module(
        library.__name__ + ".sentence_transformer" * (not is_old) + ".losses"
    )
    model = library.SentenceTransformer(str(folder / "base"), device="cpu")
    return library.SentenceTransformerTrainer(
        model,
        arguments(folder, library.SentenceTransformerTrainingArguments, **settings),
        rows("anchor", "positive"),
        rows("anchor", "positive", count=4),
        losses.MultipleNegativesRankingLoss(model),
    )


def seq2seq(folder, **settings):
    transformers.set_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**IDS, **sizes, decoder_start_token_id=0, dropout_rate=0.0)
    model, words = transformers.T5ForConditionalGeneration(config), tokenizer()
    data = [dict(words(row["text"], text_target=row["summary"])) for row in rows("text", "summary")]
    return transformers.Seq2SeqTrainer(
        model=model,
        args=arguments(folder, transformers.Seq2SeqTrainingArguments, **settings),
        data_collator=transformers.DataCollatorForSeq2Seq(words, model),
        train_dataset=data,
        eval_dataset=data[:4],
    )
