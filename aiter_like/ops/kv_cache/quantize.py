"""Quantisation in groups: alone, into packed caches, and fused for DeepSeek-V4.

Inputs are bf16 or fp16, with rows aligned to 16 bytes. A token with a negative slot is padding, and
is skipped. docs/ops/cache-writers.md has the layouts and the scale rules.
"""

import torch
from torch import Tensor

from aiter_like.device import native_e4m3
from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.checks import checked_shape
from aiter_like.ops.kv_cache.formats import PACKED, PackedLayout, bytes_are_fnuz


@compile_ops("quantize", mutates=("out", "scales"))
def dynamic_per_group_scaled_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    group_size: int = 32,
    shuffle_scale: bool = True,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> None:
    """Quantises each group of 32, 64 or 128 values along the last axis under a scale of its own.

    out: the input's shape, int8 or either e4m3 format. It holds `input / scale`.
    scales: [..., groups]. In fp32 a scale is `max(amax, 1e-10)` over the largest value of `out`'s
        dtype; in e8m0 or uint8 it is the next power of two.
    shuffle_scale: `scales` keeps its shape, but its memory is ordered [groups, rows].
    num_rows: one int32 on the device. Only `num_rows * num_rows_factor` rows are written.
    """


@compile_ops("quantize", mutates=("kv_cache",))
def _quantize_and_cache_mla(
    kv_c: Tensor, k_pe: Tensor | None, kv_cache: Tensor, slot_mapping: Tensor,
    ckv_block: int, ckv_offset: int, ckv_row: int, kpe_block: int, kpe_offset: int, kpe_row: int,
    scale_block: int, scale_offset: int, scale_row: int, entry: int, latent_dim: int, rope_dim: int,
    group_size: int, scale_padding: int, is_fp4: bool, scale_type: str, scales_are_transposed: bool,
    least_amax: float, rounds_up: bool,
) -> None: ...  # fmt: skip


def quantize_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor | None,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    layout: PackedLayout,
) -> None:
    """Writes tokens to a packed fp8 or fp4 cache; `dequantize_mla_cache` undoes it.

    layout: with its bytes a token, "flashmla_v32" (656), "flashmla_v32_fp4" (352), "flashmla_v4"
        (584), "flashmla_v41" (528), "flashmla_v41_fp4" (288) or "mxfp4" (272).
    kv_c: [tokens, 512], or for "flashmla_v4" [tokens, 448].
    k_pe: [tokens, 64], already rotated. It is None for the last three layouts, which have no field
        for it.
    kv_cache: [pages, page_size, (1,) bytes], of the values' dtype, int8 or uint8, each page
        contiguous.
    slot_mapping: [at most tokens]; further tokens are skipped.
    """
    if layout not in PACKED:
        raise ValueError(
            f"quantize_and_cache_mla: layout must be one of {tuple(PACKED)}, got {layout!r}"
        )
    _quantize_and_cache_mla(kv_c, k_pe, kv_cache, slot_mapping, *PACKED[layout].for_writer)


@compile_ops("quantize", mutates=("kv_cache",))
def _indexer_k_quant_and_cache(
    k: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quant_block_size: int,
    scale_fmt: str | None, preshuffle: bool, bytes_are_fnuz: bool,
) -> None: ...  # fmt: skip


def indexer_k_quant_and_cache(
    k: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    quant_block_size: int,
    scale_fmt: str | None,
    preshuffle: bool = False,
) -> None:
    """Quantises the indexer's keys `k` [tokens, d] into their slots, as many as have both.

    kv_cache: [pages, page_size, d + 4 * groups], either e4m3 format, or uint8 for the GPU's own.
        Despite that shape, a page holds all its fp8 values and then all its fp32 scales.
        With rows of 17 d / 32 bytes, in uint8 or float4_e2m1fn_x2, it is MXFP4: a page holds its
        e2m1 values and then their e8m0 scales. That takes groups of 32, and "ue8m0".
    quant_block_size: 32, 64 or 128 values share a scale, `max(amax, 1e-4)` over the largest fp8
        value.
    scale_fmt: "ue8m0" raises each scale to a power of two; None, "", "fp32" or "float32" leaves it.
    preshuffle: fp8 values are stored in tiles of 16 rows by 16 channels.
    """
    _indexer_k_quant_and_cache(
        k, kv_cache, slot_mapping, quant_block_size, scale_fmt, preshuffle, bytes_are_fnuz(kv_cache)
    )


@compile_ops("quantize", mutates=("dst_k", "dst_scale"))
def cp_gather_indexer_k_quant_cache(
    kv_cache: Tensor,
    dst_k: Tensor,
    dst_scale: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    preshuffle: bool,
) -> None:
    """Copies whole requests out of the indexer's cache, without dequantising.

    Token p of request b comes from page `block_table[b, p // page_size]` and goes to row
    `cu_seq_lens[b] + p`. Rows outside every request, or on a negative page, are left alone.

    dst_k: [tokens, d], or for MXFP4 [tokens, d / 2].
    dst_scale: fp32 [tokens, groups], or the same memory as bytes. For MXFP4, [tokens, d / 32]
        bytes.
    preshuffle: as the cache was written, which its bytes do not record.
    """


