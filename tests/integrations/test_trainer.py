"""`attach`, against the Trainer's own fp32 run."""

import copy
import logging
import sys

import pytest
import torch
import transformers
from hf_runs import (
    EAGER,
    IDS,
    Bigrams,
    arguments,
    assert_follows_stock,
    language_model,
    outcome,
    pad,
    texts,
    trainer_for,
    varying,
    with_scaler,
)
from support import BF16, FP16, assert_same, matmul_dtypes, nodes

import amppass
from amppass.integrations.transformers import attach

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def test_varying_lengths_a_short_last_batch_evaluation_and_saving(tmp_path):
    pauses = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 4}
    step = assert_follows_stock(
        lambda: trainer_for(tmp_path, language_model(), extras=varying(), **pauses)
    )
    assert step.trace_count <= 3
    written = {write.args[0].name for write in nodes(step.graph, "copy_")}
    assert {"model_lm_head_weight", "model_lm_head_weight_exp_avg"} <= written


def test_accumulation_by_tokens_with_a_short_last_window(tmp_path):
    assert_follows_stock(
        lambda: trainer_for(
            tmp_path, language_model(), gradient_accumulation_steps=3, max_grad_norm=0
        )
    )


def test_lora_with_checkpointing_and_a_loss_of_the_users(tmp_path):
    peft = pytest.importorskip("peft")

    class Weighted(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            return loss * (1 + self.state.global_step / 10)

    def make():
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        model = peft.get_peft_model(language_model(), config)
        return trainer_for(
            tmp_path, model, Weighted, activation_checkpointing=True, neftune_noise_alpha=5
        )

    assert assert_follows_stock(make).trace_count <= 3


def test_seq2seq(tmp_path):
    def make():
        transformers.set_seed(0)
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**IDS, **sizes, decoder_start_token_id=0)
        return transformers.Seq2SeqTrainer(
            transformers.T5ForConditionalGeneration(config),
            arguments(tmp_path, transformers.Seq2SeqTrainingArguments, optim="adafactor"),
            data_collator=pad,
            train_dataset=texts(6),
        )

    assert_follows_stock(make)


