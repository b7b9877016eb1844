"""`aiter.ops.cache`. Our own ops have these signatures."""

from torch import Tensor

from aiter_like.ops.checks import checked_shape
from aiter_like.ops.kv_cache import quantize
from aiter_like.ops.kv_cache.fused_mla import fused_qk_norm_rope_group_quant_concat_and_cache_mla
from aiter_like.ops.kv_cache.paged import (
    concat_and_cache_mla,
    reshape_and_cache,
    reshape_and_cache_flash,
)
from aiter_like.ops.kv_cache.quantize import indexer_k_quant_and_cache
from aiter_like.ops.kv_cache.quantize_kv import quantize_and_cache_kv
from aiter_like.ops.kv_cache.rope_quantize import fused_qk_rope_concat_and_cache_mla

__all__ = [
    "concat_and_cache_mla",
    "cp_gather_indexer_k_quant_cache",
    "fused_qk_norm_rope_group_quant_cache_mla",
    "fused_qk_norm_rope_group_quant_concat_and_cache_mla",
    "fused_qk_rope_concat_and_cache_mla",
    "indexer_k_quant_and_cache",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "reshape_and_cache_with_pertoken_quant",
]

fused_qk_norm_rope_group_quant_cache_mla = fused_qk_norm_rope_group_quant_concat_and_cache_mla


def cp_gather_indexer_k_quant_cache(
    kv_cache: Tensor, dst_k: Tensor, dst_scale: Tensor, block_table: Tensor, cu_seq_lens: Tensor,
    preshuffle: bool = False,
) -> None:  # fmt: skip
    quantize.cp_gather_indexer_k_quant_cache(
        kv_cache, dst_k, dst_scale, block_table, cu_seq_lens, preshuffle
    )


def reshape_and_cache_with_pertoken_quant(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, k_dequant_scales: Tensor,
    v_dequant_scales: Tensor, slot_mapping: Tensor, asm_layout: bool,
) -> None:  # fmt: skip
    """The scales are outputs: [kv_heads, slots], or with `asm_layout` [pages, kv_heads, rows]."""
    op = "reshape_and_cache_with_pertoken_quant"
    pages, heads, _, page_size, _ = checked_shape(op, "key_cache", key_cache, 5)
    checked_shape(op, "value_cache", value_cache, 5 if asm_layout else 4)

    def by_slot(name: str, scales: Tensor) -> Tensor:
        shape = [pages, heads, page_size] if asm_layout else [heads, pages * page_size]
        if list(scales.shape) != shape:
            raise ValueError(f"{op}: {name} must have shape {shape}, got {list(scales.shape)}")
        if asm_layout:
            return scales.mT[..., None]
        return scales.T.unflatten(0, (pages, page_size))[..., None]

    quantize_and_cache_kv(
        key, value, key_cache, value_cache, by_slot("k_dequant_scales", k_dequant_scales),
        by_slot("v_dequant_scales", v_dequant_scales), slot_mapping,
    )  # fmt: skip
