"""Rows for the gated delta rule, at the shapes of Qwen3-Next and Kimi Linear, and for its
convolution and norm. Inputs are as a layer gives them: views of one tensor, and raw gates."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from aiter_like.bench.harness import Row, Workload
from aiter_like.bench.workloads import uneven
from aiter_like.ops.deltanet import causal_conv1d, gated_delta_rule, gated_rmsnorm
from aiter_like.testing import relative_error
from aiter_like.testing.deltanet import cases, reference
from aiter_like.testing.deltanet.peers import peers_for

_DEVICE = torch.device("cuda")
_MODELS = {"gdn": (16, 32), "gdn-tp4": (4, 8), "kda": (32, 32), "kda-tp4": (8, 8)}
_BATCHES = {
    "decode-1": [1],
    "decode-32": [1] * 32,
    "decode-256": [1] * 256,
    "prefill-1x8192": [8192],
    "prefill-8x2048": [2048] * 8,
    "prefill-64-uneven": uneven(64, 16, 1024),
}
_CHANNELS = 8192
_COMPARED = 1024  # tokens whose error is reported. The check covers them all


def rule_arguments(model: str, lengths: Sequence[int], device: torch.device) -> cases.Arguments:
    (heads, value_heads), is_kda = _MODELS[model], model.startswith("kda")
    a = cases.make_rule(device, lengths, per_channel=is_kda, heads=heads, value_heads=value_heads)
    a = cases.with_raw_gates(a, -5.0 if is_kda else None)  # FlashKDA needs the bounded gate
    packed = torch.cat([a[name] for name in "qkv"], 1).split([heads, heads, value_heads], 1)
    a["state_indices"] = (
        torch.randperm(len(lengths), device=device).int() + 1
    )  # vLLM's 0 is padding
    return a | dict(zip("qkv", packed, strict=True))


def rule(model: str, lengths: Sequence[int]) -> Workload:
    a = rule_arguments(model, lengths, _DEVICE)

    def fresh() -> cases.Arguments:
        return a | {"state": a["state"].clone()}

    @cache
    def expected() -> Tensor:
        ends = {"qo_indptr": a["qo_indptr"].clamp(max=_COMPARED)} if "qo_indptr" in a else {}
        return reference.gated_delta_rule(**fresh() | ends)[:_COMPARED]

    states = len(lengths) * a["state"][0].nbytes
    return Workload(
        run=partial(gated_delta_rule, **fresh()),
        check=lambda: cases.run_and_check_rule(fresh()),
        bytes_read=states + sum(a[name].nbytes for name in ("q", "k", "v", "g", "beta")),
        bytes_written=states + a["v"].nbytes,
        peers=peers_for(a),
        error_of=lambda out: relative_error(out[:_COMPARED], expected()),
        peer_error_limit=0.03,
    )


def conv(lengths: Sequence[int]) -> Workload:
    a = cases.make_conv(_DEVICE, lengths, channels=_CHANNELS)
    moved = a["x"].nbytes + len(lengths) * a["state"][0].nbytes
    return Workload(
        run=partial(causal_conv1d, **a),
        check=partial(cases.run_and_check_conv, a),
        bytes_read=moved + a["weight"].nbytes,
        bytes_written=moved,
    )


def norm(tokens: int) -> Workload:
    x, gate = torch.randn(2, tokens, 32, 128, dtype=torch.bfloat16, device=_DEVICE)
    weight = torch.randn(128, dtype=torch.bfloat16, device=_DEVICE)
    return Workload(
        run=partial(gated_rmsnorm, x, gate, weight),
        check=partial(cases.run_and_check_norm, x, gate, weight),
        bytes_read=2 * x.nbytes,
        bytes_written=x.nbytes,
    )


ROWS = [
    *(
        Row(f"{model}-{batch}", partial(rule, model, lengths), time_host=len(lengths) == 32)
        for model in _MODELS
        for batch, lengths in _BATCHES.items()
    ),
    Row("gdn-mixed-128+2048", partial(rule, "gdn", [1] * 128 + [2048])),
    Row("conv-decode-256", partial(conv, _BATCHES["decode-256"])),
    Row("conv-prefill-8x2048", partial(conv, _BATCHES["prefill-8x2048"])),
    Row("gated-norm-8192", partial(norm, 8192)),
]
