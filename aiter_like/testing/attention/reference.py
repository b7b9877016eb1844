"""References for paged and ragged attention, in float64."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from aiter_like.ops.attention.gqa import AttentionRope, Scale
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


def _per_head(scale: Scale, like: Tensor) -> Tensor:
    return torch.as_tensor(1 if scale is None else scale, dtype=like.dtype).to(like).reshape(-1, 1)


def _attention(
    q: Tensor,
    value_dim: int,
    starts: list[int],
    keys_of: Callable[[int], RequestKeys],
    *,
    sm_scale: float | None = None,
    causal: bool = True,
    window_left: int = -1,
    window_right: int = -1,
    logits_soft_cap: float | None = None,
    mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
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
        if q_scale is not None:
            queries = queries * _per_head(q_scale, k).repeat_interleave(
                q.shape[1] // len(_per_head(q_scale, k)), 0
            )
        k, v = k * _per_head(k_scale, k), v * _per_head(v_scale, v)
        if mask is not None:
            size = (end - begin) * length
            shown = mask[mask_start : mask_start + size].view(end - begin, length)[:, key_at]
            mask_start += -(-size // mask_alignment) * mask_alignment

        group = q.shape[1] // k.shape[1]
        step = max(_SCORES_AT_ONCE // max(group * length, 1), 1)
        for first in range(0, end - begin, step):
            rows = slice(first, first + step)
            distance = key_at - query_at[rows, None]
            visible = (distance <= 0) | (not causal) if shown is None else shown[rows]
            if window_left >= 0:
                visible = visible & (distance >= -window_left)
            if window_right >= 0:
                visible = visible & (distance <= window_right)
            for kv_head in range(k.shape[1]):
                heads = slice(kv_head * group, (kv_head + 1) * group)
                scores = sm_scale * queries[rows, heads] @ k[:, kv_head].T
                if logits_soft_cap:
                    scores = logits_soft_cap * torch.tanh(scores / logits_soft_cap)
                if alibi_slopes is not None:
                    scores += alibi_slopes[heads, None].double() * distance[:, None]
                out[begin:end][rows, heads], lse[begin:end][rows, heads] = attend(
                    scores, v[:, kv_head], visible, None if sinks is None else sinks[heads]
                )
    return out, lse


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    qo_indptr: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The output and lse."""

    def keys_of(request: int) -> RequestKeys:
        length, page_size = int(kv_lens[request]), k_cache.shape[1]
        listed = page_table[request] if kv_indptr is None else page_table[int(kv_indptr[request]) :]
        at = torch.arange(length, device=q.device)
        at = at[listed[at // page_size] >= 0]
        where = listed[at // page_size].long(), at % page_size
        k, v = (raw(cache)[where].view(cache.dtype).double() for cache in (k_cache, v_cache))
        return length, at, k, v

    starts = list(range(len(q) + 1)) if qo_indptr is None else qo_indptr.tolist()
    return _attention(q, v_cache.shape[-1], starts, keys_of, **options)


def ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, qo_indptr: Tensor, kv_indptr: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """The output and lse."""

    def keys_of(request: int) -> RequestKeys:
        begin, end = kv_indptr[request : request + 2].tolist()
        at = torch.arange(end - begin, device=q.device)
        return end - begin, at, k[begin:end].double(), v[begin:end].double()

    return _attention(q, v.shape[-1], qo_indptr.tolist(), keys_of, **options)
