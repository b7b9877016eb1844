"""One launch for a layer's norms, RoPE and cache write, in every mode and on both vendors.

vLLM has compiler passes for this, but runs them only on ROCm, and not in its default piecewise
mode. So once a model is loaded, each attention module whose `forward` we know gets ours instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import current_platform
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)
from vllm.v1.attention.backend import AttentionType

import aiter_like
from aiter_like.integrations.vllm.gqa import GqaImpl
from aiter_like.integrations.vllm.mla import MlaImpl

# Those that turn each pair by a row of `cos_sin_cache`, named by the class that defines how.
_TABLE_ROPES = "RotaryEmbedding", "MRotaryEmbedding", "DeepseekScalingRotaryEmbedding"


def _write_gqa(
    qkv: Tensor, positions: Tensor, cos_sin_cache: Tensor, q_weight: Tensor | None,
    k_weight: Tensor | None, eps: float, is_neox: bool, mrope_section: list[int] | None,
    mrope_interleaved: bool, q_shape: list[int], is_q_fp8: bool, layer_name: LayerNameType,
) -> Tensor:  # fmt: skip
    _, layer, cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    q = _new_queries(qkv, q_shape, is_q_fp8)
    out = {"q_out_fp8": q, "q_scale": layer._q_scale} if is_q_fp8 else {"q_out": q}
    layer.impl.rotate_and_cache(
        layer, layer.impl.split(qkv), positions, cos_sin_cache, cache, slots, q_weight=q_weight,
        k_weight=k_weight, eps=eps, is_neox=is_neox, mrope_section=mrope_section,
        mrope_interleaved=mrope_interleaved, **out,
    )  # fmt: skip
    return q


def _new_queries(qkv: Tensor, shape: list[int], is_fp8: bool) -> Tensor:
    dtype = current_platform.fp8_dtype() if is_fp8 else qkv.dtype
    return qkv.new_empty((qkv.shape[0], *shape), dtype=dtype)


def _write_mla(
    q: Tensor, latents: Tensor, positions: Tensor, cos_sin_cache: Tensor, kv_weight: Tensor,
    eps: float, is_neox: bool, layer_name: LayerNameType,
) -> None:  # fmt: skip
    _, layer, cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    q, kv_c, k_pe = _mla_views(layer, q, latents)
    aiter_like.fused_mla_norm_rope_and_cache(
        q[..., layer.qk_nope_head_dim :], kv_c, k_pe, None if slots is None else cache, slots,
        positions, cos_sin_cache, kv_weight=kv_weight, eps=eps, is_neox=is_neox,
        kv_cache_dtype=layer.impl.cache_dtype, scale=layer._k_scale,
    )  # fmt: skip


def _mla_views(layer: Any, q: Tensor, latents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`latents` ends with the keys. The op takes whole tensors, which Inductor writes in place."""
    rope = layer.qk_rope_head_dim
    q = q.view(-1, layer.num_heads, layer.qk_head_dim)
    return q, latents[:, -layer.head_size : -rope], latents[:, None, -rope:]


direct_register_custom_op(
    "aiter_like_write_gqa", _write_gqa, fake_impl=lambda qkv, *rest: _new_queries(qkv, *rest[-3:-1])
)
direct_register_custom_op("aiter_like_write_mla", _write_mla, ["q", "latents"], lambda *_: None)


