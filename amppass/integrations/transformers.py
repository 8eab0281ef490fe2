"""amppass in the Hugging Face `Trainer`.

The Trainer's loop clips and updates after `training_step` has returned, and has no hook around
both. So our `training_step` does that work too, in one graph, and the loop's own attempt at it is
switched off until its next callback. Accumulation, the scheduler and logging stay with the loop.

A trainer such as GRPO's generates and scores its batch in `_prepare_inputs`. Its own
`training_step` then runs in plain Python, and the step begins once the batch is ready.
"""

from __future__ import annotations

import contextlib
import inspect
import re
import types
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from transformers import Trainer, TrainerCallback
from transformers.trainer import SCALER_NAME

import amppass
from amppass.capture import note_window
from amppass.capture.base import Owner, module_owner
from amppass.capture.rules.accelerate import DTYPES, SKIP_FLAG, unsupported_setting
from amppass.integrations._common import messages_above_progress_bars, reject_options, replaced
from amppass.integrations._model_patches import InputHooks, loss_in_plain_ops, sorted_by_label
from amppass.integrations._refusals import for_the_user
from amppass.ir import HALF_DTYPES
from amppass.ir.default_dtype import suited_dtype
from amppass.runtime.host_copy import HostCopy
from amppass.runtime.migrations import without_shards
from amppass.runtime.step import Step, expect_optimizer, has_fallen_back, state_of_all_ranks

__all__ = ["attach"]

STATE_NAME = "amppass.pt"
# These update during the backward pass, or run on other devices.
_FOREIGN_OPTIMIZERS = re.compile(r"lomo|layerwise|xla|npu")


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
        self.comes_prepared = _works_on_its_batch(trainer)
        if self.comes_prepared:
            self.train_without_update = types.MethodType(Trainer.training_step, trainer)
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
        norm = _clip(trainer)
        if _listens(handler, "on_pre_optimizer_step"):
            given = trainer.args, trainer.state, trainer.control
            if (control := handler.on_pre_optimizer_step(*given)) is not trainer.control:
                trainer.control = control
        trainer.optimizer.step()
        if not _listens(handler, "on_optimizer_step"):  # so the gradients are never stored
            self.model.zero_grad()
        return loss, norm


def _works_on_its_batch(trainer: Any) -> bool:
    """Whether the step is to begin behind `_prepare_inputs`, in the base class's `training_step`.

    A `training_step` of the user's may change the gradients, so it is traced whole if it can be.
    """
    subclasses = type(trainer).__mro__[: type(trainer).__mro__.index(Trainer)]
    preparing = [kind for kind in subclasses if "_prepare_inputs" in vars(kind)]
    if any(module_owner(kind.__module__) is Owner.PACKAGE for kind in preparing):
        own = filter(None, (vars(kind).get("training_step") for kind in subclasses))
        return all("training_step" in inspect.unwrap(each).__code__.co_names for each in own)
    method = getattr(trainer.training_step, "__func__", None)
    return bool(preparing) and method is Trainer.training_step


def _clip(trainer: Any) -> Any:
    """Returns the norm that the loop logs."""
    model, limit = trainer.model_wrapped, trainer.args.max_grad_norm or 0
    if not hasattr(trainer, "_clip_grad_norm"):  # transformers 4 has these lines in its loop
        return trainer.accelerator.clip_grad_norm_(model.parameters(), limit) if limit > 0 else None
    norm = trainer._clip_grad_norm(model) if limit > 0 else None
    return trainer._get_grad_norm(model, grad_norm=norm)


