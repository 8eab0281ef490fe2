"""A hand-written Accelerate loop."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from support import mlp


class Loop:
    def __init__(self, wrap, scaler=None, spoiled=None, count=27, **settings):
        torch.manual_seed(0)
        x, y = torch.randn(count, 8), torch.randn(count, 4)
        if spoiled is not None:
            x[3 * spoiled] = torch.nan
        accelerator = self.accelerator = Accelerator(**{"cpu": True} | settings)
        if scaler:  # as mixed_precision="fp16" sets it up on a GPU
            accelerator.scaler, accelerator.native_amp = scaler, True
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=3)
        model, optimizer, scheduler, data = accelerator.prepare(model, optimizer, scheduler, data)

        def train_step(x, y):
            norm = None
            with accelerator.accumulate(model):
                loss = F.mse_loss(model(x), y)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            return loss.detach(), norm

        self.model, self.scheduler, self.data, self.step = model, scheduler, data, wrap(train_step)

    def epoch(self):
        """All that the loop can observe."""
        log = []
        for x, y in self.data:
            results = self.step(x, y)
            was_skipped = self.accelerator.optimizer_step_was_skipped
            log.append((*results, self.scheduler.get_last_lr(), was_skipped))
        return log, self.model.state_dict()


def plain(function):
    return function
