"""amppass in the Hugging Face `Trainer`.

The Trainer's loop clips and updates after `training_step` has returned, and has no hook around
both. So our `training_step` does that work too, in one graph, and the loop's own attempt at it is
switched off until its next callback. Accumulation, the scheduler and logging stay with the loop.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer import SCALER_NAME

import amppass
from amppass.capture import note_window
from amppass.capture.rules.accelerate import DTYPES, SKIP_FLAG, unsupported_setting
from amppass.integrations._common import messages_above_progress_bars, reject_options, replaced
from amppass.ir.default_dtype import suited_dtype
from amppass.runtime.host_copy import HostCopy
from amppass.runtime.migrations import without_shards
from amppass.runtime.step import Step, state_of_all_ranks

__all__ = ["attach"]

STATE_NAME = "amppass.pt"
# These keep their state in kernels of their own, or update during the backward pass.
_FOREIGN_OPTIMIZERS = re.compile(r"bit|bnb|paged|lomo|layerwise|apex|xla|npu|ademamix")
# On a GPU, TRL's loss launches Triton kernels. Told not to, it uses torch's ops, which we compile.
_TRITON_SWITCHES = ("trl.trainer.utils", "trl.kernels.chunked_logprob")


@contextlib.contextmanager
def _all_tokens_in_each_tile(inputs: Any) -> Iterator[None]:
    """TRL computes its logits in tiles of tokens and words, and writes each into a buffer.

    That hides which tokens count. So a tile gets all tokens, and fewer words to keep its size.
    """
    utils, kernels = cast(Any, map(sys.modules.get, _TRITON_SWITCHES))
    with contextlib.ExitStack() as scope:
        has_tiles = hasattr(kernels, "TOKEN_CHUNK_SIZE") and hasattr(
            utils, "_CHUNKED_LOGPROB_CHUNK_SIZE"
        )
        if has_tiles and "input_ids" in inputs:
            tiles = (inputs["input_ids"].numel() - 1) // kernels.TOKEN_CHUNK_SIZE
            factor = 2 ** tiles.bit_length()  # each new one is a new trace
            words = max(utils._CHUNKED_LOGPROB_CHUNK_SIZE // factor, 1)
            scope.enter_context(
                replaced(kernels, TOKEN_CHUNK_SIZE=kernels.TOKEN_CHUNK_SIZE * factor)
            )
            scope.enter_context(replaced(utils, _CHUNKED_LOGPROB_CHUNK_SIZE=words))
        yield


def attach(trainer: Trainer, **options: Any) -> Step[..., Any]:
    """Have `trainer` train through amppass, and return the step.

    The options are those of `amppass.compile`. The trainer's `bf16` or `fp16` gives the dtype.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach takes a transformers.Trainer, not a {type(trainer).__name__}")
    if isinstance(getattr(trainer.training_step, "__self__", None), _Attachment):
        raise ValueError("amppass is attached to this trainer already")
    reject_options(options, "gradient_accumulation_steps")
    if setting := _unsupported_setting(trainer):
        raise amppass.AmpError(f"amppass cannot train with {setting}. Switch it off.")
    options["dtype"] = _dtype(trainer, options.get("dtype"))
    batch = _Batch(trainer)
    step = amppass.compile(batch.training_step, **options)
    _Attachment(batch, step).install()
    return step


def _unsupported_setting(trainer: Any) -> str | None:
    args = trainer.args
    optimizer = getattr(args.optim, "value", args.optim)
    is_foreign = trainer.optimizer is None and _FOREIGN_OPTIMIZERS.search(optimizer)
    found = {
        "deepspeed": args.deepspeed,
        "FSDP on XLA": trainer.is_fsdp_xla_enabled,
        "use_liger_kernel": args.use_liger_kernel,
        "activation_offloading": getattr(args, "activation_offloading", False),
        "debug='underflow_overflow'": "underflow_overflow" in args.debug,
        f"optim={optimizer!r}": is_foreign,
        "DataParallel, which the Trainer uses on several GPUs without torchrun": args.n_gpu > 1,
        "quantization_config": getattr(trainer.model, "is_quantized", False),
    }
    setting = next((name for name, is_on in found.items() if is_on), None)
    return setting or unsupported_setting(trainer.accelerator)


def _dtype(trainer: Any, given: torch.dtype | None) -> torch.dtype | None:
    setting = trainer.accelerator.mixed_precision
    if not (usual := DTYPES[setting]) or given == usual:
        return given
    suited = suited_dtype(usual, trainer.accelerator.device)
    if given not in (None, suited):
        raise ValueError(
            f"dtype={given} contradicts the trainer's {setting}=True. Leave dtype out, or set "
            f"{setting}=False."
        )
    return suited


class _Batch:
    """What capture follows. It reaches `model` first, so saved names are the same under DDP."""

    def __init__(self, trainer: Any) -> None:
        self.model, self.trainer = trainer.model, trainer
        self.train_without_update = trainer.training_step
        # The trainer's count with this batch, if a callback is to see it before the loop has it.
        self.tokens_seen: int | None = None

    def training_step(self, inputs: Any, num_items_in_batch: Any = None) -> tuple[Any, Any]:
        """Returns the loss, and the norm of the gradients if it has updated."""
        note_window()
        trainer = self.trainer
        wrapped, handler = trainer.model_wrapped, trainer.callback_handler
        loss = self.train_without_update(wrapped, inputs, num_items_in_batch)
        if not trainer.accelerator.sync_gradients:
            return loss, None
        if self.tokens_seen is not None:
            trainer.state.num_input_tokens_seen = self.tokens_seen
        norm = trainer._clip_grad_norm(wrapped) if trainer.args.max_grad_norm > 0 else None
        norm = trainer._get_grad_norm(wrapped, grad_norm=norm)
        if _listens(handler, "on_pre_optimizer_step"):
            given = trainer.args, trainer.state, trainer.control
            if (control := handler.on_pre_optimizer_step(*given)) is not trainer.control:
                trainer.control = control
        trainer.optimizer.step()
        if not _listens(handler, "on_optimizer_step"):  # so the gradients are never stored
            self.model.zero_grad()
        return loss, norm


