"""What a `Trainer`'s user is told of a step that cannot be compiled, and what a fallback keeps."""

import itertools

import pytest
import torch
import transformers
from hf_runs import EAGER, Bigrams, outcome, trainer_for, with_scaler
from support import BF16, FP16, assert_same, line_marked

import amppass
from amppass.integrations.transformers import attach

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


class Seeding(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.taken.append(next(self.numbers))
        loss = super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        torch.manual_seed(1)
        return loss


def test_a_fallback_is_the_trainers_own_bf16_and_repeats_nothing(tmp_path):
    def train(prepare):
        trainer, dtypes = trainer_for(tmp_path, kind=Seeding, bf16=True), set()
        trainer.numbers, trainer.taken = itertools.count(), []
        trainer.model.lm_head.register_forward_hook(lambda *given: dtypes.add(given[-1].dtype))
        prepare(trainer)
        trainer.train()
        assert dtypes == {BF16} and trainer.taken == list(range(10))
        return outcome(trainer)

    with pytest.warns(RuntimeWarning, match="plain PyTorch"):
        ours = train(lambda trainer: attach(trainer, fallback=True))
    assert_same(ours, train(lambda _: None))


class SeedsLate(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        if self.accelerator.sync_gradients and self.state.global_step == 1:
            torch.manual_seed(1)  # here
        return loss


def test_a_fallback_in_mid_window_hands_the_scale_to_the_trainer(tmp_path):
    def make():
        settings = {"save_strategy": "steps", "save_steps": 6, "max_grad_norm": 0, "optim": "sgd"}
        trainer = trainer_for(tmp_path, kind=SeedsLate, gradient_accumulation_steps=2, **settings)
        return with_scaler(trainer, 32.0)

    start, stock = Bigrams().lm_head.weight, make()
    stock.train()
    ours = make()
    attach(ours, dtype=FP16, backend="eager", fallback=True)
    with pytest.warns(RuntimeWarning, match="plain PyTorch"):
        ours.train()
    assert_same(*(each.model.lm_head.weight.sub(start).detach() for each in (ours, stock)), 2e-3)
    assert torch.load(tmp_path / "checkpoint-6" / "scaler.pt")["scale"] == 128


def test_a_refusal_shows_the_users_line(tmp_path):
    trainer = trainer_for(tmp_path, kind=SeedsLate)
    attach(trainer, **EAGER)
    with pytest.raises(amppass.CaptureError) as caught:
        trainer.train()
    assert line_marked(SeedsLate.compute_loss) in str(caught.value)


LIBRARY = """
import torch, transformers

class Noisy(transformers.Trainer):
    def compute_loss(self, model, inputs, **rest):
        if self.args.data_seed:
            torch.manual_seed(self.args.data_seed)
        return super().compute_loss(model, inputs, **rest)
"""


def test_a_refusal_in_a_library_names_the_setting(tmp_path):
    library = {"__name__": "noisy"}
    exec(compile(LIBRARY, str(tmp_path / "site-packages" / "noisy.py"), "exec"), library)
    trainer = trainer_for(tmp_path, kind=library["Noisy"], data_seed=3)
    attach(trainer, **EAGER)
    with pytest.raises(amppass.CaptureError, match=r"Noisy\. Change data_seed=3,") as caught:
        trainer.train()
    assert "File" not in str(caught.value)
