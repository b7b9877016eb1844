"""The indexer's scores, in float64."""

from itertools import pairwise

import torch
from torch import Tensor

from aiter_like.testing.formats import FP4, dequantize
from aiter_like.testing.quantize.reference import cp_gather_indexer_k_quant_cache


def _scores_of_token(query: Tensor, weight: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    query, weight = query.double(), weight.double()
    return (keys @ query.T).relu() @ weight, keys.abs() @ (weight.abs() @ query.abs())


def _keys(k: Tensor, scales: Tensor) -> Tensor:
    """`scales` has four bytes for each key."""
    if k.shape[1] == 64:
        return dequantize(k.view(FP4), scales.view(torch.uint8))
    return k.double() * scales.view(torch.float32).reshape(-1, 1)


def indexer_scores(
    q: Tensor,
    weights: Tensor,
    k_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    max_kv_len: int,
    qo_indptr: Tensor | None = None,
    preshuffle: bool = False,
) -> tuple[Tensor, Tensor]:
    """The scores, and for each the sum of its terms' magnitudes, which bounds its rounding."""
    scores = q.new_full((len(q), max_kv_len), -torch.inf, dtype=torch.float64)
    magnitudes = torch.zeros_like(scores)
    bounds = range(len(q) + 1) if qo_indptr is None else qo_indptr.tolist()
    for request, (first, end) in enumerate(pairwise(bounds)):
        length, table = int(kv_lens[request]), page_table[request : request + 1]
        quantized = q.new_zeros(length, k_cache.shape[-1] - 4, dtype=torch.uint8).view(
            k_cache.dtype
        )
        scales = q.new_zeros(length, 1, dtype=torch.float32)
        ends = table.new_tensor([0, length])
        cp_gather_indexer_k_quant_cache(k_cache, quantized, scales, table, ends, preshuffle)
        keys = _keys(quantized, scales)
        is_padding = table[0, torch.arange(length, device=q.device) // k_cache.shape[1]] < 0
        for token in range(first, end):
            seen = max(length - (end - 1 - token), 0)
            mine, magnitudes[token, :seen] = _scores_of_token(q[token], weights[token], keys[:seen])
            scores[token, :seen] = mine.masked_fill(is_padding[:seen], -torch.inf)
    return scores, magnitudes


def ragged_indexer_scores(
    q: Tensor, weights: Tensor, k: Tensor, k_scale: Tensor, key_begins: Tensor, key_ends: Tensor
) -> tuple[Tensor, Tensor]:
    """The same two results."""
    scores = q.new_full((len(q), len(k)), -torch.inf, dtype=torch.float64)
    magnitudes = torch.zeros_like(scores)
    keys = _keys(k, k_scale)
    for token, seen in enumerate(map(slice, key_begins.tolist(), key_ends.tolist())):
        mine = _scores_of_token(q[token], weights[token], keys[seen])
        scores[token, seen], magnitudes[token, seen] = mine
    return scores, magnitudes
