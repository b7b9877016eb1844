"""Writing the MLA cache and reading it back. docs/ops/cache.md has the byte layouts."""

import torch
from torch import Tensor

from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.checks import require_tensors
from aiter_like.ops.kv_cache.formats import MLACacheLayout, cache_fields, require_readable_pages


@compile_ops(
    "cache",
    mutates=("q_pe", "k_pe", "kv_cache", "q_out", "k_pe_cache"),
    may_overlap=[("k_pe_cache", "kv_cache")],
)
def _fused_qk_norm_rope_group_quant_concat_and_cache_mla(
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c: Tensor,
    k_pe: Tensor,
    k_weight: Tensor,
    q_weight: Tensor | None,
    kv_cache: Tensor,
    q_out: Tensor,
    slot_mapping: Tensor,
    q_scale: Tensor,
    positions: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    eps: float,
    group_size: int,
    is_neox: bool,
    is_nope_first: bool,
    k_pe_cache: Tensor | None,
) -> None: ...


def fused_qk_norm_rope_group_quant_concat_and_cache_mla(
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c: Tensor,
    k_pe: Tensor,
    k_weight: Tensor,
    q_weight: Tensor | None,
    kv_cache: Tensor,
    q_out: Tensor,
    slot_mapping: Tensor,
    q_scale: Tensor,
    positions: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    eps: float,
    group_size: int,
    is_neox: bool,
    is_nope_first: bool,
    *,
    k_pe_cache: Tensor | None = None,
) -> None:
    """Prepares MLA queries and appends MLA keys to a paged cache, in one launch.

    Keys: `kv_c` is RMS-normalised and written to its slot, with e8m0 group scales if the cache is
    fp8. `k_pe` is rotated **in place**; only `k_pe_cache` receives a copy.

    Queries: with `q_weight`, `q_out` gets the normalised `q_nope` (with group scales if fp8) and
    `q_pe` is rotated **in place**. Without, `q_out` gets `q_nope` and the rotated `q_pe` (divided
    by `q_scale` if fp8), and `q_pe` is left alone.

    X is bf16 or fp16, and fp8 is either e4m3 format. D is a multiple of `group_size` up to 1024;
    R is 32, 64 or 128. Rows may be strided, but start at multiples of 8 elements (rotary rows: 4).

    q_nope, q_pe: [tokens, heads, D] and [tokens, heads, R], X.
    kv_c, k_pe: [tokens, kv_heads, D] and [tokens, kv_heads, R], X.
    k_weight, q_weight: [D], X.
    kv_cache: [pages, page_size, kv_heads, D + R], X or fp8.
    q_out: [tokens, heads, D + R], X, or fp8 if the cache is.
    slot_mapping: [at most tokens], int32 or int64. A token with a negative slot, or with none, is
        skipped whole.
    q_scale: one fp32 element.
    positions: [tokens], int32 or int64.
    cos_cache, sin_cache: [max_positions, R / 2], X or fp32.
    group_size: 32, 64 or 128.
    is_neox: rotate pairs (i, i + R / 2) rather than (2i, 2i + 1).
    is_nope_first: whether the D latent values start or end each output row.
    k_pe_cache: [pages, page_size, kv_heads, R], X. It may be the spare part of a 16-bit `kv_cache`.
    """
    _fused_qk_norm_rope_group_quant_concat_and_cache_mla(
        q_nope, q_pe, kv_c, k_pe, k_weight, q_weight, kv_cache, q_out, slot_mapping, q_scale,
        positions, cos_cache, sin_cache, eps, group_size, is_neox, is_nope_first, k_pe_cache,
    )  # fmt: skip


@compile_ops("cache", mutates=("out",))
def _dequantize_mla_cache(
    kv_cache: Tensor, scales: Tensor | None, k_pe_cache: Tensor | None, slots: Tensor, out: Tensor
) -> None: ...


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
    require_tensors(op, slots=(slots, 1))
    if dtype not in (None, torch.bfloat16, torch.float16):
        raise TypeError(f"{op}: dtype must be bfloat16 or float16, got {dtype!r}")
    if k_pe_cache is not None:
        if pe is not None:
            raise ValueError(f"{op}: k_pe_cache must be None, as layout {layout!r} holds that key")
        has_heads = getattr(k_pe_cache, "ndim", None) != 3
        require_tensors(op, k_pe_cache=(k_pe_cache, 3 + has_heads))
        pe = k_pe_cache if has_heads else k_pe_cache.unsqueeze(2)
    if out is None:
        stored = latent.dtype if pe is None else pe.dtype
        out = latent.new_empty(
            (len(slots), latent.shape[2], latent.shape[3] + (0 if pe is None else pe.shape[-1])),
            dtype=dtype or (stored if stored == torch.float16 else torch.bfloat16),
        )
    elif isinstance(out, Tensor) and dtype not in (None, out.dtype):
        raise TypeError(f"{op}: out must have dtype {dtype}, got {out.dtype}")
    _dequantize_mla_cache(latent, scales, pe, slots, out)
    return out
