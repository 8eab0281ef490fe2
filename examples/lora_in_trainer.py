"""Fine-tune distilgpt2 with LoRA in the Hugging Face Trainer, in bf16, on Python's own manual."""

import tempfile

import torch
from gpt import python_manual
from peft import LoraConfig, get_peft_model
from training import parse_steps
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from amppass.integrations.transformers import attach

MODEL = "distilbert/distilgpt2"


def main() -> None:
    steps = parse_steps(__doc__, default=40)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = [text for text in python_manual()[:200_000].split("\n\n") if len(text) > 100]
    rows = [tokenizer(text, truncation=True, max_length=96) for text in paragraphs]
    lora = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), lora)

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=4,
            learning_rate=2e-3,
            logging_steps=10,
            save_strategy="no",
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = Trainer(
            model,
            arguments,
            data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=rows[16:],
            eval_dataset=rows[:16],
        )
        step = attach(trainer)  # the one line

        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
    print(f"held-out loss: {before:.3f} before, {after:.3f} after, in {step.trace_count} traces")


if __name__ == "__main__":
    main()
