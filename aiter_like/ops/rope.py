"""RoPE with FlashInfer's signatures. docs/ops/rope.md has the limits.

A pair (a, b) becomes (a cos - b sin, b cos + a sin). Only the first `rotary_dim` channels of a head
rotate. Pairs are (i, i + rotary_dim / 2), or (2i, 2i + 1) if `interleave` or not `is_neox`. Inputs
are bf16 or fp16, with any strides but 1 on the last axis, and indices are int32 or int64.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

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


def mrope_pairs(op: str, mrope_section: Sequence[int] | None) -> Sequence[int]:
    """As a stub's three parameters."""
    if mrope_section is None:
        return 0, 0, 0
    if (
        not isinstance(mrope_section, (tuple, list))
        or len(mrope_section) != 3
        or not any(mrope_section)
    ):
        raise ValueError(
            f"{op}: mrope_section must be three counts of pairs, got {mrope_section!r}"
        )
    return mrope_section


def _apply_rope_with_cos_sin_cache(
    query: Tensor, key: Tensor | None, query_out: Tensor | None, key_out: Tensor | None,
    positions: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool, time_pairs: int,
    height_pairs: int, width_pairs: int, mrope_interleaved: bool,
) -> None: ...  # fmt: skip


_op = partial(compile_ops, "rope")
_cached = _op(mutates=("query_out", "key_out"))(_apply_rope_with_cos_sin_cache)
_cached_inplace = _op(mutates=("query", "key"), name="apply_rope_with_cos_sin_cache_inplace")(
    _apply_rope_with_cos_sin_cache
)
Key = TypeVar("Key", Tensor, None)


def _like(query: Tensor, key: Key) -> tuple[Tensor, Key]:
    return torch.empty_like(query), None if key is None else torch.empty_like(key)


def apply_rope_with_cos_sin_cache(
    positions: Tensor, query: Tensor, key: Key, head_size: int, cos_sin_cache: Tensor,
    is_neox: bool = True, *, mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
) -> tuple[Tensor, Key]:  # fmt: skip
    """Rotated copies of `query` and `key`, with the angles of `positions` [tokens] from a table.

    query, key: [tokens, heads * head_size] or [tokens, heads, head_size]. `key` may be None.
    cos_sin_cache: [max_positions, rotary_dim], cosines then sines, fp32 or of the query's dtype.
    mrope_section: for M-RoPE, how many pairs turn by each row of `positions` [3, tokens]. Then
        rotary_dim is a multiple of 16, and heads are aligned to 8 elements and at most 512 wide.
    mrope_interleaved: the three take pairs in turn, and the first takes any that are left.
    """
    out = _like(query, key)
    time, height, width = mrope_pairs("apply_rope_with_cos_sin_cache", mrope_section)
    _cached(
        query, key, *out, positions, head_size, cos_sin_cache, is_neox, time, height, width,
        mrope_interleaved,
    )  # fmt: skip
    return out


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor,
    is_neox: bool = True, *, mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
) -> None:  # fmt: skip
    """`apply_rope_with_cos_sin_cache`, overwriting `query` and `key`."""
    time, height, width = mrope_pairs("apply_rope_with_cos_sin_cache_inplace", mrope_section)
    _cached_inplace(
        query, key, None, None, positions, head_size, cos_sin_cache, is_neox, time, height, width,
        mrope_interleaved,
    )  # fmt: skip


@_op(mutates=("query_out", "key_out"), in_place=[("query_out", "query"), ("key_out", "key")])
def _apply_rope_with_tables(
    query: Tensor, key: Tensor | None, query_out: Tensor, key_out: Tensor | None, positions: Tensor,
    cos: Tensor, sin: Tensor, is_neox: bool, rotate_last: bool,
) -> None: ...  # fmt: skip


def apply_rope_with_tables(
    positions: Tensor, query: Tensor, key: Key, cos: Tensor, sin: Tensor, is_neox: bool = True, *,
    rotate_last: bool = False, out: tuple[Tensor, Key] | None = None,
) -> tuple[Tensor, Key]:  # fmt: skip
    """`apply_rope_with_cos_sin_cache` with two tables, each [max_positions, rotary_dim / 2].

    query, key: [tokens, heads, d]. `key` may be None.
    rotate_last: the last `rotary_dim` channels rotate, not the first.
    out: the results, which may be `(query, key)` themselves.
    """
    query_out, key_out = out or _like(query, key)
    _apply_rope_with_tables(
        query, key, query_out, key_out, positions, cos, sin, is_neox, rotate_last
    )
    return query_out, key_out
