"""Linear attention layers in a real engine. Its CPU runner has no drafts, so those steps, and
Kimi's layer, are driven by hand through vLLM's own metadata builder."""

from itertools import accumulate

import pytest
import torch
import transformers
from engine import GQA, compare, engine
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.models.qwen3_next import Qwen3NextForCausalLM
from vllm.transformers_utils.configs.kimi_linear import KimiLinearConfig
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder

from aiter_like.testing import relative_error
from aiter_like.testing.deltanet import reference

HEADS, DIM, DRAFTS = 2, 32, 2
QWEN = GQA | {
    "layer_types": ["linear_attention", "full_attention"],
    "mlp_only_layers": [0, 1],
    "num_experts": 0,
    "linear_num_key_heads": HEADS,
    "linear_num_value_heads": 2 * HEADS,
    "linear_key_head_dim": DIM,
    "linear_value_head_dim": DIM,
}


@pytest.fixture(scope="module")
def qwen():
    """Without experts, which vLLM's model insists on counting."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Qwen3NextForCausalLM, "set_moe_parameters", lambda self: None)
        patch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # no repacked weights
        with engine(transformers.Qwen3NextConfig(**QWEN), enable_prefix_caching=True) as models:
            yield models


def test_qwen3_next(qwen, calls):
    error, cached = compare(*qwen)
    assert error < 0.06
    assert cached[-2] == 64
    assert calls["gated_delta_rule"] == calls["causal_conv1d"] == calls["gated_rmsnorm"] > 0


def kimi_layer(config):
    kda = {"head_dim": DIM, "num_heads": HEADS, "short_conv_kernel_size": 4}
    kda |= {"kda_layers": [1], "full_attn_layers": []}
    with set_current_vllm_config(config):
        layer = KimiGatedDeltaNetAttention(
            KimiLinearConfig(hidden_size=64, linear_attn_config=kda), config, "layers.9.kda"
        )
    for weight in layer.conv1d.weight, layer.A_log, layer.dt_bias, layer.o_norm.weight:
        weight.data.normal_()
    layer.dt_bias.data -= 4
    layer.num_spec = DRAFTS
    shapes = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    layer.kv_cache = [torch.full((12, *shape), torch.nan, dtype=dtype) for shape, dtype in shapes]
    return layer


def all_at_once(layer, x, g, z, beta):
    new = {"qo_indptr": torch.tensor([0, len(x)]), "state_indices": torch.tensor([0])}
    mixed = reference.causal_conv1d(
        x, layer.conv1d.weight[:, 0], torch.zeros(1, x.shape[1], 3), activation="silu", **new
    )
    q, k, v = mixed.bfloat16().view(-1, 3, HEADS, DIM).unbind(1)
    out = reference.gated_delta_rule(
        q, k, v, g, beta, torch.zeros(1, HEADS, DIM, DIM), normalize_qk=True, sigmoid_beta=True,
        a_log=layer.A_log, dt_bias=layer.dt_bias.view(HEADS, DIM), **new,
    )  # fmt: skip
    return reference.gated_rmsnorm(out, z, layer.o_norm.weight, layer.o_norm.eps, "sigmoid")


@torch.no_grad()
def test_kimi_layer_with_drafts_and_a_checkpoint(qwen):
    """Every request reads the same text, so each token has one right output."""
    config = qwen[0].llm_engine.vllm_config
    layer = kimi_layer(config)
    shapes = (3 * HEADS * DIM,), (HEADS, DIM), (HEADS, DIM), (HEADS,)
    text = [torch.randn(90, *shape, dtype=torch.bfloat16) for shape in shapes]
    expected = all_at_once(layer, *text)
    builder = GDNAttentionMetadataBuilder(
        layer.get_kv_cache_spec(config), [layer.prefix], config, torch.device("cpu")
    )
    builder.num_spec, builder.use_spec_decode = DRAFTS, True

    def step(*requests, checkpoint=None):
        """A request is (its tokens, its first slot, how many drafts were accepted or else 0)."""
        ranges, slots, accepted = zip(*requests, strict=True)
        ends = torch.tensor([0, *accumulate(map(len, ranges))], dtype=torch.int32)
        lens, tokens = torch.tensor([r.stop for r in ranges]), [t for r in ranges for t in r]
        table = torch.tensor(slots, dtype=torch.int32)[:, None] + torch.arange(DRAFTS + 1).int()
        builder.mamba_aligned_state_indices = table
        common = CommonAttentionMetadata(
            ends, ends, lens, len(ranges), len(tokens), 90, 90, table, None,
            seq_lens_cpu_upper_bound=lens,
        )  # fmt: skip
        accepted = torch.tensor(accepted)
        metadata = builder.build(0, common, accepted, torch.where(accepted > 0, DRAFTS, -1))
        metadata.checkpoint = checkpoint
        x, g, z, beta = (each[tokens] for each in text)
        out = torch.full_like(z, torch.nan)
        with set_forward_context({layer.prefix: metadata}, config):
            layer._forward(x, g[None], z, beta[None], out[None])
        for ours, theirs in zip(out, expected[tokens], strict=True):
            assert relative_error(ours, theirs) < 0.03

    saved = MambaPrefillCheckpointMetadata(torch.tensor([0, 64]), torch.tensor([0, 7]))
    step((range(9), 1, 0), (range(70), 4, 0), checkpoint=saved)
    step((range(9, 12), 1, 1), (range(70, 73), 4, 1))
    step((range(11, 14), 1, 2), (range(64, 90), 7, 0), (range(73, 76), 4, 3))
