"""RoPE with FlashInfer's signatures. docs/ops/rope.md has the limits.

A pair (a, b) becomes (a cos - b sin, b cos + a sin). Only the first `rotary_dim` channels of a head
rotate. Pairs are (i, i + rotary_dim / 2), or (2i, 2i + 1) if `interleave` or not `is_neox`. Inputs
are bf16 or fp16, with any strides but 1 on the last axis, and indices are int32 or int64.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from aiter_like.jit.decorator import compile_ops

_PLAIN = (0.0, 1.0, 0.0)  # Llama 3.1's three options, set so that every pair is slowed alike


def _computed(name: str) -> Callable[..., None]:
    """One native function under an op's own name and argument names, which its errors show."""

    def by_request(
        q: Tensor, k: Tensor, q_out: Tensor | None, k_out: Tensor | None, indptr: Tensor | None,
        offsets: Tensor, rotary_dim: int | None, interleave: bool, rope_scale: float,
        rope_theta: float, low_freq_factor: float, high_freq_factor: float, old_context_len: float,
    ) -> None: ...  # fmt: skip

    def by_token(
        q: Tensor, k: Tensor, q_out: Tensor | None, k_out: Tensor | None, indptr: Tensor | None,
        pos_ids: Tensor, rotary_dim: int | None, interleave: bool, rope_scale: float,
        rope_theta: float, low_freq_factor: float, high_freq_factor: float, old_context_len: float,
    ) -> None: ...  # fmt: skip

    stub: Callable[..., None] = by_token if "pos_ids" in name else by_request
    stub.__name__ = name
    written = ("q", "k") if name.endswith("inplace") else ("q_out", "k_out")
    return compile_ops("rope", mutates=written, function="apply_rope")(stub)


_rope = _computed("apply_rope")
_rope_inplace = _computed("apply_rope_inplace")
_rope_pos_ids = _computed("apply_rope_pos_ids")
_rope_pos_ids_inplace = _computed("apply_rope_pos_ids_inplace")
_llama31 = _computed("apply_llama31_rope")
_llama31_inplace = _computed("apply_llama31_rope_inplace")
_llama31_pos_ids = _computed("apply_llama31_rope_pos_ids")
_llama31_pos_ids_inplace = _computed("apply_llama31_rope_pos_ids_inplace")


