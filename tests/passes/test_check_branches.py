import pytest
from small_graphs import Graph, aten

from amppass.passes.check_branches import check_branches


@pytest.mark.parametrize(("seen", "trusted", "written"), [(1, 0, 6), (0, 0, 3), (0, 1, 6)])
def test_a_write_is_made_only_if_the_guess_holds_or_is_trusted(seen, trusted, written):
    g = Graph()
    w = g.given("w", 3.0, "parameter")
    g.assume(g.given("condition", seen), 1)
    g.write(w, g.emit(aten.mul.Tensor, w, 2))
    outputs = g.after_passes(check_branches).run(trusted=trusted)
    assert g.values["w"] == written and outputs["branches"][0] == seen
