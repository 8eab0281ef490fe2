"""Each library under DDP, against its own fp32 run. test_ddp.py starts two of these."""

import importlib.util
import tempfile

import ranks
import torch
from accelerate_runs import Loop, plain
from hf_runs import assert_follows_stock, language_model, trainer_for
from support import eager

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


if __name__ == "__main__":
    ranks.main(SCENARIOS)
