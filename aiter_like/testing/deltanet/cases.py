"""Random arguments for the gated delta rule and its convolution, and their comparisons."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from aiter_like.ops.deltanet import causal_conv1d, gated_delta_rule, gated_rmsnorm
from aiter_like.testing import assert_rounded_alike, assert_same_bits, marked
from aiter_like.testing.deltanet import reference

Arguments = dict[str, Any]

# Of the norm of one head's results. Rounding the output alone costs about a quarter of it.
TOLERANCE = {torch.bfloat16: 8e-3, torch.float16: 1e-3}


def make_requests(device: torch.device, lengths: Sequence[int], slots: int) -> Arguments:
    """Requests on shuffled slots. If each has one token, there is no `qo_indptr`."""
    requests = {"state_indices": torch.randperm(slots, device=device)[: len(lengths)].int()}
    if set(lengths) != {1}:
        requests["qo_indptr"] = torch.tensor([0, *accumulate(lengths)], device=device).int()
    return requests


def make_rule(
    device: torch.device,
    lengths: Sequence[int],
    *,
    per_channel: bool,
    heads: int = 1,
    value_heads: int = 1,
    key_dim: int = 128,
    value_dim: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    state_dtype: torch.dtype = torch.float32,
    spare_slots: int = 1,
) -> Arguments:
    """Gates of every strength from 0.001 to 1 a token, and keys that have a direction in common."""
    tokens, slots = sum(lengths), len(lengths) + spare_slots
    gates = (value_heads, key_dim) if per_channel else (value_heads,)
    q, k = (torch.randn(2, tokens, heads, key_dim, device=device) + 0.3).to(dtype)
    strength = 10 ** (-3 * torch.rand(gates, device=device))
    return {
        "q": q,
        "k": k,
        "v": torch.randn(tokens, value_heads, value_dim, device=device, dtype=dtype),
        "g": -strength * torch.rand(tokens, *gates, device=device),
        "beta": torch.rand(tokens, value_heads, device=device),
        "state": torch.randn(
            slots, value_heads, value_dim, key_dim, device=device, dtype=state_dtype
        ),
        "normalize_qk": True,
        **make_requests(device, lengths, slots),
    }


def with_raw_gates(a: Arguments, lower_bound: float | None = None) -> Arguments:
    """As a layer's projections give them, with the parameters of a model before its training."""
    g, dtype = a["g"], a["q"].dtype
    return a | {
        "g": torch.randn_like(g, dtype=dtype),
        "beta": torch.randn_like(a["beta"], dtype=dtype),
        "a_log": g.new_empty(g.shape[1]).uniform_(1, 16 if lower_bound is None else 2).log(),
        "dt_bias": g.new_empty(g.shape[1:]).uniform_(-7, -2),
        "lower_bound": lower_bound,
        "sigmoid_beta": True,
    }


def worst_error(actual: Tensor, expected: Tensor, axes: tuple[int, ...]) -> float:
    """The largest relative error of a slice along `axes`. NaN if there is one."""
    gap = torch.linalg.vector_norm(actual - expected, dim=axes)
    return float((gap / torch.linalg.vector_norm(expected, dim=axes).clamp(min=1e-30)).max())


def run_and_check_rule(a: Arguments) -> Tensor:
    """Holds each head of each request and each written state to the tolerance, and the other
    slots to their bits."""
    state, v = a["state"], a["v"]
    before, expected_state = state.clone(), state.double()
    expected = reference.gated_delta_rule(**a | {"state": expected_state})
    out = gated_delta_rule(**a, out=marked(v.shape, v.dtype, v.device))
    parts = a["qo_indptr"].tolist() if "qo_indptr" in a else len(v)
    for i, (ours, theirs) in enumerate(
        zip(out.tensor_split(parts), expected.tensor_split(parts), strict=True)
    ):
        error = worst_error(ours, theirs, (0, 2))
        assert error < TOLERANCE[v.dtype], f"part {i} of the output is off by {error:.3g}"
    kept = (expected_state.nan_to_num() == before.double().nan_to_num()).flatten(1).all(1)
    assert_same_bits(state[kept], before[kept])
    if not kept.all():
        error = worst_error(state[~kept], expected_state[~kept], (2, 3))
        limit = max(TOLERANCE[v.dtype], TOLERANCE.get(state.dtype, 0))
        assert error < limit, f"a state is off by {error:.3g}"
    return out


def make_conv(
    device: torch.device,
    lengths: Sequence[int],
    *,
    channels: int = 64,
    width: int = 4,
    dtype: torch.dtype = torch.bfloat16,
    drafts: int = 1,
    spare_slots: int = 1,
) -> Arguments:
    """The pool has vLLM's layout, in which channels are adjacent."""
    slots = len(lengths) + spare_slots
    return {
        "x": torch.randn(sum(lengths), channels, device=device, dtype=dtype),
        "weight": torch.randn(channels, width, device=device, dtype=dtype),
        "state": torch.randn(slots, width + drafts - 2, channels, device=device, dtype=dtype).mT,
        "activation": "silu",
        **make_requests(device, lengths, slots),
    }


def run_and_check_conv(a: Arguments) -> Tensor:
    x, expected_state = a["x"], a["state"].clone()
    expected = reference.causal_conv1d(**a | {"state": expected_state})
    out = causal_conv1d(**a, out=marked(x.shape, x.dtype, x.device))
    assert_rounded_alike(out, expected.to(x.dtype))
    assert_same_bits(a["state"], expected_state)
    return out


def run_and_check_norm(input: Tensor, gate: Tensor, weight: Tensor, **options: Any) -> None:
    expected = reference.gated_rmsnorm(input, gate, weight, **options)
    assert_rounded_alike(gated_rmsnorm(input, gate, weight, **options), expected.to(input.dtype))
