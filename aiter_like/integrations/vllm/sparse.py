"""vLLM's back end for DeepSeek V3.2's sparse MLA, with the indexer that picks its keys.

Our indexer leaves cache slots in vLLM's top-k buffer, where vLLM's own leaves positions. So each
layer on this back end takes over its indexer.
"""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)
from vllm.v1.attention.backend import AttentionBackend, AttentionLayer, MultipleOf

import aiter_like
from aiter_like.integrations.vllm import NAME
from aiter_like.integrations.vllm.gqa import GqaMetadata, GqaMetadataBuilder
from aiter_like.integrations.vllm.mla import MlaBackend, MlaImpl
from aiter_like.integrations.vllm.step import CACHE_DTYPES, load_modules
from aiter_like.ops.kv_cache.formats import PackedLayout

# Other sparse models have indexers of their own. All but the generic one have a class for NVIDIA.
_GENERIC_MODEL = "DeepseekV3ForCausalLM"
_MODELS = "DeepseekV32ForCausalLM", "DeepseekV32MTPModel", _GENERIC_MODEL, "GlmMoeDsaForCausalLM"
# Our names for vLLM's packed caches.
_LAYOUTS: dict[str, PackedLayout] = {
    "fp8_ds_mla": "flashmla_v32",
    "nvfp4_ds_mla": "flashmla_v32_fp4",
}


@dataclass
class SparseMetadata(GqaMetadata):
    """To vLLM's MLA layer, every token is a decode."""

    prefill = shardq = None
    num_prefills = 0

    @property
    def num_decodes(self) -> int:
        return len(self.seq_lens)

    @property
    def num_decode_tokens(self) -> int:
        return self.num_actual_tokens

    def requests_and_keys(self, layer: object) -> tuple[Tensor, Tensor]:
        """Each token's request, and how many of its keys the token sees. Padding sees none."""

        def find() -> tuple[Tensor, Tensor]:
            ends = self.query_start_loc[1:]
            tokens = torch.arange(self.num_actual_tokens, dtype=ends.dtype, device=ends.device)
            requests = torch.searchsorted(ends, tokens, right=True).clamp(max=len(ends) - 1)
            keys = (self.seq_lens - ends)[requests] + tokens + 1
            return requests, keys * (tokens < ends[-1])

        return self.once.get(layer, "requests and keys", find)


class SparseMetadataBuilder(GqaMetadataBuilder):
    metadata_cls = SparseMetadata
    supports_draft_decode_metadata_update = False  # the scores' width is fixed on the host


class IndexerBackend(AttentionBackend):
    """Gives the indexer's cache its page table and slots."""

    @staticmethod
    def get_name() -> str:
        return f"{NAME}_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[SparseMetadataBuilder]:
        return SparseMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


