"""vLLM's back end for multi-head and grouped-query attention."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey, kFp8StaticTensorSym
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)

import aiter_like
from aiter_like.integrations.vllm import NAME
from aiter_like.integrations.vllm.step import CACHE_DTYPES, Plans, load_modules, raise_faults


@dataclass
class GqaMetadata:
    """vLLM's own buffers, under the names that its wrappers and connectors expect."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    plans: Plans = field(default_factory=Plans)


class GqaMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: object, layer_names: list[str], vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:  # fmt: skip
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> GqaMetadata:  # fmt: skip
        raise_faults()
        m = common_attn_metadata
        return GqaMetadata(
            m.num_actual_tokens, m.max_query_len, m.max_seq_len, m.query_start_loc, m.seq_lens,
            m.block_table_tensor, m.slot_mapping, m.causal,
        )  # fmt: skip

    def update_draft_decode_metadata(self, metadata: GqaMetadata) -> None:
        metadata.plans.clear()


class GqaImpl(AttentionImpl):
    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None, sliding_window: int | None = None,
        kv_cache_dtype: str = "auto", logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER, kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:  # fmt: skip
        if alibi_slopes is not None and attn_type != AttentionType.DECODER:
            raise ValueError(f"{NAME}: ALiBi needs decoder attention, got {attn_type}")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        )
        self.window = -1 if sliding_window is None else sliding_window - 1
        self.logits_soft_cap, self.sinks = logits_soft_cap, sinks
        self.attn_type, self.kv_cache_dtype = attn_type, kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self.is_fp8 = self.has_cache and kv_cache_dtype.startswith("fp8")
        self.cache_dtype = "fp8" if self.is_fp8 else "auto"  # as our writers spell it
        self.supports_quant_query_input = self.is_fp8 and current_platform.supports_fp8()
        self.batch_invariant = envs.VLLM_BATCH_INVARIANT

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        load_modules("paged", attention=(act_dtype, self.head_size, self.head_size))

    def fused_output_quant_supported(self, quant_key: QuantKey) -> bool:
        return self.is_fp8 and quant_key == kFp8StaticTensorSym

    def keys_and_values(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        """vLLM's cache is [pages, kv_heads, page_size, K then V], and holds fp8 as bytes."""
        if self.is_fp8:
            kv_cache = kv_cache.view(current_platform.fp8_dtype())
        return kv_cache.transpose(1, 2).chunk(2, -1)

    def do_kv_cache_update(
        self, layer: AttentionLayer, key: Tensor, value: Tensor, kv_cache: Tensor,
        slot_mapping: Tensor,
    ) -> None:  # fmt: skip
        if self.has_cache:
            aiter_like.reshape_and_cache_flash(
                key, value, *self.keys_and_values(kv_cache), slot_mapping,
                self.cache_dtype, layer._k_scale, layer._v_scale,
            )  # fmt: skip

    def forward(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor,
        attn_metadata: GqaMetadata | None, output: Tensor, output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        if (m := attn_metadata) is None:  # vLLM is measuring its memory
            return output.fill_(0)
        tokens, starts = m.num_actual_tokens, m.query_start_loc
        is_decode = self.has_cache and m.max_query_len == 1 and tokens == len(m.seq_lens)
        shared: dict[str, Any] = {
            "qo_indptr": None if is_decode else starts,
            "causal": m.causal,
            "window_left": self.window,
            "window_right": -1 if m.causal is True else self.window,
            "batch_invariant": self.batch_invariant,
        }
        plan = m.plans.get(
            self,
            (self.num_heads, self.num_kv_heads, self.head_size, self.window, query.dtype),
            lambda: aiter_like.plan_attention(
                m.seq_lens if self.has_cache else starts.diff(), num_tokens=tokens,
                num_heads=self.num_heads, num_kv_heads=self.num_kv_heads, head_dim=self.head_size,
                dtype=query.dtype, **shared,
            ),
        )  # fmt: skip
        shared.update(
            sm_scale=self.scale, logits_soft_cap=self.logits_soft_cap, sinks=self.sinks,
            alibi_slopes=self.alibi_slopes, plan=plan, out=output[:tokens], out_scale=output_scale,
        )  # fmt: skip
        if self.is_fp8:
            shared.update(k_scale=layer._k_scale, v_scale=layer._v_scale)
        if query.itemsize == 1:
            shared.update(q_scale=layer._q_scale)
        if self.has_cache:
            keys, values = self.keys_and_values(kv_cache)
            aiter_like.paged_attention(
                query[:tokens], keys, values, m.block_table, m.seq_lens, **shared
            )
        else:
            aiter_like.ragged_attention(
                query[:tokens], key[:tokens], value[:tokens], kv_indptr=starts, **shared
            )
        return output


class GqaBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes = CACHE_DTYPES

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[GqaImpl]:
        return GqaImpl

    @staticmethod
    def get_builder_cls() -> type[GqaMetadataBuilder]:
        return GqaMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        """vLLM gives windowed layers the smallest of these, and smaller pages are slower."""
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [64, 128, 256]

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return capability.major >= 8

    @classmethod
    def _supported(cls, *_: object) -> bool:
        return True

    supports_attn_type = supports_non_causal = supports_sliding_window = _supported
    supports_sink = supports_batch_invariance = _supported
