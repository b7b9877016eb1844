"""vLLM's MoE kernels, given the arguments of our ops. Unlike the other peers they import vLLM.

Its CUTLASS experts take no block scales, so the layer's peers are Triton and DeepGEMM.
"""

from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

from aiter_like.bench import vllm_peers
from aiter_like.bench.harness import Peer
from aiter_like.bench.timing import Work
from aiter_like.testing.experts.cases import Arguments


def _moe(module: str) -> Any:
    return import_module(f"vllm.model_executor.layers.fused_moe.{module}")


@cache
def _make_workspace() -> None:
    import_module("vllm.v1.worker.workspace").init_workspace_manager(torch.device("cuda"))


def _layer(module: str, experts_class: str, a: Arguments) -> Work:
    _make_workspace()
    config, silu = _moe("config"), _moe("activation").MoEActivation.SILU
    x, (experts, hidden, inner) = a["x"], a["w2"].shape
    shape = config.FusedMoEConfig(
        num_experts=experts, experts_per_token=a["expert_ids"].shape[1], hidden_dim=hidden,
        intermediate_size=inner, num_local_experts=experts, num_logical_experts=experts,
        activation=silu, device=x.device, routing_method=config.RoutingMethodType.Renormalize,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(), in_dtype=x.dtype,
    )  # fmt: skip
    scales = config.FUSED_MOE_UNQUANTIZED_CONFIG
    if a["w1_scale"] is not None:
        scales = config.fp8_w8a8_moe_quant_config(
            a["w1_scale"], a["w2_scale"], block_shape=[128, 128]
        )
    kernel = _moe("modular_kernel").FusedMoEKernel(
        _moe("prepare_finalize.no_dp_ep").MoEPrepareAndFinalizeNoDPEPModular(),
        getattr(_moe(f"experts.{module}"), experts_class)(shape, scales),
    )
    inputs = (a[name] for name in ("x", "w1", "w2", "weights", "expert_ids"))
    return partial(kernel.apply, *inputs, silu, experts, None, False)


def layer(a: Arguments) -> tuple[Peer, ...]:
    peers = vllm_peers.peer("vLLM Triton", _layer, "triton_moe", "TritonExperts", a)
    if a["w1_scale"] is not None:
        peers += vllm_peers.peer("vLLM DeepGEMM", _layer, "deep_gemm_moe", "DeepGemmExperts", a)
    return tuple(peers)


def _gemm(a: Arguments) -> Work:
    """Its kernel reads a's scales column by column, and is spared the reordering."""
    m, blocks = a["a_scale"].shape
    a_scale = a["a_scale"].new_empty(blocks, -(-m // 4) * 4).T[:m].copy_(a["a_scale"])
    out = a_scale.new_empty(m, len(a["b"]), dtype=torch.bfloat16)
    multiply = partial(
        vllm_peers._deepgemm().fp8_fp4_gemm_nt, a["a"], a_scale, a["b"], a["b_scale"]
    )
    return lambda: multiply(out) or out


def gemm(a: Arguments) -> tuple[Peer, ...]:
    return tuple(vllm_peers.peer("DeepGEMM", _gemm, a))


def _routing(a: Arguments) -> Work:
    inputs = a["logits"], a["logits"], a["top_k"], True
    if a["bias"] is None:
        return partial(_moe("router.fused_topk_router").fused_topk, *inputs)
    options = (a[name] for name in ("bias", "groups", "top_groups", "scoring", "scale"))
    return partial(_moe("router.grouped_topk_router").fused_grouped_topk, *inputs, *options)


def routing(a: Arguments) -> tuple[Peer, ...]:
    return tuple(vllm_peers.peer("vLLM", _routing, a))