def _select_keys(
    q: Tensor, k: Tensor | None, weights: Tensor, slots: Tensor, cache_name: LayerNameType
) -> None:
    """Caches any new keys, then fills each token's row of `slots` with its best keys."""
    context, name = get_forward_context(), _resolve_layer_name(cache_name)
    score_bytes = envs.VLLM_SPARSE_INDEXER_MAX_LOGITS_MB << 20
    if not isinstance(context.attn_metadata, dict):  # vLLM is measuring its memory
        q.new_empty(score_bytes, dtype=torch.uint8)
        return
    cache = context.no_compile_layers[name]
    m: SparseMetadata = context.attn_metadata[name]
    if k is not None:
        aiter_like.indexer_k_quant_and_cache(k, cache.kv_cache, m.slot_mapping, 128, "ue8m0")
    mla_name = name.removesuffix("indexer.k_cache") + "attn"
    pages = context.attn_metadata[mla_name].block_table
    page_size = context.no_compile_layers[mla_name].kv_cache.shape[1]
    requests, keys = m.requests_and_keys(cache)
    tokens, step = m.num_actual_tokens, max(score_bytes // (4 * max(m.max_seq_len, 1)), 1)
    for begin in range(0, tokens, step):
        rows = slice(begin, min(begin + step, tokens))
        qo_indptr, kv_lens = m.query_start_loc, m.seq_lens
        if step < tokens:  # the requests as they would be if the batch held only these tokens
            kv_lens = (kv_lens - (qo_indptr[1:] - rows.stop).clamp(min=0)).clamp(min=0)
            qo_indptr = qo_indptr.clamp(rows.start, rows.stop) - rows.start
        scores = aiter_like.indexer_scores(
            q[rows], weights[rows], cache.kv_cache, m.block_table, kv_lens, qo_indptr=qo_indptr,
            max_kv_len=m.max_seq_len, preshuffle=False,
        )  # fmt: skip
        aiter_like.top_k(
            scores, slots.shape[1], lengths=keys[rows], page_table=pages, page_size=page_size,
            page_table_rows=requests[rows], out=(None, slots[rows]),
        )  # fmt: skip
        del scores


direct_register_custom_op("aiter_like_indexer", _select_keys, ["slots"], lambda *_: None)


def _indexer_forward(
    op: Any, hidden_states: Tensor, q: Tensor, k: Tensor | None, weights: Tensor
) -> Tensor:
    name = _encode_layer_name(op.k_cache.prefix)
    torch.ops.vllm.aiter_like_indexer(q, k, weights, op.topk_indices_buffer, name)
    return op.topk_indices_buffer


@functools.cache
def _reach_nvidia_model() -> None:
    """vLLM's class for NVIDIA caches the keys itself, and calls a function in place of the op."""
    from vllm.models.deepseek_v32 import attention

    theirs = attention.sparse_attn_indexer

    def select_keys(hidden_states: Tensor, name: str, *args: Any, **kwargs: Any) -> None:
        if get_forward_context().no_compile_layers[name].get_attn_backend() is IndexerBackend:
            _, q, _, _, weights, *_, slots = args
            _select_keys(q, None, weights, slots, name)
        else:
            theirs(hidden_states, name, *args, **kwargs)

    attention.sparse_attn_indexer = select_keys


class SparseMlaImpl(MlaImpl):
    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(
        self, *args: Any, topk_indices_buffer: Tensor, index_group_builder: object = None,
        **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(*args, **kwargs)
        self.topk_indices_buffer = topk_indices_buffer
        self.supports_quant_query_input = False
        self.layout = _LAYOUTS.get(self.kv_cache_dtype)
        if self.indexer is not None:  # some layers reuse an earlier layer's keys
            op = self.indexer.indexer_op
            op._forward_method = functools.partial(_indexer_forward, op)
            op.k_cache.get_attn_backend = lambda: IndexerBackend
        if current_platform.is_cuda():
            _reach_nvidia_model()

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        load_modules("sparse", "mla", "indexer", "topk", "quantize", "paged")

    def record_logical_topk_ready(self) -> None:
        """vLLM's layers call this, for its back ends that use a second stream."""

    def do_kv_cache_update(
        self, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *rest: Any
    ) -> None:
        if self.layout is None:
            super().do_kv_cache_update(kv_c_normed, k_pe, kv_cache, slot_mapping, *rest)
        elif kv_cache.numel():
            slots = slot_mapping.flatten()[: len(k_pe)]
            aiter_like.quantize_and_cache_mla(kv_c_normed, k_pe[:, 0], kv_cache, slots, self.layout)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor,
        attn_metadata: SparseMetadata, layer: AttentionLayer,
    ) -> tuple[Tensor, None]:  # fmt: skip
        q_nope, q_pe = self.latent_and_rotary(q)
        tokens, heads, _ = q_nope.shape
        slots = self.topk_indices_buffer[:tokens]

        def schedule() -> tuple[Tensor, aiter_like.AttentionPlan]:
            slot_lens = attn_metadata.requests_and_keys(self)[1].clamp(max=slots.shape[1])
            return slot_lens, aiter_like.plan_attention(
                slot_lens, num_tokens=tokens, num_heads=heads, batch_invariant=self.batch_invariant
            )

        slot_lens, plan = attn_metadata.once.get(self, heads, schedule)
        scales: dict[str, Any]
        if self.layout:
            ckv, kpe, scale = aiter_like.split_mla_cache(kv_c_and_k_pe_cache, self.layout)
            is_fp4 = self.layout == "flashmla_v32_fp4"  # its rotary keys are e4m3, with no scale
            scales = {"ckv_scale": scale, "kpe_scale": 1.0 if is_fp4 else None}
        else:
            ckv, kpe = self.latent_and_rotary(kv_c_and_k_pe_cache)
            scales = self.scales(q_nope, layer)
        out = aiter_like.sparse_mla_attention(
            q_nope, q_pe, ckv, kpe, slots, slot_lens=slot_lens, sm_scale=self.scale, plan=plan,
            batch_invariant=self.batch_invariant, **scales,
        )  # fmt: skip
        return out, None


class SparseMlaBackend(MlaBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*CACHE_DTYPES, *_LAYOUTS]

    @staticmethod
    def get_name() -> str:
        return f"{NAME}_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type[SparseMlaImpl]:
        return SparseMlaImpl

    @staticmethod
    def get_builder_cls() -> type[SparseMetadataBuilder]:
        return SparseMetadataBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return False

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, block_size: int | None,
        use_mla: bool, has_sink: bool, use_sparse: bool, use_mm_prefix: bool,
        device_capability: DeviceCapability,
    ) -> str | None:  # fmt: skip
        if (model := get_current_vllm_config().model_config.architecture) not in _MODELS:
            return f"sparse attention needs one of {_MODELS}, got {model}"
        if mqa_logits_use_mx_scales():
            return "on this GPU vLLM gives the indexer's cache MX scales, which are not supported"
        writes_its_cache = current_platform.is_cuda() and model != _GENERIC_MODEL
        if kv_cache_dtype == "nvfp4_ds_mla" and writes_its_cache and device_capability.major < 10:
            return (
                f"vLLM's {model} writes an nvfp4_ds_mla cache with its own kernel, which needs "
                "Blackwell. Use fp8_ds_mla"
            )
        return None
