"""Two real processes on gloo. One pair runs all the scenarios in trainers_on_two_ranks.py."""

import pytest
import ranks
import trainers_on_two_ranks


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return ranks.launch(trainers_on_two_ranks, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", trainers_on_two_ranks.SCENARIOS)
def test_scenario(results, name):
    ranks.assert_passed(results, name)
