"""The byte layouts of quantised caches: a description of each, and the views that follow."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from aiter_like.device import native_e4m3
from aiter_like.ops.checks import checked_shape

PackedLayout = Literal[
    "flashmla_v32", "flashmla_v32_fp4", "flashmla_v4", "flashmla_v41", "flashmla_v41_fp4", "mxfp4"
]
MLACacheLayout = Literal["fused", "concat", "aiter_v4", PackedLayout]
KVCacheLayout = Literal["nvfp4", "fp8_per_token_head"]

FP4 = torch.float4_e2m1fn_x2
_FP8, _E8M0 = torch.float8_e4m3fn, torch.uint8
_LAYOUTS = get_args(MLACacheLayout)
_E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)

TYPE_NAMES = {
    FP4: "e2m1", _FP8: "e4m3", _E8M0: "e8m0", torch.bfloat16: "bf16", torch.float32: "fp32",
}  # fmt: skip


class Field(NamedTuple):
    name: str  # as in MLACacheViews, or "" for padding
    width: int  # in the cache's elements, which for a quantised cache are bytes
    dtype: torch.dtype | None = None  # by default the cache's own; e8m0 scales are uint8
    copies: int = 1  # of each value
    is_transposed: bool = False  # value 4 i + j is at j * width / 4 + i

    @property
    def values(self) -> int:
        return 2 * self.width if self.dtype == FP4 else self.width // (self.dtype or _E8M0).itemsize


class PackedFormat:
    """A page is a list of blocks, a block has a row for each token, and a row is a list of fields.
    Every size and offset follows from that.

    A group's scale is `max(amax, least_amax)` over the largest code. It is rounded up to a power of
    two, unless it is e4m3: that is rounded to nearest, or up if `rounds_up`.
    """

    def __init__(
        self, *blocks: list[Field], least_amax: float = 0, rounds_up: bool = False
    ) -> None:
        self.blocks = blocks
        self.row_bytes = [sum(field.width for field in row) for row in blocks]
        self.entry = sum(self.row_bytes)
        places, fields = (
            {"kpe_cache": (0, 0, 0)},
            {name: Field(name, 0) for name in ("", "kpe_cache")},
        )
        for block, row in enumerate(blocks):
            for index, field in enumerate(row):
                offset = sum(before.width for before in row[:index])
                places[field.name] = sum(self.row_bytes[:block]), offset, self.row_bytes[block]
                fields[field.name] = field
        latent, scales = fields["ckv_cache"], fields["ckv_scale"]
        self.dtype = latent.dtype or _FP8
        self.latent_dim, self.rope_dim = latent.values, fields["kpe_cache"].values
        self.group_size = self.latent_dim // scales.values
        self.for_writer = (
            *places["ckv_cache"], *places["kpe_cache"], *places["ckv_scale"], self.entry,
            self.latent_dim, self.rope_dim, self.group_size, fields[""].width, self.dtype == FP4,
            TYPE_NAMES[scales.dtype or _E8M0], scales.is_transposed, float(least_amax),
            rounds_up or scales.dtype != _FP8,
        )  # fmt: skip


def _mxfp4_row(width: int) -> list[Field]:
    return [Field("ckv_cache", width // 2, FP4), Field("ckv_scale", width // 32, _E8M0)]


_BF16_ROPE, _FP4_LATENT = Field("kpe_cache", 128, torch.bfloat16), Field("ckv_cache", 256, FP4)

# The layouts that fix every size and dtype. `quantize_and_cache_mla` writes them.
PACKED = {
    "flashmla_v32": PackedFormat(
        [Field("ckv_cache", 512, _FP8), Field("ckv_scale", 16, torch.float32), _BF16_ROPE],
        least_amax=448e-4,
    ),
    "flashmla_v32_fp4": PackedFormat(
        [
            _FP4_LATENT,
            Field("kpe_cache", 64, _FP8),
            Field("ckv_scale", 32, _FP8, is_transposed=True),
        ],
        rounds_up=True,
    ),
    "flashmla_v4": PackedFormat(
        [Field("ckv_cache", 448, _FP8), _BF16_ROPE],
        [Field("ckv_scale", 7, _E8M0), Field("", 1)],
        least_amax=448e-4,
    ),
    "flashmla_v41": PackedFormat(
        [Field("ckv_cache", 512, _FP8), Field("ckv_scale", 16, _E8M0)], least_amax=1e-4
    ),
    "flashmla_v41_fp4": PackedFormat([_FP4_LATENT, Field("ckv_scale", 32, _FP8)]),
    "mxfp4": PackedFormat(_mxfp4_row(512)),
}

# The others, with what each leaves to the writer's arguments. `_spare` describes them.
_LEFT_OPEN = {
    "fused": ("rope_dim", "group_size", "is_nope_first"),
    "concat": ("rope_dim", "is_nope_first"),
    "aiter_v4": ("rope_dim", "group_size"),
}


class MLACacheViews(NamedTuple):
    """The fields of an MLA cache, under the names that `mla_attention` gives them.

    ckv_cache: [pages, page_size, latent_dim], or half as wide in float4_e2m1fn_x2.
    kpe_cache: [pages, page_size, rope_dim], or None if the layout has no rotary key.
    ckv_scale: [pages, page_size, groups], or None if the layout has no scales. Scales that lie
        transposed have two axes for their groups, [groups / 4, 4].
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
        "aiter_v4" is what `fused_kv_norm_rope_group_quant` writes, with the rotary key in a cache
        of its own. `quantize_and_cache_mla` writes the others, and lists them; they may also be
        passed as int8 or uint8.
    rope_dim, group_size, is_nope_first: what the cache was written with. Its bytes do not record
        them, so an fp8 cache needs all that its layout leaves open: the three for "fused", the
        first and last for "concat", and for "aiter_v4" `group_size`, with `rope_dim` unless entries
        are 512. For a 16-bit cache the defaults are 64 and True. A float4 cache needs none.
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
    if cache.dim() not in (3, 4):
        raise ValueError(
            f"{op}: the cache must have shape [pages, page_size, (kv_heads,) entry], got "
            f"{list(cache.shape)}"
        )
    entries = cache if cache.dim() == 4 else cache.unsqueeze(2)
    if packed := PACKED.get(layout):
        if (
            rope_dim not in (None, packed.rope_dim or rope_dim)
            or group_size not in (None, packed.group_size)
            or is_nope_first is False
        ):
            raise ValueError(
                f"{op}: layout {layout!r} fixes rope_dim, group_size and is_nope_first"
            )
        blocks = list(zip(_blocks_of(op, entries, layout), packed.blocks, strict=True))
    elif layout == "fused" and cache.dtype == FP4:
        if cache.shape[-1] % 17 or group_size not in (None, 32):
            raise ValueError(
                f"{op}: an MXFP4 cache must have entries of 17 * latent_dim / 32 bytes and a "
                f"group_size of 32, got {cache.shape[-1]} bytes and group_size={group_size}"
            )
        blocks = [(entries.view(torch.uint8), _mxfp4_row(cache.shape[-1] // 17 * 32))]
    else:
        blocks = [(entries, _open_row(op, cache, layout, rope_dim, group_size, is_nope_first))]
    views = {}
    for block, row in blocks:
        parts = block.split_with_sizes([field.width for field in row], -1)
        for part, (name, _, dtype, copies, is_transposed) in zip(parts, row, strict=True):
            if name:
                view = part if dtype is None else part.view(dtype)
                view = view.unflatten(-1, (4, -1)).mT if is_transposed else view
                views[name] = view if copies == 1 else view[..., ::copies]
    return MLACacheViews(views["ckv_cache"], views.get("kpe_cache"), views.get("ckv_scale"))


def _open_row(
    op: str, cache: Tensor, layout: str, rope_dim: int | None, group_size: int | None,
    is_nope_first: bool | None,
) -> list[Field]:  # fmt: skip
    """The fields of a layout that leaves some of them to the writer's arguments."""
    given = {"rope_dim": rope_dim, "group_size": group_size, "is_nope_first": is_nope_first}
    is_v4_head = layout == "aiter_v4" and cache.shape[-1] == 512
    needed = ("group_size",) if is_v4_head else _LEFT_OPEN[layout]
    missing = [name for name in needed if given[name] is None]
    if missing and cache.itemsize == 1:
        raise ValueError(
            f"{op}: a quantised cache does not record its format, so give the "
            f"{', '.join(missing)} that it was written with, or its layout if that is not "
            f"{layout!r}"
        )
    rope_dim = 64 if rope_dim is None else rope_dim
    if not 0 <= rope_dim < cache.shape[-1]:
        raise ValueError(
            f"{op}: the cache must have shape [pages, page_size, (kv_heads,) "
            f"latent_dim+rope_dim] with rope_dim={rope_dim}, got {list(cache.shape)}"
        )
    latent = [Field("ckv_cache", cache.shape[-1] - rope_dim)]
    spare = _spare(op, cache, layout, rope_dim, group_size or 0)
    return latent + spare if is_nope_first in (None, True) else spare + latent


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
    if entries.dtype not in (PACKED[layout].dtype, torch.int8, torch.uint8):
        own = str(PACKED[layout].dtype).removeprefix("torch.")
        raise TypeError(
            f"{op}: a {layout!r} cache must be {own}, int8 or uint8, got {entries.dtype}"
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


def split_kv_cache(cache: Tensor, layout: KVCacheLayout) -> tuple[Tensor, Tensor]:
    """Views of the values and the scales of a packed cache of keys, or of values.

    Both are [pages, page_size, kv_heads, ...], as `quantize_and_cache_kv` takes them.

    cache: [pages, page_size, kv_heads, entry], of any one-byte dtype. The two middle axes may lie
        in memory in either order.
    layout: for "nvfp4" an entry is 9 d / 16 bytes. A page is contiguous, and holds all its e2m1
        values and then all its e4m3 scales. For "fp8_per_token_head" an entry is d values and then
        their fp32 scale. They have the cache's dtype, or for uint8 the GPU's own e4m3.
    """
    op = "split_kv_cache"
    if layout not in get_args(KVCacheLayout):
        raise ValueError(f"{op}: layout must be one of {get_args(KVCacheLayout)}, got {layout!r}")
    entry = checked_shape(op, "cache", cache, 4)[3]
    if cache.itemsize != 1:
        raise TypeError(f"{op}: cache must have a one-byte dtype, got {cache.dtype}")
    is_nvfp4, is_hnd = layout == "nvfp4", cache.stride(1) < cache.stride(2)
    stored = (cache.transpose(1, 2) if is_hnd else cache).view(torch.uint8)
    if is_nvfp4:
        form, fits = (
            "9 d / 16 bytes in contiguous pages",
            entry % 9 == 0 and stored[:1].is_contiguous(),
        )
    else:
        starts = cache.storage_offset(), *cache.stride()[:3]
        form = "d + 4 adjacent bytes, aligned to 4, with d a multiple of 16"
        fits = entry % 16 == 4 and cache.stride(3) == 1 and not any(n % 4 for n in starts)
    if not fits:
        raise ValueError(
            f"{op}: a {layout!r} cache must have entries of {form}, got shape {list(cache.shape)} "
            f"with strides {list(cache.stride())}"
        )
    if not is_nvfp4:
        dtype = native_e4m3(cache.device) if cache.dtype == torch.uint8 else cache.dtype
        return cache[..., :-4].view(dtype), cache[..., -4:].view(torch.float32)
    rows, widths = stored.shape[1] * stored.shape[2], (entry // 9 * 8, entry // 9)
    blocks = stored.flatten(1).split_with_sizes([rows * width for width in widths], -1)
    values, scales = (
        block.view(*stored.shape[:3], width).transpose(1, 2 if is_hnd else 1).view(dtype)
        for block, width, dtype in zip(blocks, widths, (FP4, _FP8), strict=True)
    )
    return values, scales


def bytes_are_fnuz(cache: object) -> bool:
    """fp8 values that come as uint8 have the GPU's own e4m3 format."""
    return (
        isinstance(cache, Tensor)
        and cache.dtype == torch.uint8
        and native_e4m3(cache.device) == torch.float8_e4m3fnuz
    )
