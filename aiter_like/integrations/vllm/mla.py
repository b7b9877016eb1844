"""vLLM's back ends for multi-head latent attention.

vLLM splits a batch in two. Requests with few queries attend to the latent cache itself. For the
others it is cheaper to expand the latents into each head's keys and values, a chunk at a time.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionCGSupport, AttentionLayer, MultipleOf
from vllm.v1.attention.backends.mla.prefill.base import MLADimensions, MLAPrefillBackend

import aiter_like
from aiter_like.integrations.vllm import NAME
from aiter_like.integrations.vllm.step import CACHE_DTYPES, OncePerStep, load_modules, raise_faults


class MlaPrefill(MLAPrefillBackend):
    """Attention over expanded keys."""

    @staticmethod
    def get_name() -> str:
        return NAME

    @classmethod
    def supports_mla_dimensions(cls, mla_dimensions: MLADimensions) -> bool:
        d = mla_dimensions
        widths = d.qk_nope_head_dim + d.qk_rope_head_dim, d.v_head_dim
        return all(width % 8 == 0 and width <= 512 for width in widths)

    def supports_out(self) -> bool:
        return True

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        super().prepare_metadata(prefill_metadata)
        self._plans: dict[int | None, aiter_like.AttentionPlan] = {}  # no graph holds these

    def attend(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None) -> Any:
        """The output and lse over a chunk of the context or, with none, over the new tokens."""
        if chunk is None:
            index, queries = None, self._prefill_metadata
            kv_indptr = queries.query_start_loc
        else:
            index, queries, kv_indptr = chunk.index, chunk, chunk.cu_seq_lens
        shared = {"qo_indptr": queries.query_start_loc, "causal": chunk is None}
        if index not in self._plans:
            tokens, heads, head_dim = q.shape
            self._plans[index] = aiter_like.plan_attention(
                kv_indptr.diff(), num_tokens=tokens, num_heads=heads, num_kv_heads=heads,
                head_dim=head_dim, value_dim=v.shape[2], dtype=q.dtype,
                max_query_len=queries.max_query_len, **shared,
            )  # fmt: skip
        return aiter_like.ragged_attention(
            q, k, v, kv_indptr=kv_indptr, sm_scale=self.scale, plan=self._plans[index], out=out,
            return_lse=True, **shared,
        )  # fmt: skip

    def run_prefill_new_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, return_softmax_lse: bool, out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:  # fmt: skip
        out, lse = self.attend(None, q, k, v, out)
        return (out, lse.T.contiguous()) if return_softmax_lse else out

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Any:
        out, lse = self.attend(chunk, q, k, v, out)
        return out, lse.T.contiguous()


@dataclass
class MlaDecodeMetadata(MLACommonDecodeMetadata):
    qo_indptr: Tensor | None
    max_query_len: int
    once: OncePerStep = field(default_factory=OncePerStep)


class MlaMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    query_len_support = QueryLenSupport.VARLEN
    supports_draft_decode_metadata_update = True
    supports_non_causal_multi_token_decode = True
    # Up to this many queries attend to the latents. Both forms do equal arithmetic near 170.
    reorder_batch_threshold = 128

    def __init__(
        self, kv_cache_spec: object, layer_names: list[str], vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:  # fmt: skip
        # Chunks are cut on the host and depend on the whole batch, so these two modes have none.
        graphs = vllm_config.compilation_config
        if envs.VLLM_BATCH_INVARIANT:
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        elif graphs.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:
            sizes = graphs.prefill_cudagraph_capture_token_sizes or ()
            self.reorder_batch_threshold = max([self.reorder_batch_threshold, *sizes])
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, *args: Any, **kwargs: Any) -> MLACommonMetadata:
        raise_faults()
        return super().build(*args, **kwargs)

    def _build_decode(
        self, *, block_table_tensor: Tensor, seq_lens_device: Tensor,
        query_start_loc_device: Tensor, num_decode_tokens: int, max_query_len: int, **_: object,
    ) -> MlaDecodeMetadata:  # fmt: skip
        one_each = max_query_len == 1 and num_decode_tokens == len(seq_lens_device)
        qo_indptr = None if one_each else query_start_loc_device
        return MlaDecodeMetadata(
            block_table_tensor, seq_lens_device, None, qo_indptr, max_query_len
        )

    def update_draft_decode_metadata(self, metadata: MLACommonMetadata) -> None:
        metadata.decode.once.clear()


class MlaImpl(MLACommonImpl):
    supports_pcp = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_fp8 = self.kv_cache_dtype.startswith("fp8")
        self.cache_dtype = "fp8" if self.is_fp8 else "auto"  # as our writers spell it
        self.supports_quant_query_input = current_platform.supports_fp8()
        self.batch_invariant = envs.VLLM_BATCH_INVARIANT

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        prefill = act_dtype, self.qk_head_dim, self.v_head_dim
        load_modules("mla", "paged", "rope", "cache", "merge", attention=prefill)

    def do_kv_cache_update(
        self, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor,
        kv_cache_dtype: str, k_scale: Tensor, skip_scale: bool = False,
    ) -> None:  # fmt: skip
        if kv_cache.numel():
            aiter_like.concat_and_cache_mla(
                kv_c_normed, k_pe.squeeze(1), kv_cache, slot_mapping.flatten()[: len(k_pe)],
                self.cache_dtype, k_scale,
            )  # fmt: skip

    def latent_and_rotary(self, both: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Any]:
        if isinstance(both, Tensor):
            both = both[..., : self.kv_lora_rank], both[..., self.kv_lora_rank :]
        return both if self.qk_rope_head_dim else (both[0], None)

    def scales(self, q: Tensor, layer: AttentionLayer) -> dict[str, Any]:
        scales = {"q_scale": layer._q_scale} if q.itemsize == 1 else {}
        if self.is_fp8:
            scales["ckv_scale"] = layer._k_scale
            scales["kpe_scale"] = layer._k_scale if self.qk_rope_head_dim else None
        return scales

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLACommonMetadata, layer: AttentionLayer,
    ) -> tuple[Tensor, None]:  # fmt: skip
        m: MlaDecodeMetadata = attn_metadata.decode
        q_nope, q_pe = self.latent_and_rotary(q)
        tokens, heads, _ = q_nope.shape
        shared = {
            "qo_indptr": m.qo_indptr,
            "causal": attn_metadata.causal,
            "batch_invariant": self.batch_invariant,
        }
        plan = m.once.get(
            self, heads,
            lambda: aiter_like.plan_attention(
                m.seq_lens, num_tokens=tokens, num_heads=heads, max_query_len=m.max_query_len,
                **shared,
            ),
        )  # fmt: skip
        out = q_nope.new_empty(q_nope.shape, dtype=layer.act_dtype)
        ckv, kpe = self.latent_and_rotary(kv_c_and_k_pe_cache)
        aiter_like.mla_attention(
            q_nope, q_pe, ckv, kpe, m.block_table, m.seq_lens, sm_scale=self.scale, plan=plan,
            out=out, **shared, **self.scales(q_nope, layer),
        )  # fmt: skip
        return out, None

    def _expand(self, kv_c: Tensor, k_pe: Tensor) -> tuple[Tensor, Tensor]:
        both = self.kv_b_proj(kv_c)[0].view(len(kv_c), self.num_heads, -1)
        k_nope, v = both.split([self.qk_nope_head_dim, self.v_head_dim], -1)
        if not self.qk_rope_head_dim:
            return k_nope, v
        k = k_nope.new_empty(len(kv_c), self.num_heads, self.qk_head_dim)
        aiter_like.concat_mla_k(k, k_nope, k_pe)
        return k, v

    def forward_mha(
        self, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLACommonMetadata, k_scale: Tensor, output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:  # fmt: skip
        prefill, cache = attn_metadata.prefill, kv_c_and_k_pe_cache
        if not isinstance(backend := prefill.prefill_backend, MlaPrefill):  # the user named another
            super().forward_mha(
                q, kv_c_normed, k_pe, cache, attn_metadata, k_scale, output, output_scale
            )
            return
        out = output.view(-1, self.num_heads, self.v_head_dim)
        _, lse = backend.attend(None, q, *self._expand(kv_c_normed, k_pe), out)
        context = prefill.chunked_context
        for chunk in context.chunks if context else ():
            rows, tokens = context.workspace[: chunk.num_context_tokens], chunk.token_slice
            aiter_like.gather_mla_cache(
                cache, prefill.block_table[chunk.request_slice], chunk.cu_seq_lens, rows,
                seq_starts=chunk.starts, scale=k_scale,
            )  # fmt: skip
            keys = self._expand(rows[:, : self.kv_lora_rank], rows[:, None, self.kv_lora_rank :])
            part = backend.attend(chunk, q[tokens], *keys, None)
            _, lse[tokens] = aiter_like.merge_attention(
                out[tokens], lse[tokens], *part, out=out[tokens]
            )


class MlaBackend(MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = CACHE_DTYPES

    @staticmethod
    def get_name() -> str:
        return f"{NAME}_MLA"

    @staticmethod
    def get_impl_cls() -> type[MlaImpl]:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type[MlaMetadataBuilder]:
        return MlaMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 64  # a whole tile of keys

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return capability.major >= 8

    @classmethod
    def _supported(cls) -> bool:
        return True

    supports_non_causal = supports_batch_invariance = _supported