def sft_trainer(folder, dropout=0.1, **settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(40)}, "w3")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0", eos_token="w2"
    )
    rows = [{"input_ids": row["input_ids"].tolist()} for row in texts()]
    return trl.SFTTrainer(
        language_model(dropout),
        arguments(folder, trl.SFTConfig, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
    )


def test_trl_with_its_metrics(tmp_path):
    pauses = {"logging_steps": 2, "save_strategy": "steps", "save_steps": 4}
    step = assert_follows_stock(lambda: sft_trainer(tmp_path, **pauses))
    # They are for creating the state, the first length, and any length.
    assert step.trace_count == 3


def test_trl_skips_padding_in_a_batch_of_several_tiles(tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("trl.kernels.chunked_logprob"), "TOKEN_CHUNK_SIZE", 32)
    monkeypatch.setattr(pytest.importorskip("trl.trainer.utils"), "_CHUNKED_LOGPROB_CHUNK_SIZE", 40)
    settings = {"per_device_train_batch_size": 5, "max_steps": 1, "pad_to_multiple_of": 24}
    step = assert_follows_stock(lambda: sft_trainer(tmp_path, dropout=0.0, **settings))
    assert nodes(step.graph, "packed_attention") and step.explain().share_skipped > 0.3


def test_trl_with_lengths_on_both_sides_of_a_tile(tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("trl.kernels.chunked_logprob"), "TOKEN_CHUNK_SIZE", 30)
    monkeypatch.setattr(pytest.importorskip("trl.trainer.utils"), "_CHUNKED_LOGPROB_CHUNK_SIZE", 40)
    settings = {"per_device_train_batch_size": 2, "max_steps": 12}
    step = assert_follows_stock(lambda: sft_trainer(tmp_path, dropout=0.0, **settings))
    assert step.trace_count <= 4


def test_trl_skips_padding_while_lengths_change(tmp_path):
    settings = {"per_device_train_batch_size": 5, "max_steps": 3}
    step = assert_follows_stock(lambda: sft_trainer(tmp_path, dropout=0.0, **settings))
    assert nodes(step.graph, "packed_attention") and step.explain().share_skipped > 0.1


class Recorder(transformers.TrainerCallback):
    """Notes each event with what it can see, and changes the gradients before an update."""

    def __init__(self):
        self.events = []

    def note(self, event, state, model):
        weight = model.lm_head.weight
        grad = None if weight.grad is None else weight.grad.norm().item()
        self.events.append((event, state.global_step, weight.norm().item(), grad))

    def on_step_begin(self, args, state, control, model, **_):
        self.note(0, state, model)

    def on_substep_end(self, args, state, control, model, **_):
        self.note(1, state, model)

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        model.lm_head.weight.grad[:20] = 0
        self.note(2, state, model)

    def on_optimizer_step(self, args, state, control, model, **_):
        self.note(3, state, model)

    def on_step_end(self, args, state, control, model, **_):
        self.note(4, state, model)


def test_callbacks_and_optimizer_hooks_run_once_and_in_order(tmp_path):
    recorders = []

    def make():
        recorders.append(recorder := Recorder())
        model = Bigrams()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        optimizer.register_step_post_hook(lambda *_: recorder.events.append((5,)))
        extras = {"callbacks": [recorder], "optimizers": (optimizer, None)}
        return trainer_for(tmp_path, model, extras=extras, gradient_accumulation_steps=2)

    assert_follows_stock(make)
    assert [event[0] for event in recorders[0].events[:6]] == [0, 1, 2, 5, 3, 4]
    assert_same(recorders[1].events, recorders[0].events, 1e-5)


@pytest.mark.parametrize("spoiled", [2, 3])
def test_an_overflow_drops_its_window_and_leaves_the_scheduler(tmp_path, spoiled):
    class Spoiling(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return inputs.pop("factor") * super().compute_loss(model, inputs, **kwargs)

    class Watcher(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, lr_scheduler, **_):
            seen.append((model.lm_head.weight.clone(), lr_scheduler.last_epoch))

    factors = iter([torch.inf if i == spoiled else 1.0 for i in range(9)])
    extras = {
        "data_collator": lambda rows: pad(rows) | {"factor": torch.tensor(next(factors))},
        "callbacks": [Watcher()],
    }
    seen, settings = [], {"gradient_accumulation_steps": 2, "num_train_epochs": 1}
    trainer = trainer_for(tmp_path, None, Spoiling, extras, warmup_steps=0, **settings)
    step = attach(trainer, **EAGER, loss_scale=amppass.DynamicScale(64.0))
    trainer.train()
    weights, epochs = zip(*seen, strict=True)
    assert epochs == (1, 1, 2)
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[1], weights[2])
    assert weights[2].isfinite().all() and step.get_scale() == 32.0


@pytest.mark.parametrize("is_compact", [False, True])
def test_resuming_is_exact(tmp_path, is_compact):
    def run(checkpoint=None):
        model = Bigrams(128 if is_compact else 8).half()
        trainer = trainer_for(tmp_path, model, save_strategy="steps", save_steps=2, max_steps=4)
        scale = amppass.DynamicScale(8.0, growth_interval=3)
        options = {"loss_scale": scale, "compact_state": is_compact}
        step = attach(trainer, dtype=FP16, backend="eager", **options)
        trainer.train(checkpoint)
        assert ("8 bits with a sign" in str(step.explain())) == is_compact
        return copy.deepcopy(trainer.model.state_dict()), step.state_dict()["masters"], step

    *whole, _ = run()
    *resumed, step = run(str(tmp_path / "checkpoint-2"))
    assert_same(resumed[0], whole[0])
    assert_same(*(dict(sorted(each[1].items())) for each in (resumed, whole)))
    assert step.get_scale() == 16.0


def test_checkpoints_pass_between_a_gradscaler_and_us(tmp_path):
    def make(steps, scale):
        settings = {"save_strategy": "steps", "save_steps": 2, "max_grad_norm": 0}
        return with_scaler(trainer_for(tmp_path, max_steps=steps, **settings), scale)

    make(2, 32.0).train()
    ours = make(4, 1.0)
    step = attach(ours, dtype=FP16, backend="eager")
    ours.train(resume_from_checkpoint=True)
    assert step.get_scale() == 64.0  # it grew after the third update
    stock = make(6, 1.0)
    stock.train(resume_from_checkpoint=True)
    assert stock.accelerator.scaler.get_scale() == 128.0


def test_the_trainers_own_bf16_is_replaced_and_resumes_from_ours(tmp_path):
    def make(steps):
        return trainer_for(tmp_path, bf16=True, max_steps=steps, save_strategy="steps")

    with pytest.raises(ValueError, match="bf16=True"):
        attach(make(1), dtype=FP16)
    ours = make(1)
    step = attach(ours, backend="eager")
    ours.train()
    assert BF16 in matmul_dtypes(step.graph)
    assert set(matmul_dtypes(step.traces["capture"])) == {torch.float32}
    stock = make(2)
    stock.train(resume_from_checkpoint=True)
    assert stock.state.global_step == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [("deepspeed", "config.json"), ("optim", "lomo")],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, name, value):
    trainer = trainer_for(tmp_path)
    setattr(trainer.args, name, value)
    with pytest.raises(amppass.AmpError, match=name):
        attach(trainer)


