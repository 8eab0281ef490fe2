"""Fine-tune a pretrained chat model with LoRA in TRL's SFTTrainer, in bf16.

It learns to answer questions about Python's standard library, from the library's own docstrings.
With --dpo, it learns to prefer a function's own description to that of another function.
"""

import argparse
import importlib
import inspect
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback, set_seed
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from amppass.integrations.transformers import attach

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODULES = (
    "ast base64 bisect calendar codecs difflib fnmatch functools heapq inspect itertools json "
    "locale logging math operator os pickle random re shutil statistics tempfile textwrap time"
).split()
HELD_OUT = 16


def conversations() -> Dataset:
    """A question for each function, and the first paragraph of its docstring as the answer."""
    rows = []
    for module in MODULES:
        for name, function in inspect.getmembers(
            importlib.import_module(module), inspect.isroutine
        ):
            answer = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
            if not name.startswith("_") and answer.endswith(".") and 30 < len(answer) < 300:
                question = f"What does `{module}.{name}` do in Python?"
                rows.append(
                    {
                        "prompt": [{"role": "user", "content": question}],
                        "completion": [{"role": "assistant", "content": answer}],
                    }
                )
    return Dataset.from_list(rows).shuffle(seed=0)


def preferences(rows: Dataset) -> Dataset:
    answers = list(rows["completion"])
    pairs = rows.rename_column("completion", "chosen")
    return pairs.add_column("rejected", answers[1:] + answers[:1])


def in_4_bits(dtype: torch.dtype) -> Any:
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, quantization_config=config, dtype=dtype, device_map=device
    )
    # On some CPUs, the first answer would repack the weights into a form that cannot train.
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            vars(layer).update(support_avx512bf16_for_cpu=False)
    return model


def answer(trainer: Any, prompt: list[dict[str, str]]) -> str:
    model, tokenizer = trainer.model.eval(), trainer.processing_class
    given = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    made = model.generate(**given.to(model.device), max_new_tokens=40, do_sample=False)
    return tokenizer.decode(made[0, given["input_ids"].shape[1] :], skip_special_tokens=True)


class Moment(NamedTuple):
    seconds: float
    tokens: int
    traces: int


class Meter(TrainerCallback):
    """Notes how far the run has come at its start, and after each step."""

    def __init__(self, traces: Callable[[], int]) -> None:
        self._traces, self._moments = traces, list[Moment]()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        now = Moment(time.perf_counter(), int(state.num_input_tokens_seen), self._traces())
        self._moments.append(now)

    on_train_begin = on_step_end

    def report(self) -> None:
        start, *steps = self._moments
        last = steps[-1]
        place, steady = next(each for each in enumerate(steps, 1) if each[1].traces == last.traces)
        print(f"steady after step {place} and {steady.seconds - start.seconds:.0f} s", end="")
        print(f", in {last.traces} traces" if last.traces else "")
        if steady is not last:
            rate = (last.tokens - steady.tokens) / (last.seconds - steady.seconds)
            print(f"from then on: {rate:.0f} tokens per second, without the padding")


def peak_of_memory() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.max_memory_allocated() / 1e9:.2f} GB on the GPU"
    unit = 1 if sys.platform == "darwin" else 1024
    return (
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.2f} GB in the process"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="default: %(default)s")
    parser.add_argument("--stock", action="store_true", help="leave amppass out")
    parser.add_argument("--fp32", action="store_true", help="leave mixed precision out as well")
    parser.add_argument("--qlora", action="store_true", help="keep the base model in 4 bits")
    parser.add_argument("--dpo", action="store_true", help="train on preferences, in DPOTrainer")
    args = parser.parse_args()
    set_seed(0)
    data = preferences(conversations()) if args.dpo else conversations()
    rows = data.train_test_split(HELD_OUT, shuffle=False)
    config_class, trainer_class = (DPOConfig, DPOTrainer) if args.dpo else (SFTConfig, SFTTrainer)
    # The 4-bit layers have kernels of their own, which are very slow in bf16 on most CPUs.
    dtype = torch.bfloat16 if torch.cuda.is_available() and not args.fp32 else torch.float32

    with tempfile.TemporaryDirectory() as folder:
        settings = config_class(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=4,
            learning_rate=1e-3,
            logging_steps=10,
            save_strategy="no",
            include_num_input_tokens_seen="non_padding",
            bf16=not args.fp32,
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = trainer_class(
            in_4_bits(dtype) if args.qlora else MODEL,
            args=settings,
            train_dataset=rows["train"],
            eval_dataset=rows["test"],
            peft_config=LoraConfig(r=8, task_type="CAUSAL_LM"),
        )
        step = None if args.stock or args.fp32 else attach(trainer)  # the one line
        meter = Meter(lambda: step.trace_count if step else 0)
        trainer.add_callback(meter)

        prompt = rows["test"][0]["prompt"]
        before = answer(trainer, prompt)
        loss = trainer.train().training_loss
        peak = peak_of_memory()
        held_out = trainer.evaluate()["eval_loss"]
        after = answer(trainer, prompt)

    print(f"\n{prompt[0]['content']}\nbefore: {before}\nafter: {after}\n")
    print(f"loss: {loss:.4f} on average in training, and {held_out:.4f} on held-out questions")
    meter.report()
    print(f"peak of memory: {peak}")


if __name__ == "__main__":
    main()
