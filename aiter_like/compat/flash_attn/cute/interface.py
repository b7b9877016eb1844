"""flash-attention 4, forward only. Its lse is in base e, and counts sinks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from aiter_like.compat._flash import (
    Keys,
    as_pages,
    query_indptr,
    require_layouts,
    window_options,
    with_sinks,
)
from aiter_like.compat._requests import PAST_ANY_CACHE, first_entries, request_of_each_token
from aiter_like.compat._unsupported import refuse_unless_none
from aiter_like.ops.attention.gqa import paged_attention, ragged_attention
from aiter_like.ops.attention.merge import merge_many
from aiter_like.ops.attention.mla import mla_attention
from aiter_like.ops.attention.sparse import sparse_mla_attention

__all__ = ["TensorwiseScales", "flash_attn_combine", "flash_attn_func", "flash_attn_varlen_func"]

_OP = "flash_attn_varlen_func"
_Window = tuple[int | None, int | None]


class TensorwiseScales(NamedTuple):
    """What fp8 queries, keys and values are multiplied by: fp32 [batch, kv_heads], or None."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


def _window(size: _Window, causal: bool) -> _Window:
    """How many keys before and after its own a query sees, or None for all."""
    left, right = size
    unbounded = tuple(None if side is None or side < 0 else side for side in size)
    if causal:
        return unbounded[0], 0
    if left is not None and right is not None and left < 0 and right < 0:
        return None, None
    if left is not None and (left < 0 or left + (right or 0) < 0):
        raise ValueError(
            f"{_OP}: without causal, window_size={size} is ambiguous. Some versions of "
            f"flash-attention read it as {unbounded}, with no bound where a size is negative; "
            "others take that size as an offset, and some then drop a window that is empty"
        )
    return left, right


def _interleaved(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], 1).flatten(0, 1)


def _with_unused_queries(qo_indptr: Tensor, used: Tensor, pages: dict[str, Any]) -> dict[str, Any]:
    """After each request comes one more, with no keys, for the queries that it does not use."""
    if used.shape != (len(qo_indptr) - 1,):
        raise ValueError(
            f"{_OP}: seqused_q must have shape [batch={len(qo_indptr) - 1}], got {list(used.shape)}"
        )
    starts, (table, lens, indptr) = qo_indptr[:-1], pages.values()
    return {
        "qo_indptr": torch.cat([_interleaved(starts, starts + used), qo_indptr[-1:]]),
        "page_table": table.repeat_interleave(2, 0) if indptr is None else table,
        "kv_lens": _interleaved(lens, torch.zeros_like(lens)),
        "kv_indptr": None if indptr is None else indptr.repeat_interleave(2)[1:],
    }


def _blocks(given: Any) -> dict[str, Any]:
    """From a `BlockSparseTensorsTorch`. Without a `mask_mod` its two kinds of block are alike."""
    refuse_unless_none(_OP, cu_total_m_blocks=getattr(given, "cu_total_m_blocks", None))
    if given.block_size is None:
        raise ValueError(f"{_OP}: block_sparse_tensors must have a block_size, got None")
    lists = [first_entries(given.mask_block_idx, given.mask_block_cnt)]
    if given.full_block_idx is not None:
        lists.append(first_entries(given.full_block_idx, given.full_block_cnt))
    leading = torch.broadcast_shapes(*(each.shape[:-1] for each in lists))
    both = torch.cat([each.expand(*leading, -1) for each in lists], -1)
    return {"block_indices": both, "block_size": tuple(given.block_size)}


