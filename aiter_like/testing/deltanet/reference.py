"""The gated delta rule, its convolution and its norm, token by token in float64.

The first two take the arguments of the ops, update `state` in place, and return float64.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Request:
    tokens: range
    slots: list[int]
    has_state: bool
    accepted: int
    checkpoints: dict[int, list[int]]  # the slots for each offset


def _requests(
    state_indices: Tensor,
    qo_indptr: Tensor | None = None,
    has_state: Tensor | None = None,
    num_accepted: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
) -> Iterator[Request]:
    starts = range(len(state_indices) + 1) if qo_indptr is None else qo_indptr.tolist()
    for i, slots in enumerate(state_indices):
        own = slots.reshape(-1).tolist()
        checkpoints: dict[int, list[int]] = defaultdict(list)
        if checkpoint_offsets is not None and checkpoint_indices is not None:
            offsets, targets = checkpoint_offsets[i].reshape(-1), checkpoint_indices[i].reshape(-1)
            for offset, slot in zip(offsets.tolist(), targets.tolist(), strict=True):
                checkpoints[offset] += [slot] * (slot >= 0 and slot != own[0] and offset > 0)
        if starts[i] < starts[i + 1]:
            yield Request(
                range(starts[i], starts[i + 1]),
                own,
                has_state is None or bool(has_state[i]),
                0 if num_accepted is None else int(num_accepted[i]),
                checkpoints,
            )


def gate(
    g: Tensor, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> Tensor:
    g = g.double() + (0 if dt_bias is None else dt_bias.double())
    if a_log is None:
        return g
    rate = a_log.double().exp().view(-1, *[1] * (g.dim() - 2))
    if lower_bound is None:
        return -rate * functional.softplus(g, threshold=40)
    return lower_bound * torch.sigmoid(rate * g)


def l2_normalize(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    state_indices: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    sigmoid_beta: bool = False,
    **requests: Tensor | None,
) -> Tensor:
    q, k = (x.double().repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    if normalize_qk:
        q, k = l2_normalize(q), l2_normalize(k)
    q, k, v = q[..., None] * (scale or q.shape[2] ** -0.5), k[..., None], v.double()[..., None]
    decay = gate(g, a_log, dt_bias, lower_bound).exp()
    decay = decay[:, :, None] if g.dim() == 3 else decay[:, :, None, None]
    beta = beta.double().sigmoid() if sigmoid_beta else beta.double()
    written = beta[:, :, None, None] * k.mT
    out = torch.zeros_like(v)
    for request in _requests(state_indices, **requests):
        slot = request.slots[max(request.accepted - 1, 0)]
        if slot < 0:
            continue
        s = state[slot].double().clone() if request.has_state else v.new_zeros(state.shape[1:])
        for done, t in enumerate(request.tokens, 1):
            s *= decay[t]
            s.addcmul_(v[t] - s @ k[t], written[t])
            out[t] = s @ q[t]
            for target in (
                [request.slots[done - 1]] if request.accepted else request.checkpoints[done]
            ):
                if target >= 0:
                    state[target] = s
        if not request.accepted:
            state[slot] = s
    return out[..., 0]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    state_indices: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    **requests: Tensor | None,
) -> Tensor:
    kept = weight.shape[1] - 1
    out = torch.zeros_like(x, dtype=torch.float64)
    for request in _requests(state_indices, **requests):
        (slot,), tokens = request.slots, slice(request.tokens.start, request.tokens.stop)
        if slot < 0:
            continue
        history = state[slot, :, max(request.accepted - 1, 0) :][:, :kept].double()
        line = torch.cat(
            [history if request.has_state else torch.zeros_like(history), x[tokens].T], 1
        )
        y = (line.unfold(1, kept + 1, 1) * weight[:, None]).sum(-1).T + (
            0 if bias is None else bias
        )
        out[tokens] = functional.silu(y) if activation else y
        last = line[:, 1:] if request.accepted else line[:, -kept:]
        state[slot, :, : last.shape[1]] = last
        for offset, targets in request.checkpoints.items():
            for target in targets:
                state[target, :, :kept] = line[:, offset : offset + kept]
    return out


def gated_rmsnorm(
    input: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6, activation: str = "silu"
) -> Tensor:
    x, z = input.double(), gate.double()
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
    return normed * (z.sigmoid() if activation == "sigmoid" else functional.silu(z))
