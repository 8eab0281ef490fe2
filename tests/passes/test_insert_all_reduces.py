import torch
from small_graphs import Graph, aten

from amppass import ir
from amppass.passes.insert_all_reduces import FIRST_BUCKET_BYTES, insert_all_reduces


def test_a_full_bucket_is_sent_at_once_and_its_users_wait_until_the_end():
    g = Graph()
    for name, size in {"large": FIRST_BUCKET_BYTES // 4, "a": 2, "b": 3}.items():
        gradient = g.emit(aten.neg.default, g.given(name, torch.ones(size)))
        g.add_output(g.emit(aten.abs.default, g.emit(ir.average, gradient, "group", 2)))
    ops = g.after_passes(insert_all_reduces).ops()
    assert [op for op in ops if op in ("neg", "abs", "all_reduce", "wait_tensor")] == [
        *("neg", "all_reduce", "neg", "neg", "all_reduce"),
        *("wait_tensor", "wait_tensor", "abs", "abs", "abs"),
    ]
    sent = g.find(ir.collectives.all_reduce.default)
    assert [len(ir.val(node)) for node in sent] == [FIRST_BUCKET_BYTES // 4, 5]
