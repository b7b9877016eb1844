"""Inputs for the indexer, and its comparison with the reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import aiter_like
from aiter_like.device import native_e4m3
from aiter_like.testing.indexer import reference
from aiter_like.testing.mla.cases import Arguments, mla_arguments
from aiter_like.testing.quantize.reference import indexer_k_quant_and_cache
from aiter_like.testing.reference import cast, raw


def indexer_arguments(
    device: torch.device | str,
    kv_lens: Sequence[int],
    q_lens: Sequence[int] | None = None,
    *,
    heads: int = 64,
    page_size: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    cache_dtype: torch.dtype | None = None,
    preshuffle: bool = False,
    **options: Any,
) -> Arguments:
    """Shuffled pages, with NaN in every row that no request holds."""
    dense = mla_arguments(
        device, kv_lens, q_lens, heads=heads, latent_dim=128, rope_dim=0, page_size=page_size,
        **options,
    )  # fmt: skip
    q, keys = dense["q_nope"], dense["ckv_cache"].flatten(0, 1)
    cache_dtype = cache_dtype or native_e4m3(q.device)
    cache = keys.new_empty((len(keys) // page_size, page_size, 132), dtype=cache_dtype)
    raw(cache).fill_(0xFF)
    slots = torch.arange(len(keys), device=device).masked_fill(keys[:, 0].isnan(), -1)
    indexer_k_quant_and_cache(keys, cache, slots, 128, None, preshuffle)
    return {
        "q": cast(q, dtype),
        "weights": torch.randn(q.shape[:2], device=device),
        "k_cache": cache,
        **{name: dense[name] for name in ("page_table", "kv_lens", "qo_indptr")},
        "max_kv_len": max(kv_lens, default=0),
        "preshuffle": preshuffle,
    }


def assert_scores_match(scores: Tensor, a: Arguments) -> None:
    """Every product is exact, so the only error is that of summing them in fp32."""
    expected, magnitudes = reference.indexer_scores(**{k: v for k, v in a.items() if k != "out"})
    is_close = (scores == expected) | ((scores - expected).abs() <= 1e-6 * magnitudes)
    assert is_close.all(), f"scores are wrong, the first at {(~is_close).nonzero()[0].tolist()}"


def run_and_check_indexer(a: Arguments) -> Tensor:
    scores = aiter_like.indexer_scores(**a)
    aiter_like.synchronize()
    assert_scores_match(scores, a)
    return scores
