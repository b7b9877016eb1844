"""FlashMLA's API on our kernels. lse is in base e, and +inf for a row that sees no key."""

from typing import Any

import torch
from torch import Tensor

from aiter_like.compat._requests import even_indptr
from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.ops.attention.mla import mla_attention
from aiter_like.ops.attention.sparse import ExtraKeys, sparse_mla_attention
from aiter_like.ops.checks import require_tensors
from aiter_like.ops.kv_cache.formats import MLACacheLayout, require_readable_pages, split_mla_cache

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_VALUE_DIM = 512


class FlashMLASchedMeta:
    """Holds nothing, since each call schedules itself. It may be reused with any lengths."""


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns out [batch, queries, heads, 512] and lse [batch, heads, queries]."""
    op = "flash_mla_with_kvcache"
    require_tensors(op, q=(q, 4), k_cache=(k_cache, 4))
    _require_widths(op, q, head_dim_v)
    batch, queries, heads, width = q.shape
    sm_scale = width**-0.5 if softmax_scale is None else softmax_scale
    if extra_k_cache is None:
        refuse_unless_default(
            f"{op} without extra_k_cache",
            extra_indices_in_kvcache=(extra_indices_in_kvcache, None),
            extra_topk_length=(extra_topk_length, None),
        )
    if indices is None:
        refuse_unless_default(
            f"{op} without indices",
            is_fp8_kvcache=(is_fp8_kvcache, False),
            attn_sink=(attn_sink, None),
            extra_k_cache=(extra_k_cache, None),
            topk_length=(topk_length, None),
        )
        require_tensors(op, block_table=(block_table, 2), cache_seqlens=(cache_seqlens, 1))
        out, lse = _dense(op, q, k_cache, block_table, cache_seqlens, sm_scale, causal)
    else:
        refuse_unless_default(f"{op} with indices", causal=(causal, False))

        def keys(cache: Tensor, name: str, slots: Any, lens: Tensor | None) -> ExtraKeys:
            require_tensors(op, **{name: (slots, 3)})
            if slots.shape[:2] != q.shape[:2]:
                raise ValueError(
                    f"{op}: {name} must have shape [batch={batch}, queries={queries}, topk], "
                    f"got {list(slots.shape)}"
                )
            if lens is not None and queries > 1:
                lens = lens[:, None].expand(-1, queries).flatten()
            if not is_fp8_kvcache:
                return ExtraKeys(
                    *_parts(_one_head(op, cache), _VALUE_DIM), slots.flatten(0, 1), lens
                )
            layout: MLACacheLayout = "flashmla_v32" if width == 576 else "flashmla_v4"
            ckv, kpe, scale = split_mla_cache(cache, layout)
            cache_name = "k_cache" if cache is k_cache else "extra_k_cache"
            require_readable_pages(op, cache_name, cache, layout)
            return ExtraKeys(ckv, kpe, slots.flatten(0, 1), lens, scale)

        latent_dim = width - 64 if is_fp8_kvcache else _VALUE_DIM
        name = "extra_indices_in_kvcache"
        extra: Any = extra_k_cache, name, extra_indices_in_kvcache, extra_topk_length
        out, lse = sparse_mla_attention(
            *_parts(q.flatten(0, 1), latent_dim),
            **keys(k_cache, "indices", indices, topk_length)._asdict(),
            extra=None if extra_k_cache is None else keys(*extra),
            sm_scale=sm_scale,
            value_includes_pe=latent_dim < _VALUE_DIM,
            sinks=attn_sink,
            return_lse=True,
        )
    lse = _empty_rows_flipped(lse).view(batch, queries, heads).transpose(1, 2).contiguous()
    return out.view(batch, queries, heads, _VALUE_DIM), lse


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns out [queries, heads, 512], then max_logits and lse, both [queries, heads]."""
    op = "flash_mla_sparse_fwd"
    require_tensors(op, q=(q, 3), kv=(kv, 3), indices=(indices, 3))
    _require_widths(op, q, d_v)
    cache, slots = _one_head(op, kv)[None], _one_head(op, indices)
    out, lse, max_logits = sparse_mla_attention(
        *_parts(q, _VALUE_DIM),
        *_parts(cache, _VALUE_DIM),
        slots,
        slot_lens=topk_length,
        sm_scale=sm_scale,
        sinks=attn_sink,
        return_lse=True,
        return_max_logits=True,
        skip_bad_slots=True,
    )
    return out, max_logits, _empty_rows_flipped(lse)


def _dense(
    op: str, q: Tensor, k_cache: Tensor, table: Any, lens: Any, sm_scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """One call for each KV head."""
    batch, queries, heads, _ = q.shape
    kv_heads = k_cache.shape[2]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"{op}: k_cache's {kv_heads} heads must divide q's {heads}")
    qo_indptr = None if queries == 1 else even_indptr(batch, queries, q.device)
    out = q.new_empty((batch * queries, heads, _VALUE_DIM))
    groups = zip(
        q.flatten(0, 1).chunk(kv_heads, 1), k_cache.unbind(2), out.chunk(kv_heads, 1), strict=True
    )
    lses = [
        mla_attention(
            *_parts(group, _VALUE_DIM), *_parts(cache, _VALUE_DIM), table, lens, sm_scale=sm_scale,
            qo_indptr=qo_indptr, causal=causal, out=group_out, return_lse=True,
        )[1]
        for group, cache, group_out in groups
    ]  # fmt: skip
    return out, torch.cat(lses, 1) if kv_heads > 1 else lses[0]


def _require_widths(op: str, q: Tensor, value_dim: int) -> None:
    if q.shape[-1] not in (512, 576) or value_dim != _VALUE_DIM:
        raise ValueError(
            f"{op}: q must be 512 or 576 wide and the value 512, got {q.shape[-1]} and {value_dim}"
        )


def _parts(rows: Tensor, latent_dim: int) -> tuple[Tensor, Tensor | None]:
    return rows[..., :latent_dim], rows[..., latent_dim:] if rows.shape[-1] > latent_dim else None


def _one_head(op: str, tensor: Tensor) -> Tensor:
    if tensor.shape[-2] != 1:
        raise ValueError(f"{op}: sparse attention takes one KV head, got {list(tensor.shape)}")
    return tensor.squeeze(-2)


def _empty_rows_flipped(lse: Tensor) -> Tensor:
    return lse.nan_to_num_(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)
