"""`aiter.mla`. lse is in base e. Of a schedule only `topk` is used, and split counts are not."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from aiter_like.compat._requests import lengths_in_keys, request_of_each_token
from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.ops.attention.mla import mla_attention
from aiter_like.ops.attention.sparse import sparse_mla_attention
from aiter_like.ops.checks import require_tensors

__all__ = ["get_mla_metadata_info_v1", "get_mla_metadata_v1", "mla_decode_fwd", "mla_prefill_fwd"]

# `topk` is needed on the host, so it is kept beside the memory of a schedule's first tensor. That
# tensor's size says that there is one to look for, so a copy cannot pass for a dense schedule.
_SPARSE_SIZE = 3
_topk: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()


def get_mla_metadata_info_v1(
    batch_size: int, max_seqlen_qo: int, num_head_qo: int, q_dtype: object = None,
    kv_dtype: object = None, is_sparse: bool = False, fast_mode: bool = True, *hints: object,
    **named_hints: object,
) -> tuple[tuple[int, torch.dtype], ...]:  # fmt: skip
    """The size and dtype of each of the six tensors of a schedule."""
    return ((_SPARSE_SIZE if is_sparse else 1, torch.int32), *((1, torch.int32),) * 5)


def get_mla_metadata_v1(
    seqlens_qo_indptr: Tensor, seqlens_kv_indptr: Tensor, kv_last_page_lens: Tensor,
    num_heads_per_head_k: int, num_heads_k: int, is_causal: bool, work_metadata_ptrs: Tensor,
    work_info_set: Tensor, work_indptr: Tensor, reduce_indptr: Tensor, reduce_final_map: Tensor,
    reduce_partial_map: Tensor, page_size: int = 1, kv_granularity: int = 16,
    max_seqlen_qo: int = -1, uni_seqlen_qo: int = -1, fast_mode: bool = True, topk: int = -1,
    max_split_per_batch: int = -1, intra_batch_mode: bool = False, is_cp_round_robin: bool = False,
    mla_version: object = None, dtype_q_nope: object = None, dtype_q_rope: object = None,
    dtype_kv_nope: object = None, dtype_kv_rope: object = None, dtype_q: object = None,
    dtype_kv: object = None,
) -> None:  # fmt: skip
    """Notes `topk`, and leaves the tensors alone: each attention call schedules itself. Whatever
    else would reach that call only through the schedule, and change its result, is refused."""
    op = "get_mla_metadata_v1"
    refuse_unless_default(
        op, num_heads_k=(num_heads_k, 1), is_cp_round_robin=(is_cp_round_robin, False)
    )
    if work_metadata_ptrs.numel() == _SPARSE_SIZE:
        _topk[work_metadata_ptrs.untyped_storage()] = topk
    elif topk >= 0:
        raise ValueError(
            f"{op}: with {topk=}, the schedule's tensors must have the sizes that "
            "get_mla_metadata_info_v1 gives for is_sparse=True"
        )


def _scheduled_topk(op: str, work_meta_data: Tensor | None) -> int:
    if work_meta_data is None or work_meta_data.numel() != _SPARSE_SIZE:
        return -1
    if (topk := _topk.get(work_meta_data.untyped_storage())) is None:
        raise ValueError(f"{op}: work_meta_data must have been given to get_mla_metadata_v1 itself")
    return topk


def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: Tensor | None = None,
    work_meta_data: Tensor | None = None,
    work_indptr: Tensor | None = None,
    work_info_set: Tensor | None = None,
    reduce_indptr: Tensor | None = None,
    reduce_final_map: Tensor | None = None,
    reduce_partial_map: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool = False,
    return_lse: bool = False,
    *,
    causal: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Writes `o`. Returns it as the one split, [tokens, 1, heads, d], and lse if asked for.

    The page size is `kv_buffer`'s. As in aiter, a scale applies only to a tensor that is fp8.
    With a schedule's `topk`, `kv_indices` has that many slots for each token. It sees as many of
    them as its request has keys.
    """
    op = "mla_decode_fwd"
    refuse_unless_default(op, nhead_kv=(nhead_kv, 1), return_logits=(return_logits, False))
    require_tensors(op, q=(q, 3), kv_buffer=(kv_buffer, 4), o=(o, 3))
    if kv_buffer.shape[2] != 1 or page_size not in (1, kv_buffer.shape[1]):
        raise ValueError(
            f"{op}: kv_buffer must have shape [pages, page_size={page_size}, 1, width], "
            f"got {list(kv_buffer.shape)}"
        )

    def scale_of(tensor: Tensor, scale: Tensor | None) -> Tensor | float | None:
        return None if tensor.itemsize > 1 else 1.0 if scale is None else scale

    batch, latent_dim, cache = len(qo_indptr) - 1, o.shape[-1], kv_buffer[:, :, 0]
    kv_indptr = kv_indptr[: batch + 1]
    lens = lengths_in_keys(kv_indptr, kv_last_page_lens, cache.shape[1])
    cache_scale = scale_of(cache, kv_scale)
    options: dict[str, Any] = {
        "q_nope": q[..., :latent_dim], "q_pe": q[..., latent_dim:],
        "ckv_cache": cache[..., :latent_dim], "kpe_cache": cache[..., latent_dim:],
        "sm_scale": q.shape[-1] ** -0.5 if sm_scale is None else sm_scale,
        "logits_soft_cap": logit_cap, "q_scale": scale_of(q, q_scale), "ckv_scale": cache_scale,
        "kpe_scale": cache_scale, "out": o, "return_lse": return_lse,
    }  # fmt: skip
    if (topk := _scheduled_topk(op, work_meta_data)) < 0:
        result = mla_attention(
            page_table=kv_indices, kv_lens=lens, qo_indptr=qo_indptr, kv_indptr=kv_indptr,
            causal=causal, **options,
        )  # fmt: skip
    else:
        if cache.shape[1] != 1 or kv_indices.numel() < len(q) * topk:
            raise ValueError(
                f"{op}: with {topk=}, pages must have one key and kv_indices {len(q) * topk} "
                f"entries, got {cache.shape[1]} and {kv_indices.numel()}"
            )
        slots = kv_indices.flatten()[: len(q) * topk].view(len(q), topk)
        slot_lens = lens[request_of_each_token(qo_indptr, len(q))].clamp_(max=topk)
        result = sparse_mla_attention(slots=slots, slot_lens=slot_lens, **options)
    return o[:, None], result[1] if return_lse else None


def mla_prefill_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Writes `o`. Returns it and lse [tokens, 1, heads, 1]."""
    _, lse = mla_decode_fwd(
        q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, max_seqlen_q,
        sm_scale=sm_scale, logit_cap=logit_cap, return_lse=True,
    )  # fmt: skip
    assert lse is not None
    return o, lse[:, None, :, None]
