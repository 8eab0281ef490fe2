"""amppass as a precision plugin for Lightning.

A plugin's hooks see the forward pass, the backward pass and the update one at a time. So the plugin
wraps the two loops that run one batch, and Lightning's own code in them is traced with every hook.

Lightning comes as two packages with the same code and distinct classes. The plugin is one of each
that is installed, and takes all else from the package of the trainer that it is given to.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

import amppass
from amppass.capture import is_capturing, note_window
from amppass.capture.base.optimizer_methods import share_methods
from amppass.integrations._common import messages_above_progress_bars, reject_options, replaced
from amppass.runtime.checkpoint import SCALER_KEYS
from amppass.runtime.migrations import without_shards
from amppass.runtime.step import expect_optimizer, state_of_all_ranks

__all__ = ["AmppassPrecision"]

_NAMES: dict[torch.dtype, Any] = {
    torch.float16: "16-mixed",
    torch.bfloat16: "bf16-mixed",
    torch.float32: "32-true",
}
_STOCK_KEY = "MixedPrecision"


def _installed_packages() -> dict[Any, Any]:
    """Each by its base class for precision plugins."""
    packages, failure = {}, None
    for name in ("pytorch_lightning", "lightning.pytorch"):
        try:
            package = importlib.import_module(name)
            packages[package.plugins.Precision] = package
        except (ImportError, AttributeError) as error:  # it is missing, or too old
            failure = error
    if not packages:
        raise ImportError("AmppassPrecision needs lightning or pytorch_lightning") from failure
    return packages


_PACKAGES = _installed_packages()


def _package_of(model: Any) -> Any:
    return next(each for each in _PACKAGES.values() if isinstance(model, each.LightningModule))


class AmppassPrecision(*_PACKAGES):  # type: ignore[misc]
    """Give it to `Trainer(plugins=...)` in place of `precision=`.

    The options are those of `amppass.compile`. `step` is the compiled step.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        reject_options(options, "accumulate_grad_batches")
        self._batch, self._dtype = _Batch(), options.get("dtype")
        # A step that has fallen back in fp16 has one.
        self.scaler: torch.amp.GradScaler | None = None
        self.step = amppass.compile(self._batch.training_step, **options)
        self._use_device(torch.device("cuda" if torch.cuda.is_available() else "cpu"))

    def _use_device(self, device: torch.device) -> None:
        dtype = self._dtype or torch.get_autocast_dtype(device.type)
        self._autocast, self.precision = (device.type, dtype), _NAMES[dtype]

    def connect(self, model: Any, optimizers: Any, lr_schedulers: Any) -> tuple[Any, Any, Any]:
        module = model.module if isinstance(model, DistributedDataParallel) else model
        strategy, loop = module.trainer.strategy, module.trainer.fit_loop.epoch_loop
        package = _package_of(module)
        kinds = package.strategies
        plain = kinds.SingleDeviceStrategy, kinds.DDPStrategy, kinds.ModelParallelStrategy
        if not isinstance(strategy, plain) or isinstance(strategy, kinds.DeepSpeedStrategy):
            raise amppass.AmpError(
                f"amppass cannot train with strategy={type(strategy).__name__}. Use one device, "
                'strategy="ddp" or ModelParallelStrategy.'
            )
        self._batch.model, self._no_profiler = module, package.profilers.PassThroughProfiler()
        self._use_device(strategy.root_device)
        connector = module.trainer._logger_connector
        kind: Any = type(connector)
        connector.__class__, connector.last_log = _with_metrics(kind), None
        self._batch.plainly = self._fall_back
        loop.automatic_optimization.run = self._run_automatic
        loop.manual_optimization.run = self._run
        loop.update_lr_schedulers = self._update_schedulers
        for optimizer in optimizers:
            expect_optimizer(self.step, optimizer)
        return model, optimizers, lr_schedulers

    def _run_automatic(self, optimizer: Any, batch_idx: int, kwargs: Any) -> Any:
        return self._run(kwargs, batch_idx)

    def _run(self, kwargs: Any, batch_idx: int = 0) -> Any:
        model = self._batch.model
        trainer, self._batch.takes_index = model.trainer, "batch_idx" in kwargs
        for imitation in trainer.strategy._lightning_optimizers:  # what `self.optimizers()` returns
            share_methods(imitation, imitation.optimizer)
        # Lightning asks in several ways, and each way to one answer would be a trace of its own.
        accumulates = _yes if trainer.fit_loop._should_accumulate() else _no
        with (
            messages_above_progress_bars(),
            replaced(trainer, profiler=self._no_profiler),
            replaced(trainer.fit_loop, _should_accumulate=accumulates),
            replaced(model, log=_Log(model)),
        ):
            return self.step(next(iter(kwargs.values())), kwargs.get("batch_idx", batch_idx))

    def _fall_back(self) -> contextlib.AbstractContextManager[None]:
        """The context for a batch without a graph, in which Lightning's own plugin is at work."""
        model, (device, dtype) = self._batch.model, self._autocast
        if dtype == torch.float32:
            return contextlib.nullcontext()
        if dtype == torch.float16 and self.scaler is None:
            self.scaler = _scaler_from(self.step.state_dict(), device)
            # The compiled calls of an open window have left gradients that are not scaled.
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad.detach().mul_(self.scaler.get_scale())
        stock = _package_of(model).plugins.MixedPrecision(self.precision, device, self.scaler)
        return replaced(model.trainer.strategy, _precision_plugin=stock)

    def _clip_gradients(self, model: Any, *args: Any, **kwargs: Any) -> None:
        """The inherited method would pass over a model of the other package."""
        _package_of(model).plugins.Precision._clip_gradients(self, model, *args, **kwargs)

    def _update_schedulers(self, interval: str, **kwargs: Any) -> None:
        trainer = self._batch.model.trainer
        loop = trainer.fit_loop.epoch_loop
        configs = trainer.lr_scheduler_configs
        others = [each for each in configs if (each.interval, each.frequency) != ("step", 1)]
        # Reading the flag waits for the device, so that comes last.
        if interval == "step" and len(others) < len(configs) and self.step.skipped:
            configs = others
        with replaced(trainer.strategy, lr_scheduler_configs=configs):
            type(loop).update_lr_schedulers(loop, interval, **kwargs)

    @contextlib.contextmanager
    def train_step_context(self) -> Iterator[None]:
        yield  # the passes insert the casts

    @contextlib.contextmanager
    def forward_context(self) -> Iterator[None]:
        """Evaluation is not compiled, and runs as under Lightning's own mixed precision."""
        device, dtype = self._autocast
        with contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(device, dtype):
            yield

    def state_dict(self) -> dict[str, Any]:
        state = state_of_all_ranks(self.step)
        if self.scaler and state["scaling"] == "dynamic":
            return state | self.scaler.state_dict()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step.load_state_dict(without_shards(state_dict))
        self.scaler = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state = checkpoint[type(self).__qualname__]
        if state["scaling"] == "dynamic":
            checkpoint[_STOCK_KEY] = {key: state[key] for key in SCALER_KEYS}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if _STOCK_KEY in checkpoint and type(self).__qualname__ not in checkpoint:
            self.step.load_state_dict(checkpoint[_STOCK_KEY])
            self.scaler = None


