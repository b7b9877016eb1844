"""The settings of vLLM that follow from choosing our back end. A user's own choice stands."""

from vllm.config import CompilationMode, VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from aiter_like.integrations.vllm import NAME, ir_ops

_VLLM_INDEXER, _OUR_INDEXER = "vllm::sparse_attn_indexer", "vllm::aiter_like_indexer"


def switch_on(config: VllmConfig) -> None:
    """Runs after vLLM has resolved its defaults, and again on any copy that vLLM makes."""
    attention, compilation = config.attention_config, config.compilation_config
    is_sparse = config.model_config and hasattr(config.model_config.hf_text_config, "index_topk")
    mla = AttentionBackendEnum[f"{NAME}_MLA_SPARSE" if is_sparse else f"{NAME}_MLA"]
    attention.backend_per_kind.setdefault("mla_attention", mla)
    attention.mla_prefill_backend = attention.mla_prefill_backend or MLAPrefillBackendEnum[NAME]

    # That pass would put vLLM's writer of plain rows in the place of ours.
    if config.cache_config.cache_dtype.endswith("_ds_mla"):
        compilation.pass_config.fuse_rope_kvcache_cat_mla = False

    pieces_end_at = compilation.splitting_ops or []
    if _VLLM_INDEXER in pieces_end_at and _OUR_INDEXER not in pieces_end_at:
        pieces_end_at.append(_OUR_INDEXER)

    # Inductor fuses its own norms with their neighbours, so ours replace only vLLM's C++ ones.
    if compilation.mode == CompilationMode.NONE and config.model_config:
        defaults = current_platform.get_default_ir_op_priority(config)
        for op in ir_ops.OPS:
            providers = getattr(config.kernel_config.ir_op_priority, op)
            if providers == getattr(defaults, op):
                providers.insert(0, ir_ops.PROVIDER)
