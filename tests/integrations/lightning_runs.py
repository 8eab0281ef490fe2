"""Small Lightning modules, and their runs."""

import lightning
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.loggers import Logger
from support import FP32, whole
from torch import nn

from amppass.integrations.lightning import AmppassPrecision


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 3)
        )
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.log("loss", loss, on_epoch=True, prog_bar=True, sync_dist=True)
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy, on_epoch=True)
        return {"loss": loss, "largest": logits.max().detach()}

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(lightning.pytorch.utilities.grad_norm(self.net, 2))

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Normalizing(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def training_step(self, batch):
        self.log("loss", loss := self.norm(batch[0]).exp().mean())
        return loss / self.trainer.callback_metrics["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(4, 8), nn.Linear(8, 1)

    def training_step(self, batch):
        fake = self.generator(torch.randn(len(batch[0]), 4))
        for name, optimizer in zip(("generator", "critic"), self.optimizers(), strict=True):
            with self.toggled_optimizer(optimizer):
                if name == "generator":
                    loss = F.softplus(-self.critic(fake)).mean()
                else:
                    loss = F.softplus(self.critic(fake.detach()) - self.critic(batch[0])).mean()
                optimizer.zero_grad()
                self.manual_backward(loss)
                self.clip_gradients(optimizer, 0.1)
                optimizer.step()
            self.log(name, loss)
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first = torch.optim.Adam(self.generator.parameters(), lr=0.01, eps=1e-5)
        second = torch.optim.SGD(self.critic.parameters(), lr=0.1, momentum=0.9)
        return [first, second], [torch.optim.lr_scheduler.ExponentialLR(second, 0.9)]


class Remembering(Logger):
    name, version = "remembering", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "step": step})

    def log_hyperparams(self, *args, **kwargs):
        pass


def in_pytorch_lightning(kind):
    """A module with the same methods, for the other package."""

    class Twin(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            model = kind()
            self.automatic_optimization = model.automatic_optimization
            for name, child in model.named_children():
                self.add_module(name, child)

    for name, method in vars(kind).items():
        if not name.startswith("__"):
            setattr(Twin, name, method)
    return Twin


def loader(spoiled=None, count=27):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 8, generator=generator)
    y = x[:, :3].argmax(1)
    if spoiled is not None:
        x[6 * spoiled] = torch.nan
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=6)


def plugin(**options):
    return AmppassPrecision(**{"dtype": FP32, "backend": "eager"} | options)


def fit(kind, folder, data=None, checkpoint=None, **settings):
    torch.manual_seed(0)
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "log_every_n_steps": 1,
        "logger": Remembering(),
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "default_root_dir": folder,
    }
    package = lightning if issubclass(kind, lightning.LightningModule) else pytorch_lightning
    trainer, model = package.Trainer(**defaults | settings), kind()
    validation = loader(count=6) if "validation_step" in vars(kind) else None
    trainer.fit(model, data or loader(), validation, ckpt_path=checkpoint)
    return trainer


def outcome(trainer):
    return whole(trainer.lightning_module.state_dict()), trainer.logger.rows, trainer.global_step


def assert_follows_stock(kind, folder, settings=dict):
    """Returns the step. `settings` makes the trainer's arguments for each run."""
    stock, ours = (fit(kind, folder, plugins=each, **settings()) for each in (None, plugin()))
    torch.testing.assert_close(outcome(ours), outcome(stock), rtol=2e-5, atol=2e-5)
    return ours.precision_plugin.step
