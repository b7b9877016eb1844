"""The settings of vLLM that follow from choosing our back end. A user's own choice stands."""

from vllm.config import VllmConfig
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from aiter_like.integrations.vllm import NAME


def switch_on(config: VllmConfig) -> None:
    attention = config.attention_config
    attention.backend_per_kind.setdefault("mla_attention", AttentionBackendEnum[f"{NAME}_MLA"])
    attention.mla_prefill_backend = attention.mla_prefill_backend or MLAPrefillBackendEnum[NAME]
