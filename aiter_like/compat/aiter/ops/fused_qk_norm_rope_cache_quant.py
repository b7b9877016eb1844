"""`aiter.ops.fused_qk_norm_rope_cache_quant`: DeepSeek-V4's two ops."""

import torch
from torch import Tensor

from aiter_like.compat._requests import entries
from aiter_like.ops.kv_cache import quantize
from aiter_like.ops.kv_cache.quantize import fused_kv_norm_rope_group_quant

__all__ = ["fused_kv_norm_rope_group_quant", "fused_qk_norm_rope_group_quant"]


def _slots(pages: Tensor, page_size: int, positions: Tensor) -> Tensor:
    return pages * page_size + positions % page_size


def fused_qk_norm_rope_group_quant(
    q: Tensor, kv: Tensor, k_weight: Tensor, positions: Tensor, cos_cache: Tensor,
    sin_cache: Tensor, eps: float, is_neox: bool = False, q_out_dtype: torch.dtype = torch.bfloat16,
    q_nope_scale_buff: Tensor | None = None, q_rope_buff: Tensor | None = None,
    k_nope_scale_buff: Tensor | None = None, k_rope_buff: Tensor | None = None,
    q_weight: Tensor | None = None, quant_group_size: int = 64, scale_dtype: str = "e8m0",
    swa_nope_scale_buff: Tensor | None = None, swa_rope_buff: Tensor | None = None, *,
    batch_id_per_token: Tensor | None = None, swa_dest_row: Tensor | None = None,
    swa_block_tables: Tensor | None = None, swa_block_size: int | None = None,
    state_slot_mapping: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:  # fmt: skip
    """Our op of this name. The keys also go to the `swa_` caches, if given, but for tokens whose
    `batch_id_per_token` is negative. aiter's versions have three ways to say where:

    swa_dest_row: [tokens], each token's row.
    swa_block_tables: [batch, max_pages], with `swa_block_size` rows in a page.
    state_slot_mapping: [batch], each request's ring in caches [rings, rows, ...].
    """
    caches, requests = (swa_nope_scale_buff, swa_rope_buff), batch_id_per_token
    ways = sum(way is not None for way in (swa_dest_row, swa_block_tables, state_slot_mapping))
    has_size = swa_block_tables is None or (swa_block_size or 0) > 0
    is_ring = state_slot_mapping is None or all(c is not None and c.dim() == 3 for c in caches)
    is_whole = all(x is not None for x in (*caches, requests)) and ways == 1
    if (ways or any(c is not None for c in caches)) and not (is_whole and has_size and is_ring):
        raise ValueError(
            "fused_qk_norm_rope_group_quant: a sliding-window cache needs swa_nope_scale_buff, "
            "swa_rope_buff and batch_id_per_token, and one of: swa_dest_row; swa_block_tables "
            "with swa_block_size; or state_slot_mapping with caches of 3 axes"
        )
    results = quantize.fused_qk_norm_rope_group_quant(
        q, kv, k_weight, positions, cos_cache, sin_cache, eps, is_neox, q_out_dtype,
        q_nope_scale_buff, q_rope_buff, k_nope_scale_buff, k_rope_buff, q_weight, quant_group_size,
        scale_dtype,
    )  # fmt: skip
    if swa_nope_scale_buff is None or swa_rope_buff is None or requests is None:
        return results
    if swa_dest_row is not None:
        slots = swa_dest_row
    elif swa_block_tables is not None and swa_block_size:
        pages = entries(swa_block_tables, requests, positions // swa_block_size)
        slots = _slots(pages, swa_block_size, positions)
    elif state_slot_mapping is not None:
        slots = _slots(entries(state_slot_mapping, requests), swa_rope_buff.shape[1], positions)
    nope, rope = (c[:, None] if c.dim() == 2 else c for c in (swa_nope_scale_buff, swa_rope_buff))
    fused_kv_norm_rope_group_quant(
        kv, k_weight, positions, slots.where(requests >= 0, -1), cos_cache, sin_cache, eps, nope,
        rope, is_neox, scale_dtype=scale_dtype,
    )  # fmt: skip
    return results
