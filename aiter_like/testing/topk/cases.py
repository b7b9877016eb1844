"""Top-k's comparison with the reference."""

from typing import Any

from torch import Tensor

import aiter_like
from aiter_like.testing import assert_same_bits
from aiter_like.testing.topk import reference


def run_and_check_top_k(scores: Tensor, k: int, **options: Any) -> tuple[Tensor, Tensor]:
    """Holds the set, its order and the values to the reference, and returns the op's results."""
    values, indices = aiter_like.top_k(scores, k, **options)
    expected_values, expected_indices = reference.top_k(scores, k, **options)
    assert_same_bits(indices, expected_indices)
    is_nan = expected_values.isnan()  # torch may change a NaN's bits as it moves it
    assert_same_bits(values.isnan().int(), is_nan.int())
    assert_same_bits(values.masked_fill(is_nan, 0), expected_values.masked_fill(is_nan, 0))
    return values, indices
