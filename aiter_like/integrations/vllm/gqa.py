"""vLLM's back end for multi-head and grouped-query attention."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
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
from vllm.v1.kv_cache_interface import AttentionSpec

import aiter_like
from aiter_like.integrations.vllm import NAME, scaled_cache
from aiter_like.integrations.vllm.step import CACHE_DTYPES, OncePerStep, load_modules, raise_faults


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
    causal: bool | Tensor
    once: OncePerStep = field(default_factory=OncePerStep)


class GqaMetadataBuilder(AttentionMetadataBuilder):
    metadata_cls = GqaMetadata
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
        return self.metadata_cls(
            m.num_actual_tokens, m.max_query_len, m.max_seq_len, m.query_start_loc, m.seq_lens,
            m.block_table_tensor, m.slot_mapping, m.causal,
        )  # fmt: skip

    def update_draft_decode_metadata(self, metadata: GqaMetadata) -> None:
        metadata.once.clear()


class GqaImpl(AttentionImpl):
    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None, sliding_window: int | None = None,
        kv_cache_dtype: str = "auto", logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER, kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:  # fmt: skip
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
        self.scaled_layout = scaled_cache.LAYOUTS.get(kv_cache_dtype) if self.has_cache else None
        self._kv_view_cache: tuple[Tensor, scaled_cache.Views] | None = None  # vLLM clears this
        self.is_fp8 = self.has_cache and kv_cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2")
        self.cache_dtype = kv_cache_dtype if self.is_fp8 else "auto"  # as our writers spell it
        self.is_e4m3 = self.cache_dtype in ("fp8", "fp8_e4m3")
        self.supports_quant_query_input = self.is_e4m3 and current_platform.supports_fp8()
        self.batch_invariant = envs.VLLM_BATCH_INVARIANT
        self._layers = get_current_vllm_config().compilation_config.static_forward_context

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        families = ("paged", "rope", "quantize") if self.scaled_layout else ("paged", "rope")
        # vLLM tells only the layer how wide the values are.
        own = (layer for layer in self._layers.values() if getattr(layer, "impl", None) is self)
        value_dim = getattr(next(own, None), "head_size_v", self.head_size)
        # fp8 queries are planned in the bf16 module.
        for dtype in {act_dtype, torch.bfloat16 if self.is_e4m3 else act_dtype}:
            load_modules(*families, attention=(dtype, self.head_size, value_dim))

    def fused_output_quant_supported(self, quant_key: QuantKey) -> bool:
        return self.is_e4m3 and quant_key == kFp8StaticTensorSym

    def keys_and_values(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's cache is [pages, kv_heads, page_size, K then V], and holds fp8 as bytes."""
        if self.is_fp8:
            fp8 = current_platform.fp8_dtype() if self.is_e4m3 else torch.float8_e5m2
            kv_cache = kv_cache.view(fp8)
        keys, values = kv_cache.transpose(1, 2).tensor_split([self.head_size], -1)
        return keys, values

    def scaled_views(self, kv_cache: Tensor) -> scaled_cache.Views:
        """They are kept, since making them takes longer than a launch."""
        assert self.scaled_layout
        if self._kv_view_cache is None or self._kv_view_cache[0] is not kv_cache:
            shape = self.num_kv_heads, self.head_size
            self._kv_view_cache = kv_cache, scaled_cache.split(kv_cache, self.scaled_layout, *shape)
        return self._kv_view_cache[1]

    def layer_scales(self, layer: AttentionLayer) -> dict[str, Tensor]:
        if self.is_fp8 or self.scaled_layout == "nvfp4":
            return {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        return {}

    def do_kv_cache_update(
        self, layer: AttentionLayer, key: Tensor, value: Tensor, kv_cache: Tensor,
        slot_mapping: Tensor,
    ) -> None:  # fmt: skip
        if self.scaled_layout:
            aiter_like.quantize_and_cache_kv(
                key, value, *self.scaled_views(kv_cache), slot_mapping, **self.layer_scales(layer)
            )
        elif self.has_cache:
            aiter_like.reshape_and_cache_flash(
                key, value, *self.keys_and_values(kv_cache), slot_mapping,
                self.cache_dtype, layer._k_scale, layer._v_scale,
            )  # fmt: skip

    def rotate_and_cache(
        self, layer: AttentionLayer, qkv: Sequence[Tensor], positions: Tensor,
        cos_sin_cache: Tensor, kv_cache: Tensor, slot_mapping: Tensor | None, **options: Any,
    ) -> Tensor:  # fmt: skip
        """QK-norm, RoPE and the cache write in one launch. With no slots, nothing is cached.

        A cache with scales of its own is written by a second launch.
        """
        heads = self.num_heads, self.num_kv_heads, self.num_kv_heads
        q, k, v = (x.view(len(x), n, -1) for x, n in zip(qkv, heads, strict=True))
        written: tuple[Any, Any, Any, Any] = None, None, None, None
        if self.scaled_layout:
            if options.get("k_out") is None:
                options["k_out"] = k.new_empty(k.shape)
        elif slot_mapping is not None:
            written = v, *self.keys_and_values(kv_cache), slot_mapping
            options.update(
                kv_cache_dtype=self.cache_dtype, k_scale=layer._k_scale, v_scale=layer._v_scale
            )
        for name in ("q_out", "k_out", "q_out_fp8"):
            if (out := options.get(name)) is not None:
                options[name] = out.view(len(out), -1, self.head_size)
        q = aiter_like.fused_qk_norm_rope_and_cache(
            q, k, *written, positions, cos_sin_cache, **options
        )
        if self.scaled_layout and slot_mapping is not None:
            self.do_kv_cache_update(layer, options["k_out"], v, kv_cache, slot_mapping)
        return q

    def split(self, qkv: Tensor) -> Sequence[Tensor]:
        queries, keys = self.num_heads * self.head_size, self.num_kv_heads * self.head_size
        return qkv.tensor_split([queries, queries + keys], 1)

    # The hooks of vLLM's own fusion passes, which it runs on ROCm.

    def _can_fuse(self) -> bool:
        return self.has_cache

    def fused_v_norm_kvcache_supported(self) -> bool:
        """The fused op gives normalised values only to a cache that it writes itself."""
        return self.has_cache and not self.scaled_layout

    fused_rope_kvcache_supported = _can_fuse
    fused_qk_norm_rope_kvcache_supported = fused_qk_norm_mrope_kvcache_supported = _can_fuse

    def do_rope_and_kv_cache_update(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, positions: Tensor,
        cos_sin_cache: Tensor, is_neox: bool, kv_cache: Tensor, layer_slot_mapping: Tensor,
        query_out: Tensor | None = None, key_out: Tensor | None = None,
    ) -> None:  # fmt: skip
        self.rotate_and_cache(
            layer, (query, key, value), positions, cos_sin_cache, kv_cache, layer_slot_mapping,
            is_neox=is_neox, q_out=query if query_out is None else query_out,
            k_out=key if key_out is None else key_out,
        )  # fmt: skip

    def do_qk_norm_rope_kvcache_update(
        self, layer: AttentionLayer, qkv: Tensor, q_out: Tensor, k_out: Tensor, positions: Tensor,
        q_weight: Tensor, k_weight: Tensor, rms_norm_eps: float, cos_sin_cache: Tensor,
        is_neox: bool, kv_cache: Tensor, layer_slot_mapping: Tensor,
        q_out_fp8: Tensor | None = None, q_scale: Tensor | None = None, v_norm: bool = False,
    ) -> None:  # fmt: skip
        self.rotate_and_cache(
            layer, self.split(qkv), positions, cos_sin_cache, kv_cache, layer_slot_mapping,
            q_weight=q_weight, k_weight=k_weight, eps=rms_norm_eps, v_norm=v_norm, is_neox=is_neox,
            q_out=q_out, k_out=k_out, q_out_fp8=q_out_fp8, q_scale=q_scale,
        )  # fmt: skip

    def do_qk_norm_mrope_kvcache_update(
        self, layer: AttentionLayer, qkv: Tensor, q_out: Tensor, positions: Tensor,
        q_weight: Tensor, k_weight: Tensor, rms_norm_eps: float, cos_sin_cache: Tensor,
        is_neox: bool, mrope_section: tuple[int, int, int], is_interleaved: bool, rotary_dim: int,
        kv_cache: Tensor, layer_slot_mapping: Tensor,
    ) -> None:  # fmt: skip
        self.rotate_and_cache(
            layer, self.split(qkv), positions, cos_sin_cache, kv_cache, layer_slot_mapping,
            q_weight=q_weight, k_weight=k_weight, eps=rms_norm_eps, is_neox=is_neox,
            mrope_section=mrope_section, mrope_interleaved=is_interleaved, q_out=q_out,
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
        plan = m.once.get(
            self,
            (self.num_heads, self.num_kv_heads, self.head_size, self.window, query.dtype),
            lambda: aiter_like.plan_attention(
                m.seq_lens if self.has_cache else starts.diff(), num_tokens=tokens,
                num_heads=self.num_heads, num_kv_heads=self.num_kv_heads, head_dim=self.head_size,
                value_dim=output.shape[2], dtype=query.dtype, max_query_len=m.max_query_len,
                **shared,
            ),
        )  # fmt: skip
        shared.update(
            sm_scale=self.scale, logits_soft_cap=self.logits_soft_cap, sinks=self.sinks,
            alibi_slopes=self.alibi_slopes, plan=plan, out=output[:tokens], out_scale=output_scale,
            symmetric_alibi=self.alibi_slopes is not None and m.causal is not True,
        )  # fmt: skip
        shared.update(self.layer_scales(layer))
        if query.itemsize == 1:
            shared.update(q_scale=layer._q_scale)
        if self.has_cache:
            if self.scaled_layout:
                keys, values, key_scales, value_scales = self.scaled_views(kv_cache)
                shared.update(k_group_scale=key_scales, v_group_scale=value_scales)
            else:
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
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *CACHE_DTYPES,
        "fp8_e5m2",
        *scaled_cache.LAYOUTS,
    ]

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
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return scaled_cache.with_scales(spec)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= 512

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v % 16 == 0 and head_size_v <= 512

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: object
    ) -> str | None:
        if kv_cache_dtype == "nvfp4":
            if head_size % 64:
                return "an nvfp4 cache needs a head size that is a multiple of 64"
            transfer = get_current_vllm_config().kv_transfer_config
            if transfer and transfer.is_kv_transfer_instance:
                return "a KV connector may cut pages by head or token, which breaks nvfp4 pages"
        is_refused = head_size % 16 and (kv_cache_dtype or "").startswith("fp8")
        return "an fp8 cache needs a head size that is a multiple of 16" if is_refused else None

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return capability.major >= 8

    @classmethod
    def _supported(cls, *_: object) -> bool:
        return True

    supports_attn_type = supports_non_causal = supports_sliding_window = _supported
    supports_sink = supports_batch_invariance = supports_per_head_quant_scales = _supported
