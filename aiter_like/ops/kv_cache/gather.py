"""Reading caches back as 16-bit rows. docs/ops/cache.md describes them."""

from functools import partial

import torch
from torch import Tensor

from aiter_like.device import native_e4m3
from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.checks import checked_shape, require_tensors
from aiter_like.ops.kv_cache.formats import (
    FP4,
    MLACacheLayout,
    cache_fields,
    require_readable_pages,
)


def _gather_cache(
    kv_cache: Tensor, scales: Tensor | None, k_pe_cache: Tensor | None, scale: Tensor | None,
    slots: Tensor | None, block_table: Tensor | None, cu_seq_lens: Tensor | None,
    seq_starts: Tensor | None, out: Tensor,
) -> None: ...  # fmt: skip


_named = partial(compile_ops, "cache", mutates=("out",))
_dequantize_mla = _named(name="dequantize_mla_cache")(_gather_cache)
_dequantize_kv = _named(name="dequantize_kv_cache")(_gather_cache)
_gather_mla = _named(name="gather_mla_cache")(_gather_cache)


def _output(
    op: str, slots: Tensor, values: Tensor, pe: Tensor | None, dtype: torch.dtype | None,
    out: Tensor | None,
) -> Tensor:  # fmt: skip
    """`out`, or a new tensor for those rows of `values` and `pe`."""
    require_tensors(op, slots=(slots, 1))
    if dtype not in (None, torch.bfloat16, torch.float16):
        raise TypeError(f"{op}: dtype must be bfloat16 or float16, got {dtype!r}")
    if out is not None:
        if isinstance(out, Tensor) and dtype not in (None, out.dtype):
            raise TypeError(f"{op}: out must have dtype {dtype}, got {out.dtype}")
        return out
    stored = values.dtype if pe is None else pe.dtype
    width = values.shape[3] * (2 if values.dtype == FP4 else 1) + (0 if pe is None else pe.shape[3])
    dtype = dtype or (stored if stored == torch.float16 else torch.bfloat16)
    return values.new_empty((len(slots), values.shape[2], width), dtype=dtype)


def dequantize_mla_cache(
    kv_cache: Tensor,
    slots: Tensor,
    layout: MLACacheLayout = "fused",
    *,
    rope_dim: int | None = None,
    group_size: int | None = None,
    is_nope_first: bool | None = None,
    k_pe_cache: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Gathers cache entries as 16-bit values: [len(slots), kv_heads, width].

    A row is the latent part, followed by the rotary key if the layout or `k_pe_cache` holds it. A
    negative slot gives zeros. A cache with no head axis has one head.

    kv_cache, layout, rope_dim, group_size, is_nope_first: as for `split_mla_cache`.
    slots: [n], int32 or int64.
    dtype: bf16 or fp16. By default that of `out`, else that of the 16-bit data, else bf16.
    """
    op = "dequantize_mla_cache"
    if layout == "concat" and isinstance(kv_cache, Tensor) and kv_cache.itemsize == 1:
        raise TypeError(f"{op}: a 'concat' cache must be 16-bit, as it holds no scale")
    latent, pe, scales = cache_fields(op, kv_cache, layout, rope_dim, group_size, is_nope_first)
    require_readable_pages(op, "kv_cache", kv_cache, layout)
    if k_pe_cache is not None:
        if pe is not None:
            raise ValueError(f"{op}: k_pe_cache must be None, as layout {layout!r} holds that key")
        has_heads = getattr(k_pe_cache, "ndim", None) != 3
        require_tensors(op, k_pe_cache=(k_pe_cache, 3 + has_heads))
        if k_pe_cache.itemsize != 2:
            raise TypeError(
                f"{op}: k_pe_cache must have dtype bfloat16 or float16, got {k_pe_cache.dtype}"
            )
        pe = k_pe_cache if has_heads else k_pe_cache.unsqueeze(2)
    out = _output(op, slots, latent, pe, dtype, out)
    _dequantize_mla(latent, scales, pe, None, slots, None, None, None, out)
    return out


def dequantize_kv_cache(
    cache: Tensor,
    scales: Tensor,
    slots: Tensor,
    *,
    scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Undoes `quantize_and_cache_kv` for keys or for values: [len(slots), kv_heads, d].

    cache, scales: [pages, page_size, kv_heads, ...], as that op takes them. Rows of fp8 or int8
        start at multiples of 4 bytes.
    slots: [n], int32 or int64. A negative slot gives zeros.
    scale: NVFP4's `k_scale` or `v_scale`: one fp32 element, or one for each head.
    dtype: bf16 or fp16. By default that of `out`, else bf16.
    """
    op = "dequantize_kv_cache"
    require_tensors(op, cache=(cache, 4), scales=(scales, 4))
    if cache.dtype == torch.uint8:
        cache = cache.view(native_e4m3(cache.device) if scales.dtype == torch.float32 else FP4)
    out = _output(op, slots, cache, None, dtype, out)
    _dequantize_kv(cache, scales, None, scale, slots, None, None, None, out)
    return out


def gather_mla_cache(
    kv_cache: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    out: Tensor,
    layout: MLACacheLayout = "concat",
    *,
    seq_starts: Tensor | None = None,
    scale: Tensor | None = None,
    kv_cache_dtype: str = "auto",
) -> None:
    """Copies a run of each request's entries to `out`, as 16-bit values.

    Position `seq_starts[b] + i` of request b goes to row `cu_seq_lens[b] + i`. A row outside every
    request, or on a negative page, gets zeros.

    kv_cache: [pages, page_size, (1,) entry].
    block_table, cu_seq_lens, seq_starts: [batch, max_pages], [batch + 1] and [batch], int32 or
        int64. By default every request starts at 0.
    out: [tokens, (1,) width], bf16 or fp16: the latent part, then any rotary key.
    layout: "concat", or one that `quantize_and_cache_mla` writes.
    scale, kv_cache_dtype: what `concat_and_cache_mla` was given for a "concat" cache. Only a uint8
        cache needs the second.
    """
    op = "gather_mla_cache"
    if layout == "concat":
        has_heads = getattr(kv_cache, "ndim", None) == 4
        checked_shape(op, "kv_cache", kv_cache, 3 + has_heads)
        latent, pe, scales = kv_cache if has_heads else kv_cache.unsqueeze(2), None, None
        if kv_cache.dtype == torch.uint8:
            e4m3 = native_e4m3(kv_cache.device)
            formats = {"fp8": e4m3, "fp8_e4m3": e4m3, "fp8_e5m2": torch.float8_e5m2}
            if kv_cache_dtype not in formats:
                raise ValueError(
                    f"{op}: kv_cache_dtype must be one of {tuple(formats)} for a uint8 cache, got "
                    f"{kv_cache_dtype!r}"
                )
            latent = latent.view(formats[kv_cache_dtype])
    else:
        latent, pe, scales = cache_fields(op, kv_cache, layout, None, None, None)
        require_readable_pages(op, "kv_cache", kv_cache, layout)
    scale = scale if layout == "concat" and kv_cache.itemsize == 1 else None
    _gather_mla(latent, scales, pe, scale, None, block_table, cu_seq_lens, seq_starts, out)
