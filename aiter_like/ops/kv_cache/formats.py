"""The byte layouts of MLA caches: a description of each, and the views that follow from it."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

MLACacheLayout = Literal["fused", "concat", "flashmla_v32", "flashmla_v4", "aiter_v4"]

_LAYOUTS = get_args(MLACacheLayout)
_E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


class Field(NamedTuple):
    name: str  # as in MLACacheViews, or "" for padding
    width: int  # in the cache's elements, which for a quantised cache are bytes
    dtype: torch.dtype | None = None  # by default the cache's own; e8m0 scales are uint8
    copies: int = 1  # of each value


class PackedFormat:
    """A page is a list of blocks, a block has a row for each token, and a row is a list of fields.
    Every size and offset follows from that."""

    def __init__(self, *blocks: list[Field]) -> None:
        self.blocks = blocks
        self.row_bytes = [sum(field.width for field in row) for row in blocks]
        self.entry = sum(self.row_bytes)
        places, count, item_bytes = {}, {"": 0}, {}
        for block, row in enumerate(blocks):
            for index, (name, width, dtype, _) in enumerate(row):
                offset = sum(field.width for field in row[:index])
                places[name] = sum(self.row_bytes[:block]), offset, self.row_bytes[block]
                item_bytes[name] = dtype.itemsize if dtype else 1
                count[name] = width // item_bytes[name]
        self.latent_dim, rope_dim = count["ckv_cache"], count["kpe_cache"]
        self.group_size = self.latent_dim // count["ckv_scale"]
        self.options = rope_dim, self.group_size, True  # a reader's three keywords
        self.for_writer = (
            *places["ckv_cache"], *places["kpe_cache"], *places["ckv_scale"], self.entry,
            self.latent_dim, rope_dim, self.group_size, item_bytes["ckv_scale"], count[""],
        )  # fmt: skip


_FP8, _BF16_ROPE = torch.float8_e4m3fn, Field("kpe_cache", 128, torch.bfloat16)

# The layouts that fix every size and dtype. `quantize_and_cache_mla` writes them.
PACKED = {
    "flashmla_v32": PackedFormat(
        [Field("ckv_cache", 512, _FP8), Field("ckv_scale", 16, torch.float32), _BF16_ROPE]
    ),
    "flashmla_v4": PackedFormat(
        [Field("ckv_cache", 448, _FP8), _BF16_ROPE],
        [Field("ckv_scale", 7, torch.uint8), Field("", 1)],
    ),
}

# The others, with what each leaves to the writer's arguments. `_spare` describes them.
_LEFT_OPEN = {
    "fused": ("rope_dim", "group_size", "is_nope_first"),
    "concat": ("rope_dim", "is_nope_first"),
    "aiter_v4": ("group_size",),
}


class MLACacheViews(NamedTuple):
    """The fields of an MLA cache, under the names that `mla_attention` gives them.

    ckv_cache: [pages, page_size, latent_dim].
    kpe_cache: [pages, page_size, rope_dim], or None if the layout has no rotary key.
    ckv_scale: [pages, page_size, groups], or None if the layout has no scales.
    """

    ckv_cache: Tensor
    kpe_cache: Tensor | None
    ckv_scale: Tensor | None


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
    ckv, kpe, scale = cache_fields(op, cache, layout, rope_dim, group_size, is_nope_first)
    if ckv.shape[2] != 1:
        raise ValueError(f"{op}: cache must have one KV head, got shape {list(cache.shape)}")
    if scale is not None and scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    kpe, scale = (None if view is None else view.squeeze(2) for view in (kpe, scale))
    return MLACacheViews(ckv.squeeze(2), kpe, scale)


def cache_fields(
    op: str, cache: Tensor, layout: str, rope_dim: int | None, group_size: int | None,
    is_nope_first: bool | None,
) -> MLACacheViews:  # fmt: skip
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
    is_nope_first = True if is_nope_first is None else is_nope_first
    if cache.dim() not in (3, 4) or not 0 <= rope_dim < cache.shape[-1]:
        raise ValueError(
            f"{op}: the cache must have shape [pages, page_size, (kv_heads,) "
            f"latent_dim+rope_dim] with rope_dim={rope_dim}, got {list(cache.shape)}"
        )
    entries = cache if cache.dim() == 4 else cache.unsqueeze(2)
    if (packed := PACKED.get(layout)) is None:
        latent = [Field("ckv_cache", cache.shape[-1] - rope_dim)]
        spare = _spare(op, cache, layout, rope_dim, group_size or 0)
        blocks = [(entries, latent + spare if is_nope_first else spare + latent)]
    elif (rope_dim, group_size or packed.group_size, is_nope_first) != packed.options:
        raise ValueError(f"{op}: layout {layout!r} fixes rope_dim, group_size and is_nope_first")
    else:
        blocks = list(zip(_blocks_of(op, entries, layout), packed.blocks, strict=True))
    views = {}
    for block, row in blocks:
        parts = block.split_with_sizes([field.width for field in row], -1)
        for part, (name, _, dtype, copies) in zip(parts, row, strict=True):
            if name:
                view = part if dtype is None else part.view(dtype)
                views[name] = view if copies == 1 else view[..., ::copies]
    return MLACacheViews(views["ckv_cache"], views.get("kpe_cache"), views.get("ckv_scale"))


def _spare(op: str, cache: Tensor, layout: str, rope_dim: int, group_size: int) -> list[Field]:
    """The fields in the `rope_dim` elements beside the latent part."""
    if layout == "concat":
        return [Field("kpe_cache", rope_dim)]
    if cache.dtype not in _E4M3:
        if layout == "aiter_v4" or cache.itemsize == 1:
            raise TypeError(f"{op}: a quantised {layout!r} cache must be e4m3, got {cache.dtype}")
        return [Field("", rope_dim)]
    latent_dim = cache.shape[-1] - rope_dim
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
    width = latent_dim // group_size * copies
    return [Field("ckv_scale", width, torch.uint8, copies), Field("", rope_dim - width)]


def require_readable_pages(op: str, name: str, cache: Tensor, layout: str) -> None:
    """An entry that is no multiple of 16 bytes can leave a page's rows unaligned."""
    if layout in PACKED and PACKED[layout].entry % 16 and len(cache) > 1 and cache.stride(0) % 16:
        raise ValueError(
            f"{op}: {name} must have {layout!r} pages a multiple of 16 bytes apart (an even "
            f"page_size, or padding), got page_size={cache.shape[1]} and {cache.stride(0)} bytes"
        )


def _blocks_of(op: str, entries: Tensor, layout: str) -> list[Tensor]:
    """Each block of a packed cache as bytes, [pages, page_size, 1, row]."""
    entry, row_bytes = PACKED[layout].entry, PACKED[layout].row_bytes
    pages, page_size = entries.shape[:2]
    if entries.dtype not in (torch.float8_e4m3fn, torch.int8, torch.uint8):
        raise TypeError(
            f"{op}: a {layout!r} cache must be float8_e4m3fn, int8 or uint8, got {entries.dtype}"
        )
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
    blocks = page_bytes.split_with_sizes([page_size * row for row in row_bytes], -1)
    return [b.view(pages, page_size, 1, row) for b, row in zip(blocks, row_bytes, strict=True)]
