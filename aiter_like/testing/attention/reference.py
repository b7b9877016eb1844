"""References for paged and ragged attention, in float64."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from aiter_like.ops.attention.gqa import AttentionRope, Scale
from aiter_like.testing.formats import FP4, dequantize
from aiter_like.testing.mla.reference import attend
from aiter_like.testing.reference import raw

# A request's length, the positions of its keys that exist, and those keys and their values.
RequestKeys = tuple[int, Tensor, Tensor, Tensor]

_SCORES_AT_ONCE = 1 << 26


def rotated(x: Tensor, positions: Tensor, rope: AttentionRope, dtype: torch.dtype) -> Tensor:
    """Rounded to `dtype`, as if it had been rotated before it was stored."""
    width = x.shape[-1]
    exponents = torch.arange(0, width, 2, dtype=torch.float64, device=x.device) / width
    angles = (positions.double() / rope.scale)[:, None, None] * rope.theta**-exponents
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1).to(dtype).double()


def _per_head(scale: Scale, request: int, like: Tensor) -> Tensor:
    scale = torch.as_tensor(1 if scale is None else scale, dtype=like.dtype).to(like)
    return (scale[request] if scale.ndim == 2 and scale.numel() > 1 else scale).reshape(-1, 1)


def causal_of(causal: bool | Tensor | None, mask: Tensor | None) -> bool | Tensor:
    return mask is None if causal is None or (mask is not None and mask.ndim == 1) else causal


def _rows(table: Tensor, request: int, heads: Tensor, queries: Tensor, all_heads: int) -> Tensor:
    """[queries, heads, columns] of a table [batch, heads, queries, columns] that may broadcast."""
    table = table[request % len(table)]
    return table[heads * len(table) // all_heads, queries[:, None] % table.shape[1]]


def _attention(
    q: Tensor,
    value_dim: int,
    starts: list[int],
    keys_of: Callable[[int], RequestKeys],
    *,
    sm_scale: float | None = None,
    causal: bool | Tensor | None = None,
    window_left: int = -1,
    window_right: int = -1,
    chunk_size: int = 0,
    bidirectional_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    mask: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_size: int | tuple[int, int] = 128,
    logits_soft_cap: float | None = None,
    alibi_slopes: Tensor | None = None,
    symmetric_alibi: bool = False,
    bias: Tensor | None = None,
    rope: AttentionRope | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    out = q.new_zeros(*q.shape[:2], value_dim, dtype=torch.float64)
    lse = out.new_full(q.shape[:2], -torch.inf)
    sm_scale = q.shape[-1] ** -0.5 if sm_scale is None else sm_scale
    rounded_to = torch.bfloat16 if q.itemsize == 1 else q.dtype
    causal = causal_of(causal, mask)
    block_queries, block_keys = (block_size,) * 2 if isinstance(block_size, int) else block_size
    mask_start, mask_alignment = 0, 1
    if mask is not None and mask.dtype == torch.uint8:
        bits = mask[:, None] >> torch.arange(8, device=q.device) & 1
        mask, mask_alignment = bits.flatten().bool(), 8

    for request, (begin, end) in enumerate(pairwise(starts)):
        length, key_at, k, v = keys_of(request)
        query_at = torch.arange(length - (end - begin), length, device=q.device)
        if window_left >= 0:
            kept = key_at >= length - (end - begin) - window_left
            key_at, k, v = key_at[kept], k[kept], v[kept]
        queries, shown = q[begin:end].double(), None
        if rope is not None:
            offset = 0 if rope.k_offsets is None else rope.k_offsets[request].long()
            given = rope.q_positions
            positions = query_at + offset if given is None else given[begin:end]
            queries = rotated(queries, positions, rope, rounded_to)
            k = rotated(k, key_at + offset, rope, rounded_to)
        all_heads, kv_heads = q.shape[1], k.shape[1]
        group = all_heads // kv_heads
        query_scales = _per_head(q_scale, request, k).expand(kv_heads, 1)
        queries = queries * query_scales.repeat_interleave(group, 0)
        k, v = k * _per_head(k_scale, request, k), v * _per_head(v_scale, request, v)
        if mask is not None and mask.ndim == 1:
            size = (end - begin) * length
            shown = mask[mask_start : mask_start + size].view(end - begin, length)[:, key_at]
            mask_start += -(-size // mask_alignment) * mask_alignment
        ahead = 0 if (causal[request] if isinstance(causal, Tensor) else causal) else window_right

        step = max(_SCORES_AT_ONCE // max(group * length, 1), 1)
        for first in range(0, end - begin, step):
            rows = torch.arange(first, min(first + step, end - begin), device=q.device)
            at = query_at[rows, None]
            distance = key_at - at
            visible = (distance <= ahead) | (ahead < 0)
            if bidirectional_ranges is not None:
                for low, high in bidirectional_ranges[request].tolist():
                    visible |= (max(low, 0) <= at) & (at < high) & (key_at < high)
            if window_left >= 0:
                visible &= distance >= -window_left
            if chunk_size:
                visible &= key_at // chunk_size == at // chunk_size
            if tree_mask is not None and end - begin <= tree_mask.shape[1]:
                column = key_at - query_at[0]
                visible &= (column < 0) | tree_mask[begin + rows][:, column.clamp(min=0)]
            if shown is not None:
                visible &= shown[rows]
            for kv_head in range(kv_heads):
                heads = torch.arange(kv_head * group, (kv_head + 1) * group, device=q.device)
                where = request, heads, rows, all_heads
                scores = sm_scale * queries[rows[:, None], heads] @ k[:, kv_head].T
                if logits_soft_cap:
                    scores = logits_soft_cap * torch.tanh(scores / logits_soft_cap)
                if alibi_slopes is not None:
                    slopes = _per_head(alibi_slopes, request, k)[heads]
                    scores += slopes * (-distance.abs() if symmetric_alibi else distance)[:, None]
                if bias is not None:
                    scores += _rows(bias, *where)[..., key_at]
                if mask is not None and mask.ndim == 4:
                    scores.masked_fill_(~_rows(mask, *where)[..., key_at], -torch.inf)
                if block_indices is not None:
                    if block_indices.ndim == 3:
                        by_token = block_indices[begin:end].transpose(0, 1)[None]
                        blocks = _rows(by_token, *where)
                    else:
                        blocks = _rows(
                            block_indices, request, heads, rows // block_queries, all_heads
                        )
                    count = -(-length // block_keys)
                    listed = visible.new_zeros(*blocks.shape[:2], count + 1)
                    listed.scatter_(
                        2, blocks.long().where(blocks >= 0, count).clamp(max=count), True
                    )
                    scores.masked_fill_(~listed[..., key_at // block_keys], -torch.inf)
                result, total = attend(
                    scores, v[:, kv_head], visible, None if sinks is None else sinks[heads]
                )
                out[begin + rows[:, None], heads] = result.masked_fill(
                    total.isneginf()[..., None], 0
                )
                lse[begin + rows[:, None], heads] = total
    return out, lse


def width_of(cache: Tensor) -> int:
    return cache.shape[-1] * (2 if cache.dtype == FP4 else 1)


def _read(cache: Tensor, scales: Tensor | None, where: Any) -> Tensor:
    rows = raw(cache)[where].view(cache.dtype)
    return (
        rows.double() if scales is None else dequantize(rows, raw(scales)[where].view(scales.dtype))
    )


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    qo_indptr: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    k_group_scale: Tensor | None = None,
    v_group_scale: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The output and lse."""

    def keys_of(request: int) -> RequestKeys:
        length, page_size = int(kv_lens[request]), k_cache.shape[1]
        listed = page_table[request] if kv_indptr is None else page_table[int(kv_indptr[request]) :]
        at = torch.arange(length, device=q.device)
        at = at[listed[at // page_size] >= 0]
        where = listed[at // page_size].long(), at % page_size
        return (
            length,
            at,
            _read(k_cache, k_group_scale, where),
            _read(v_cache, v_group_scale, where),
        )

    starts = list(range(len(q) + 1)) if qo_indptr is None else qo_indptr.tolist()
    return _attention(q, width_of(v_cache), starts, keys_of, **options)


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    *,
    k_group_scale: Tensor | None = None,
    v_group_scale: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The output and lse."""

    def keys_of(request: int) -> RequestKeys:
        begin, end = kv_indptr[request : request + 2].tolist()
        at = torch.arange(end - begin, device=q.device)
        return (
            end - begin,
            at,
            _read(k, k_group_scale, begin + at),
            _read(v, v_group_scale, begin + at),
        )

    return _attention(q, width_of(v), qo_indptr.tolist(), keys_of, **options)
