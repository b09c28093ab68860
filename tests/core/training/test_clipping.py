"""Making the gradient of a bad update zero."""

import math

import pytest
import torch

from gaudi_core.training.clipping import _clip_together, _zero_if


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 1.0])
def test_a_gradient_of_any_dtype_and_layout_is_zeroed_only_if_one_value_is_not_finite(bad):
    dtypes = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    gradients = [torch.tensor([[1, -2, 3], [4, 5, bad]], dtype=dtype).t() for dtype in dtypes] + [torch.tensor(-1.0)]
    wanted = [each.clone() if math.isfinite(bad) else torch.zeros_like(each) for each in gradients]
    _, is_discarded = _clip_together(math.inf, gradients, torch.ones(()))
    assert is_discarded.item() != math.isfinite(bad)
    _zero_if(torch.tensor(False), gradients)  # a GPU does so in every good update, where a CPU skips it
    torch.testing.assert_close(gradients, wanted, rtol=0, atol=0)
