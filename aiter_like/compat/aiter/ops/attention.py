"""`aiter.ops.attention`: paged decode, and the schedule of `aiter.mla`."""

from typing import Any

import torch
from torch import Tensor

from aiter_like.compat._requests import lengths_in_keys, request_of_each_token
from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.compat.aiter.mla import get_mla_metadata_info_v1, get_mla_metadata_v1
from aiter_like.compat.flashinfer._attention import token_major
from aiter_like.device import native_e4m3
from aiter_like.ops.attention.gqa import paged_attention

__all__ = [
    "get_mla_metadata_info_v1",
    "get_mla_metadata_v1",
    "paged_attention_ragged",
    "paged_attention_v1",
]


# fmt: off
def _decode(
    op: str, query: Tensor, caches: tuple[Tensor, Tensor], kv_cache_dtype: str,
    kv_cache_layout: str, k_scale: Tensor | None, v_scale: Tensor | None, mtp: int, **options: Any,
) -> None:
    """As in aiter, the scales apply only to an fp8 cache, which may come as bytes."""
    refuse_unless_default(op, mtp=(mtp, 1))
    k, v = token_major(op, kv_cache_layout, *caches)
    names = ("fp8", "fp8_e4m3") if k.itemsize == 1 else ("auto",)
    if kv_cache_dtype not in names:
        raise ValueError(
            f"{op}: for a {k.dtype} cache, kv_cache_dtype must be {' or '.join(map(repr, names))}, "
            f"got {kv_cache_dtype!r}"
        )
    if k.dtype == torch.uint8:
        k, v = (cache.view(native_e4m3(k.device)) for cache in (k, v))
    if k.itemsize == 1:
        options |= {"k_scale": k_scale, "v_scale": v_scale}
    paged_attention(query, k, v, **options)


def paged_attention_v1(
    out: Tensor, workspace_buffer: Tensor, query: Tensor, key_cache: Tensor, value_cache: Tensor,
    scale: float, block_tables: Tensor, cu_query_lens: Tensor | None, context_lens: Tensor,
    max_context_len: int, alibi_slopes: Tensor | None, kv_cache_dtype: str, kv_cache_layout: str,
    logits_soft_cap: float, k_scale: Tensor | None, v_scale: Tensor | None,
    fp8_out_scale: Tensor | None = None, partition_size: int = 256, mtp: int = 1,
    sliding_window: int = 0,
) -> Tensor:
    """A request with several queries leaves its rows of `out` alone."""
    if cu_query_lens is not None:
        decodes, kept = cu_query_lens.diff() == 1, out.clone()
        context_lens = context_lens * decodes
    _decode(
        "paged_attention_v1", query, (key_cache, value_cache), kv_cache_dtype, kv_cache_layout,
        k_scale, v_scale, mtp, page_table=block_tables, kv_lens=context_lens,
        qo_indptr=cu_query_lens, sm_scale=scale, window_left=max(sliding_window, 0) - 1,
        logits_soft_cap=logits_soft_cap, alibi_slopes=alibi_slopes, out_scale=fp8_out_scale,
        out=out,
    )
    if cu_query_lens is not None:
        is_written = decodes[request_of_each_token(cu_query_lens, len(out))]
        out.copy_(out.where(is_written[:, None, None], kept))
    return out


def paged_attention_ragged(
    out: Tensor, workspace_buffer: Tensor, query: Tensor, key_cache: Tensor, value_cache: Tensor,
    scale: float, kv_indptr: Tensor, kv_page_indices: Tensor, kv_last_page_lens: Tensor | None,
    block_size: int, max_num_partitions: int, alibi_slopes: Tensor | None, kv_cache_dtype: str,
    kv_cache_layout: str, logits_soft_cap: float, k_scale: Tensor | None, v_scale: Tensor | None,
    fp8_out_scale: Tensor | None = None, partition_size: int = 256, mtp: int = 1,
) -> Tensor:
    op, kv_indptr = "paged_attention_ragged", kv_indptr[: len(query) + 1]
    page_size = token_major(op, kv_cache_layout, key_cache)[0].shape[1]
    if block_size != page_size:
        raise ValueError(f"{op}: block_size must be the cache's {page_size}, got {block_size}")
    if kv_last_page_lens is None and page_size != 1:
        raise ValueError(f"{op}: pages of {page_size} keys need kv_last_page_lens, got None")
    last_page_lens = None if page_size == 1 else kv_last_page_lens
    _decode(
        op, query, (key_cache, value_cache), kv_cache_dtype, kv_cache_layout, k_scale, v_scale, mtp,
        page_table=kv_page_indices, kv_indptr=kv_indptr,
        kv_lens=lengths_in_keys(kv_indptr, last_page_lens, page_size),
        sm_scale=scale, logits_soft_cap=logits_soft_cap, alibi_slopes=alibi_slopes,
        out_scale=fp8_out_scale, out=out,
    )
    return out
# fmt: on
