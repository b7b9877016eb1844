"""`flashinfer.page`."""

import math
from typing import Any

import torch
from torch import Tensor

from aiter_like.compat._requests import entries
from aiter_like.compat._unsupported import refuse_unless_default, refuse_unless_none
from aiter_like.compat.flashinfer._attention import split_cache, token_major
from aiter_like.ops.kv_cache import quantize_kv
from aiter_like.ops.kv_cache.paged import (
    KVPair,
    append_paged_kv_cache,
    append_paged_mla_kv_cache,
    get_batch_indices_positions,
    reshape_and_cache_flash,
)
from aiter_like.ops.kv_cache.quantize_kv import nvfp4_quantize_append_paged_kv_cache

__all__ = [
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "fp8_token_head_quantize_append_paged_kv_cache_with_slot_mapping",
    "get_batch_indices_positions",
    "get_seq_lens",
    "nvfp4_quantize_append_paged_kv_cache",
    "nvfp4_quantize_append_paged_kv_cache_with_slot_mapping",
    "nvfp4_quantize_append_paged_mla_kv_cache",
]


def nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
    append_key: Tensor, append_value: Tensor, slot_mapping: Tensor, paged_kv_cache: KVPair,
    kv_cache_sf: KVPair, k_scale: float | Tensor, v_scale: float | Tensor, kv_layout: str = "NHD",
    nvfp4_4over6: object = None,
) -> None:  # fmt: skip
    append = quantize_kv.nvfp4_quantize_append_paged_kv_cache_with_slot_mapping
    refuse_unless_none(append.__name__, nvfp4_4over6=nvfp4_4over6)
    append(
        append_key, append_value, slot_mapping, paged_kv_cache, kv_cache_sf, k_scale, v_scale,
        kv_layout,
    )  # fmt: skip


def nvfp4_quantize_append_paged_mla_kv_cache(
    append_ckv: Tensor, append_kpe: Tensor, batch_indices: Tensor, positions: Tensor,
    ckv_cache: Tensor, ckv_sf_cache: Tensor, kpe_cache: Tensor, kv_indices: Tensor,
    kv_indptr: Tensor, kv_last_page_len: Tensor | None, ckv_scale: float, kpe_scale: float,
) -> None:  # fmt: skip
    """The latent part in NVFP4 and the rope part in e4m3. Each goes as the keys and the values of
    one head: its two halves."""

    def halves(rows: Tensor) -> Any:
        return rows.unsqueeze(-2).chunk(2, -1)

    if not 0 < kpe_scale < math.inf:
        raise ValueError(
            "nvfp4_quantize_append_paged_mla_kv_cache: kpe_scale must be positive and finite, "
            f"got {kpe_scale}"
        )
    first, second = halves(append_ckv)
    nvfp4_quantize_append_paged_kv_cache(
        first, second, batch_indices, positions, halves(ckv_cache), halves(ckv_sf_cache),
        kv_indices, kv_indptr, None, ckv_scale, ckv_scale,
    )  # fmt: skip
    page_size, scale = kpe_cache.shape[1], append_kpe.new_full((1,), kpe_scale, dtype=torch.float32)
    entry = entries(kv_indptr, batch_indices) + positions // page_size
    slots = entries(kv_indices, entry) * page_size + positions % page_size
    is_held = (
        (batch_indices >= 0) & (positions >= 0) & (entry < entries(kv_indptr, batch_indices + 1))
    )
    (first, second), (first_cache, second_cache) = halves(append_kpe), halves(kpe_cache)
    reshape_and_cache_flash(
        first, second, first_cache, second_cache, slots.where(is_held, -1), "fp8", scale, scale
    )


def fp8_token_head_quantize_append_paged_kv_cache_with_slot_mapping(
    append_key: Tensor, append_value: Tensor, slot_mapping: Tensor, paged_kv_cache: KVPair,
    kv_cache_sf: tuple[Tensor, Tensor], kv_layout: str = "NHD",
    kv_data_type: str | torch.dtype = "e4m3",
) -> None:  # fmt: skip
    """A row of the uint8 cache starts with its fp8 values. `kv_cache_sf` may view its end."""
    op = "fp8_token_head_quantize_append_paged_kv_cache_with_slot_mapping"
    is_e4m3 = kv_data_type in ("e4m3", "float8_e4m3fn", torch.float8_e4m3fn)
    refuse_unless_default(op, kv_data_type=("e4m3" if is_e4m3 else kv_data_type, "e4m3"))
    k, v = token_major(op, kv_layout, *split_cache(op, "paged_kv_cache", kv_layout, paged_kv_cache))
    k_scales, v_scales = token_major(op, kv_layout, *(scales[..., None] for scales in kv_cache_sf))
    if k.dtype != torch.uint8 or v.dtype != torch.uint8:
        raise TypeError(f"{op}: paged_kv_cache must have dtype uint8, got {k.dtype} and {v.dtype}")
    quantize_kv.quantize_and_cache_kv(
        append_key, append_value, k[..., : append_key.shape[-1]].view(torch.float8_e4m3fn),
        v[..., : append_value.shape[-1]].view(torch.float8_e4m3fn), k_scales, v_scales,
        slot_mapping,
    )  # fmt: skip


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """Each request's length: its full pages, and what its last page holds."""
    full_pages = (kv_indptr.diff() - 1).clamp(min=0)
    return full_pages * page_size + kv_last_page_len