def _scaler_from(state: dict[str, Any], device: str) -> torch.amp.GradScaler:
    scaler = torch.amp.GradScaler(device)
    if state["scaling"] == "dynamic":
        scaler.load_state_dict(state)
    return scaler


class _Batch:
    """What capture follows. It reaches `model` first, so saved names are the same under DDP."""

    def __init__(self) -> None:
        self.model: Any = None
        self.takes_index = True
        # Gives the context for a batch that runs as plain PyTorch.
        self.plainly: Any = contextlib.nullcontext

    def training_step(self, batch: Any, batch_idx: int = 0) -> Any:
        note_window()
        with contextlib.nullcontext() if is_capturing() else self.plainly():
            return self._loop(batch, batch_idx)

    def _loop(self, batch: Any, batch_idx: int) -> Any:
        trainer = self.model.trainer
        epoch = trainer.fit_loop.epoch_loop
        kwargs = {"batch": batch} | ({"batch_idx": batch_idx} if self.takes_index else {})
        if self.model.automatic_optimization:
            loop = epoch.automatic_optimization
            return type(loop).run(loop, trainer.optimizers[0], batch_idx, kwargs)
        return type(epoch.manual_optimization).run(epoch.manual_optimization, kwargs)


def _yes() -> bool:
    return True


def _no() -> bool:
    return False


class _Log:
    """`self.log` for one batch. Lightning's bookkeeping follows the graph, on real values."""

    def __init__(self, model: Any) -> None:
        self.model, self.stock = model, model.log

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.model.trainer._logger_connector.last_log = amppass.host(self.stock)(*args, **kwargs)


class _Metrics:
    """If a batch reads the trainer's metrics, its calls of `log` are made at their place."""

    # What the last of those has returned.
    last_log: Any

    def _read(self, name: str) -> Any:
        bool(self.last_log)  # to need a host call's result moves that call into the graph
        return amppass.host(_stock_metrics)(self, name)

    callback_metrics = property(lambda self: self._read("callback_metrics"))
    logged_metrics = property(lambda self: self._read("logged_metrics"))
    progress_bar_metrics = property(lambda self: self._read("progress_bar_metrics"))


@functools.cache
def _with_metrics(connector: type) -> type:
    """The class of a trainer's logger connector, with the properties of `_Metrics`."""
    if issubclass(connector, _Metrics):
        return connector
    return type(connector.__name__, (_Metrics, connector), {"__module__": __name__})


def _stock_metrics(connector: _Metrics, name: str) -> Any:
    return getattr(super(_Metrics, connector), name)
