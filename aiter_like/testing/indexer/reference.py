"""The indexer's scores, in float64."""

from itertools import pairwise

import torch
from torch import Tensor

from aiter_like.testing.quantize.reference import cp_gather_indexer_k_quant_cache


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
        codes = k_cache.new_zeros(length, q.shape[-1])
        scales = q.new_zeros(length, 1, dtype=torch.float32)
        ends = table.new_tensor([0, length])
        cp_gather_indexer_k_quant_cache(k_cache, codes, scales, table, ends, preshuffle)
        keys = codes.double() * scales
        is_padding = table[0, torch.arange(length, device=q.device) // k_cache.shape[1]] < 0
        for token in range(first, end):
            seen = max(length - (end - 1 - token), 0)
            query, weight = q[token].double(), weights[token].double()
            mine = (keys[:seen] @ query.T).relu() @ weight
            scores[token, :seen] = mine.masked_fill(is_padding[:seen], -torch.inf)
            magnitudes[token, :seen] = keys[:seen].abs() @ (weight.abs() @ query.abs())
    return scores, magnitudes
