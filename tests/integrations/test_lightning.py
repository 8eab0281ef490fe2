"""`AmppassPrecision`, against Lightning's own fp32 run."""

import subprocess
import sys

import pytest
import torch
from support import BF16, FP16, assert_same, backends, matmul_dtypes, nodes

import amppass

lightning = pytest.importorskip("lightning")
torchmetrics = pytest.importorskip("torchmetrics")

import pytorch_lightning  # noqa: E402
from lightning_runs import (  # noqa: E402
    Classifier,
    Gan,
    assert_follows_stock,
    fit,
    in_pytorch_lightning,
    loader,
    outcome,
    plugin,
)


def test_logs_metrics_clipping_validation_and_a_short_last_batch(tmp_path):
    step = assert_follows_stock(Classifier, tmp_path, lambda: {"gradient_clip_val": 0.5})
    written = {write.args[0].name for write in nodes(step.graph, "copy_")}
    assert {"model_net_0_weight", "model_net_0_weight_exp_avg"} <= written
    assert step.trace_count <= 3


def test_metrics_with_lists_and_in_collections(tmp_path):
    class Measuring(Plain):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()
            kinds = torchmetrics.AUROC, torchmetrics.F1Score
            self.scores = torchmetrics.MetricCollection(
                [kind("multiclass", num_classes=3) for kind in kinds]
            )

        def training_step(self, batch):
            logits = self.net(batch[0])
            loss = torch.nn.functional.cross_entropy(logits, batch[1])
            self.mean(loss)
            self.scores.update(logits, batch[1])
            self.log_dict({"mean": self.mean, **self.scores}, on_step=False, on_epoch=True)
            return loss

    assert assert_follows_stock(Measuring, tmp_path).trace_count <= 4


class Plain(Classifier):
    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_before_optimizer_step(self, optimizer):
        pass


class Recorder(lightning.Callback):
    """Notes each hook with the step and the weight that it sees."""

    def __init__(self):
        self.events = []

    def note(self, name, trainer, module):
        self.events.append((name, trainer.global_step, module.net[0].weight.norm().item()))

    def on_train_batch_start(self, trainer, module, *_):
        self.note("start", trainer, module)

    def on_before_zero_grad(self, trainer, module, _):
        self.note("zero", trainer, module)

    def on_before_backward(self, trainer, module, _):
        self.note("backward", trainer, module)

    def on_after_backward(self, trainer, module):
        self.events.append(module.net[0].weight.grad.norm().item())

    def on_before_optimizer_step(self, trainer, module, _):
        self.note("update", trainer, module)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.note("end", trainer, module)
        self.events.append(outputs["loss"].item())


def test_accumulation_with_a_short_last_window_and_hooks_in_their_order(tmp_path):
    recorders = []

    def settings():
        recorders.append(Recorder())
        clipping = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}
        return {"accumulate_grad_batches": 3, "callbacks": recorders[-1], **clipping}

    assert_follows_stock(Plain, tmp_path, settings)
    assert_same(recorders[1].events, recorders[0].events, 1e-5)


def test_a_batch_reads_what_it_has_just_logged(tmp_path):
    class Reading(Plain):
        def training_step(self, batch):
            loss = super().training_step(batch)
            self.log("loss", loss, prog_bar=True)
            return loss / self.trainer.callback_metrics["loss"]

        def on_before_optimizer_step(self, optimizer):
            self.log("doubled", 2 * self.trainer.logged_metrics["loss"])
            self.log("shown", self.trainer.progress_bar_metrics["loss"])

    assert assert_follows_stock(Reading, tmp_path).trace_count <= 7


def test_stochastic_weight_averaging_draws_no_warning(tmp_path, recwarn):
    class Unscheduled(Plain):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def settings():
        averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(0.01, 2)
        return {"callbacks": averaging, "max_epochs": 2, "data": loader(count=72)}

    assert_follows_stock(Unscheduled, tmp_path, settings)
    assert not [str(each.message) for each in recwarn if each.category is RuntimeWarning]


def test_a_warmup_in_optimizer_step_under_a_profiler(tmp_path):
    class Warming(Plain):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            for group in optimizer.param_groups:
                group["lr"] = 0.01 * min(1.0, (self.global_step + 1) / 4)
            optimizer.step(closure=closure)

    assert_follows_stock(Warming, tmp_path, lambda: {"profiler": "simple", "max_epochs": 1})


def test_manual_optimization_with_two_optimizers(tmp_path):
    step = assert_follows_stock(Gan, tmp_path)
    written = {write.args[0].name for write in nodes(step.graph, "copy_")}
    assert {"model_generator_weight", "model_critic_weight"} <= written