def apply_rope(
    q: Tensor, k: Tensor, indptr: Tensor, offsets: Tensor, rotary_dim: int | None = None,
    interleave: bool = False, rope_scale: float = 1, rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Rotated copies of `q` [tokens, heads, d] and `k` [tokens, kv_heads, d].

    Pair i turns by `position * rope_theta^(-2i / rotary_dim) / rope_scale`. Request b has the rows
    from `indptr[b]` to `indptr[b + 1]`, the first at position `offsets[b]`. A row outside every
    request is at position 0.
    """
    out = torch.empty_like(q), torch.empty_like(k)
    _rope(q, k, *out, indptr, offsets, rotary_dim, interleave, rope_scale, rope_theta, *_PLAIN)
    return out


def apply_rope_inplace(
    q: Tensor, k: Tensor, indptr: Tensor, offsets: Tensor, rotary_dim: int | None = None,
    interleave: bool = False, rope_scale: float = 1, rope_theta: float = 1e4,
) -> None:  # fmt: skip
    """`apply_rope`, overwriting `q` and `k`."""
    options = (rotary_dim, interleave, rope_scale, rope_theta)
    _rope_inplace(q, k, None, None, indptr, offsets, *options, *_PLAIN)


def apply_rope_pos_ids(
    q: Tensor, k: Tensor, pos_ids: Tensor, rotary_dim: int | None = None, interleave: bool = False,
    rope_scale: float = 1, rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`apply_rope` with each row's position in `pos_ids` [tokens]."""
    out = torch.empty_like(q), torch.empty_like(k)
    options = (rotary_dim, interleave, rope_scale, rope_theta)
    _rope_pos_ids(q, k, *out, None, pos_ids, *options, *_PLAIN)
    return out


def apply_rope_pos_ids_inplace(
    q: Tensor, k: Tensor, pos_ids: Tensor, rotary_dim: int | None = None, interleave: bool = False,
    rope_scale: float = 1, rope_theta: float = 1e4,
) -> None:  # fmt: skip
    """`apply_rope_pos_ids`, overwriting `q` and `k`."""
    options = (rotary_dim, interleave, rope_scale, rope_theta)
    _rope_pos_ids_inplace(q, k, None, None, None, pos_ids, *options, *_PLAIN)


def apply_llama31_rope(
    q: Tensor, k: Tensor, indptr: Tensor, offsets: Tensor, rotary_dim: int | None = None,
    interleave: bool = False, rope_scale: float = 8, rope_theta: float = 5e5,
    low_freq_factor: float = 1, high_freq_factor: float = 4, old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`apply_rope` in which `rope_scale` slows the low frequencies only.

    A pair that turns fewer than `low_freq_factor` times in `old_context_len` positions is slowed
    fully, one that turns more than `high_freq_factor` times not at all, and those between in part.
    """
    out = torch.empty_like(q), torch.empty_like(k)
    ramp = (low_freq_factor, high_freq_factor, old_context_len)
    _llama31(q, k, *out, indptr, offsets, rotary_dim, interleave, rope_scale, rope_theta, *ramp)
    return out


def apply_llama31_rope_inplace(
    q: Tensor, k: Tensor, indptr: Tensor, offsets: Tensor, rotary_dim: int | None = None,
    interleave: bool = False, rope_scale: float = 8, rope_theta: float = 5e5,
    low_freq_factor: float = 1, high_freq_factor: float = 4, old_context_len: int = 8192,
) -> None:  # fmt: skip
    """`apply_llama31_rope`, overwriting `q` and `k`."""
    _llama31_inplace(
        q, k, None, None, indptr, offsets, rotary_dim, interleave, rope_scale, rope_theta,
        low_freq_factor, high_freq_factor, old_context_len,
    )  # fmt: skip


def apply_llama31_rope_pos_ids(
    q: Tensor, k: Tensor, pos_ids: Tensor, rotary_dim: int | None = None, interleave: bool = False,
    rope_scale: float = 8, rope_theta: float = 5e5, low_freq_factor: float = 1,
    high_freq_factor: float = 4, old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`apply_llama31_rope` with each row's position in `pos_ids` [tokens]."""
    out = torch.empty_like(q), torch.empty_like(k)
    _llama31_pos_ids(
        q, k, *out, None, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, low_freq_factor,
        high_freq_factor, old_context_len,
    )  # fmt: skip
    return out


def apply_llama31_rope_pos_ids_inplace(
    q: Tensor, k: Tensor, pos_ids: Tensor, rotary_dim: int | None = None, interleave: bool = False,
    rope_scale: float = 8, rope_theta: float = 5e5, low_freq_factor: float = 1,
    high_freq_factor: float = 4, old_context_len: int = 8192,
) -> None:  # fmt: skip
    """`apply_llama31_rope_pos_ids`, overwriting `q` and `k`."""
    _llama31_pos_ids_inplace(
        q, k, None, None, None, pos_ids, rotary_dim, interleave, rope_scale, rope_theta,
        low_freq_factor, high_freq_factor, old_context_len,
    )  # fmt: skip


@compile_ops("rope", mutates=("query_out", "key_out"))
def _apply_rope_with_cos_sin_cache(
    query: Tensor, key: Tensor, query_out: Tensor | None, key_out: Tensor | None, positions: Tensor,
    head_size: int, cos_sin_cache: Tensor, is_neox: bool,
) -> None: ...  # fmt: skip


@compile_ops("rope", mutates=("query", "key"), function="apply_rope_with_cos_sin_cache")
def _apply_rope_with_cos_sin_cache_inplace(
    query: Tensor, key: Tensor, query_out: Tensor | None, key_out: Tensor | None, positions: Tensor,
    head_size: int, cos_sin_cache: Tensor, is_neox: bool,
) -> None: ...  # fmt: skip


def apply_rope_with_cos_sin_cache(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Rotated copies of `query` and `key`, with the angles of `positions` [tokens] from a table.

    query, key: [tokens, heads * head_size] or [tokens, heads, head_size].
    cos_sin_cache: [max_positions, rotary_dim], cosines then sines, fp32 or of the query's dtype.
    """
    out = torch.empty_like(query), torch.empty_like(key)
    _apply_rope_with_cos_sin_cache(query, key, *out, positions, head_size, cos_sin_cache, is_neox)
    return out


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:  # fmt: skip
    """`apply_rope_with_cos_sin_cache`, overwriting `query` and `key`."""
    _apply_rope_with_cos_sin_cache_inplace(
        query, key, None, None, positions, head_size, cos_sin_cache, is_neox
    )
