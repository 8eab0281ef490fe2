"""Times each library's own mixed precision, with and without torch.compile, beside amppass.

Every contender runs the library's whole loop in a process of its own. They take turns, a few steps
at a time, so noise hits all alike.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
import workloads

import amppass
from amppass._torch import cpu_is_native

STOCK, COMPILED, OURS = CONTENDERS = ("own mixed precision", "with torch.compile", "amppass")
WARM_UP, BURST = 4, 3
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Stock bf16 is too slow to be a fair peer on a CPU without instructions for it.
IN_BF16 = DEVICE.type == "cuda" or cpu_is_native(torch.bfloat16)
DTYPE = torch.bfloat16 if IN_BF16 else torch.float32
AfterStep = Callable[[], None]
# Trains without end, and calls its argument after each step.
Loop = Callable[[AfterStep], None]


def batches_of(workload: workloads.Workload) -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(workload.batches * 1000, batch_size=None)  # type: ignore[arg-type]


def run_trainer(
    model: torch.nn.Module,
    rows: list[dict[str, torch.Tensor]],
    after_step: AfterStep,
    options: dict[str, Any] | None,
    collate: Callable[..., Any] | None = None,
    **arguments: Any,
) -> None:
    """`options` are those of amppass, if it is to train. `arguments` are the `Trainer`'s."""
    import transformers

    from amppass.integrations.transformers import attach

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            after_step()

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder, bf16=IN_BF16, use_cpu=DEVICE.type == "cpu", disable_tqdm=True, **arguments
        )
        trainer = transformers.Trainer(
            model, settings, collate, train_dataset=rows * 1000, callbacks=[Clock()]
        )
        if options is not None:
            attach(trainer, dtype=DTYPE, **options)
        trainer.train()


def in_trainer(
    workload: workloads.Workload, contender: str, after_step: AfterStep, **options: Any
) -> None:
    run_trainer(
        workload.model,
        [{"input_ids": row, "labels": row} for (ids,) in workload.batches for row in ids],
        after_step,
        options if contender == OURS else None,
        per_device_train_batch_size=len(workload.batches[0][0]),
        torch_compile=contender == COMPILED,
    )


def in_lightning(
    workload: workloads.Workload, contender: str, after_step: AfterStep, **options: Any
) -> None:
    import lightning

    from amppass.integrations.lightning import AmppassPrecision

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = workload.model
            if contender == COMPILED:
                self.model.compile()

        def training_step(self, batch: workloads.Batch) -> torch.Tensor:
            loss = workload.loss(self.model, *batch)
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *args: Any) -> None:
            after_step()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            # Lightning's own mixed precision refuses to clip for a fused optimizer.
            return workload.optimizer(self.parameters(), foreach=True)

    ours = {"plugins": AmppassPrecision(dtype=DTYPE, **options)}
    stock = {"precision": "bf16-mixed" if IN_BF16 else "32-true"}
    precision: dict[str, Any] = ours if contender == OURS else stock
    lightning.Trainer(
        **precision,
        devices=1,
        max_epochs=1,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), batches_of(workload))


def in_accelerate(
    workload: workloads.Workload, contender: str, after_step: AfterStep, **options: Any
) -> None:
    from accelerate import Accelerator

    backend = "inductor" if contender == COMPILED else "no"
    accelerator = Accelerator(mixed_precision="bf16" if IN_BF16 else "no", dynamo_backend=backend)
    optimizer = workload.optimizer(workload.model.parameters(), **{workload.fastest: True})
    model, optimizer = accelerator.prepare(workload.model, optimizer)

    def train_step(*batch: torch.Tensor) -> None:
        with accelerator.accumulate(model):
            accelerator.backward(workload.loss(model, *batch))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    step = amppass.compile(train_step, dtype=DTYPE, **options) if contender == OURS else train_step
    for batch in itertools.cycle(workload.batches):
        step(*(x.to(accelerator.device) for x in batch))
        after_step()


LIBRARIES = {"Trainer": in_trainer, "Lightning": in_lightning, "Accelerate": in_accelerate}


def in_library(library: str, workload: str, contender: str, after_step: AfterStep) -> None:
    LIBRARIES[library](workloads.build(workload, torch.device("cpu")), contender, after_step)


def contend(loop: Loop, warm_up: int, burst: int, referee: Connection) -> None:
    """Report the time of each burst of steps, and wait for the next turn."""
    steps, start = 0, 0.0

    def after_step() -> None:
        nonlocal steps, start
        steps += 1
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        # The first step of a turn takes its memory back, and is not timed.
        place = (steps - warm_up) % (burst + 1)
        if steps >= warm_up and place == 0:
            referee.send((time.perf_counter() - start) / burst)
            referee.recv()
        elif place == 1:
            start = time.perf_counter()

    loop(after_step)


def measure(
    loops: dict[str, Loop], rounds: int, warm_up: int = WARM_UP, burst: int = BURST
) -> dict[str, float]:
    """The median milliseconds of a step, by contender."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    with contextlib.ExitStack() as stack:
        for contender, loop in loops.items():
            pipes[contender], theirs = context.Pipe()
            process = context.Process(target=contend, args=(loop, warm_up, burst, theirs))
            process.start()
            stack.callback(process.kill)
            theirs.close()
            pipes[contender].recv()
        times: dict[str, list[float]] = {contender: [] for contender in loops}
        for index in range(rounds):
            for contender in list(loops)[:: -1 if index % 2 else 1]:
                pipes[contender].send(None)
                times[contender].append(1000 * pipes[contender].recv())
    return {contender: statistics.median(each) for contender, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--workload", choices=("llama", "bert", "gpt2"), default="llama")
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    for library in arguments.libraries:
        loop = partial(in_library, library, arguments.workload)
        times = measure({each: partial(loop, each) for each in CONTENDERS}, arguments.rounds)
        shown = ", ".join(f"{contender} {each:.0f} ms" for contender, each in times.items())
        ratio = min(times[STOCK], times[COMPILED]) / times[OURS]
        print(f"{library} in {DTYPE}: {shown}; {ratio:.2f}x the better of the two", flush=True)


if __name__ == "__main__":
    main()
