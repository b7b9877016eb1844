"""flash-attention 2, forward only. lse is in base e, has tokens last, and is +inf with no keys."""

from typing import Any

import torch
from torch import Tensor

from aiter_like.compat._flash import Keys, attend, require_layouts
from aiter_like.compat._requests import even_indptr
from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.ops.kv_cache.paged import append_paged_kv_cache
from aiter_like.ops.rope import apply_rope_with_tables

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Window = tuple[int, int]


def _unpacked(op: str, packed: Tensor, count: int) -> tuple[Tensor, ...]:
    if packed.dim() < 4 or packed.shape[-3] != count:
        raise ValueError(
            f"{op}: the packed tensor must have shape [..., {count}, heads, d], "
            f"got {list(packed.shape)}"
        )
    return packed.unbind(-3)


def _infinite_if_empty(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse.isneginf(), torch.inf)


# fmt: off
def _forward(
    op: str, qkv: tuple[Tensor, ...], cu_seqlens_q: Tensor | None, keys: Keys,
    dropout_p: float, softmax_scale: float | None, causal: bool, window_size: _Window,
    softcap: float, alibi_slopes: Tensor | None, return_attn_probs: bool,
) -> Any:
    """With `return_attn_probs`, also lse and an empty tensor: all that there is without dropout."""
    refuse_unless_default(op, dropout_p=(dropout_p, 0.0))
    q, k, v = qkv
    out, lse = attend(
        op, q, k, v, cu_seqlens_q, keys, sm_scale=softmax_scale, causal=causal,
        window_size=window_size, logits_soft_cap=max(softcap, 0.0), alibi_slopes=alibi_slopes,
        return_lse=return_attn_probs,
    )
    return (out, _infinite_if_empty(lse), q.new_empty(0)) if return_attn_probs else out


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: _Window = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    return _forward(
        "flash_attn_func", (q, k, v), None, Keys(),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        return_attn_probs,
    )


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: _Window = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    op = "flash_attn_kvpacked_func"
    return _forward(
        op, (q, *_unpacked(op, kv, 2)), None, Keys(),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        return_attn_probs,
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: _Window = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    op = "flash_attn_qkvpacked_func"
    return _forward(
        op, _unpacked(op, qkv, 3), None, Keys(),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: _Window = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:
    keys = Keys(cu_seqlens_k)
    if block_table is not None:
        keys = Keys(None, cu_seqlens_k.diff(), block_table)
    return _forward(
        "flash_attn_varlen_func", (q, k, v), cu_seqlens_q, keys,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        return_attn_probs,
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: _Window = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    op = "flash_attn_varlen_kvpacked_func"
    return _forward(
        op, (q, *_unpacked(op, kv, 2)), cu_seqlens_q, Keys(cu_seqlens_k),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        return_attn_probs,
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: _Window = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    op = "flash_attn_varlen_qkvpacked_func"
    return _forward(
        op, _unpacked(op, qkv, 3), cu_seqlens, Keys(cu_seqlens),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        return_attn_probs,
    )


def _positions(starts: Tensor, count: int, step: int = 1) -> Tensor:
    return (starts[:, None] + step * torch.arange(count, device=starts.device)).flatten()


def _slots_after(op: str, leftpad: Tensor, table: Tensor, page_size: int) -> Tensor:
    """A table of pages of one key. The padding's are negative, since it may hold NaN, which a mask
    would let through."""
    if leftpad.shape != (len(table),):
        raise ValueError(
            f"{op}: cache_leftpad must have shape [batch={len(table)}], got {list(leftpad.shape)}"
        )
    slots = _positions(table.flatten().long() * page_size, page_size)
    keys = torch.arange(table.shape[1] * page_size, device=table.device)
    return slots.view(len(table), len(keys)).where(keys >= leftpad[:, None], -1)


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: _Window = (-1, -1),
    softcap: float = 0.0, rotary_interleaved: bool = True, alibi_slopes: Tensor | None = None,
    num_splits: int = 0, return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v`, if given, after each request's `cache_seqlens` keys; then attends."""
    op = "flash_attn_with_kvcache"
    require_layouts(op, q, None, v_cache, Keys())
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError(f"{op}: give block_table or cache_batch_idx, not both")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError(f"{op}: k and v must be given together, and with cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError(f"{op}: rotary_cos and rotary_sin must be given together, and with k")
    batch, table = len(q), block_table
    requests = torch.arange(batch, dtype=torch.int32, device=q.device)
    if table is None:
        table = (requests if cache_batch_idx is None else cache_batch_idx)[:, None]
    capacity = table.shape[1] * v_cache.shape[1]
    lens = capacity if cache_seqlens is None else cache_seqlens
    lens = lens if isinstance(lens, Tensor) else torch.full_like(requests, lens)
    if k is not None and v is not None:
        positions, new = _positions(lens, k.shape[1]), k.flatten(0, 1)
        if rotary_cos is not None and rotary_sin is not None:
            tables = rotary_cos, rotary_sin, not rotary_interleaved
            new = apply_rope_with_tables(positions, new, None, *tables)[0]
            # Without a mask, version 2 rotates all of a request's queries as its first.
            at = _positions(lens, q.shape[1], int(causal or max(window_size) >= 0))
            q = apply_rope_with_tables(at, q.flatten(0, 1), None, *tables)[0].view(q.shape)
        append_paged_kv_cache(
            new, v.flatten(0, 1), requests.repeat_interleave(k.shape[1]), positions,
            (k_cache, v_cache), table.flatten(), even_indptr(batch, table.shape[1], q.device), None,
        )
        lens = lens + k.shape[1]
    if cache_leftpad is not None:
        table = _slots_after(op, cache_leftpad, table, v_cache.shape[1])
        k_cache, v_cache = (cache.flatten(0, 1)[:, None] for cache in (k_cache, v_cache))
    out, lse = attend(
        op, q, k_cache, v_cache, None, Keys(None, lens, table), sm_scale=softmax_scale,
        causal=causal, window_size=window_size, logits_soft_cap=max(softcap, 0.0),
        alibi_slopes=alibi_slopes, return_lse=return_softmax_lse,
    )
    return (out, _infinite_if_empty(lse)) if return_softmax_lse else out
# fmt: on
