from small_graphs import aten, linear_step

from amppass import ir
from amppass.passes.name_values import name_values


def test_each_value_has_its_own_id_and_a_derivative_shares_the_site():
    g = linear_step().after_passes(name_values)
    assert len({ir.notes(node).value_id for node in g.nodes}) == len(g.nodes)
    names = [(ir.notes(node).value_id, ir.target_of(node)) for node in g.find(aten.mm.default)]
    assert names == [("/mm#1", "#1/forward"), ("/mm#2", "#1/backward")]
