"""Inputs for the indexer, and its comparison with the reference."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import aiter_like
from aiter_like.device import native_e4m3
from aiter_like.jit.target import target_for
from aiter_like.testing.formats import FP4
from aiter_like.testing.indexer import reference
from aiter_like.testing.mla.cases import Arguments, mla_arguments
from aiter_like.testing.quantize.reference import indexer_k_quant_and_cache
from aiter_like.testing.reference import cast, raw


def matrix_e4m3(device: torch.device) -> torch.dtype:
    """The format that the GPU multiplies, even if it is simulated."""
    return target_for(device).hardware.fp8 or torch.float8_e4m3fn


def _key_format(queries: torch.dtype, device: torch.device) -> torch.dtype:
    return queries if queries.itemsize == 1 else native_e4m3(device)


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
    cache_dtype = cache_dtype or _key_format(dtype, q.device)
    entry = 68 if cache_dtype == FP4 else 132
    cache = keys.new_empty((len(keys) // page_size, page_size, entry), dtype=cache_dtype)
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


def ragged_indexer_arguments(
    device: torch.device | str,
    kv_lens: Sequence[int],
    q_lens: Sequence[int],
    *,
    heads: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    cache_dtype: torch.dtype | None = None,
    index_dtype: torch.dtype = torch.int32,
) -> Arguments:
    """Causal requests whose keys lie one after another."""
    begins, ends = [], []
    for end, keys, tokens in zip(accumulate(kv_lens), kv_lens, q_lens, strict=True):
        begins += [end - keys] * tokens
        ends += [end - min(later, keys) for later in reversed(range(tokens))]
    q = torch.randn(len(ends), heads, 128, device=device)
    k = torch.randn(sum(kv_lens), 128, device=device)
    k_scale = k.abs().amax(1) / 224
    return {
        "q": cast(q, dtype),
        "weights": torch.randn(q.shape[:2], device=device),
        "k": cast(k / k_scale[:, None], cache_dtype or _key_format(dtype, q.device)),
        "k_scale": k_scale,
        "key_begins": torch.tensor(begins, dtype=index_dtype, device=device),
        "key_ends": torch.tensor(ends, dtype=index_dtype, device=device),
    }


def _op_of(a: Arguments) -> str:
    return "ragged_indexer_scores" if "k" in a else "indexer_scores"


def _tolerance(a: Arguments) -> float:
    """Sums are fp32, but NVIDIA's fp8 instructions keep about 14 bits of a head's 128 products.
    What the heads lose to that is independent."""
    q, k = a["q"], a["k"] if "k" in a else a["k_cache"]
    target = target_for(q.device)
    is_widened = k.dtype == FP4 and "sm90" in target.folders and q.shape[1] <= 64
    is_short = (
        target.vendor == "cuda"
        and q.dtype == target.hardware.fp8
        and (k.dtype == q.dtype or is_widened)
    )
    return 2**-9 / math.sqrt(q.shape[1]) if is_short else 1e-6


def assert_scores_match(scores: Tensor, a: Arguments) -> None:
    """Every product is exact, so the only error is that of summing them."""
    inputs = {k: v for k, v in a.items() if k != "out"}
    expected, magnitudes = getattr(reference, _op_of(a))(**inputs)
    is_close = (scores == expected) | ((scores - expected).abs() <= _tolerance(a) * magnitudes)
    assert is_close.all(), f"scores are wrong, the first at {(~is_close).nonzero()[0].tolist()}"


def run_and_check_indexer(a: Arguments) -> Tensor:
    """For the arguments of either op."""
    scores: Tensor = getattr(aiter_like, _op_of(a))(**a)
    aiter_like.synchronize()
    assert_scores_match(scores, a)
    return scores
