"""Small runs of the Hugging Face Trainer."""

import torch
import torch.nn.functional as F
import transformers
from support import FP32, whole

from amppass.integrations.transformers import attach

EAGER = {"dtype": FP32, "backend": "eager"}
IDS = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def language_model(dropout=0.1):
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **IDS, **sizes, num_hidden_layers=1, attention_dropout=dropout
    )
    return transformers.LlamaForCausalLM(config)


class Bigrams(torch.nn.Module):
    """Quick to trace, for the tests that are not about the model."""

    def __init__(self, width=8):
        super().__init__()
        transformers.set_seed(0)
        self.embedding, self.lm_head = torch.nn.Embedding(40, width), torch.nn.Linear(width, 40)

    def forward(self, input_ids, labels, attention_mask=None):
        logits = self.lm_head(F.dropout(self.embedding(input_ids[:, :-1]), 0.1, self.training))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())}


def texts(count=15):
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(5, 20, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(3, 40, (n,), generator=generator)} for n in lengths]


def pad(rows, length=20):
    ids = torch.stack(
        [F.pad(row["input_ids"], (0, length - len(row["input_ids"]))) for row in rows]
    )
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def pad_to_longest(rows):
    return pad(rows, max(len(row["input_ids"]) for row in rows))


def varying():
    """Each batch has another length, and the last has fewer rows."""
    return {"train_dataset": texts(14), "data_collator": pad_to_longest}


def arguments(folder, kind=transformers.TrainingArguments, **settings):
    defaults = {
        "per_device_train_batch_size": 3,
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-5,  # or a gradient that is all rounding decides an update
        "max_grad_norm": 0.5,
        "warmup_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }
    return kind(output_dir=str(folder), **defaults | settings)


def trainer_for(folder, model=None, kind=transformers.Trainer, extras=None, **settings):
    parts = {"train_dataset": texts(), "eval_dataset": texts(4), "data_collator": pad}
    model = Bigrams() if model is None else model
    return kind(model=model, args=arguments(folder, **settings), **parts | (extras or {}))


def with_scaler(trainer, scale):
    """As `fp16=True` sets a trainer up on a GPU."""
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=3)
    return trainer


def outcome(trainer):
    """The weights, and the logs without their timings."""
    timed = ("runtime", "per_second", "step_time")
    logs = [
        {key: value for key, value in entry.items() if not key.endswith(timed)}
        for entry in trainer.state.log_history
    ]
    return whole(trainer.model.state_dict()), logs


def _without_strays(ours, stock, tolerance):
    """A gradient's last bit can decide between two 8-bit codes, which lie a few percent apart."""
    is_stray = ~torch.isclose(ours, stock, rtol=tolerance, atol=tolerance)
    assert is_stray.sum() <= ours.numel() // 1000
    torch.testing.assert_close(ours, stock, rtol=0, atol=10 * tolerance)
    return ours.where(~is_stray, stock)


def assert_follows_stock(make, tolerance=2e-5, **options):
    """Train what `make` returns as it is, and then with amppass. Returns the step."""
    stock = make()
    stock.train()
    ours = make()
    step = attach(ours, **EAGER | options)
    ours.train()
    got, expected = outcome(ours), outcome(stock)
    if "8bit" in ours.args.optim:
        got[0].update({k: _without_strays(x, expected[0][k], tolerance) for k, x in got[0].items()})
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    return step
