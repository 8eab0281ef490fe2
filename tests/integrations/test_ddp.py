"""Two real processes on gloo. One pair runs all the scenarios in trainers_on_two_ranks.py."""

import pytest
import ranks
import torch
import trainers_on_two_ranks
from hf_runs import Bigrams, trainer_for
from support import assert_same

from amppass.integrations.transformers import attach


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def results(folder):
    return ranks.launch(trainers_on_two_ranks, folder)


@pytest.mark.parametrize("name", trainers_on_two_ranks.SCENARIOS)
def test_scenario(results, name):
    ranks.assert_passed(results, name)


def test_one_process_takes_the_masters_that_two_have_saved(results, folder):
    alone = trainer_for(folder / "alone", Bigrams().bfloat16())
    step = attach(alone, backend="eager")
    alone._load_scaler(folder / "trainer" / "checkpoint-1")
    want = torch.load(folder / "masters_0.pt")
    assert "self.model.lm_head.weight.exp_avg" in want
    assert_same(trainers_on_two_ranks.masters_of(step), want)
