"""GPU ops for serving LLMs, with one API on NVIDIA, AMD and (simulated) any CPU.

The names in `__all__`, `aiter_like.compat` and the command line are public. The rest is not.
"""

from aiter_like.jit.decorator import compile_ops
from aiter_like.jit.faults import synchronize
from aiter_like.ops.activation import (
    act_and_mul_quant,
    gelu_and_mul,
    gelu_tanh_and_mul,
    silu_and_mul,
    swigluoai_and_mul,
)
from aiter_like.ops.attention.gqa import AttentionRope, paged_attention, ragged_attention
from aiter_like.ops.attention.indexer import indexer_scores, ragged_indexer_scores
from aiter_like.ops.attention.merge import merge_attention, merge_attention_across_ranks
from aiter_like.ops.attention.mla import mla_attention
from aiter_like.ops.attention.plan import AttentionPlan, plan_attention
from aiter_like.ops.attention.profiler import profile_attention
from aiter_like.ops.attention.shared_prefix import SharedPrefixes, shared_prefix_attention
from aiter_like.ops.attention.sparse import ExtraKeys, sparse_mla_attention
from aiter_like.ops.deltanet import causal_conv1d, gated_delta_rule, gated_rmsnorm
from aiter_like.ops.kv_cache.formats import MLACacheViews, split_kv_cache, split_mla_cache
from aiter_like.ops.kv_cache.fused_mla import (
    fused_qk_norm_rope_group_quant_concat_and_cache_mla,
)
from aiter_like.ops.kv_cache.gather import (
    dequantize_kv_cache,
    dequantize_mla_cache,
    gather_mla_cache,
)
from aiter_like.ops.kv_cache.norm_rope import (
    fused_mla_norm_rope_and_cache,
    fused_qk_norm_rope_and_cache,
)
from aiter_like.ops.kv_cache.paged import (
    append_paged_kv_cache,
    append_paged_mla_kv_cache,
    concat_and_cache_mla,
    concat_mla_k,
    get_batch_indices_positions,
    reshape_and_cache,
    reshape_and_cache_flash,
)
from aiter_like.ops.kv_cache.quantize import (
    cp_gather_indexer_k_quant_cache,
    dynamic_per_group_scaled_quant,
    fused_kv_norm_rope_group_quant,
    fused_qk_norm_rope_group_quant,
    indexer_k_quant_and_cache,
    quantize_and_cache_mla,
)
from aiter_like.ops.kv_cache.quantize_kv import (
    nvfp4_quantize_append_paged_kv_cache,
    nvfp4_quantize_append_paged_kv_cache_with_slot_mapping,
    quantize_and_cache_kv,
)
from aiter_like.ops.kv_cache.rope_quantize import (
    fused_qk_rope_concat_and_cache_mla,
    rope_quantize_fp8,
    rope_quantize_fp8_append_paged_kv_cache,
)
from aiter_like.ops.moe.all_to_all import (
    MoeAlltoAll,
    moe_a2a_combine,
    moe_a2a_dispatch,
    moe_a2a_get_workspace_size_per_rank,
    moe_a2a_initialize,
    moe_a2a_sanitize_expert_ids,
)
from aiter_like.ops.moe.experts import gemm_fp8, moe_experts
from aiter_like.ops.moe.routing import moe_route
from aiter_like.ops.norm import (
    fused_add_rmsnorm,
    fused_add_rmsnorm_quant,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    layernorm,
    layernorm_quant,
    rmsnorm,
    rmsnorm_quant,
)
from aiter_like.ops.rope import (
    apply_llama31_rope,
    apply_llama31_rope_inplace,
    apply_llama31_rope_pos_ids,
    apply_llama31_rope_pos_ids_inplace,
    apply_rope,
    apply_rope_inplace,
    apply_rope_pos_ids,
    apply_rope_pos_ids_inplace,
    apply_rope_with_cos_sin_cache,
    apply_rope_with_cos_sin_cache_inplace,
    apply_rope_with_tables,
)
from aiter_like.ops.sampling import (
    chain_speculative_sampling,
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    sampling_from_uniforms,
    softmax,
    top_k_mask_logits,
    top_k_renorm_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_renorm_probs,
    top_p_sampling_from_probs,
)
from aiter_like.ops.topk import top_k

__version__ = "0.1.0"

__all__ = [
    "AttentionPlan",
    "AttentionRope",
    "ExtraKeys",
    "MLACacheViews",
    "MoeAlltoAll",
    "SharedPrefixes",
    "act_and_mul_quant",
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "apply_rope_with_tables",
    "causal_conv1d",
    "chain_speculative_sampling",
    "compile_ops",
    "concat_and_cache_mla",
    "concat_mla_k",
    "cp_gather_indexer_k_quant_cache",
    "dequantize_kv_cache",
    "dequantize_mla_cache",
    "dynamic_per_group_scaled_quant",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "fused_kv_norm_rope_group_quant",
    "fused_mla_norm_rope_and_cache",
    "fused_qk_norm_rope_and_cache",
    "fused_qk_norm_rope_group_quant",
    "fused_qk_norm_rope_group_quant_concat_and_cache_mla",
    "fused_qk_rope_concat_and_cache_mla",
    "gated_delta_rule",
    "gated_rmsnorm",
    "gather_mla_cache",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemm_fp8",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "get_batch_indices_positions",
    "indexer_k_quant_and_cache",
    "indexer_scores",
    "layernorm",
    "layernorm_quant",
    "merge_attention",
    "merge_attention_across_ranks",
    "min_p_sampling_from_probs",
    "mla_attention",
    "moe_a2a_combine",
    "moe_a2a_dispatch",
    "moe_a2a_get_workspace_size_per_rank",
    "moe_a2a_initialize",
    "moe_a2a_sanitize_expert_ids",
    "moe_experts",
    "moe_route",
    "nvfp4_quantize_append_paged_kv_cache",
    "nvfp4_quantize_append_paged_kv_cache_with_slot_mapping",
    "paged_attention",
    "plan_attention",
    "profile_attention",
    "quantize_and_cache_kv",
    "quantize_and_cache_mla",
    "ragged_attention",
    "ragged_indexer_scores",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "rmsnorm",
    "rmsnorm_quant",
    "rope_quantize_fp8",
    "rope_quantize_fp8_append_paged_kv_cache",
    "sampling_from_logits",
    "sampling_from_probs",
    "sampling_from_uniforms",
    "shared_prefix_attention",
    "silu_and_mul",
    "softmax",
    "sparse_mla_attention",
    "split_kv_cache",
    "split_mla_cache",
    "swigluoai_and_mul",
    "synchronize",
    "top_k",
    "top_k_mask_logits",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]
