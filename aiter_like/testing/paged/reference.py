"""References for the cache writers of aiter_like.ops.kv_cache.paged."""

from typing import Any

import torch
from torch import Tensor

from aiter_like.testing.reference import cast, raw

Places = tuple[Tensor, ...]  # pages, and rows within them


def slot_places(slots: Tensor, page_size: int) -> tuple[Tensor, Places]:
    """The tokens that are not padding, and where they go."""
    live = (slots >= 0).nonzero().flatten()
    return live, (slots[live].long() // page_size, slots[live].long() % page_size)


def page_table_places(
    batch_indices: Tensor, positions: Tensor, kv_indices: Tensor, kv_indptr: Tensor, page_size: int
) -> tuple[Tensor, Places]:
    slots = torch.full_like(batch_indices, -1, dtype=torch.int64)
    real = batch_indices >= 0
    pages = kv_indices[kv_indptr[batch_indices[real]] + positions[real] // page_size]
    slots[real] = pages.long() * page_size + positions[real] % page_size
    return slot_places(slots, page_size)


def write_rows(to: Tensor, where: Places, rows: Tensor, factor: float | Tensor = 1.0) -> None:
    """Copies rows of the same dtype. Others are multiplied by `factor` and cast."""
    if rows.dtype != to.dtype:
        rows = cast(rows.float() * factor, to.dtype)
    raw(to)[where] = raw(rows)


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: Tensor | tuple[Tensor, Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    caches = paged_kv_cache.unbind(1) if isinstance(paged_kv_cache, Tensor) else paged_kv_cache
    for rows, cache in zip((append_key, append_value), caches, strict=True):
        nhd = cache if kv_layout == "NHD" else cache.transpose(1, 2)
        table = (batch_indices, positions, kv_indices, kv_indptr)
        live, places = page_table_places(*table, nhd.shape[1])
        raw(nhd)[places] = raw(rows)[live]


def append_paged_mla_kv_cache(
    append_ckv: Tensor, append_kpe: Tensor, ckv_cache: Tensor, kpe_cache: Tensor, **table: Any
) -> None:
    caches = (ckv_cache[:, :, None], kpe_cache[:, :, None])
    append_paged_kv_cache(append_ckv[:, None], append_kpe[:, None], paged_kv_cache=caches, **table)


def _stored(rows: Tensor, live: Tensor, cache: Tensor, scale: Tensor | None) -> Tensor:
    """The bits that the live rows become in `cache`."""
    if rows.dtype == cache.dtype:
        return raw(rows)[live]
    factor = 1 if scale is None else 1 / scale.reshape(-1, 1)
    return raw(cast(rows[live].float() * factor, cache.dtype))


def concat_and_cache_mla(
    kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: str,
    scale: Tensor | None,
) -> None:  # fmt: skip
    live, places = slot_places(slot_mapping, kv_cache.shape[1])
    raw(kv_cache)[places] = torch.cat([_stored(x, live, kv_cache, scale) for x in (kv_c, k_pe)], -1)


def reshape_and_cache_flash(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor,
    kv_cache_dtype: str, k_scale: Tensor | None, v_scale: Tensor | None,
) -> None:  # fmt: skip
    live, places = slot_places(slot_mapping[: len(key)], key_cache.shape[1])
    raw(key_cache)[places] = _stored(key, live, key_cache, k_scale)
    raw(value_cache)[places] = _stored(value, live, value_cache, v_scale)


def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor,
    kv_cache_dtype: str, k_scale: Tensor | None, v_scale: Tensor | None, asm_layout: bool,
) -> None:  # fmt: skip
    live, (pages, rows) = slot_places(slot_mapping[: len(key)], key_cache.shape[3])
    x = key_cache.shape[4]
    raw(key_cache)[pages, :, :, rows] = _stored(key, live, key_cache, k_scale).unflatten(2, (-1, x))
    values = _stored(value, live, value_cache, v_scale)
    if asm_layout:
        raw(value_cache)[pages, :, rows // x, :, rows % x] = values
    else:
        raw(value_cache)[pages, :, :, rows] = values
