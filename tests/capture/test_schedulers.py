"""Learning-rate schedulers inside a step."""

import warnings

import numpy as np
import pytest
import torch
from support import (
    assert_same,
    batch,
    both_ways,
    eager,
    nan_batch,
    sgd,
    state_of,
    textbook,
)
from torch.optim import lr_scheduler


def warmup(opt):
    return pytest.importorskip("transformers").get_cosine_schedule_with_warmup(opt, 3, 12)


SCHEDULERS = {
    "multi_step": lambda opt: lr_scheduler.MultiStepLR(opt, [2, 5, 7]),
    "table": lambda opt: lr_scheduler.LambdaLR(opt, np.linspace(1, 0, 12).tolist().__getitem__),
    "restarts": lambda opt: lr_scheduler.CosineAnnealingWarmRestarts(opt, 3),
    "cyclic": lambda opt: lr_scheduler.CyclicLR(opt, 0.01, 0.1, 3),
    "sequential": lambda opt: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LinearLR(opt), lr_scheduler.ExponentialLR(opt, 0.7)], [4]
    ),
    "plateau": lambda opt: lr_scheduler.ReduceLROnPlateau(opt, patience=0),
    "transformers": warmup,
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_advances_on_applied_updates_only(name):
    def train(compiled):
        torch.manual_seed(0)
        model, opt = sgd(momentum=0.9)
        update, scheduler = textbook(model, opt), SCHEDULERS[name](opt)

        def step(x, y):
            loss = update(x, y)
            scheduler.step(*[loss] if name == "plateau" else [])
            return opt.param_groups[0]["lr"], scheduler.last_epoch

        seen, run = [], eager(step) if compiled else step
        for call, data in enumerate([batch() for _ in range(10)]):
            if compiled and call % 4 == 0:
                before = opt.param_groups[0]["lr"], scheduler.last_epoch
                assert run(*nan_batch()) == before
            seen.append(run(*data))
        assert not compiled or run.trace_count <= 4
        return seen, state_of(model)

    SCHEDULERS[name](sgd()[1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(train(True), train(False), 1e-6)


def test_a_scheduler_between_two_updates():
    def scenario(wrap):
        model, opt = sgd()
        update, scheduler = textbook(model, opt), lr_scheduler.CosineAnnealingLR(opt, 20)
        step = wrap(lambda x, y: [(update(x, y), scheduler.step())[0] for _ in range(2)])
        return [step(*batch()) for _ in range(6)], state_of(model, scheduler)

    assert both_ways(scenario).trace_count <= 2


def test_a_scheduler_of_epochs_moves_on_though_the_epoch_s_last_batch_is_skipped():
    model, optimizer = sgd()
    update = textbook(model, optimizer)
    by_update, by_epoch = (torch.optim.lr_scheduler.StepLR(optimizer, 100) for _ in range(2))

    @eager
    def step(x, y, is_last):
        update(x, y)
        by_update.step()
        if is_last:
            by_epoch.step()

    for make in (batch, nan_batch, batch):
        step(*nan_batch(), False), step(*batch(), False), step(*make(), True)
    assert (by_update.last_epoch, by_epoch.last_epoch) == (5, 3)
