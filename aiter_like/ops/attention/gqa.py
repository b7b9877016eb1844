"""Multi-head and grouped-query attention. docs/ops/attention.md is its manual."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec

import torch
from torch import Tensor

from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.attention.plan import AttentionPlan, indptr_setting, schedule_of
from aiter_like.ops.attention.variants import DEFINES, VALUE_DIMS, Variant, checked_variant
from aiter_like.ops.checks import checked_shape, require_tensors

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


class _Ragged:
    """Stands in for the page table of keys that have none."""


def _attention(
    q: Tensor, k_cache: Tensor | None, v_cache: Tensor | None, k: Tensor | None, v: Tensor | None,
    page_table: Tensor | None, kv_lens: Tensor | None, qo_indptr: Tensor | None,
    kv_indptr: Tensor | None, sm_scale: float, causal: bool, window_left: int, window_right: int,
    logits_soft_cap: float, mask: Tensor | None, padded_mask: bool, alibi_slopes: Tensor | None,
    rope_theta: float | None, rope_scale: float, q_positions: Tensor | None,
    k_offsets: Tensor | None, q_scale: Tensor | None, q_factor: float, k_scale: Tensor | None,
    k_factor: float, v_scale: Tensor | None, v_factor: float, out_scale: Tensor | None,
    out_factor: float, sinks: Tensor | None, batch_invariant: bool, plan: Tensor | None,
    out: Tensor, lse: Tensor | None,
) -> None: ...  # fmt: skip


_NATIVE: dict[str, dict[Variant, Callable[..., None]]] = {
    op: {
        variant: compile_ops("attention", mutates=("out", "lse"), name=op, defines=each)(_attention)
        for variant, each in DEFINES.items()
    }
    for op in ("paged_attention", "ragged_attention")
}
_UNSCALED, _NO_ROPE = (None, 1.0), (None, 1.0, None, None)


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
    causal: bool = True,
    window_left: int = -1,
    window_right: int = -1,
    logits_soft_cap: float | None = None,
    mask: Tensor | None = None,
    padded_mask: bool = False,
    alibi_slopes: Tensor | None = None,
    rope: AttentionRope | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    out_scale: Scale = None,
    sinks: Tensor | None = None,
    plan: AttentionPlan | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention over a paged cache, for decode, prefill, or a batch that mixes them.

    Returns the output, [tokens, heads, value_dim], or with `return_lse` a pair of that and the fp32
    log-sum-exp of the scores, [tokens, heads], in natural log. A row that sees no key gives 0 and
    -inf. Of a request's Lq queries and Lk keys, query i stands at key `i + Lk - Lq`.

    Tensors may be strided views whose rows are aligned to 16 bytes. Indices are int32 or int64.

    q: [tokens, heads, head_dim] in bf16, fp16 or e4m3. head_dim and value_dim are both 64, 128 or
        256, or they are 192 and 128. Head h reads KV head `h // (heads // kv_heads)`.
    k_cache, v_cache: [pages, page_size, kv_heads, head_dim or value_dim], both in q's dtype or,
        with 16-bit queries, both in one e4m3 dtype. For an HND cache pass `cache.transpose(1, 2)`.
    page_table: [batch, max_pages]; or flat, with `kv_indptr` [batch + 1] marking each request's
        pages. The keys of a negative page are skipped.
    kv_lens: [batch], in keys, each up to 2^24.
    qo_indptr: [batch + 1], marking each request's query tokens. By default each has one. Tokens
        outside every request see no key.
    sm_scale: by default `head_dim ** -0.5`.
    causal: a query sees no key after its own.
    window_left: unless -1, a query sees at most this many keys before its own.
    window_right: likewise for keys after its own. More than 0 needs `causal=False` or a `mask`.
    logits_soft_cap: c turns a scaled score s into `c * tanh(s / c)`. None and 0 mean no cap.
    mask: each request's [Lq, Lk], flattened and concatenated; True is visible. Replaces `causal`.
        Either bool, or uint8 with the lowest bit first and each request starting on a new byte.
        A mask of another size than the lengths call for is a fault.
    padded_mask: the mask may go on after the last request, as a captured graph's buffer must.
    alibi_slopes: fp32 [heads]. A score gains, after any cap, its head's slope times the key's
        position less the query's.
    rope: rotates queries and keys that were stored without RoPE.
    q_scale, k_scale, v_scale: what queries, keys and values are multiplied by: a number, or an fp32
        tensor with one value or [kv_heads]. Scales are positive and finite.
    out_scale: what the results are divided by for an e4m3 `out`: a number, or an fp32 tensor with
        one value.
    sinks: fp32 [heads]. `exp(sinks)` joins the softmax's denominator, but not lse.
    plan: from `plan_attention` with `head_dim`, to share one schedule between layers.
    batch_invariant: a request's bits do not depend on the rest of the batch. Its KV splits then
        depend on its own length alone, which slows small batches.
    out: in q's dtype. With e4m3 queries either 16-bit dtype, by default bf16. With an e4m3 cache
        it may also have the cache's dtype, and then saturates.
    """
    keys: tuple[Tensor | None, ...]
    if isinstance(page_table, _Ragged):
        op, keys = "ragged_attention", (None, None, k_cache, v_cache, None, None)
        kv_heads = checked_shape(op, "k", k_cache, 3)[1]
        require_tensors(op, v=(v_cache, 3), qo_indptr=(qo_indptr, 1))
        batch = checked_shape(op, "kv_indptr", kv_indptr, 1)[0] - 1
    else:
        op, keys = "paged_attention", (k_cache, v_cache, None, None, page_table, kv_lens)
        kv_heads = checked_shape(op, "k_cache", k_cache, 4)[2]
        (batch,) = checked_shape(op, "kv_lens", kv_lens, 1)
        if v_cache is None or page_table is None:
            require_tensors(op, v_cache=(v_cache, 4), page_table=(page_table, 2))
    tokens, heads, width = checked_shape(op, "q", q, 3)
    variant = dtype, head_dim = checked_variant(op, q.dtype, width, out)
    causal = causal if mask is None else False
    schedule = None if plan is None else schedule_of(
        op, plan, head_dim, batch, tokens, heads, batch_invariant,
        indptr_setting(qo_indptr, batch_invariant), causal, q.dtype, kv_heads, window_left,
        window_right,
    )  # fmt: skip
    if out is None:
        shape = tokens, heads, VALUE_DIMS[head_dim]
        out = q.new_empty(*shape, dtype=dtype) if q.itemsize == 1 else q.new_empty(*shape)
    lse = q.new_empty(tokens, heads, dtype=torch.float32) if return_lse else None
    _NATIVE[op][variant](
        q, *keys, qo_indptr, kv_indptr, head_dim**-0.5 if sm_scale is None else sm_scale, causal,
        window_left, window_right, 0.0 if logits_soft_cap is None else logits_soft_cap, mask,
        padded_mask, alibi_slopes, *(_NO_ROPE if rope is None else _rope_fields(op, rope)),
        *(_UNSCALED if q_scale is None else _tensor_and_factor(op, "q_scale", q_scale)),
        *(_UNSCALED if k_scale is None else _tensor_and_factor(op, "k_scale", k_scale)),
        *(_UNSCALED if v_scale is None else _tensor_and_factor(op, "v_scale", v_scale)),
        *(_UNSCALED if out_scale is None else _tensor_and_factor(op, "out_scale", out_scale)),
        sinks, batch_invariant, schedule, out, lse,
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
    no_pages: Any = _Ragged()
    return paged_attention(
        q, k, v, no_pages, no_pages, qo_indptr=qo_indptr, kv_indptr=kv_indptr, **options
    )
