"""The byte layouts of MLA caches, as views of their fields. docs/cache.md draws them."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

MLACacheLayout = Literal["fused", "concat", "flashmla_v32", "flashmla_v4", "aiter_v4"]

_LAYOUTS = get_args(MLACacheLayout)
_LEFT_OPEN = {
    "fused": ("rope_dim", "group_size", "is_nope_first"),
    "concat": ("rope_dim", "is_nope_first"),
    "aiter_v4": ("group_size",),
}
_E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


class MLACacheViews(NamedTuple):
    """The fields of an MLA cache, under the names that `mla_attention` gives them."""

    ckv_cache: Tensor  # [pages, page_size, latent_dim]
    kpe_cache: Tensor | None  # [pages, page_size, rope_dim], if the layout holds the rotary key
    ckv_scale: Tensor | None  # [pages, page_size, groups], if the layout holds scales


def split_mla_cache(
    cache: Tensor,
    layout: MLACacheLayout = "fused",
    *,
    rope_dim: int | None = None,
    group_size: int | None = None,
    is_nope_first: bool | None = None,
) -> MLACacheViews:
    """Views of the fields of a packed MLA cache with one KV head. Nothing is copied.

    cache: [pages, page_size, 1, entry] or [pages, page_size, entry].
    layout: "fused" is what `fused_qk_norm_rope_group_quant_concat_and_cache_mla` writes, given the
        same three keywords. "concat" is the latent part and the rotary key side by side.
        "flashmla_v32" (656 bytes a token) and "flashmla_v4" (584) are FlashMLA's fp8 layouts, which
        `quantize_and_cache_mla` writes; they may be passed as e4m3fn, int8 or uint8. "aiter_v4" is
        what `fused_kv_norm_rope_group_quant` writes, with the rotary key in a cache of its own.
    rope_dim, group_size, is_nope_first: what the cache was written with. Its bytes do not record
        them, so an fp8 cache needs all that its layout leaves open: the three for "fused", the
        first and last for "concat", and `group_size` for "aiter_v4". For a 16-bit cache the
        defaults are 64 and True.
    """
    op = "split_mla_cache"
    fields = cache_fields(op, cache, layout, rope_dim, group_size, is_nope_first)
    if fields.ckv_cache.shape[2] != 1:
        raise ValueError(f"{op}: cache must have one KV head, got shape {list(cache.shape)}")
    ckv, kpe, scale = fields
    if scale is not None and scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    return MLACacheViews(
        ckv[:, :, 0],
        None if kpe is None else kpe[:, :, 0],
        None if scale is None else scale[:, :, 0],
    )


def cache_fields(
    op: str,
    cache: Tensor,
    layout: str,
    rope_dim: int | None,
    group_size: int | None,
    is_nope_first: bool | None,
) -> MLACacheViews:
    """The fields with an axis of KV heads. e8m0 scales are uint8."""
    if not isinstance(cache, Tensor):
        raise TypeError(f"{op}: the cache must be a tensor, got {type(cache).__name__}")
    if layout not in _LAYOUTS:
        raise ValueError(f"{op}: layout must be one of {_LAYOUTS}, got {layout!r}")
    given = {"rope_dim": rope_dim, "group_size": group_size, "is_nope_first": is_nope_first}
    missing = [name for name in _LEFT_OPEN.get(layout, ()) if given[name] is None]
    if missing and cache.itemsize == 1:
        raise ValueError(
            f"{op}: a quantised cache does not record its format, so give the "
            f"{', '.join(missing)} that it was written with, or its layout if that is not "
            f"{layout!r}"
        )
    rope_dim = 64 if rope_dim is None else rope_dim
    group_size = 64 if group_size is None else group_size
    is_nope_first = True if is_nope_first is None else is_nope_first
    if cache.dim() not in (3, 4) or not 0 <= rope_dim < cache.shape[-1]:
        raise ValueError(
            f"{op}: the cache must have shape [pages, page_size, (kv_heads,) "
            f"latent_dim+rope_dim] with rope_dim={rope_dim}, got {list(cache.shape)}"
        )
    entries = cache if cache.dim() == 4 else cache.unsqueeze(2)
    if layout.startswith("flashmla"):
        return _flashmla_fields(op, entries, layout, rope_dim, group_size, is_nope_first)
    latent_dim = cache.shape[-1] - rope_dim
    latent = entries.narrow(-1, 0 if is_nope_first else rope_dim, latent_dim)
    spare = entries.narrow(-1, latent_dim if is_nope_first else 0, rope_dim)
    if layout == "concat":
        return MLACacheViews(latent, spare, None)
    if cache.dtype not in _E4M3:
        if layout == "aiter_v4" or cache.itemsize == 1:
            raise TypeError(f"{op}: a quantised {layout!r} cache must be e4m3, got {cache.dtype}")
        return MLACacheViews(latent, None, None)
    copies = 2 if layout == "aiter_v4" else 1  # of each scale
    if (
        group_size not in (32, 64, 128)
        or latent_dim % group_size
        or latent_dim * copies > group_size * rope_dim
    ):
        raise ValueError(
            f"{op}: group_size must be 32, 64 or 128, and cut latent_dim={latent_dim} into at "
            f"most {rope_dim // copies} whole groups, got {group_size}"
        )
    scales = spare.view(torch.uint8)[..., : latent_dim // group_size * copies : copies]
    return MLACacheViews(latent, None, scales)


def require_readable_pages(op: str, name: str, cache: Tensor, layout: str) -> None:
    """Of the layouts, only "flashmla_v4" has an entry that can leave a page's rows unaligned."""
    if layout == "flashmla_v4" and len(cache) > 1 and cache.stride(0) % 16:
        raise ValueError(
            f"{op}: {name} must have {layout!r} pages a multiple of 16 bytes apart (an even "
            f"page_size, or padding), got page_size={cache.shape[1]} and {cache.stride(0)} bytes"
        )


