"""The three ops of a Gated DeltaNet or KDA layer. docs/ops/deltanet.md has the limits."""

from typing import Literal

import torch
from torch import Tensor

from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.checks import checked_shape


@compile_ops("deltanet", mutates=("state", "out"))
def _gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, state_indices: Tensor,
    out: Tensor, qo_indptr: Tensor | None, has_state: Tensor | None, num_accepted: Tensor | None,
    checkpoint_offsets: Tensor | None, checkpoint_indices: Tensor | None, a_log: Tensor | None,
    dt_bias: Tensor | None, lower_bound: float | None, scale: float | None, normalize_qk: bool,
    sigmoid_beta: bool,
) -> None: ...  # fmt: skip


@compile_ops("deltanet", mutates=("state", "out"))
def _causal_conv1d(
    x: Tensor, weight: Tensor, state: Tensor, state_indices: Tensor, out: Tensor,
    qo_indptr: Tensor | None, has_state: Tensor | None, num_accepted: Tensor | None,
    checkpoint_offsets: Tensor | None, checkpoint_indices: Tensor | None, bias: Tensor | None,
    has_silu: bool,
) -> None: ...  # fmt: skip


@compile_ops("deltanet", mutates=("out",), in_place=[("out", "input"), ("out", "gate")])
def _gated_rmsnorm(
    input: Tensor, gate: Tensor, weight: Tensor, out: Tensor, eps: float, is_silu: bool
) -> None: ...


def _is_silu(op: str, activation: str | None, other: str | None) -> bool:
    if activation not in ("silu", "swish", other):
        raise ValueError(
            f"{op}: activation must be 'silu', 'swish' or {other!r}, got {activation!r}"
        )
    return activation != other


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    state_indices: Tensor,
    *,
    qo_indptr: Tensor | None = None,
    has_state: Tensor | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    sigmoid_beta: bool = False,
    num_accepted: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Linear attention by the gated delta rule, for decodes, prompts or a mix. Returns `out`.

    Each token does `S *= exp(g)`, `S += beta * outer(v - S @ k, k)` and `out = S @ q * scale`.

    q, k: [tokens, heads, key_dim], bf16 or fp16.
    v, out: [tokens, value_heads, value_dim]. Adjacent value heads share a key head.
    g: [tokens, value_heads], or for KDA [tokens, value_heads, key_dim]. At most 0.
    beta: [tokens, value_heads]. It, `g`, `a_log` and `dt_bias` are fp32 or of q's dtype.
    state: the pool, [slots, value_heads, value_dim, key_dim], fp32 or 16-bit. Updated in place.
    state_indices: [batch], each request's slot. A negative one is padding, whose output is zeros.
    qo_indptr: [batch + 1], where each request's tokens begin. Without it each has one.
    has_state: [batch], bool. Where it is false the request starts from zeros.
    scale: by default `key_dim ** -0.5`.
    normalize_qk: first divide each query and key by `sqrt(sum of squares + 1e-6)`.
    a_log: [value_heads]. With it the gate is `-exp(a_log) * softplus(g + dt_bias)`.
    dt_bias: shaped like one token of `g`.
    lower_bound: makes that gate `lower_bound * sigmoid(exp(a_log) * (g + dt_bias))`.
    sigmoid_beta: `beta` holds logits.
    num_accepted: [batch], for speculative decoding. `state_indices` is then [batch, draft_tokens].
        A request with `n > 0` starts from its slot `n - 1`, and leaves the state after its token
        `t` in its slot `t`. A request with 0 is an ordinary one, on its first slot.
    checkpoint_offsets, checkpoint_indices: [batch] or [batch, checkpoints]. The state after that
        many of the request's tokens, a multiple of 32, is also saved in that slot. An offset of 0
        or a negative slot saves nothing.
    """
    if out is None:
        checked_shape("gated_delta_rule", "v", v, 3)
        out = torch.empty_like(v, memory_format=torch.contiguous_format)
    _gated_delta_rule(
        q, k, v, g, beta, state, state_indices, out, qo_indptr, has_state, num_accepted,
        checkpoint_offsets, checkpoint_indices, a_log, dt_bias, lower_bound, scale, normalize_qk,
        sigmoid_beta,
    )  # fmt: skip
    return out


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    state_indices: Tensor,
    *,
    qo_indptr: Tensor | None = None,
    has_state: Tensor | None = None,
    bias: Tensor | None = None,
    activation: Literal["silu", "swish"] | None = None,
    num_accepted: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A causal depthwise convolution that goes on from each request's last inputs. Returns `out`.

    The requests and checkpoints are given as for `gated_delta_rule`.

    x, out: [tokens, channels], bf16 or fp16.
    weight: [channels, width], with a width of 2 to 4. Its last column is for the current token.
    state: the pool, [slots, channels, width - 1], oldest first, with any strides. Updated in place.
    bias: [channels]. It, `weight` and `state` are fp32 or of x's dtype.
    num_accepted: [batch], for speculative decoding. `state` then has `draft_tokens - 1` more
        columns, and a request still has one slot. With `n > 0` it starts from column `n - 1`, and
        leaves the state after its token `t` from column `t` on. With 0 it is an ordinary one.
    """
    has_silu = _is_silu("causal_conv1d", activation, None)
    if out is None:
        checked_shape("causal_conv1d", "x", x, 2)
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
    _causal_conv1d(
        x, weight, state, state_indices, out, qo_indptr, has_state, num_accepted,
        checkpoint_offsets, checkpoint_indices, bias, has_silu,
    )  # fmt: skip
    return out


def gated_rmsnorm(
    input: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    out: Tensor | None = None,
) -> Tensor:
    """`rmsnorm(input, weight, eps) * activation(gate)`, in fp32 and rounded once.

    input, gate: [tokens, width] or [tokens, heads, width], bf16 or fp16.
    weight: [width], fp32 or of the input's dtype.
    out: like `input`, and may be `input` or `gate` itself.
    """
    is_silu = _is_silu("gated_rmsnorm", activation, "sigmoid")
    if out is None:
        out = torch.empty_like(input)
    _gated_rmsnorm(input, gate, weight, out, eps, is_silu)
    return out