@pytest.mark.parametrize(("kind", "window"), [(Plain, 2), (Gan, 1)])
def test_a_skipped_update_leaves_the_scheduler(tmp_path, kind, window):
    ours = plugin(loss_scale=amppass.DynamicScale(64.0))
    settings = {"accumulate_grad_batches": window, "max_epochs": 1, "limit_train_batches": 4}
    trainer = fit(kind, tmp_path, loader(spoiled=2), plugins=ours, **settings)
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == 4 // window - 1
    assert {int(each["step"]) for each in trainer.optimizers[0].state.values()} == {4 // window - 1}
    assert all(each.isfinite().all() for each in trainer.lightning_module.state_dict().values())
    assert ours.step.get_scale() == 32.0


def test_a_scheduler_of_every_third_update_moves_on_through_a_skip(tmp_path):
    class Rare(Plain):
        def configure_optimizers(self):
            optimizers, [config] = super().configure_optimizers()
            return optimizers, [config | {"frequency": 3}]

    trainer = fit(Rare, tmp_path, loader(spoiled=2), plugins=plugin(), max_epochs=1)
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == 1


class Steady(Plain):
    """Lightning does not save the random generator."""

    def __init__(self):
        super().__init__()
        self.net[2].p = 0.0


@backends
def test_resuming_is_exact(tmp_path, backend):
    def run(epochs, checkpoint=None):
        scale = amppass.DynamicScale(8.0, growth_interval=3)
        ours = plugin(dtype=FP16, loss_scale=scale, backend=backend)
        data = loader(count=12)
        return fit(PartlyHalf, tmp_path, data, checkpoint, plugins=ours, max_epochs=epochs)

    class PartlyHalf(Steady):
        def __init__(self):
            super().__init__()
            self.net[3].half()

    run(1).save_checkpoint(tmp_path / "saved.ckpt")
    whole, resumed = run(2), run(2, tmp_path / "saved.ckpt")
    assert_same(resumed.lightning_module.state_dict(), whole.lightning_module.state_dict())
    assert resumed.precision_plugin.step.get_scale() == 16.0


def test_a_method_of_the_optimizer_of_16_bit_weights(tmp_path):
    class Rewinding(torch.optim.SGD):
        @torch.no_grad()
        def rewind(self):
            for parameter, state in self.state.items():
                parameter.lerp_(state["momentum_buffer"], 1.0)

    class Halved(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(2, dtype=BF16))

        def training_step(self, batch):
            return 3 * self.weight.float().sum()

        def configure_optimizers(self):
            return Rewinding(self.parameters(), momentum=0.5)

        def on_train_end(self):
            self.optimizers().rewind()

    trainer = fit(Halved, tmp_path, loader(count=6), plugins=plugin(), max_epochs=1)
    assert trainer.lightning_module.weight.tolist() == [3, 3]


def test_checkpoints_pass_between_a_gradscaler_and_us(tmp_path):
    def stock(scale):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=3)
        return lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)

    path, data, ours = tmp_path / "saved.ckpt", loader(count=12), plugin(dtype=FP16)
    fit(Plain, tmp_path, data, plugins=stock(32.0), max_epochs=1).save_checkpoint(path)
    fit(Plain, tmp_path, data, path, plugins=ours, max_epochs=2).save_checkpoint(path)
    assert ours.step.get_scale() == 64.0  # it grew after the third update
    last = fit(Plain, tmp_path, data, path, plugins=stock(1.0), max_epochs=3)
    assert last.precision_plugin.scaler.get_scale() == 128.0


def test_bf16_for_training_and_validation(tmp_path):
    class Checking(Plain):
        def validation_step(self, batch):
            dtypes.add(self.net(batch[0]).dtype)

    dtypes, ours = set(), plugin(dtype=BF16, keep_fp32="net.3")
    trainer = fit(Checking, tmp_path, plugins=ours, max_steps=2)
    assert set(matmul_dtypes(ours.step.graph)) == {BF16, torch.float32}
    assert dtypes == {BF16} and trainer.precision == "bf16-mixed"
    assert "net.0.weight" in str(amppass.compare(ours.step, next(iter(loader()))))
    assert "net.0" in str(ours.step.audit(next(iter(loader()))))


def test_what_cannot_be_served_is_refused_by_name(tmp_path):
    class Foreign(lightning.pytorch.strategies.SingleDeviceStrategy.__base__):
        root_device, is_global_zero = torch.device("cpu"), True
        all_gather = barrier = broadcast = model_to_device = reduce = lambda _, x=0, *a, **k: x

    with pytest.raises(amppass.AmpError, match="strategy=Foreign"):
        fit(Plain, tmp_path, plugins=plugin(), strategy=Foreign())
    with pytest.raises(ValueError, match="accumulate_grad_batches"):
        plugin(accumulation_steps=2)


