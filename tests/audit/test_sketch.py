import math

import pytest
import torch

from amppass.audit.sketch import relative_error, sketch


def error(exact, rounded):
    return relative_error([(sketch(exact), sketch(rounded))])


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e20])
@pytest.mark.parametrize("density", [1.0, 1e-2, 1e-4])
def test_the_error_is_close_to_that_of_the_whole_tensors(size, density):
    exact = torch.randn(300, 1000) + 3
    noise = torch.randn_like(exact) * (torch.rand_like(exact) < density)
    found = error(size * exact, size * (exact + noise).T.contiguous().T)
    assert found == pytest.approx(float(noise.norm() / exact.norm()), rel=0.1)
    assert sketch(size * exact).typical == pytest.approx(size * math.sqrt(10), rel=0.01)


def test_an_infinity_is_an_error_unless_fp32_has_it_too():
    masked = torch.tensor([3.0, 4.0, -torch.inf])
    assert error(masked, masked * 1.5) == 0.5
    assert error(torch.ones(3), masked) == math.inf