class _AfterTheUpdate(TorchFunctionMode):
    """For the rest of a `training_step` that expects the update to be yet to come."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.backward, cast(Any, torch.Tensor.grad).__get__):
            raise amppass.AmpError(
                "Your training_step works on the gradients after super().training_step(), which "
                "has made the update by then. Move that into a callback's on_pre_optimizer_step."
            )
        return func(*args, **kwargs or {})


def _listens(handler: Any, event: str) -> bool:
    methods = [getattr(callback, event) for callback in handler.callbacks]
    return any(getattr(m, "__func__", m) is not getattr(TrainerCallback, event) for m in methods)


class _Attachment:
    """The methods that stand in for the trainer's."""

    def __init__(self, batch: _Batch, step: Step[..., Any]) -> None:
        self._batch, self._trainer, self._step = batch, batch.trainer, step
        self._save_scaler, self._load_scaler = (
            batch.trainer._save_scaler,
            batch.trainer._load_scaler,
        )
        self._load_model = batch.trainer._load_from_checkpoint
        self._load_optimizer = batch.trainer._load_optimizer_and_scheduler
        self._own_step, self._hooks = batch.trainer.training_step, InputHooks(batch.model)
        self._rest_of_update = contextlib.ExitStack()
        # What the step's state was when a model first trained.
        self._first_state: dict[str, Any] | None = None

    def install(self) -> None:
        self._trainer.training_step = self.training_step
        self._trainer._save_scaler, self._trainer._load_scaler = self.save, self.load
        self._trainer._load_from_checkpoint = self.load_model
        self._trainer._load_optimizer_and_scheduler = self.load_optimizer

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        self._rest_of_update.close()  # the loop may have been interrupted
        if has_fallen_back(self._step):
            return self._own_step(model, inputs, num_items_in_batch)
        self._follow_model()
        if not model.training:  # or the call after an evaluation would need a trace of its own
            model.train()
        self._batch.tokens_seen = self._count_ahead(inputs)
        with self._hooks.kept_at_one():
            if self._batch.comes_prepared:
                return self._around_own_step(model, inputs, num_items_in_batch)
            return self._train(inputs, num_items_in_batch)

    def _around_own_step(self, *args: Any) -> Any:
        """`super()` looks at classes alone, so the base class gets another method meanwhile."""
        trainer, usual, rest = self._trainer, Trainer.training_step, contextlib.ExitStack()

        def prepare_and_train(caller: Any, model: Any, inputs: Any, *count: Any, **kw: Any) -> Any:
            if caller is not trainer:
                return usual(caller, model, inputs, *count, **kw)
            if callable(getattr(trainer.optimizer, "train", None)):
                trainer.optimizer.train()
            inputs = trainer._prepare_inputs(inputs)
            with replaced(trainer, _prepare_inputs=_as_they_are):
                loss = self._train(inputs, *count, **kw)
            rest.enter_context(_AfterTheUpdate())
            return loss

        with rest, mock.patch.object(Trainer, "training_step", prepare_and_train):
            is_inherited = getattr(self._own_step, "__func__", None) is usual
            return prepare_and_train(trainer, *args) if is_inherited else self._own_step(*args)

    def _train(self, inputs: Any, num_items_in_batch: Any = None) -> Any:
        accelerator = self._trainer.accelerator
        with contextlib.ExitStack() as scope:
            scope.enter_context(messages_above_progress_bars())
            # This list grows with each epoch, which would retrace, and only its last item counts.
            active = accelerator.gradient_state._dataloader_references_ref[-1:]
            scope.enter_context(
                replaced(accelerator.gradient_state, _dataloader_references_ref=active)
            )
            scope.enter_context(loss_in_plain_ops(inputs))
            try:
                loss, norm = self._step(sorted_by_label(self._trainer, inputs), num_items_in_batch)
            except amppass.CaptureError as refusal:
                raise for_the_user(refusal, self._trainer) from None
        if accelerator.sync_gradients:
            self._pass_over_update(norm)
        return loss

    def _count_ahead(self, inputs: Any) -> int | None:
        trainer = self._trainer
        # Transformers 4 has no such method, and counts in front of the step.
        counts = hasattr(trainer, "_track_num_input_tokens")
        counts &= trainer.args.include_num_input_tokens_seen not in ("no", False)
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
        if self._batch.model is not self._trainer.model:
            self._batch.model, self._hooks = self._trainer.model, InputHooks(self._trainer.model)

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
        undo.enter_context(replaced(trainer.accelerator, clip_grad_norm_=known_norm))
        undo.enter_context(replaced(trainer.optimizer, step=ignore))
        if self._batch.tokens_seen is not None:
            undo.enter_context(replaced(trainer, _track_num_input_tokens=ignore))
        undo.enter_context(
            replaced(handler, on_pre_optimizer_step=ignore, on_optimizer_step=resume)
        )

    def save(self, folder: str) -> None:
        """A stock trainer without a scaler fails on a `scaler.pt`, so ours is another file."""
        state, scaler = state_of_all_ranks(self._step), self._trainer.accelerator.scaler
        if scaler and state["scaling"] == "dynamic" and not has_fallen_back(self._step):
            scaler.load_state_dict(state)
        self._save_scaler(folder)
        if self._trainer.args.should_save:
            torch.save(state, Path(folder, STATE_NAME))

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """PEFT widens a 16-bit adapter as it loads it, which would part it from its master."""
        named = self._trainer.model.named_parameters
        narrow = {name: each.dtype for name, each in named() if each.dtype in HALF_DTYPES}
        self._load_model(*args, **kwargs)
        for name, parameter in named():
            if parameter.dtype != narrow.get(name, parameter.dtype):
                parameter.data = parameter.data.to(narrow[name])

    def load_optimizer(self, folder: str | None) -> None:
        wrapped = self._trainer.optimizer  # by Accelerate
        expect_optimizer(self._step, getattr(wrapped, "optimizer", wrapped))
        self._load_optimizer(folder)

    def load(self, folder: str | None) -> None:
        if folder is None:  # transformers 4 asks at the start of any run
            return
        self._follow_model()
        self._load_scaler(folder)  # for a fallback
        args, place = self._trainer.args, Path(folder)
        # Earlier releases wrote a file for each rank, if the masters were sharded.
        own = place / f"amppass_{args.process_index}_of_{args.world_size}.pt"
        files = place / STATE_NAME, own, *place.glob("amppass_0_of_*.pt"), place / SCALER_NAME
        if found := next(filter(Path.is_file, files), None):
            saved = torch.load(found, map_location="cpu", weights_only=True)
            self._step.load_state_dict(saved if found == own else without_shards(saved))


def _as_they_are(inputs: Any) -> Any:
    return inputs
