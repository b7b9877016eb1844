"""The linear attention layers of Qwen3-Next, Qwen3.5 and Kimi Linear, between their projections.

Padding may write vLLM's null block, on which no result of ours depends.
"""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from aiter_like.integrations.vllm import is_chosen
from aiter_like.integrations.vllm.step import load_modules
from aiter_like.ops.deltanet import causal_conv1d, gated_delta_rule, gated_rmsnorm


def _can_serve(layer: Any, key_dim: int, value_dim: int) -> bool:
    """ReplaySSM keeps other states than ours, and batch invariance promises more than we do."""
    return (
        is_chosen()
        and layer.model_config.dtype in (torch.bfloat16, torch.float16)
        and layer.get_state_dtype()[0] in (torch.float32, layer.model_config.dtype)
        and 2 <= layer.conv1d.weight.shape[2] <= 4
        and key_dim % 8 == value_dim % 8 == 0
        and key_dim <= 128
        and value_dim <= 256
        and not (layer.cache_config.use_replayssm or envs.VLLM_BATCH_INVARIANT)
    )


def _attend(layer: Any, x: Tensor, g: Tensor, beta: Tensor, out: Tensor, **gate: Any) -> None:
    """The convolution and the rule, for the requests of this step."""
    step = get_forward_context().attn_metadata
    m: GDNAttentionMetadata | None = step.get(layer.prefix) if step else None
    if m is None:
        shapes = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
        conv_pool, pool = (x.new_empty(1, *shape, dtype=dtype) for shape, dtype in shapes)
    else:
        conv_pool, pool = layer.kv_cache
    conv_pool = conv_pool if is_conv_state_dim_first() else conv_pool.mT
    x = x.contiguous() if x.stride(0) % 4 else x

    def run(tokens: Tensor | None, slots: Tensor, **requests: Any) -> None:
        xs, gs, betas = (t if tokens is None else t[tokens] for t in (x, g, beta))
        mixed = causal_conv1d(
            xs, layer.conv1d.weight[:, 0], conv_pool, slots if slots.dim() == 1 else slots[:, 0],
            bias=layer.conv1d.bias, activation="silu", **requests,
        )  # fmt: skip
        _, heads, value_dim, key_dim = pool.shape
        q, k = mixed[:, : -heads * value_dim].unflatten(1, (2, -1, key_dim)).unbind(1)
        v = mixed[:, -heads * value_dim :].unflatten(1, (heads, value_dim))
        result = gated_delta_rule(
            q, k, v, gs, betas, pool, slots, normalize_qk=True, sigmoid_beta=True,
            a_log=layer.A_log, out=out if tokens is None else None, **gate, **requests,
        )  # fmt: skip
        if tokens is not None:
            out[tokens] = result

    if m is None:
        # vLLM is measuring memory. A batch of padding takes as much scratch as any.
        ends = torch.zeros(min(layer.most_requests, len(x)) + 1, dtype=torch.int32, device=x.device)
        return run(None, ends[1:], qo_indptr=ends)

    has_drafts, has_others = m.num_spec_decodes > 0, m.num_prefills + m.num_decodes > 0
    if has_drafts:
        run(
            m.spec_token_indx if has_others else None, m.spec_state_indices_tensor,
            qo_indptr=m.spec_query_start_loc, num_accepted=m.num_accepted_tokens,
        )  # fmt: skip
    if m.num_decodes > 0 and m.num_prefills == 0:
        x, g, beta, out = (each[: m.num_decodes] for each in (x, g, beta, out))
        run(None, m.non_spec_state_indices_tensor[: m.num_decodes])
    elif has_others:
        run(
            m.non_spec_token_indx if has_drafts else None, m.non_spec_state_indices_tensor,
            qo_indptr=m.non_spec_query_start_loc, has_state=m.has_initial_state,
            checkpoint_offsets=m.checkpoint and m.checkpoint.checkpoint_offsets,
            checkpoint_indices=m.checkpoint and m.checkpoint.state_indices,
        )  # fmt: skip


@QwenGatedDeltaNetAttention.register_oot
class QwenLayer(QwenGatedDeltaNetAttention):
    def __init__(self, config: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, vllm_config, *args, **kwargs)
        self.most_requests = vllm_config.scheduler_config.max_num_seqs
        self.is_ours = (
            _can_serve(self, self.head_k_dim, self.head_v_dim)
            and self.beta_scale == 1
            and self.activation in ("silu", "swish")
        )
        if self.is_ours:
            load_modules("deltanet")
            self._forward_method = self.forward_cuda  # the other paths go round `_forward_core`
            self.enable_fused_gdn_spec_decode = False

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if self.is_ours:
            _attend(self, mixed_qkv, a, b, core_attn_out, dt_bias=self.dt_bias)
        else:
            super()._forward_core(mixed_qkv, b, a, core_attn_out)

    def _output_projection(self, core_attn_out: Tensor, z: Tensor) -> Any:
        if not self.is_ours:
            return super()._output_projection(core_attn_out, z)
        norm = self.norm
        normed = gated_rmsnorm(core_attn_out, z, norm.weight, norm.eps, activation=norm.activation)
        return self.out_proj(normed.flatten(1))[0]


@KimiGatedDeltaNetAttention.register_oot
class KimiLayer(KimiGatedDeltaNetAttention):
    def __init__(self, config: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, vllm_config, *args, **kwargs)
        self.most_requests = vllm_config.scheduler_config.max_num_seqs
        self.is_ours = _can_serve(self, self.head_dim, self.head_dim)
        if self.is_ours:
            load_modules("deltanet")

    @eager_break_during_capture
    def _forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        if not self.is_ours:
            super()._forward(mixed_qkv, g1, g2, beta, core_attn_out)
            return
        out, bias = core_attn_out[0], self.dt_bias.view(-1, self.head_dim)
        _attend(
            self, mixed_qkv, g1[0], beta[0], out, dt_bias=bias, lower_bound=self.gate_lower_bound
        )
        gated_rmsnorm(out, g2, self.o_norm.weight, self.o_norm.eps, activation="sigmoid", out=out)
