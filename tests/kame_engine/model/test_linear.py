import pytest
import torch
from torch.nn import functional

from kame_engine.model import linear


@pytest.mark.parametrize("form", [linear.dense, linear.panelled])
@pytest.mark.parametrize("shape", [(8, 8), (70, 100), (544, 500)], ids=str)
@pytest.mark.parametrize("gelu", [False, True])
def test_every_form_gives_the_plain_product_for_any_rows(form, shape, gelu):
    weight, bias = torch.randn(shape) / 20, torch.randn(shape[0])
    product = form(weight, bias, gelu)
    for rows in (1, 2, 16, 3):
        x = torch.randn(rows, shape[1])
        expected = functional.linear(x, weight, bias)
        torch.testing.assert_close(product(x), functional.gelu(expected) if gelu else expected)
