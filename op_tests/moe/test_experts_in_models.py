"""Our router and experts against the MoE layers of transformers, which run in fp32."""

import pytest
import torch
import transformers
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from aiter_like.ops.moe.experts import moe_experts
from aiter_like.ops.moe.routing import moe_route
from aiter_like.testing import relative_error
from aiter_like.testing.experts import reference
from aiter_like.testing.experts.cases import layer_weights

pytestmark = pytest.mark.quick
SIZES = {"hidden_size": 128, "num_experts_per_tok": 2, "experts_implementation": "eager"}


def randomized(layer, device):
    """With values that bf16 holds."""
    for tensor in layer.requires_grad_(False).state_dict().values():
        tensor.copy_((torch.randn_like(tensor) / 128**0.5).bfloat16())
    return layer.to(device), torch.randn(5, 128, device=device).bfloat16()


def test_qwen3_in_bf16(device):
    config = transformers.Qwen3MoeConfig(
        num_experts=6, moe_intermediate_size=48, norm_topk_prob=True, **SIZES
    )
    layer, x = randomized(Qwen3MoeSparseMoeBlock(config), device)
    w1, w2 = layer.experts.gate_up_proj.bfloat16(), layer.experts.down_proj.bfloat16()
    out = moe_experts(x, w1, w2, *moe_route(x.float() @ layer.gate.weight.T, 2))
    assert relative_error(out, layer(x.float()[None])[0]) < 0.006


def test_deepseek_v3_in_a_checkpoints_fp8(device):
    config = transformers.DeepseekV3Config(
        n_routed_experts=8, moe_intermediate_size=128, n_group=4, topk_group=2, **SIZES
    )
    layer, x = randomized(DeepseekV3MoE(config), device)
    w = layer_weights(device, 8, 128, 128, torch.float8_e4m3fn)
    for name, parameter in (("w1", layer.experts.gate_up_proj), ("w2", layer.experts.down_proj)):
        parameter.copy_(w[name].float() * w[f"{name}_scale"].repeat_interleave(128, 1))
    weights, ids = moe_route(
        x.float() @ layer.gate.weight.T, 2, scoring="sigmoid", groups=4, top_groups=2,
        bias=layer.gate.e_score_correction_bias, scale=config.routed_scaling_factor,
    )  # fmt: skip
    a = w | {"x": x, "weights": weights, "expert_ids": ids}
    expected = layer(x.float()) - layer.shared_experts(x.float())
    of_rounding = relative_error(reference.moe_experts(**a, rounds_to=x.dtype), expected)
    assert relative_error(moe_experts(**a), expected) < min(1.1 * of_rounding, 0.06)


def test_gpt_oss_in_bf16(device):
    config = transformers.GptOssConfig(num_local_experts=4, intermediate_size=40, **SIZES)
    layer, x = randomized(GptOssMLP(config), device)
    x *= 4  # so that some values are clamped
    w = {name: tensor.bfloat16() for name, tensor in layer.experts.named_parameters()}
    out = moe_experts(
        x, w["gate_up_proj"].mT.contiguous(), w["down_proj"].mT.contiguous(),
        *moe_route(x.float() @ layer.router.weight.T + layer.router.bias, 2),
        w1_bias=w["gate_up_proj_bias"], w2_bias=w["down_proj_bias"],
        activation="swigluoai", interleaved=True,
    )  # fmt: skip
    assert relative_error(out, layer(x.float()[None])[0][0]) < 0.006
