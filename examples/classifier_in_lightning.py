"""Fine-tune a pretrained ResNet-50 on images of digits in Lightning, in bf16."""

import lightning
import torch
import torch.nn.functional as F
from digits import Batch, digit_batches
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics import Accuracy
from training import parse_steps
from transformers import AutoModelForImageClassification

from amppass.integrations.lightning import AmppassPrecision


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = AutoModelForImageClassification.from_pretrained(
            "microsoft/resnet-50", num_labels=10, ignore_mismatched_sizes=True
        )
        self.train_accuracy = Accuracy("multiclass", num_classes=10)
        self.held_out_accuracy = Accuracy("multiclass", num_classes=10)

    def forward(self, images: Tensor) -> Tensor:
        pixels = F.interpolate(images, size=64, mode="bilinear").expand(-1, 3, -1, -1)
        return self.net(pixels).logits

    def training_step(self, batch: Batch) -> Tensor:
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.train_accuracy(logits, batch[1])
        self.log_dict({"loss": loss, "accuracy": self.train_accuracy}, prog_bar=True)
        return loss

    def validation_step(self, batch: Batch) -> None:
        self.held_out_accuracy(self(batch[0]), batch[1])
        self.log("held_out", self.held_out_accuracy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main() -> None:
    batches, held_out = digit_batches(parse_steps(__doc__, default=60), 32, torch.device("cpu"))
    trainer = lightning.Trainer(
        plugins=AmppassPrecision(dtype=torch.bfloat16),  # the one line
        devices=1,
        max_epochs=1,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
    )
    loaders = (DataLoader(each, batch_size=None) for each in (batches, [held_out]))
    trainer.fit(Classifier().train(), *loaders)
    print(f"held-out accuracy: {trainer.callback_metrics['held_out']:.1%}")


if __name__ == "__main__":
    main()
