"""The fused op that writes the MLA cache. docs/ops/cache.md has the byte layouts."""

from torch import Tensor

from aiter_like.jit.decorator import compile_ops


@compile_ops(
    "cache",
    mutates=("q_pe", "k_pe", "kv_cache", "q_out", "k_pe_cache"),
    may_overlap=[("k_pe_cache", "kv_cache")],
)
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
    fp8 or fp4. `k_pe` is rotated **in place**; only `k_pe_cache` receives a copy.

    Queries: with `q_weight`, `q_out` gets the normalised `q_nope` (with group scales if fp8) and
    `q_pe` is rotated **in place**. Without, `q_out` gets `q_nope` and the rotated `q_pe` (divided
    by `q_scale` if fp8), and `q_pe` is left alone. An fp4 `q_out` always has group scales, and no
    room for `q_pe`, which is rotated in place.

    X is bf16 or fp16, and fp8 is either e4m3 format. D is a multiple of `group_size` up to 1024;
    R is 32, 64 or 128. Rows may be strided, but start at multiples of 8 elements (rotary rows: 4).

    q_nope, q_pe: [tokens, heads, D] and [tokens, heads, R], X.
    kv_c, k_pe: [tokens, kv_heads, D] and [tokens, kv_heads, R], X.
    k_weight, q_weight: [D], X.
    kv_cache: [pages, page_size, kv_heads, D + R], X or fp8. Or MXFP4: float4_e2m1fn_x2 with
        17 D / 32 bytes a row, which are the values and then their scales.
    q_out: [tokens, heads, D + R], X, or fp8 if the cache is quantised. Or MXFP4, if the cache is.
    slot_mapping: [at most tokens], int32 or int64. A token with a negative slot, or with none, is
        skipped whole.
    q_scale: one fp32 element.
    positions: [tokens], int32 or int64.
    cos_cache, sin_cache: [max_positions, R / 2], X or fp32.
    group_size: 32, 64 or 128; for MXFP4, 32.
    is_neox: rotate pairs (i, i + R / 2) rather than (2i, 2i + 1).
    is_nope_first: whether the D latent values start or end each output row.
    k_pe_cache: [pages, page_size, kv_heads, R], X. It may be the spare part of a 16-bit `kv_cache`.
    """
