import pytest
import torch
import torch.nn.functional as F
from small_graphs import attention
from torch.nn.attention import SDPBackend

from amppass import ir
from amppass.passes.choose_attention_kernels import choose_attention_kernels


@pytest.mark.parametrize(
    ("backend", "is_fused"), [(SDPBackend.FLASH_ATTENTION, True), (SDPBackend.MATH, False)]
)
def test_attention_becomes_a_kernel_that_the_user_allows(backend, is_fused):
    g, out, qkv = attention()
    ir.notes(out).attention_backends = [backend]
    g.after_passes(choose_attention_kernels)
    assert not g.find(ir.attention) and any(map(ir.is_attention_kernel, g.nodes)) == is_fused
    torch.testing.assert_close(g.run()[0], F.scaled_dot_product_attention(*qkv))