def _flashmla_fields(
    op: str, entries: Tensor, layout: str, rope_dim: int, group_size: int, is_nope_first: bool
) -> MLACacheViews:
    entry, groups_of = (656, 128) if layout == "flashmla_v32" else (584, 64)
    pages, page_size = entries.shape[:2]
    if entries.dtype not in (torch.float8_e4m3fn, torch.int8, torch.uint8):
        raise TypeError(
            f"{op}: a {layout!r} cache must be float8_e4m3fn, int8 or uint8, got {entries.dtype}"
        )
    if rope_dim != 64 or group_size not in (64, groups_of) or not is_nope_first:
        raise ValueError(f"{op}: layout {layout!r} fixes rope_dim, group_size and is_nope_first")
    if (
        entries.shape[2:] != (1, entry)
        or entries.stride(3) != 1
        or (page_size > 1 and entries.stride(1) != entry)
        or (pages > 1 and entries.stride(0) % 4)
    ):
        raise ValueError(
            f"{op}: a {layout!r} cache must be [pages, page_size, (1,) {entry}], each page "
            f"contiguous and aligned to 4 bytes, got shape {list(entries.shape)} with strides "
            f"{list(entries.stride())}"
        )
    page_bytes = entries.view(torch.uint8).view(pages, page_size * entry)
    if layout == "flashmla_v32":
        codes, scales, pe = page_bytes.view(pages, page_size, 1, entry).split([512, 16, 128], -1)
        scales = scales.view(torch.float32)
    else:  # a page holds all its codes and rotary keys first, then all its scales
        rows, scales = page_bytes.split([page_size * 576, page_size * 8], -1)
        codes, pe = rows.view(pages, page_size, 1, 576).split([448, 128], -1)
        scales = scales.view(pages, page_size, 1, 8)[..., :7]
    return MLACacheViews(codes.view(torch.float8_e4m3fn), pe.view(torch.bfloat16), scales)
