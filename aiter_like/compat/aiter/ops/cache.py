"""`aiter.ops.cache`. Our own ops have these signatures."""

from aiter_like.ops.kv_cache.fused_mla import fused_qk_norm_rope_group_quant_concat_and_cache_mla
from aiter_like.ops.kv_cache.paged import (
    concat_and_cache_mla,
    reshape_and_cache,
    reshape_and_cache_flash,
)
from aiter_like.ops.kv_cache.quantize import (
    cp_gather_indexer_k_quant_cache,
    indexer_k_quant_and_cache,
)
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
]

fused_qk_norm_rope_group_quant_cache_mla = fused_qk_norm_rope_group_quant_concat_and_cache_mla
