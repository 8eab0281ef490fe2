"""Two real processes on gloo. One pair runs all the scenarios in two_ranks.py."""

import pytest
import ranks
import two_ranks


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return ranks.launch(two_ranks, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", two_ranks.SCENARIOS)
def test_scenario(results, name):
    ranks.assert_passed(results, name)
