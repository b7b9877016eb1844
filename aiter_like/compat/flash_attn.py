"""flash-attention 4's `flash_attn_varlen_func`, forward only. Its natural lse counts sinks."""

from typing import Any

import torch
from torch import Tensor

from aiter_like.compat._requests import even_indptr, request_of_each_token
from aiter_like.compat._unsupported import refuse_unless_none
from aiter_like.ops.attention.gqa import paged_attention, ragged_attention
from aiter_like.ops.attention.mla import mla_attention
from aiter_like.ops.attention.sparse import sparse_mla_attention

__all__ = ["flash_attn_varlen_func"]

_OP = "flash_attn_varlen_func"
_PAST_ANY_CACHE = 2**31 - 1


def _window(size: tuple[int | None, int | None], causal: bool) -> tuple[int | None, int | None]:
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


def _pages(
    v: Tensor, cu_seqlens_k: Tensor | None, seqused_k: Tensor | None, page_table: Tensor | None
) -> dict[str, Any]:
    """Any keys as a paged cache: a page for each ragged key, or for each request of a batch."""
    if page_table is None:
        page_table = torch.arange(len(v), dtype=torch.int32, device=v.device)
        page_table = page_table[:, None] if cu_seqlens_k is None else page_table
    if seqused_k is None and cu_seqlens_k is not None:
        seqused_k = cu_seqlens_k.diff()
    elif seqused_k is None:
        seqused_k = page_table.new_full((len(page_table),), page_table.shape[1] * v.shape[1])
    return {"page_table": page_table, "kv_lens": seqused_k, "kv_indptr": cu_seqlens_k}