def _listens(handler: Any, event: str) -> bool:
    methods = [getattr(callback, event) for callback in handler.callbacks]
    return any(getattr(m, "__func__", m) is not getattr(TrainerCallback, event) for m in methods)


class _Attachment:
    """The methods that stand in for the trainer's."""

    def __init__(self, batch: _Batch, step: Step[..., Any]) -> None:
        self._batch, self._trainer, self._step = batch, batch.trainer, step
        self._save_scaler = batch.trainer._save_scaler
        self._rest_of_update = contextlib.ExitStack()
        # What the step's state was when a model first trained.
        self._first_state: dict[str, Any] | None = None

    def install(self) -> None:
        self._trainer.training_step = self.training_step
        self._trainer._save_scaler, self._trainer._load_scaler = self.save, self.load

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        self._rest_of_update.close()  # the loop may have been interrupted
        self._follow_model()
        if not model.training:  # or the call after an evaluation would need a trace of its own
            model.train()
        self._batch.tokens_seen = self._count_ahead(inputs)
        with contextlib.ExitStack() as scope:
            scope.enter_context(messages_above_progress_bars())
            # This list grows with each epoch, which would retrace, and only its last item counts.
            state = self._trainer.accelerator.gradient_state
            active = state._dataloader_references_ref[-1:]
            scope.enter_context(replaced(state, _dataloader_references_ref=active))
            for module in filter(None, map(sys.modules.get, _TRITON_SWITCHES)):
                scope.enter_context(replaced(module, _use_triton=_never))
            scope.enter_context(_all_tokens_in_each_tile(inputs))
            loss, norm = self._step(inputs, num_items_in_batch)
        if self._trainer.accelerator.sync_gradients:
            self._pass_over_update(norm)
        return loss

    def _count_ahead(self, inputs: Any) -> int | None:
        trainer = self._trainer
        counts = trainer.args.include_num_input_tokens_seen != "no"
        updates = counts and trainer.accelerator.sync_gradients
        if not (updates and _listens(trainer.callback_handler, "on_pre_optimizer_step")):
            return None
        with replaced(trainer.state, num_input_tokens_seen=trainer.state.num_input_tokens_seen):
            trainer._track_num_input_tokens(inputs)
            return trainer.state.num_input_tokens_seen

    def _follow_model(self) -> None:
        """`model_init` makes a new one for each run, which inherits nothing from the last."""
        if self._first_state is None:
            self._first_state = self._step.state_dict()
        elif self._batch.model is not self._trainer.model:
            self._step.load_state_dict(self._first_state)
        self._batch.model = self._trainer.model

    def _pass_over_update(self, norm: Any) -> None:
        trainer, undo = self._trainer, self._rest_of_update
        handler = trainer.callback_handler
        # The loop waits for the loss and then asks for this, so a copy sent now saves a wait.
        skipped = getattr(trainer.optimizer, SKIP_FLAG, None)
        sent = HostCopy(skipped) if isinstance(skipped, torch.Tensor) else None

        def known_norm(*_: Any, **__: Any) -> Any:
            return norm

        def resume(*args: Any, **kwargs: Any) -> Any:
            undo.close()
            if sent is not None:
                setattr(trainer.optimizer, SKIP_FLAG, bool(sent[0]))
            return handler.on_optimizer_step(*args, **kwargs)

        def ignore(*_: Any, **__: Any) -> Any:
            return trainer.control

        undo.enter_context(replaced(trainer, _clip_grad_norm=known_norm, _get_grad_norm=known_norm))
        undo.enter_context(replaced(trainer.optimizer, step=ignore))
        if self._batch.tokens_seen is not None:
            undo.enter_context(replaced(trainer, _track_num_input_tokens=ignore))
        undo.enter_context(
            replaced(handler, on_pre_optimizer_step=ignore, on_optimizer_step=resume)
        )

    def save(self, folder: str) -> None:
        """A stock trainer without a scaler fails on a `scaler.pt`, so ours is another file."""
        state, scaler = state_of_all_ranks(self._step), self._trainer.accelerator.scaler
        if scaler and state["scaling"] == "dynamic":
            scaler.load_state_dict(state)
        self._save_scaler(folder)
        if self._trainer.args.should_save:
            torch.save(state, Path(folder, STATE_NAME))

    def load(self, folder: str) -> None:
        self._follow_model()
        args, place = self._trainer.args, Path(folder)
        # Earlier releases wrote a file for each rank, if the masters were sharded.
        own = place / f"amppass_{args.process_index}_of_{args.world_size}.pt"
        files = place / STATE_NAME, own, *place.glob("amppass_0_of_*.pt"), place / SCALER_NAME
        if found := next(filter(Path.is_file, files), None):
            saved = torch.load(found, map_location="cpu", weights_only=True)
            self._step.load_state_dict(saved if found == own else without_shards(saved))


def _never(device: torch.device) -> bool:
    return False
