"""aiter's API on our kernels."""

from aiter_like.compat.aiter import dtypes, fused_moe, mla, ops
from aiter_like.compat.aiter.ops.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from aiter_like.compat.aiter.ops.cache import (
    concat_and_cache_mla,
    cp_gather_indexer_k_quant_cache,
    fused_qk_norm_rope_group_quant_cache_mla,
    fused_qk_norm_rope_group_quant_concat_and_cache_mla,
    fused_qk_rope_concat_and_cache_mla,
    indexer_k_quant_and_cache,
    reshape_and_cache,
    reshape_and_cache_flash,
)
from aiter_like.compat.aiter.ops.enum import ActivationType, QuantType
from aiter_like.compat.aiter.ops.fused_qk_norm_rope_cache_quant import (
    fused_kv_norm_rope_group_quant,
    fused_qk_norm_rope_group_quant,
)
from aiter_like.compat.aiter.ops.moe_op import topk_softmax
from aiter_like.compat.aiter.ops.quant import dynamic_per_group_scaled_quant, per_group_quant_hip
from aiter_like.compat.aiter.ops.rmsnorm import (
    add_rmsnorm,
    add_rmsnorm_quant,
    rms_norm,
    rmsnorm,
    rmsnorm2d_fwd,
    rmsnorm2d_fwd_with_add,
    rmsnorm_quant,
)
from aiter_like.compat.aiter.ops.topk import biased_grouped_topk, grouped_topk

__all__ = [
    "ActivationType",
    "QuantType",
    "add_rmsnorm",
    "add_rmsnorm_quant",
    "biased_grouped_topk",
    "concat_and_cache_mla",
    "cp_gather_indexer_k_quant_cache",
    "dtypes",
    "dynamic_per_group_scaled_quant",
    "fused_kv_norm_rope_group_quant",
    "fused_moe",
    "fused_qk_norm_rope_group_quant",
    "fused_qk_norm_rope_group_quant_cache_mla",
    "fused_qk_norm_rope_group_quant_concat_and_cache_mla",
    "fused_qk_rope_concat_and_cache_mla",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "grouped_topk",
    "indexer_k_quant_and_cache",
    "mla",
    "ops",
    "per_group_quant_hip",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "rms_norm",
    "rmsnorm",
    "rmsnorm2d_fwd",
    "rmsnorm2d_fwd_with_add",
    "rmsnorm_quant",
    "silu_and_mul",
    "topk_softmax",
]
