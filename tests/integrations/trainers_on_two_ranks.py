"""Each library under DDP and FSDP2, against its own fp32 run. test_ddp.py starts two of these."""

import copy
import importlib.util
import sys
import tempfile

import pytest
import ranks
import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from accelerate_runs import Loop, plain
from hf_runs import Bigrams, assert_follows_stock, language_model, trainer_for
from sharded_runs import Model, sharded, tokens
from sharded_runs import trainer as update_of
from support import BF16, assert_same, eager, parameter, whole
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
def an_optimizer_outside_the_graph_gets_the_mean_gradient(rank):
    class Raw(torch.optim.SGD):
        def step(self, closure=None):
            self.param_groups[0]["params"][0].data_ptr()
            return super().step(closure)

    def make():
        extras = {"optimizer_cls_and_kwargs": (Raw, {"lr": 0.1, "momentum": 0.9})}
        return trainer_for(tempfile.mkdtemp(), extras=extras, gradient_accumulation_steps=2)

    assert "Raw runs as it is" in str(assert_follows_stock(make).explain())


def registered(step):
    accelerator = Accelerator(cpu=True)
    accelerator.register_for_checkpointing(step)
    return accelerator


def pass_through_accelerate(saver, loader, name):
    registered(saver).save_state(f"{sys.argv[1]}/{name}")
    torch.distributed.barrier()
    registered(loader).load_state(f"{sys.argv[1]}/{name}")


@scenario
def accelerate_saves_the_window_of_every_rank(rank):
    def make():
        w = parameter(0)
        optimizer, group = torch.optim.SGD([w], lr=1), torch.distributed.group.WORLD
        options = {"accumulation_steps": 2, "process_group": group}
        return w, eager(lambda x: ((x * w).backward(), optimizer.step()), **options)

    (_, saver), (w, step) = make(), make()
    saver(torch.tensor([[1.0], [5.0]][rank]))
    pass_through_accelerate(saver, step, "window")
    step(torch.tensor([[3.0], [7.0]][rank]))
    assert w.item() == -4


@scenario
def accelerate_saves_the_masters_of_every_rank(rank):
    def make():
        model = sharded(Model(layers=0).bfloat16())
        update, optimizer = update_of(model, clips=False)
        return model, optimizer, eager(update, dtype=BF16, audit=False)

    (*holders, saver), (*others, step) = make(), make()
    saver(tokens(0))
    for other, holder in zip(others, holders, strict=True):
        other.load_state_dict(copy.deepcopy(holder.state_dict()))
    pass_through_accelerate(saver, step, "masters")
    saver(tokens(1)), step(tokens(1))
    assert_same(masters_of(step), masters_of(saver))
    if rank == 0:  # as an earlier release did, it writes its own shards
        torch.save(saver.state_dict(), f"{sys.argv[1]}/masters/custom_checkpoint_0.pkl")
    torch.distributed.barrier()
    registered(step).load_state(f"{sys.argv[1]}/masters")
    assert not step.state_dict()["masters"]


def masters_of(step):
    return whole(dict(sorted(step.state_dict()["masters"].items())))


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


@scenario
def the_trainer_saves_sharded_masters_for_one_process(rank):
    settings = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1, "warmup_steps": 0}
    try:
        ours = trainer_for(f"{sys.argv[1]}/trainer", Bigrams().bfloat16(), **settings)
        step = attach(with_fsdp(ours, auto_wrap_policy="NO_WRAP"), backend="eager", audit=False)
        ours.train()
    finally:
        AcceleratorState._reset_state()
    torch.save(want := masters_of(step), f"{sys.argv[1]}/masters_{rank}.pt")
    with tempfile.TemporaryDirectory() as folder:  # earlier releases wrote a file for each rank
        torch.save(saved := step.state_dict(), f"{folder}/amppass_{rank}_of_2.pt")
        step.load_state_dict(saved | {"masters": {}})
        ours._load_scaler(folder)
    assert_same(masters_of(step), want)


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
    def lightning_reads_its_metrics_behind_a_broadcast_of_buffers(rank):
        follows_stock_lightning("Normalizing", limit_train_batches=2)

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

    @scenario
    def lightning_saves_the_masters_of_every_rank(rank):
        from lightning import LightningModule
        from lightning.pytorch.strategies import ModelParallelStrategy
        from lightning_runs import fit, loader, plugin

        class Half(LightningModule):
            def configure_model(self):
                net = torch.nn.Linear(8, 3, bias=False).bfloat16()
                self.net = fully_shard(net, mesh=self.device_mesh["data_parallel"])

            def training_step(self, batch):
                return self.net(batch[0].bfloat16()).float().square().mean()

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), lr=0.01)

        def run(epochs, checkpoint=None):
            strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
            settings = {"devices": 2, "strategy": strategy, "max_epochs": epochs}
            ours = plugin(dtype=BF16, audit=False)
            return fit(Half, sys.argv[1], loader(count=6), checkpoint, plugins=ours, **settings)

        run(1).save_checkpoint(path := f"{sys.argv[1]}/lightning")
        assert_same(*(masters_of(each.precision_plugin.step) for each in (run(2, path), run(2))))


if __name__ == "__main__":
    ranks.main(SCENARIOS)
