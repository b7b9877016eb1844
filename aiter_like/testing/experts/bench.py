"""Rows for the expert layer and the dense product. Weights are block-scaled fp8 unless a row says
bf16, and each token chooses its experts at random.

DeepSeek-V3 comes as one of eight ranks has it: every expert with an eighth of its width, or, in the
rows with `-ep`, 32 whole experts, among which each token makes all of its choices.
"""

from functools import cache, partial

import torch

from aiter_like.bench.harness import Row, Workload
from aiter_like.bench.workloads import row_error, sample
from aiter_like.device import best_device, native_e4m3
from aiter_like.ops.moe.experts import gemm_fp8, moe_experts
from aiter_like.testing.experts import cases, peers, reference

_MODELS = {
    "deepseek-v3": {"hidden": 7168, "inner": 256, "experts": 256, "top_k": 8},
    "deepseek-v3-ep": {"hidden": 7168, "inner": 2048, "experts": 32, "top_k": 8},
    "qwen3": {"hidden": 2048, "inner": 768, "experts": 128, "top_k": 8},
    "mixtral": {"hidden": 4096, "inner": 14336, "experts": 8, "top_k": 2},
}


def layer(model: str, tokens: int, *, fp8: bool = True) -> Workload:
    device, shape = best_device(), _MODELS[model]
    dtype = native_e4m3(device) if fp8 else torch.bfloat16
    a = cases.layer_arguments(device, tokens, dtype, **shape)  # type: ignore[arg-type]
    sampled = sample([tokens], device)[0]
    few, run = cases.some_tokens(a, sampled), partial(moe_experts, **a)
    expected = cache(partial(reference.moe_experts, **few))
    busy, of_expert = len(a["expert_ids"].unique()), 3 * shape["hidden"] * shape["inner"]
    return Workload(
        run=run,
        check=lambda: cases.assert_layer_matches(run()[sampled], few),
        bytes_read=busy * of_expert * dtype.itemsize + a["x"].nbytes,
        bytes_written=a["x"].nbytes,
        flops=2 * tokens * shape["top_k"] * of_expert,
        peers=peers.layer(a),
        work=f"{tokens:,} x {shape['top_k']} choices of {busy} experts",
        in_fp8=fp8,
        error_of=lambda out: row_error(out[sampled], expected()),
        peer_error_limit=0.08 if fp8 else 0.01,
    )


def gemm(m: int, n: int, k: int) -> Workload:
    device = best_device()
    a = cases.gemm_arguments(device, m, n, k, native_e4m3(device))
    sampled = sample([m], device)[0]
    few, run = cases.some_tokens(a, sampled), partial(gemm_fp8, **a)
    return Workload(
        run=run,
        check=lambda: cases.assert_gemm_matches(run()[sampled], few),
        bytes_read=sum(tensor.nbytes for tensor in a.values()),
        bytes_written=2 * m * n,
        flops=2 * m * n * k,
        peers=peers.gemm(a),
        work=f"M = {m:,}, N = {n:,}, K = {k:,}",
        in_fp8=True,
        error_of=lambda out: row_error(out[sampled], reference.gemm_fp8(**few)),
        peer_error_limit=0.005,
    )


ROWS = [
    *(
        Row(f"experts-{model}-t{tokens}", partial(layer, model, tokens), time_host=tokens == 1)
        for model in _MODELS
        for tokens in (1, 16, 128, 1024, 8192)
    ),
    *(
        Row(f"experts-qwen3-bf16-t{tokens}", partial(layer, "qwen3", tokens, fp8=False))
        for tokens in (1, 128, 8192)
    ),
    *(
        Row(f"gemm-{n}x{k}-m{m}", partial(gemm, m, n, k))
        for n, k in ((7168, 2048), (4096, 7168))
        for m in (1, 64, 4096)
    ),
]
