"""`aiter.ops.mha`, forward only. lse is in base e, has tokens last, and counts sinks."""

from typing import Any

import torch
from torch import Tensor

from aiter_like.compat._flash import Keys, attend, window_options
from aiter_like.compat._requests import lengths_in_keys, request_of_each_token
from aiter_like.compat._unsupported import refuse_unless_default, refuse_unless_none
from aiter_like.ops.attention.gqa import paged_attention

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "mha_batch_prefill_func"]

_Window = tuple[int, ...]


def _window(op: str, size: _Window, dropout_p: float, return_attn_probs: bool) -> _Window:
    """Refuses what all three leave out. A third size would be a number of sink tokens."""
    refuse_unless_default(
        op, dropout_p=(dropout_p, 0.0), return_attn_probs=(return_attn_probs, False),
        **{"window_size[2]": (sum(size[2:]), 0)},
    )  # fmt: skip
    return tuple(size[:2])


def _for_each_head(bias: Tensor | None) -> Tensor | None:
    """From [queries, keys] or [batch, queries, keys]."""
    return None if bias is None else (bias[None] if bias.dim() == 2 else bias).unsqueeze(1)


def _for_each_request(
    op: str, bias: Tensor | None, tokens: int, cu_seqlens_q: Tensor, max_seqlen_q: int
) -> Tensor | None:
    """From a row for each query token of the batch."""
    if bias is None:
        return None
    if bias.dim() != 2 or len(bias) != tokens:
        raise ValueError(
            f"{op}: bias must have shape [tokens={tokens}, max_seqlen_k], got {list(bias.shape)}"
        )
    # A single row would stand for any number of queries, and so hide a `max_seqlen_q` that is low.
    queries = torch.arange(min(max(max_seqlen_q, 2), tokens), device=bias.device)
    return bias[(cu_seqlens_q[:-1, None, None] + queries).clamp(0, tokens - 1)].contiguous()


# fmt: off
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: _Window = (-1, -1), bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None, deterministic: bool = True, return_lse: bool = False,
    return_attn_probs: bool = False, how_v3_bf16_cvt: int = 1, cu_seqlens_q: object = None,
    cu_seqlens_kv: object = None, sink_ptr: Tensor | None = None,
) -> Any:
    op = "flash_attn_func"
    refuse_unless_none(op, cu_seqlens_q=cu_seqlens_q, cu_seqlens_kv=cu_seqlens_kv)
    out, lse = attend(
        op, q, k, v, None, Keys(), sm_scale=softmax_scale, causal=causal,
        window_size=_window(op, window_size, dropout_p, return_attn_probs), sinks=sink_ptr,
        bias=_for_each_head(bias), alibi_slopes=alibi_slopes, return_lse=return_lse,
    )
    return (out, lse) if return_lse else out


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, min_seqlen_q: int = 0, dropout_p: float = 0.0,
    softmax_scale: float | None = None, logits_soft_cap: float = 0.0, causal: bool = False,
    window_size: _Window = (-1, -1), bias: Tensor | None = None, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_lse: bool = False, return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1, block_table: Tensor | None = None, out: Tensor | None = None,
    cu_seqlens_q_padded: object = None, cu_seqlens_k_padded: object = None,
    sink_ptr: Tensor | None = None,
) -> Any:
    """A request with no more than `min_seqlen_q` queries leaves its rows of `out` alone."""
    op = "flash_attn_varlen_func"
    refuse_unless_none(
        op, cu_seqlens_q_padded=cu_seqlens_q_padded, cu_seqlens_k_padded=cu_seqlens_k_padded
    )
    keys = Keys(cu_seqlens_k)
    if block_table is not None:
        keys = Keys(None, cu_seqlens_k.diff(), block_table)
    kept = out.clone() if out is not None and min_seqlen_q > 0 else None
    out, lse = attend(
        op, q, k, v, cu_seqlens_q, keys, sm_scale=softmax_scale, causal=causal,
        window_size=_window(op, window_size, dropout_p, return_attn_probs), sinks=sink_ptr,
        logits_soft_cap=logits_soft_cap, alibi_slopes=alibi_slopes, out=out, return_lse=return_lse,
        bias=_for_each_request(op, bias, len(q), cu_seqlens_q, max_seqlen_q),
    )
    if kept is not None:
        is_long = cu_seqlens_q.diff()[request_of_each_token(cu_seqlens_q, len(q))] > min_seqlen_q
        out.copy_(out.where(is_long[:, None, None], kept))
    return (out, lse) if return_lse else out


def mha_batch_prefill_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, kv_indptr: Tensor,
    kv_page_indices: Tensor, max_seqlen_q: int, max_seqlen_k: int, dropout_p: float = 0.0,
    softmax_scale: float | None = None, logits_soft_cap: float = 0.0, causal: bool = False,
    window_size: _Window = (-1, -1), alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_lse: bool = False, return_attn_probs: bool = False,
    out: Tensor | None = None, kv_last_page_lens: Tensor | None = None,
) -> Any:
    """k, v: [keys, kv_heads, d] for pages of one key, or [pages, page_size, kv_heads, d]."""
    op = "mha_batch_prefill_func"
    left, right = _window(op, window_size, dropout_p, return_attn_probs)
    window, kv_indptr = window_options(left, 0 if causal else right), kv_indptr[: len(cu_seqlens_q)]
    k, v = (x[:, None] if x.dim() == 3 else x for x in (k, v))
    if kv_last_page_lens is None and k.shape[1] != 1:
        raise ValueError(f"{op}: pages of {k.shape[1]} keys need kv_last_page_lens, got None")
    result = paged_attention(
        q, k, v, kv_page_indices, lengths_in_keys(kv_indptr, kv_last_page_lens, k.shape[1]),
        qo_indptr=cu_seqlens_q, kv_indptr=kv_indptr, sm_scale=softmax_scale, **window,
        logits_soft_cap=logits_soft_cap, alibi_slopes=alibi_slopes, out=out, return_lse=return_lse,
        symmetric_alibi=alibi_slopes is not None and not window["causal"],
    )
    return (result[0], result[1].T.contiguous()) if return_lse else result
# fmt: on