def _gqa_forward(self: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
    layer, rope, has_norms = self.attn, self.rotary_emb, hasattr(self, "q_norm")
    name = _encode_layer_name(layer.layer_name)
    qkv, _ = self.qkv_proj(hidden_states)
    is_mrope = positions.dim() == 2
    q = torch.ops.vllm.aiter_like_write_gqa(
        qkv, positions, rope.cos_sin_cache,
        self.q_norm.weight if has_norms else None, self.k_norm.weight if has_norms else None,
        self.q_norm.variance_epsilon if has_norms else 0.0, rope.is_neox_style,
        rope.mrope_section if is_mrope else None, is_mrope and rope.mrope_interleaved,
        [layer.num_heads, layer.head_size], layer.query_quant is not None, name,
    )  # fmt: skip
    out = torch.empty(q.shape, dtype=qkv.dtype, device=q.device)
    torch.ops.vllm.unified_attention_with_output(q, q, q, out, name)  # it reads K and V from cache
    return self.o_proj(out.flatten(1))[0]


def _gpt_oss_forward(self: Any, hidden_states: Tensor, positions: Tensor) -> Tensor:
    return _gqa_forward(self, positions, hidden_states)


def _mla_forward(
    self: Any, positions: Tensor, hidden_states: Tensor, llama_4_scaling: Tensor | None = None,
    skip_o_proj: bool = False,
) -> Tensor:  # fmt: skip
    layer, rope, norm = self.mla_attn, self.rotary_emb, self.kv_a_layernorm
    name = _encode_layer_name(layer.layer_name)
    if self.q_lora_rank is None:
        latents, q = self.kv_a_proj_with_mqa(hidden_states)[0], self.q_proj(hidden_states)[0]
    else:
        latents = self.fused_qkv_a_proj(hidden_states)[0]
        q = self.q_b_proj(self.q_a_layernorm(latents[:, : self.q_lora_rank]))[0]
    torch.ops.vllm.aiter_like_write_mla(
        q, latents, positions, rope.cos_sin_cache, norm.weight, norm.variance_epsilon,
        rope.is_neox_style, name,
    )  # fmt: skip
    q, kv_c, k_pe = _mla_views(layer, q, latents)
    if llama_4_scaling is not None:
        q *= llama_4_scaling
    out = torch.empty(q.shape[0], self.num_heads * self.v_head_dim, dtype=q.dtype, device=q.device)
    torch.ops.vllm.unified_mla_attention_with_output(q, kv_c, k_pe, out, name)
    return out if skip_o_proj else self.o_proj(out)[0]


def _definer(module: object, method: str) -> str:
    """The name of vLLM's class that defines that method of `module`, or else ""."""
    function: Any = getattr(type(module), method, None)
    if not getattr(function, "__module__", "").startswith("vllm."):
        return ""
    return function.__qualname__.removesuffix(f".{method}")


def _is_plain(rope: Any, *norms: Any) -> bool:
    return (
        _definer(rope, "forward_native") in _TABLE_ROPES
        and rope.rotary_dim % 16 == 0
        and all(type(n) is RMSNorm and n.has_weight and not n.variance_size_override for n in norms)
    )


def _can_fuse_gqa(module: Any) -> bool:
    layer = module.attn
    norms = (module.q_norm, module.k_norm) if hasattr(module, "q_norm") else ()
    return (
        isinstance(layer.impl, GqaImpl)
        and layer.attn_type == AttentionType.DECODER
        and layer.kv_sharing_target_layer_name is None
        and not getattr(module, "do_llama_4_scaling", False)
        and _is_plain(module.rotary_emb, *norms)
    )


def _can_fuse_mla(module: Any) -> bool:
    return (
        type(module.mla_attn.impl) is MlaImpl
        and module.g_proj is None
        and _is_plain(module.rotary_emb, module.kv_a_layernorm)
        and module.rotary_emb.rotary_dim == module.qk_rope_head_dim
    )


_GQA = _can_fuse_gqa, _gqa_forward
_FORWARDS: dict[str, tuple[Callable[[Any], bool], Callable[..., Tensor]]] = {
    "Gemma2Attention": _GQA,
    "Glm4MoeAttention": _GQA,
    "LlamaAttention": _GQA,
    "MistralAttention": _GQA,
    "MixtralAttention": _GQA,
    "OAIAttention": (_can_fuse_gqa, _gpt_oss_forward),
    "Qwen3Attention": _GQA,
    "Qwen3MoeAttention": _GQA,
    "MultiHeadLatentAttentionWrapper": (_can_fuse_mla, _mla_forward),
}


@functools.cache
def _subclass(base: Any, forward: Callable[..., Tensor]) -> Any:
    return type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})


def fuse(model: nn.Module) -> None:
    """Layers on another back end stay as they are."""
    for module in model.modules():
        if known := _FORWARDS.get(_definer(module, "forward")):
            can_fuse, forward = known
            if can_fuse(module):
                base: Any = type(module)
                module.__class__ = _subclass(base, forward)


def install(config: VllmConfig) -> None:
    _fuse_after_loading()


@functools.cache
def _fuse_after_loading() -> None:
    load = BaseModelLoader.load_model

    @functools.wraps(load)
    def load_and_fuse(*args: Any, **kwargs: Any) -> nn.Module:
        fuse(model := load(*args, **kwargs))
        return model

    BaseModelLoader.load_model = load_and_fuse
