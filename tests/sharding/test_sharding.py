"""FSDP2 and DTensor on real processes. The scenarios are in the two modules named below."""

import on_four_ranks
import on_two_ranks
import pytest
import ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def of_two(folder):
    return ranks.launch(on_two_ranks, folder)


@pytest.fixture(scope="module")
def of_four(folder, of_two):
    """They load what the two have saved."""
    return ranks.launch(on_four_ranks, folder, count=4)


@pytest.mark.parametrize("name", on_two_ranks.SCENARIOS)
def test_on_two_ranks(of_two, name):
    ranks.assert_passed(of_two, name)


@pytest.mark.parametrize("name", on_four_ranks.SCENARIOS)
def test_on_four_ranks(of_four, name):
    ranks.assert_passed(of_four, name)