def _slots(
    keys: Tensor, qo_indptr: Tensor, causal: bool, page_size: int, page_table: Tensor,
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
    return slots.where(is_held, _PAST_ANY_CACHE).where((keys >= 0) & (keys < end), -1)


def _latent_attention(
    qv: Tensor, q: Tensor | None, v: Tensor, k: Tensor | None, keys: Tensor | None,
    pages: dict[str, Any], qo_indptr: Tensor, causal: bool, **options: Any,
) -> Any:  # fmt: skip
    if v.shape[2] != 1:
        raise ValueError(f"{_OP}: with qv, v must have one head, got {v.shape[2]}")
    kpe_cache = None if k is None else k.squeeze(2)
    options |= {"q_nope": qv, "q_pe": q, "ckv_cache": v.squeeze(2), "kpe_cache": kpe_cache}
    if keys is None:
        return mla_attention(qo_indptr=qo_indptr, causal=causal, **pages, **options)
    if keys.shape[:-1] != qv.shape[:1]:
        raise ValueError(
            f"{_OP}: gather_kv_indices must have a row for each of the {len(qv)} query tokens, "
            f"got shape {list(keys.shape)}"
        )
    slots = _slots(keys, qo_indptr, causal, v.shape[1], **pages)
    return sparse_mla_attention(slots=slots, **options)


def flash_attn_varlen_func(
    q: Tensor | None, k: Tensor | None, v: Tensor, qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None, seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None, gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None), learnable_sink: Tensor | None = None,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, score_mod: object = None, score_mod_bwd: object = None,
    mask_mod: object = None, block_sparse_tensors: object = None, aux_tensors: object = None,
    aux_scalars: object = None, return_lse: bool = False, scheduler_metadata: object = None,
    seqlen_k_per_split: int | None = None, disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False, gather_bwd_token_chunk: int | None = None,
    config: object = None, scales: object = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Returns the output, and lse or None.

    Queries are [tokens, heads, d] with `cu_seqlens_q`, or [batch, length, heads, d]. Keys are
    likewise, or [pages, page_size, heads, d] with `page_table`. With `qv` this is MLA: `qv` and `v`
    are the latent parts, and `q` and `k`, which may be None, the rope parts. lse has heads last
    with `qv`, and tokens last without.
    """
    refuse_unless_none(
        _OP, seqused_q=seqused_q, score_mod=score_mod, score_mod_bwd=score_mod_bwd,
        mask_mod=mask_mod, block_sparse_tensors=block_sparse_tensors, aux_tensors=aux_tensors,
        aux_scalars=aux_scalars, scales=scales,
    )  # fmt: skip
    left, right = _window(window_size, causal)
    queries = q if qv is None else qv
    if queries is None or (q is None) != (k is None):
        raise ValueError(f"{_OP}: q and k may only be None together, and with qv")
    if cu_seqlens_k is not None and page_table is not None:
        raise ValueError(f"{_OP}: give cu_seqlens_k or page_table, not both")
    for name, tensor, indptr in (("q", queries, cu_seqlens_q), ("k", v, cu_seqlens_k)):
        if tensor.dim() != (4 if indptr is None else 3):
            raise ValueError(
                f"{_OP}: tensors have 3 axes with cu_seqlens_{name} and 4 without, "
                f"got shape {list(tensor.shape)}"
            )
    if cu_seqlens_k is None and page_table is None and v.shape[1] == 0:
        # A page cannot be empty, so each request gets a negative one, whose keys are skipped.
        page_table = v.new_full((len(v), 1), -1, dtype=torch.int32)
        k = None if k is None else k.new_empty(len(k), 1, *k.shape[2:])
        v = v.new_empty(len(v), 1, *v.shape[2:])

    def rows(tensor: Tensor | None) -> Any:
        return tensor if tensor is None else tensor.flatten(0, len(tokens) - 1)

    def paged(tensor: Tensor | None) -> Any:
        return tensor if tensor is None or cu_seqlens_k is None else tensor[:, None]

    tokens = queries.shape[:-2]
    if cu_seqlens_q is None:
        cu_seqlens_q = even_indptr(tokens[0], tokens[1], v.device)
    if softmax_scale is None:
        softmax_scale = sum(part.shape[-1] for part in (q, qv) if part is not None) ** -0.5
    sinks = None if learnable_sink is None else learnable_sink.float()
    is_causal = right is not None and right <= 0
    options: dict[str, Any] = {
        "qo_indptr": cu_seqlens_q, "sm_scale": softmax_scale, "causal": is_causal,
        "sinks": sinks, "batch_invariant": seqlen_k_per_split is not None, "return_lse": return_lse,
    }  # fmt: skip
    if qv is not None:
        window = (right or None) if left is None else left
        refuse_unless_none(f"{_OP} with qv", window_size=window, softcap=softcap or None)
        pages = _pages(v, cu_seqlens_k, seqused_k, page_table)
        keys = rows(gather_kv_indices)
        result = _latent_attention(rows(qv), rows(q), paged(v), paged(k), keys, pages, **options)
    else:
        refuse_unless_none(f"{_OP} without qv", gather_kv_indices=gather_kv_indices)
        # A window that ends before its query is a causal one over fewer keys.
        unseen = max(-(right or 0), 0)
        options |= {
            "window_left": -1 if left is None else left - unseen,
            "window_right": -1 if right is None or is_causal else right,
            "logits_soft_cap": softcap,
        }
        if k is not None and cu_seqlens_k is not None and seqused_k is None and not unseen:
            result = ragged_attention(rows(q), k, v, kv_indptr=cu_seqlens_k, **options)
        else:
            pages = _pages(v, cu_seqlens_k, seqused_k, page_table)
            if unseen:
                pages["kv_lens"] = pages["kv_lens"] - pages["kv_lens"].clamp(0, unseen)
            result = paged_attention(rows(q), paged(k), paged(v), **pages, **options)
    if not return_lse:
        return result.unflatten(0, tokens), None
    out, lse = result
    lse = (lse if sinks is None else torch.logaddexp(lse, sinks)).unflatten(0, tokens)
    return out.unflatten(0, tokens), lse if qv is not None else lse.mT.contiguous()
