"""`aiter.ops.cache`. Our own ops have these signatures."""

from torch import Tensor

from aiter_like.ops.kv_cache import quantize
from aiter_like.ops.kv_cache.fused_mla import fused_qk_norm_rope_group_quant_concat_and_cache_mla
from aiter_like.ops.kv_cache.paged import (
    concat_and_cache_mla,
    reshape_and_cache,
    reshape_and_cache_flash,
)
from aiter_like.ops.kv_cache.quantize import indexer_k_quant_and_cache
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


def cp_gather_indexer_k_quant_cache(
    kv_cache: Tensor, dst_k: Tensor, dst_scale: Tensor, block_table: Tensor, cu_seq_lens: Tensor,
    preshuffle: bool = False,
) -> None:  # fmt: skip
    quantize.cp_gather_indexer_k_quant_cache(
        kv_cache, dst_k, dst_scale, block_table, cu_seq_lens, preshuffle
    )
