"""The merges of `flashinfer.cascade`. Each `s` is an lse in base 2."""

import math

from torch import Tensor

from aiter_like.compat.flashinfer._attention import scaled
from aiter_like.compat.flashinfer._masks import as_bool
from aiter_like.ops.attention.merge import merge_attention, merge_many
from aiter_like.ops.checks import require_tensors

__all__ = ["merge_state", "merge_state_in_place", "merge_states"]

_LN2 = math.log(2)


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    v, lse = merge_attention(v_a, s_a.float() * _LN2, v_b, s_b.float() * _LN2)
    return v, lse.div_(_LN2)


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """Rows where `mask` is False stay as they are."""
    if mask is None:
        scaled(merge_attention(v, s * _LN2, v_other, s_other * _LN2, out=v)[1], 1 / _LN2, s)
        return
    if mask.shape != v.shape[:1]:
        raise ValueError(
            f"merge_state_in_place: mask must have shape [{len(v)}], got {list(mask.shape)}"
        )
    mask = as_bool("merge_state_in_place", "mask", mask)
    merged_v, merged_s = merge_state(v, s, v_other, s_other)
    v.copy_(merged_v.where(mask[:, None, None], v))
    s.copy_(merged_s.where(mask[:, None], s))


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """v: [tokens, states, heads, d]. s: [tokens, states, heads]."""
    require_tensors("merge_states", v=(v, 4), s=(s, 3))
    if v.shape[1] == 0:
        return v.sum(1), s.float().logsumexp(1)
    merged, lse = merge_many(v.transpose(0, 1), s.float().transpose(0, 1) * _LN2)
    return merged, lse.div_(_LN2)
