"""Each library under DDP and FSDP2, against its own fp32 run. test_ddp.py starts two of these."""

import importlib.util
import tempfile

import pytest
import ranks
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from accelerate_runs import Loop, plain
from hf_runs import assert_follows_stock, language_model, trainer_for
from support import eager
from torch.distributed.fsdp import fully_shard

import amppass
from amppass.integrations.transformers import attach

SCENARIOS = {}
scenario = ranks.registering(SCENARIOS)


@scenario
def accelerate(rank):
    def run(wrap):
        loop = Loop(wrap, gradient_accumulation_steps=2, count=30)
        assert isinstance(loop.model, torch.nn.parallel.DistributedDataParallel)
        return loop.epoch()

    torch.testing.assert_close(run(eager), run(plain))


@scenario
def trainer(rank):
    with tempfile.TemporaryDirectory() as folder:
        step = assert_follows_stock(
            lambda: trainer_for(folder, language_model(), gradient_accumulation_steps=2)
        )
    assert "all_reduce" in step.graph.code


def with_fsdp(trainer, **settings):
    """As `fsdp=True` sets a trainer up on GPUs. On a CPU, Accelerate ignores the setting."""
    state, trainer.is_fsdp_enabled = trainer.accelerator.state, True
    wrap = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "reshard_after_forward": True}
    state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, **wrap | settings)
    state.distributed_type = DistributedType.FSDP
    return trainer


@scenario
def trainer_with_fsdp2(rank):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
        try:
            step = assert_follows_stock(
                lambda: with_fsdp(trainer_for(folder, language_model(), **settings))
            )
            with pytest.raises(amppass.AmpError, match="cpu_offload"):
                attach(with_fsdp(trainer_for(folder), cpu_offload=True))
        finally:
            AcceleratorState._reset_state()
    assert "reduce_scatter" in step.graph.code


def follows_stock_lightning(name, **settings):
    import lightning_runs
    from lightning.pytorch.strategies import DDPStrategy

    def on_two_ranks():
        strategy = DDPStrategy(find_unused_parameters=name == "Gan")
        return {"devices": 2, "strategy": strategy, "max_epochs": 1, **settings}

    with tempfile.TemporaryDirectory() as folder:
        kind = getattr(lightning_runs, name)
        step = lightning_runs.assert_follows_stock(kind, folder, on_two_ranks)
    assert "all_reduce" in step.graph.code


if importlib.util.find_spec("lightning"):

    @scenario
    def lightning_automatic(rank):
        follows_stock_lightning("Classifier", accumulate_grad_batches=2, gradient_clip_val=0.5)

    @scenario
    def lightning_manual(rank):
        follows_stock_lightning("Gan")

    @scenario
    def lightning_with_fsdp2(rank):
        import lightning_runs
        from lightning.pytorch.strategies import ModelParallelStrategy

        class Sharded(lightning_runs.Classifier):
            def configure_model(self):
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

            def on_before_optimizer_step(self, optimizer):
                pass

        def settings():
            strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
            window = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
            return {"devices": 2, "strategy": strategy, "max_epochs": 1, **window}

        with tempfile.TemporaryDirectory() as folder:
            step = lightning_runs.assert_follows_stock(Sharded, folder, settings)
        assert "reduce_scatter" in step.graph.code


if __name__ == "__main__":
    ranks.main(SCENARIOS)
