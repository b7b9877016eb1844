"""Multi-head and grouped-query attention. docs/ops/attention.md is its manual."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec

import torch
from torch import Tensor

from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.attention.plan import (
    AttentionPlan,
    planned_query_len,
    range_settings,
    schedule_of,
)
from aiter_like.ops.attention.variants import DEFINES, FP8, Variant, checked_variant
from aiter_like.ops.checks import checked_shape

P = ParamSpec("P")
Scale = Tensor | float | None


@dataclass(frozen=True)
class AttentionRope:
    """RoPE that attention applies to queries and keys as it reads them, over the whole head.

    Channels n and n + d/2 turn by `position / scale * theta ** (-2n / d)`.

    q_positions: [tokens]. By default a request's last query stands at its last key.
    k_offsets: [batch], the position of each request's first key. By default 0.
    """

    theta: float = 1e4
    scale: float = 1.0
    q_positions: Tensor | None = None
    k_offsets: Tensor | None = None


def _attention(
    q: Tensor, k_cache: Tensor | None, v_cache: Tensor | None, k: Tensor | None, v: Tensor | None,
    page_table: Tensor | None, kv_lens: Tensor | None, qo_indptr: Tensor | None,
    kv_indptr: Tensor | None, sm_scale: float, is_causal: bool, causal: Tensor | None,
    window_left: int, window_right: int, chunk_size: int, bidirectional_ranges: Tensor | None,
    tree_mask: Tensor | None, mask: Tensor | None, padded_mask: bool, block_indices: Tensor | None,
    block_queries: int, block_keys: int, logits_soft_cap: float, alibi_slopes: Tensor | None,
    symmetric_alibi: bool, bias: Tensor | None,
    rope_theta: float | None, rope_scale: float, q_positions: Tensor | None,
    k_offsets: Tensor | None, q_scale: Tensor | None, q_factor: float, k_scale: Tensor | None,
    k_factor: float, v_scale: Tensor | None, v_factor: float, k_group_scale: Tensor | None,
    v_group_scale: Tensor | None, out_scale: Tensor | None,
    out_factor: float, sinks: Tensor | None, max_query_len: int, batch_invariant: bool,
    plan: Tensor | None, out: Tensor, lse: Tensor | None,
) -> None: ...  # fmt: skip


_NATIVE: dict[str, dict[Variant, Callable[..., None]]] = {
    op: {
        variant: compile_ops("attention", mutates=("out", "lse"), name=op, defines=each)(_attention)
        for variant, each in DEFINES.items()
    }
    for op in ("paged_attention", "ragged_attention")
}
_FP4 = torch.float4_e2m1fn_x2
_NO_PAGES: Any = object()  # stands in for the page table of keys that have none
_NO_ROPE = None, 1.0, None, None


def _tensor_and_factor(op: str, name: str, scale: Tensor | float) -> tuple[Tensor | None, float]:
    if isinstance(scale, Tensor):
        return scale, 1.0
    if not isinstance(scale, int | float):
        raise TypeError(f"{op}: {name} must be a number or a tensor, got {type(scale).__name__}")
    return None, scale


def _rope_fields(op: str, rope: AttentionRope) -> tuple[object, ...]:
    if not isinstance(rope, AttentionRope):
        raise TypeError(f"{op}: rope must be an AttentionRope, got {type(rope).__name__}")
    return rope.theta, rope.scale, rope.q_positions, rope.k_offsets


def _block_sizes(op: str, size: int | tuple[int, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise TypeError(f"{op}: block_size must be an int or (queries, keys), got {size!r}")
    return size[0], size[1]


def _viewed(op: str, cache: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype not in (*FP8, _FP4) or cache.dtype not in (torch.uint8, dtype):
        raise TypeError(
            f"{op}: cache_dtype must be fp8 or float4, for keys and values of uint8, "
            f"got {dtype} for {cache.dtype}"
        )
    return cache.view(dtype)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    qo_indptr: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    sm_scale: float | None = None,
    causal: bool | Tensor | None = None,
    window_left: int = -1,
    window_right: int = -1,
    chunk_size: int = 0,
    bidirectional_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    mask: Tensor | None = None,
    padded_mask: bool = False,
    block_indices: Tensor | None = None,
    block_size: int | tuple[int, int] = 128,
    logits_soft_cap: float | None = None,
    alibi_slopes: Tensor | None = None,
    symmetric_alibi: bool = False,
    bias: Tensor | None = None,
    rope: AttentionRope | None = None,
    cache_dtype: torch.dtype | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    k_group_scale: Tensor | None = None,
    v_group_scale: Tensor | None = None,
    out_scale: Scale = None,
    sinks: Tensor | None = None,
    plan: AttentionPlan | None = None,
    max_query_len: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention over a paged cache, for decode, prefill, or a batch that mixes them.

    Returns the output, [tokens, heads, value_dim], or with `return_lse` a pair of that and the fp32
    log-sum-exp of the scores, [tokens, heads], in natural log. A row that sees no key gives 0 and
    -inf. Of a request's Lq queries and Lk keys, query i stands at key `i + Lk - Lq`.

    Tensors may be strided views whose rows are aligned to 16 bytes. Indices are int32 or int64.

    q: [tokens, heads, head_dim] in bf16, fp16 or fp8. head_dim and value_dim are multiples of 8, or
        for fp8 of 16, up to 512. Head h reads KV head `h // (heads // kv_heads)`.
    k_cache, v_cache: [pages, page_size, kv_heads, head_dim or value_dim], both in q's dtype or,
        with 16-bit queries, both in one fp8 dtype or in float4, whose last axis is half as long.
        For an HND cache pass `cache.transpose(1, 2)`.
    page_table: [batch, max_pages]; or flat, with `kv_indptr` [batch + 1] marking each request's
        pages. The keys of a negative page are skipped.
    kv_lens: [batch], in keys, each up to 2^24.
    qo_indptr: [batch + 1], marking each request's query tokens. By default each has one. Tokens
        outside every request see no key.
    sm_scale: by default `head_dim ** -0.5`.
    causal: a query sees no key after its own. It may be a bool or integer tensor, [batch]. By
        default True, unless there is a `mask`.
    window_left: unless -1, a query sees at most this many keys before its own.
    window_right: likewise for keys after its own. More than 0 needs `causal=False` or a `mask`.
    chunk_size: unless 0, a query sees only the keys in its own chunk of this many.
    bidirectional_ranges: [batch, n, 2], each a first key and the key after the last. A query in one
        also sees ahead to its end. Empty ones are padding.
    tree_mask: bool [tokens, n]: whether a token sees each of its own request's queries. A request
        with more than n queries has no tree.
    mask: bool [batch, heads, Lq, Lk]; True is visible. Its first three axes may be 1, heads may be
        kv_heads, and Lq and Lk may be larger than a request's.
        Or flat, and then it replaces `causal`: each request's [Lq, Lk] in turn, as bool, or as
        uint8 with the lowest bit first and each request starting on a new byte. A flat mask of
        another size than the lengths call for is a fault.
    padded_mask: a flat mask may go on after the last request, as a captured graph's buffer must.
    block_indices: the blocks of keys that may be seen, in any order; negative ones are padding.
        [batch, heads, query_blocks, n], or [tokens, heads, n]. batch may be 1, and heads 1 or
        kv_heads.
    block_size: of those, as one number or (queries, keys).
    logits_soft_cap: c turns a scaled score s into `c * tanh(s / c)`. None and 0 mean no cap.
    alibi_slopes: fp32 [heads] or [batch, heads]. A score gains, after any cap, its head's slope
        times the key's position less the query's.
    symmetric_alibi: a score instead loses the slope times the distance between them.
    bias: added after any cap. fp32 or the call's 16-bit dtype, shaped as a `mask` of 4 axes.
    rope: rotates queries and keys that were stored without RoPE.
    cache_dtype: the fp8 or float4 dtype of keys and values that are given as uint8.
    q_scale, k_scale, v_scale: what queries, keys and values are multiplied by: a number, or an fp32
        tensor with one value, [kv_heads] or [batch, kv_heads]. Scales are positive and finite.
    k_group_scale, v_group_scale: further factors, shaped as the keys and values but for the last
        axis. For float4 (NVFP4) they are e4m3fn, one for each 16 values, and head sizes are
        multiples of 64. For fp8 they are fp32, one for each row, and rows may be aligned to 4.
    out_scale: what the results are divided by for an fp8 `out`: a number, or an fp32 tensor with
        one value.
    sinks: [heads], fp32 or 16-bit. `exp(sinks)` joins the softmax's denominator, but not lse.
    plan: from `plan_attention` with `head_dim`, to share one schedule between layers.
    max_query_len: the most queries that a request has. It only makes the call quicker.
    batch_invariant: a token's bits do not depend on the rest of the batch, nor on how its request
        is cut into chunks.
    out: in q's dtype. With fp8 queries either 16-bit dtype, by default bf16. With an fp8 cache it
        may also have the cache's dtype, and then saturates.
    lse: where to write the log-sum-exp.
    """
    # An eager call pays for each line here, so what the binding checks is left to it.
    is_ragged = page_table is _NO_PAGES
    op = "ragged_attention" if is_ragged else "paged_attention"
    if is_ragged:
        checked_shape(op, "k", k_cache, 3)
        value_dim = checked_shape(op, "v", v_cache, 3)[2]
        checked_shape(op, "qo_indptr", qo_indptr, 1)
        checked_shape(op, "kv_indptr", kv_indptr, 1)
    else:
        is_read_here = plan is not None or cache_dtype is not None
        if is_read_here or k_cache is None or page_table is None or kv_lens is None:
            checked_shape(op, "k_cache", k_cache, 4)
            checked_shape(op, "kv_lens", kv_lens, 1)
            if page_table is None:
                checked_shape(op, "page_table", page_table, 2)
        value_dim = checked_shape(op, "v_cache", v_cache, 4)[3]
    if cache_dtype is not None:
        k_cache, v_cache = _viewed(op, k_cache, cache_dtype), _viewed(op, v_cache, cache_dtype)
    if k_group_scale is not None and v_cache.dtype == _FP4:
        value_dim *= 2
    tokens, heads, head_dim = checked_shape(op, "q", q, 3)
    variant = checked_variant(op, q.dtype, head_dim, value_dim, out)
    if causal is None or (mask is not None and getattr(mask, "ndim", None) == 1):
        causal = mask is None
    schedule = None
    if plan is not None:
        batch = kv_indptr.shape[0] - 1 if is_ragged and kv_indptr is not None else kv_lens.shape[0]
        kv_heads = k_cache.shape[-2]
        is_causal, has_ranges = range_settings(causal, bidirectional_ranges)
        schedule = schedule_of(
            op, plan, head_dim, batch, tokens, heads, batch_invariant, is_causal, q.dtype, kv_heads,
            window_left, window_right, value_dim, chunk_size, has_ranges,
        )  # fmt: skip
        max_query_len = planned_query_len(op, plan, qo_indptr is not None)
    if out is None:
        shape = tokens, heads, value_dim
        out = q.new_empty(*shape, dtype=variant[0]) if q.itemsize == 1 else q.new_empty(*shape)
    if lse is None and return_lse:
        lse = q.new_empty(tokens, heads, dtype=torch.float32)
    q_factor = k_factor = v_factor = out_factor = 1.0
    if q_scale is not None:
        q_scale, q_factor = _tensor_and_factor(op, "q_scale", q_scale)
    if k_scale is not None:
        k_scale, k_factor = _tensor_and_factor(op, "k_scale", k_scale)
    if v_scale is not None:
        v_scale, v_factor = _tensor_and_factor(op, "v_scale", v_scale)
    if out_scale is not None:
        out_scale, out_factor = _tensor_and_factor(op, "out_scale", out_scale)
    is_flag = causal is True or causal is False or not isinstance(causal, Tensor)
    blocks = (1, 1) if block_indices is None else _block_sizes(op, block_size)
    keys = (
        (None, None, k_cache, v_cache, None, None) if is_ragged
        else (k_cache, v_cache, None, None, page_table, kv_lens)
    )  # fmt: skip
    _NATIVE[op][variant](
        q, *keys, qo_indptr, kv_indptr, int(head_dim) ** -0.5 if sm_scale is None else sm_scale,
        is_flag and causal, None if is_flag else causal, window_left, window_right, chunk_size,
        bidirectional_ranges, tree_mask, mask, padded_mask, block_indices, *blocks,
        0.0 if logits_soft_cap is None else logits_soft_cap, alibi_slopes, symmetric_alibi, bias,
        *(_NO_ROPE if rope is None else _rope_fields(op, rope)), q_scale, q_factor, k_scale,
        k_factor, v_scale, v_factor, k_group_scale, v_group_scale, out_scale, out_factor, sinks,
        max_query_len or 0, batch_invariant, schedule, out, lse,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def _with_options_of_paged_attention(op: Callable[P, Any]) -> Callable[P, Any]:
    """Spells out `**options` for `help` and `inspect`."""
    own, paged = inspect.signature(op), inspect.signature(paged_attention).parameters
    *named, _ = own.parameters.values()
    options = [
        p for p in paged.values() if p.kind is p.KEYWORD_ONLY and p.name not in own.parameters
    ]
    vars(op)["__signature__"] = own.replace(parameters=named + options)
    return op


@_with_options_of_paged_attention
def ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, qo_indptr: Tensor, kv_indptr: Tensor, **options: Any
) -> Any:
    """Attention over keys that lie one request after another. Otherwise as `paged_attention`.

    k, v: [keys, kv_heads, head_dim or value_dim].
    qo_indptr, kv_indptr: [batch + 1], marking each request's query tokens and its keys.
    plan: made with `kv_indptr.diff()` as its `kv_lens`.
    """
    return paged_attention(
        q, k, v, _NO_PAGES, _NO_PAGES, qo_indptr=qo_indptr, kv_indptr=kv_indptr, **options
    )