@pytest.mark.parametrize("kind", [Classifier, Gan])
def test_the_pytorch_lightning_package(tmp_path, kind):
    def settings():
        saving = pytorch_lightning.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=4)
        clipping = {"gradient_clip_val": 0.5} if kind is Classifier else {}
        return {"enable_checkpointing": True, "callbacks": saving, **clipping}

    assert assert_follows_stock(in_pytorch_lightning(kind), tmp_path, settings).trace_count <= 4


ALONE = """
import sys
sys.modules[{absent!r}] = None
import torch
import {package} as package
from amppass.integrations.lightning import AmppassPrecision

class Model(package.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
    def training_step(self, batch):
        return self.weight * batch
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)

model, ours = Model(), AmppassPrecision(backend="eager")
quiet = dict(accelerator="cpu", barebones=True, max_epochs=1)
package.Trainer(plugins=ours, gradient_clip_val=2, **quiet).fit(model, torch.tensor([0.5, 8]))
assert ours.step.trace_count and abs(model.weight.item() - (1 - 0.5 - 2)) < 1e-5
"""


@pytest.mark.parametrize(
    ("package", "absent"), [("pytorch_lightning", "lightning"), ("lightning", "pytorch_lightning")]
)
def test_either_package_alone(tmp_path, package, absent):
    script = tmp_path / "alone.py"
    script.write_text(ALONE.format(package=package, absent=absent))
    subprocess.run([sys.executable, script], check=True, cwd=tmp_path)


class Uncapturable(Classifier):
    """It is refused in its first update, after all of a batch's other hooks have been traced."""

    validation_step = Classifier.validation_step

    def __init__(self):
        super().__init__()
        self.dtypes = []

    def training_step(self, batch, batch_idx):
        self.dtypes.append(self.net[0](batch[0]).dtype)
        return super().training_step(batch, batch_idx)

    def on_before_optimizer_step(self, optimizer):
        torch.manual_seed(self.global_step)


def stock_plugin(dtype):
    scaler = torch.amp.GradScaler("cpu", 64.0, growth_interval=3) if dtype == FP16 else None
    name = "16-mixed" if scaler else "bf16-mixed"
    return lightning.pytorch.plugins.MixedPrecision(name, "cpu", scaler)


def falling_back(dtype):
    scale = {"loss_scale": amppass.DynamicScale(64.0, growth_interval=3)} if dtype == FP16 else {}
    return plugin(dtype=dtype, fallback=True, **scale)


@pytest.mark.filterwarnings("ignore:.*runs as plain PyTorch")
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_fallback_is_lightnings_own_mixed_precision(tmp_path, dtype):
    def run(precision, epochs, checkpoint=None):
        settings = {"max_epochs": epochs, "gradient_clip_val": 0.5, "plugins": precision}
        return fit(Uncapturable, tmp_path, None, checkpoint, **settings)

    stock, ours = run(stock_plugin(dtype), 1), run(falling_back(dtype), 1)
    assert_same(outcome(ours), outcome(stock))
    assert ours.lightning_module.dtypes == 5 * [dtype]
    stock.save_checkpoint(tmp_path / "stock.ckpt")
    ours.save_checkpoint(tmp_path / "ours.ckpt")
    stock = run(stock_plugin(dtype), 2, tmp_path / "stock.ckpt")
    for precision in (falling_back(dtype), stock_plugin(dtype)):
        resumed = run(precision, 2, tmp_path / "ours.ckpt")
        assert_same(outcome(resumed), outcome(stock))
        assert dtype == BF16 or resumed.scaler.get_scale() == 64 * 2**3


@pytest.mark.filterwarnings("ignore:.*runs as plain PyTorch")
def test_a_fallback_within_a_window_keeps_its_gradients(tmp_path):
    class Summing(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return self.weight * batch

        def on_before_optimizer_step(self, optimizer):
            torch.manual_seed(0)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    settings = {"plugins": falling_back(FP16), "accumulate_grad_batches": 2, "max_epochs": 1}
    data = torch.utils.data.DataLoader(torch.tensor([2.0, 4.0, 8.0, 16.0]), batch_size=None)
    trainer = fit(Summing, tmp_path, data, **settings)
    assert trainer.lightning_module.weight.item() == -15


@pytest.mark.filterwarnings("ignore:.*runs as plain PyTorch")
def test_a_fallback_repeats_no_log_that_the_batch_has_read(tmp_path):
    class Reading(Uncapturable):
        def training_step(self, batch, batch_idx):
            self.log("rows", float(len(batch[0])), on_epoch=True, reduce_fx="sum", batch_size=1)
            loss = super().training_step(batch, batch_idx)["loss"]
            return loss / self.trainer.callback_metrics["rows"]

    trainer = fit(Reading, tmp_path, plugins=falling_back(BF16), max_epochs=1)
    assert trainer.callback_metrics["rows_epoch"] == 27
