"""TRL's trainers and others, each with its defaults, against its own run in plain PyTorch."""

import pytest
import torch
import trl_runs
from hf_runs import EAGER, assert_follows_stock, outcome, trainer_for
from support import BF16, THOROUGH, assert_same, if_thorough, matmul_dtypes
from transformers import Trainer

import amppass
from amppass.integrations.transformers import attach

pytestmark = pytest.mark.usefixtures("fresh_accelerate")
PAUSES = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 4}
USUAL = "dpo grpo qlora bitsandbytes_adam torchao_adam".split()
ALL = [*USUAL, *"sft kto rloo reward sentences seq2seq".split()]


@pytest.mark.parametrize("name", if_thorough(*ALL, "dpo_with_a_reference") or USUAL)
def test_the_weights_and_logs_of_plain_pytorch_in_few_traces(tmp_path, name):
    trainers = []

    def make():
        trainers.append(getattr(trl_runs, name)(tmp_path, **PAUSES))
        return trainers[-1]

    assert assert_follows_stock(make).trace_count <= 4
    stock, ours = (getattr(each, "reward_calls", None) for each in trainers)
    assert ours == stock


def test_the_order_of_kto_s_labels_takes_no_trace(tmp_path):
    settings = {"per_device_train_batch_size": 6, "max_steps": 8}
    assert assert_follows_stock(lambda: trl_runs.kto(tmp_path, **settings)).trace_count <= 6


@pytest.mark.slow
@pytest.mark.parametrize("name", if_thorough(*ALL) or ["qlora"])
def test_bf16_learns_as_fp32_does_and_resumes_exactly(tmp_path, name):
    def train(bf16, **resuming):
        settings = {"save_strategy": "steps", "save_steps": 3, "max_steps": 6}
        trainer = getattr(trl_runs, name)(tmp_path, bf16=bf16, **settings)
        step = attach(trainer, backend="inductor" if THOROUGH else "eager") if bf16 else None
        trainer.train(**resuming)
        return trainer, step

    plain, _ = train(False)
    whole, step = train(True)
    assert BF16 in matmul_dtypes(step.graph)
    resumed, _ = train(True, resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_same(outcome(resumed)[0], outcome(whole)[0])
    if not hasattr(plain, "reward_calls"):  # or a rounded logit draws another text
        losses = ([log["loss"] for log in outcome(each)[1][:-1]] for each in (whole, plain))
        torch.testing.assert_close(*losses, rtol=0.03, atol=0.01)


def test_a_batch_is_prepared_once_and_outside(tmp_path):
    class Preparing(Trainer):
        def _prepare_inputs(self, inputs):
            torch.manual_seed(self.state.global_step)  # which no step may do
            return super()._prepare_inputs(inputs)

    assert_follows_stock(lambda: trainer_for(tmp_path, kind=Preparing))


def test_gradients_are_not_silently_gone_after_a_step_that_generates(tmp_path):
    trainer = trl_runs.grpo(tmp_path)

    class Halving(type(trainer)):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            for grad in (each.grad for each in model.parameters() if each.grad is not None):
                grad.mul_(0.5)
            return loss

    trainer.__class__ = Halving
    attach(trainer, **EAGER)
    with pytest.raises(amppass.AmpError, match="on_pre_optimizer_step"):
        trainer.train()