def _slots(
    keys: Tensor, causal: bool, page_size: int, qo_indptr: Tensor, page_table: Tensor,
    kv_lens: Tensor, kv_indptr: Tensor | None,
) -> Tensor:  # fmt: skip
    """Each token's keys are numbered within its request. Those that it may not see become -1, and
    those that its request's pages do not hold become a fault."""
    request = request_of_each_token(qo_indptr, len(keys))[:, None]
    token = torch.arange(len(keys), device=keys.device)[:, None]
    end = kv_lens[request].where((token >= qo_indptr[0]) & (token < qo_indptr[-1]), 0)
    if causal:
        end = end - (qo_indptr[request + 1] - 1 - token).clamp(min=0)
    if kv_indptr is None:
        entry = (keys // page_size).clamp(0, page_table.shape[1] - 1)
        slots = page_table[request, entry].long() * page_size + keys % page_size
        is_held = keys < page_table.shape[1] * page_size
    else:
        slots = kv_indptr[request] + keys
        is_held = slots < kv_indptr[request + 1]
    return slots.where(is_held, PAST_ANY_CACHE).where((keys >= 0) & (keys < end), -1)


def _latent_attention(
    qv: Tensor, q: Tensor | None, v: Tensor, k: Tensor | None, keys: Tensor | None,
    pages: dict[str, Any], window: dict[str, Any], **options: Any,
) -> Any:  # fmt: skip
    if v.shape[2] != 1:
        raise ValueError(f"{_OP}: with qv, v must have one head, got {v.shape[2]}")
    kpe_cache = None if k is None else k.squeeze(2)
    options |= {"q_nope": qv, "q_pe": q, "ckv_cache": v.squeeze(2), "kpe_cache": kpe_cache}
    if keys is None:
        return mla_attention(**pages, **window, **options)
    if keys.shape[:-1] != qv.shape[:1]:
        raise ValueError(
            f"{_OP}: gather_kv_indices must have a row for each of the {len(qv)} query tokens, "
            f"got shape {list(keys.shape)}"
        )
    is_local = max(window["window_left"], window["window_right"]) >= 0
    refuse_unless_none(f"{_OP} with gather_kv_indices", window_size=is_local or None)
    slots = _slots(keys, window["causal"], v.shape[1], **pages)
    return sparse_mla_attention(slots=slots, **options)


def flash_attn_varlen_func(
    q: Tensor | None, k: Tensor | None, v: Tensor, qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None, seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None, gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False,
    window_size: _Window = (None, None), learnable_sink: Tensor | None = None,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, score_mod: object = None, score_mod_bwd: object = None,
    mask_mod: object = None, block_sparse_tensors: object = None, aux_tensors: object = None,
    aux_scalars: object = None, return_lse: bool = False, scheduler_metadata: object = None,
    seqlen_k_per_split: int | None = None, disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False, gather_bwd_token_chunk: int | None = None,
    config: object = None, scales: TensorwiseScales | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Returns the output, and lse or None.

    Queries are [tokens, heads, d] with `cu_seqlens_q`, or [batch, length, heads, d]. Keys are
    likewise, or [pages, page_size, heads, d] with `page_table`. With `qv` this is MLA: `qv` and `v`
    are the latent parts, and `q` and `k`, which may be None, the rope parts. lse has heads last
    with `qv`, and tokens last without.
    """
    refuse_unless_none(
        _OP, score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod,
        aux_tensors=aux_tensors, aux_scalars=aux_scalars,
        scales=None if isinstance(scales, TensorwiseScales) and qv is None else scales,
    )  # fmt: skip
    left, right = _window(window_size, causal)
    queries, keys = q if qv is None else qv, Keys(cu_seqlens_k, seqused_k, page_table)
    if queries is None or (q is None) != (k is None):
        raise ValueError(f"{_OP}: q and k may only be None together, and with qv")
    require_layouts(_OP, queries, cu_seqlens_q, v, keys)
    if qv is None:
        refuse_unless_none(f"{_OP} without qv", gather_kv_indices=gather_kv_indices)

    def rows(tensor: Tensor | None) -> Any:
        return tensor if tensor is None else tensor.flatten(0, len(tokens) - 1)

    tokens, qo_indptr = queries.shape[:-2], query_indptr(queries, cu_seqlens_q)
    if softmax_scale is None:
        softmax_scale = sum(part.shape[-1] for part in (q, qv) if part is not None) ** -0.5
    sinks = None if learnable_sink is None else learnable_sink.float()
    options: dict[str, Any] = {
        "sm_scale": softmax_scale, "logits_soft_cap": softcap, "sinks": sinks,
        "batch_invariant": seqlen_k_per_split is not None, "return_lse": return_lse,
    }  # fmt: skip
    for name, scale in zip(("q_scale", "k_scale", "v_scale"), scales or (), strict=False):
        is_shared = scale is None or seqused_q is None
        options[name] = scale if is_shared else _interleaved(scale, scale)  # type: ignore[arg-type]
    if block_sparse_tensors is not None:
        others = {"qv": qv, "cu_seqlens_q": cu_seqlens_q, "seqused_q": seqused_q}
        refuse_unless_none(f"{_OP} with block_sparse_tensors", **others)
        options |= _blocks(block_sparse_tensors)
    # A window that ends before its query is a causal one over fewer keys.
    unseen = max(-(right or 0), 0)
    window = window_options(None if left is None else left - unseen, 0 if unseen else right)
    is_ragged = cu_seqlens_k is not None and seqused_k is None and seqused_q is None and not unseen
    if qv is None and k is not None and cu_seqlens_k is not None and is_ragged:
        result = ragged_attention(rows(q), k, v, qo_indptr, cu_seqlens_k, **window, **options)
    else:
        k, v, pages = as_pages(k, v, keys)
        if unseen:
            pages["kv_lens"] = pages["kv_lens"] - pages["kv_lens"].clamp(0, unseen)
        if seqused_q is None:
            pages["qo_indptr"] = qo_indptr
        else:
            pages = _with_unused_queries(qo_indptr, seqused_q, pages)
        if qv is None:
            result = paged_attention(rows(q), k, v, **pages, **window, **options)
        else:
            gathered = rows(gather_kv_indices)
            result = _latent_attention(rows(qv), rows(q), v, k, gathered, pages, window, **options)
    if not return_lse:
        return result.unflatten(0, tokens), None
    out, lse = result[0].unflatten(0, tokens), with_sinks(result[1], sinks).unflatten(0, tokens)
    return out, lse if qv is not None else lse.mT.contiguous()


def flash_attn_func(
    q: Tensor | None, k: Tensor | None, v: Tensor, qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None, softmax_scale: float | None = None,
    causal: bool = False, window_size: _Window = (None, None), learnable_sink: Tensor | None = None,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, score_mod: object = None, score_mod_bwd: object = None,
    mask_mod: object = None, aux_tensors: object = None, aux_scalars: object = None,
    block_sparse_tensors: object = None, block_sparse_tensors_bwd: object = None,
    return_lse: bool = False, gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None, config: object = None,
    scales: TensorwiseScales | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """`flash_attn_varlen_func` for tensors [batch, length, heads, d]."""
    return flash_attn_varlen_func(
        q, k, v, qv, gather_kv_indices=gather_kv_indices, softmax_scale=softmax_scale,
        causal=causal, window_size=window_size, learnable_sink=learnable_sink, softcap=softcap,
        score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod,
        aux_tensors=aux_tensors, aux_scalars=aux_scalars,
        block_sparse_tensors=block_sparse_tensors, return_lse=return_lse, scales=scales,
    )  # fmt: skip


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None,
    out_dtype: torch.dtype | None = None, cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None, virtual_batch_idx: Tensor | None = None, return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Merges results [splits, (batch,) tokens, heads, d]. Rows of `out` that `cu_seqlens` and
    `seqused` leave out stay as they are."""
    op, shape = "flash_attn_combine", out_partial.shape[1:]
    if len(shape) not in (3, 4) or lse_partial.shape != out_partial.shape[:-1]:
        raise ValueError(
            f"{op}: out_partial must have 4 or 5 axes, and lse_partial all but its last, got "
            f"{list(out_partial.shape)} and {list(lse_partial.shape)}"
        )
    if out is not None and out.shape != shape:
        raise ValueError(f"{op}: out must have shape {list(shape)}, got {list(out.shape)}")
    merged, lse = merge_many(out_partial.flatten(1, -3), lse_partial.flatten(1, -2))
    merged = merged.view(shape)
    if out is None:
        out = merged.to(out_dtype or merged.dtype)
    elif cu_seqlens is None and seqused is None:
        out.copy_(merged)
    else:
        indptr = query_indptr(out if out.dim() == 4 else out[None], cu_seqlens)
        request = request_of_each_token(indptr, len(lse))
        index = torch.arange(len(lse), device=lse.device) - indptr[request]
        is_used = (index >= 0) & (index < (indptr.diff() if seqused is None else seqused)[request])
        out.copy_(merged.where(is_used.view(*shape[:-2], 1, 1), out))
    return out, lse.view(shape[:-1]) if return_lse else None
