"""The checks themselves must fail on a single wrong element."""

import pytest
import torch

import operands
import reference


@pytest.mark.parametrize("factor", [1.02, torch.nan, torch.inf])
def test_the_bound_catches_one_wrong_element(factor):
    x, w = operands.floats(64, 256, device="cpu"), operands.weights(64, 256, device="cpu")
    y = reference.product(x, w)[0].bfloat16()
    reference.assert_within_bound(y, x, w, c=reference.FLOAT32_SUMS)
    y.view(-1)[y.argmax()] *= factor
    with pytest.raises(AssertionError, match="1 of 4096 elements"):
        reference.assert_within_bound(y, x, w, c=reference.FP8_TENSOR_CORES)


def test_bits_tell_the_zeros_apart():
    with pytest.raises(AssertionError, match="differ"):
        reference.assert_same_bits(torch.tensor([0.0]), torch.tensor([-0.0]))
