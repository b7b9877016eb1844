"""MoE layers in a real engine, against transformers."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from engine import GQA, MLA, compare, engine
from vllm.model_executor.layers.fused_moe import layer
from vllm.model_executor.layers.fused_moe.router import router_factory

from aiter_like.integrations.vllm import moe

# Each token takes every expert that competes, lest a near tie in bf16 choose another than in fp32.
QWEN = GQA | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


@pytest.fixture(autouse=True)
def _routers_of_a_gpu(monkeypatch):
    monkeypatch.setattr(router_factory, "current_platform", SimpleNamespace(is_cpu=lambda: False))


def test_bf16_experts(calls):
    with engine(transformers.Qwen3MoeConfig(**QWEN, norm_topk_prob=True)) as models:
        calls.clear()
        error, _ = compare(*models)
    assert error < 0.06
    assert calls["moe_experts"] == calls["moe_route"] == calls["paged_attention"] > 0


def test_deepseeks_router_and_block_scaled_experts(calls):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 2, "topk_group": 2}
    config = transformers.DeepseekV3Config(
        **MLA | experts | {"first_k_dense_replace": 1, "moe_intermediate_size": 128},
        topk_method="noaux_tc",
        scoring_func="sigmoid",
    )
    settings = {"quantization": "online", "quantization_config": {"moe": "fp8_per_block"}}
    with torch.compiler.set_stance("force_eager"), engine(config, **settings) as models:
        dtypes = models[0].apply_model(lambda model: {w.dtype for w in model.parameters()})
        calls.clear()
        error, _ = compare(*models)
    assert torch.float8_e4m3fn in dtypes[0]
    assert error < 0.2
    assert calls["moe_experts"] == calls["moe_route"] > 0


@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_router_chooses_as_vllms_own_and_only_for_our_engines(calls, monkeypatch, is_chosen):
    moe.install(None)
    monkeypatch.setattr(moe, "is_chosen", lambda: is_chosen)
    monkeypatch.setenv("VLLM_USE_FUSED_MOE_GROUPED_TOPK", "0")
    options = {
        "top_k": 3, "global_num_experts": 16, "use_grouped_topk": True, "num_expert_group": 4,
        "topk_group": 2, "scoring_func": "sigmoid", "routed_scaling_factor": 2.5,
        "e_score_correction_bias": torch.randn(16),
    }  # fmt: skip
    logits, dense = torch.randn(9, 16), []
    for module in (layer, router_factory):
        with torch.compiler.set_stance("force_eager"):
            weights, ids = module.create_fused_moe_router(**options).select_experts(logits, logits)
        dense.append(torch.zeros(9, 16).scatter(1, ids.long(), weights))
    torch.testing.assert_close(*dense)
    assert calls["moe_route"] == is_chosen
