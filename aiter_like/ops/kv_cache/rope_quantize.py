"""RoPE fused with a cast to fp8 and with a cache write. docs/ops/rope.md has the limits."""

import torch
from torch import Tensor

from aiter_like.jit.decorator import compile_ops


def _fp8_type(op: str, asked: torch.dtype | None, *given: Tensor | None) -> torch.dtype:
    """The one dtype that the caller's choice and outputs agree on; e4m3 if there are none."""
    for out in given:
        if isinstance(out, Tensor):
            if asked is not None and asked != out.dtype:
                raise TypeError(f"{op}: every output must have dtype {asked}, got {out.dtype}")
            asked = out.dtype
    return asked or torch.float8_e4m3fn


def _output(out: Tensor | None, x: Tensor | None, rope: Tensor, dtype: torch.dtype) -> Tensor:
    """`out`, or a new tensor for `x`. A part that is absent has width 0."""
    if out is not None:
        return out
    if x is None:
        return rope.new_empty((*rope.shape[:-1], 0), dtype=dtype)
    return torch.empty_like(x, dtype=dtype)


@compile_ops("rope", mutates=("q_rope_out", "k_rope_out", "q_nope_out", "k_nope_out"))
def _rope_quantize_fp8(
    q_rope: Tensor, k_rope: Tensor, q_nope: Tensor | None, k_nope: Tensor | None,
    cos_sin_cache: Tensor, pos_ids: Tensor, is_neox: bool, quant_scale_q: float,
    quant_scale_kv: float, q_rope_out: Tensor, k_rope_out: Tensor, q_nope_out: Tensor,
    k_nope_out: Tensor,
) -> None: ...  # fmt: skip


def rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
    backend: str = "cuda",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rotates the rope parts, then **multiplies** all four parts by their scale and casts to fp8.

    Returns the outputs in the order of the inputs. A nope part that is None gives width 0.

    q_rope, q_nope: [tokens, heads, rope_dim] and [tokens, heads, nope_dim], bf16 or fp16.
    k_rope, k_nope: the same with kv_heads, or for MLA with no head axis.
    cos_sin_cache: [max_positions, rope_dim], cosines then sines, fp32 or of the inputs' dtype.
    pos_ids: [tokens].
    quantize_dtype: any e4m3 or e5m2 format. By default that of the outputs, else e4m3fn.
    enable_pdl, backend: hints that change nothing.
    """
    given = q_rope_out, k_rope_out, q_nope_out, k_nope_out
    dtype = _fp8_type("rope_quantize_fp8", quantize_dtype, *given)
    out = (
        _output(q_rope_out, q_rope, q_rope, dtype),
        _output(k_rope_out, k_rope, k_rope, dtype),
        _output(q_nope_out, q_nope, q_rope, dtype),
        _output(k_nope_out, k_nope, k_rope, dtype),
    )
    _rope_quantize_fp8(
        q_rope, k_rope, q_nope, k_nope, cos_sin_cache, pos_ids, is_neox, quant_scale_q,
        quant_scale_kv, *out,
    )  # fmt: skip
    return out


@compile_ops("rope", mutates=("first_cache", "second_cache", "q_rope_out", "q_nope_out"))
def _rope_quantize_fp8_append_paged_kv_cache(
    q_rope: Tensor, k_rope: Tensor, q_nope: Tensor | None, k_nope: Tensor | None, v: Tensor | None,
    cos_sin_cache: Tensor, pos_ids: Tensor, first_cache: Tensor, second_cache: Tensor,
    kv_indices: Tensor, kv_indptr: Tensor, batch_indices: Tensor, positions: Tensor, is_neox: bool,
    quant_scale_q: float, quant_scale_kv: float, page_size: int, kv_layout: str, q_rope_out: Tensor,
    q_nope_out: Tensor,
) -> None: ...  # fmt: skip


def rope_quantize_fp8_append_paged_kv_cache(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    v: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    paged_kv_cache: tuple[Tensor, Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    page_size: int = 16,
    kv_layout: str = "NHD",
    q_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rope_quantize_fp8` with the keys and values appended to a paged fp8 cache.

    Returns the rope and nope parts of the queries. `pos_ids` sets a token's angles; `batch_indices`
    and `positions` set its place, as in `append_paged_kv_cache`. Padding is skipped whole.

    paged_kv_cache: for MLA, where the keys have no head axis and `v` is None, it is (ckv, kpe):
        [pages, page_size, nope_dim] and [pages, page_size, rope_dim]. Otherwise it is (K, V) in
        `kv_layout`; a row of K is the rope part, then the nope part.
    v: [tokens, kv_heads, v_dim], multiplied by `quant_scale_kv`.
    quantize_dtype: the cache's dtype, which is also the default.
    """
    op = "rope_quantize_fp8_append_paged_kv_cache"
    if not isinstance(paged_kv_cache, (tuple, list)) or len(paged_kv_cache) != 2:
        raise TypeError(f"{op}: paged_kv_cache must be a pair of tensors")
    first, second = paged_kv_cache
    if q_rope_out is None or q_nope_out is None or quantize_dtype is not None:
        dtype = _fp8_type(op, quantize_dtype, first)
        q_rope_out = _output(q_rope_out, q_rope, q_rope, dtype)
        q_nope_out = _output(q_nope_out, q_nope, q_rope, dtype)
    _rope_quantize_fp8_append_paged_kv_cache(
        q_rope, k_rope, q_nope, k_nope, v, cos_sin_cache, pos_ids, first, second, kv_indices,
        kv_indptr, batch_indices, positions, is_neox, quant_scale_q, quant_scale_kv, page_size,
        kv_layout, q_rope_out, q_nope_out,
    )  # fmt: skip
    return q_rope_out, q_nope_out


@compile_ops("rope", mutates=("kv_cache", "q_out"))
def fused_qk_rope_concat_and_cache_mla(
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    q_out: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    q_scale: Tensor,
    positions: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    is_neox: bool,
    is_nope_first: bool,
    compute_all_q_rope: bool = False,
) -> None:
    """Writes [kv_c, rotated k_pe] to each token's slot, and [q_nope, rotated q_pe] to `q_out`.

    The inputs are left alone. An fp8 output holds its values **divided** by its scale.

    q_nope, q_pe: [tokens, heads, D] and [tokens, heads, R], bf16 or fp16.
    kv_c, k_pe: [tokens, (kv_heads,) D] and [tokens, (kv_heads,) R].
    kv_cache: [pages, page_size, (kv_heads,) D + R], of the inputs' dtype or either e4m3 format.
    q_out: [tokens, heads, D + R], of the inputs' dtype, or e4m3 if the cache is.
    slot_mapping: [at most tokens]. A token with a negative slot, or with none, is skipped whole.
    k_scale, q_scale: one fp32 element each.
    positions: [tokens].
    cos_cache, sin_cache: [max_positions, R / 2], of the inputs' dtype or fp32.
    is_nope_first: whether the D values start or end each output row.
    compute_all_q_rope: also write `q_out` for tokens with a negative slot.
    """
