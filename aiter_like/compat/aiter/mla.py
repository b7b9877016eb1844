"""`aiter.mla`. lse is in base e. Schedules and split counts are accepted and not used."""

import torch
from torch import Tensor

from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.ops.attention.mla import mla_attention
from aiter_like.ops.checks import require_tensors

__all__ = ["get_mla_metadata_info_v1", "get_mla_metadata_v1", "mla_decode_fwd", "mla_prefill_fwd"]


def get_mla_metadata_info_v1(
    *args: object, **kwargs: object
) -> tuple[tuple[int, torch.dtype], ...]:
    """The size and dtype of each of the six tensors of a schedule."""
    return ((1, torch.int32),) * 6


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
    """Leaves the schedule's tensors alone: each attention call schedules itself. So whatever would
    reach that call only through the schedule, and change its result, is refused."""
    refuse_unless_default(
        "get_mla_metadata_v1", num_heads_k=(num_heads_k, 1), topk=(topk, -1),
        is_cp_round_robin=(is_cp_round_robin, False),
    )  # fmt: skip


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
    """
    op = "mla_decode_fwd"
    refuse_unless_default(
        op, nhead_kv=(nhead_kv, 1), logit_cap=(logit_cap, 0.0), return_logits=(return_logits, False)
    )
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
    pages = kv_indptr.diff()
    lens = (pages - 1).mul_(cache.shape[1]).add_(kv_last_page_lens[:batch]).mul_(pages > 0)
    cache_scale = scale_of(cache, kv_scale)
    result = mla_attention(
        q[..., :latent_dim], q[..., latent_dim:], cache[..., :latent_dim], cache[..., latent_dim:],
        kv_indices, lens, sm_scale=q.shape[-1] ** -0.5 if sm_scale is None else sm_scale,
        qo_indptr=qo_indptr, kv_indptr=kv_indptr, causal=causal, q_scale=scale_of(q, q_scale),
        ckv_scale=cache_scale, kpe_scale=cache_scale, out=o, return_lse=return_lse,
    )  # fmt: skip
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