@compile_ops(
    "quantize", mutates=("q_nope_scale_buff", "q_rope_buff", "k_nope_scale_buff", "k_rope_buff")
)
def _fused_qk_norm_rope_group_quant(
    q: Tensor, kv: Tensor, k_weight: Tensor, q_weight: Tensor | None, positions: Tensor,
    cos_cache: Tensor, sin_cache: Tensor, q_nope_scale_buff: Tensor, q_rope_buff: Tensor | None,
    k_nope_scale_buff: Tensor, k_rope_buff: Tensor, eps: float, is_neox: bool,
    quant_group_size: int, scale_dtype: str,
) -> None: ...  # fmt: skip


def fused_qk_norm_rope_group_quant(
    q: Tensor,
    kv: Tensor,
    k_weight: Tensor,
    positions: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    eps: float,
    is_neox: bool = False,
    q_out_dtype: torch.dtype = torch.bfloat16,
    q_nope_scale_buff: Tensor | None = None,
    q_rope_buff: Tensor | None = None,
    k_nope_scale_buff: Tensor | None = None,
    k_rope_buff: Tensor | None = None,
    q_weight: Tensor | None = None,
    quant_group_size: int = 64,
    scale_dtype: str = "e8m0",
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """DeepSeek-V4's queries and keys: RMSNorm over all 512 values, then RoPE on the last 64.

    Keys, and fp8 queries, come out as a row in the layout "aiter_v4" and a 16-bit rotary part.
    16-bit queries come out whole, with None for their rotary part. Returns the four buffers, and
    allocates those left as None. The inputs are left alone.

    The sizes below are V4's. A head may also be a smaller multiple of 64, from 128. From 192 it may
    rotate its last 128 values, with tables that are 64 wide.

    q, kv: [tokens, heads, 512] and [tokens, (kv_heads,) 512].
    k_weight, q_weight: [512]. Without `q_weight` the queries are normalised with no weight.
    cos_cache, sin_cache: [max_positions, 32], of the inputs' dtype or fp32.
    q_out_dtype: the inputs' dtype or either e4m3 format; `q_nope_scale_buff` overrides it. New
        keys have the queries' e4m3 format, or else the GPU's.
    quant_group_size: 32 or 64, for the queries. Keys have groups of 64.
    """
    if q_nope_scale_buff is None:
        q_nope_scale_buff = torch.empty_like(q, dtype=q_out_dtype)
    is_fp8 = q_nope_scale_buff.itemsize == 1
    rope_dim = 2 * checked_shape("fused_qk_norm_rope_group_quant", "cos_cache", cos_cache, 2)[1]
    if not is_fp8:
        q_rope_buff = None
    elif q_rope_buff is None:
        q_rope_buff = q.new_empty((*q.shape[:-1], rope_dim))
    if k_nope_scale_buff is None or k_rope_buff is None:
        rows = (*kv.shape[:-1], 1)[:2]
        if k_nope_scale_buff is None:
            dtype = q_nope_scale_buff.dtype if is_fp8 else native_e4m3(kv.device)
            k_nope_scale_buff = kv.new_empty((*rows, kv.shape[-1]), dtype=dtype)
        if k_rope_buff is None:
            k_rope_buff = kv.new_empty((*rows, rope_dim))
    buffers = q_nope_scale_buff, q_rope_buff, k_nope_scale_buff, k_rope_buff
    _fused_qk_norm_rope_group_quant(
        q, kv, k_weight, q_weight, positions, cos_cache, sin_cache, *buffers, eps, is_neox,
        quant_group_size, scale_dtype,
    )  # fmt: skip
    return buffers


@compile_ops("quantize", mutates=("k_nope_scale_buff", "k_rope_buff"))
def _fused_kv_norm_rope_group_quant(
    kv: Tensor, kv_weight: Tensor, positions: Tensor, slot_mapping: Tensor, cos_cache: Tensor,
    sin_cache: Tensor, eps: float, k_nope_scale_buff: Tensor, k_rope_buff: Tensor, is_neox: bool,
    quant_group_size: int, scale_dtype: str,
) -> None: ...  # fmt: skip


def fused_kv_norm_rope_group_quant(
    kv: Tensor,
    kv_weight: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    eps: float,
    k_nope_scale_buff: Tensor,
    k_rope_buff: Tensor,
    is_neox: bool = False,
    quant_group_size: int = 64,
    scale_dtype: str = "e8m0",
) -> tuple[Tensor, Tensor]:
    """The keys of `fused_qk_norm_rope_group_quant`, written to their slots. Returns the caches.

    kv: [tokens, (1,) 512].
    slot_mapping: [at most tokens]; further tokens are skipped.
    k_nope_scale_buff: [pages, page_size, 512], either e4m3 format, in the layout "aiter_v4".
    k_rope_buff: [pages, page_size, 64], of the input's dtype.
    quant_group_size: 32 or 64.
    """
    _fused_kv_norm_rope_group_quant(
        kv, kv_weight, positions, slot_mapping, cos_cache, sin_cache, eps, k_nope_scale_buff,
        k_rope_buff, is_neox, quant_group_size, scale_dtype,
    )  # fmt: skip
    return k_nope_scale_buff, k_rope_buff