def test_bad_arguments(tmp_path):
    trainer = trainer_for(tmp_path)
    with pytest.raises(TypeError, match="Bigrams"):
        attach(trainer.model)
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        attach(trainer, accumulation_steps=2)
    attach(trainer)
    with pytest.raises(ValueError, match="already"):
        attach(trainer)


def test_a_message_gets_a_line_of_its_own_beside_the_bar(tmp_path, capsys, monkeypatch):
    def announce(graph):
        logging.getLogger("amppass.lowering").warning("amppass: compiling")

    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])
    trainer = trainer_for(tmp_path, disable_tqdm=False, max_steps=1)
    attach(trainer, **EAGER, passes={"cast": announce})
    trainer.train()
    before, after = capsys.readouterr().err.split("amppass: compiling\n")
    assert "0/1" in before and before.endswith(" \r") and "0/1" in after


@pytest.mark.slow
def test_inductor_follows_fp32_in_three_compiles_at_most(tmp_path, graphs):
    stock, ours = (trainer_for(tmp_path, language_model(0.0), extras=varying()) for _ in range(2))
    stock.train()
    attach(ours, dtype=BF16)
    ours.train()
    losses = [[each.get("loss", 0) for each in outcome(run)[1]] for run in (ours, stock)]
    torch.testing.assert_close(*losses, rtol=0.01, atol=0)
    assert 1 <= sum(bool(nodes(graph, "embedding")) for graph in graphs) <= 3


def test_a_second_run_with_model_init_starts_afresh(tmp_path):
    parts = {"train_dataset": texts(), "data_collator": pad, "args": arguments(tmp_path)}
    trainer = transformers.Trainer(model_init=lambda: Bigrams(), **parts)
    scale = amppass.DynamicScale(4.0, growth_interval=3)
    step, runs = attach(trainer, backend="eager", dtype=torch.float16, loss_scale=scale), []
    for _ in range(2):
        trainer.train()
        runs.append((step.get_scale(), step.state_dict()["audits"]["calls"]))
    assert runs == [(32.0, 10)] * 2


class StopsEarly(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **_):
        return transformers.TrainerControl(should_training_stop=state.global_step == 2)


def test_the_control_that_a_callback_returns_in_front_of_the_update(tmp_path):
    assert_follows_stock(lambda: trainer_for(tmp_path, extras={"callbacks": [StopsEarly()]}))


class ScalesByTokens(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        model.lm_head.weight.grad *= state.num_input_tokens_seen / 100


def test_a_callback_in_front_of_the_update_sees_the_tokens_of_its_batch(tmp_path):
    settings = {"include_num_input_tokens_seen": "non_padding", "gradient_accumulation_steps": 2}
    assert_follows_stock(
        lambda: trainer_for(tmp_path, extras={"callbacks": [ScalesByTokens()]}, **settings)
    )
