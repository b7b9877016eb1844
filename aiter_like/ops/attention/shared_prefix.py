"""Attention that reads a shared prefix once. docs/ops/shared-prefix.md is its manual."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aiter_like.ops.attention.gqa import Scale, paged_attention
from aiter_like.ops.attention.merge import merge_attention
from aiter_like.ops.attention.plan import AttentionPlan
from aiter_like.ops.checks import checked_shape, require_tensors

_OP = "shared_prefix_attention"


class SharedPrefixes(NamedTuple):
    """Prefixes that are each shared by a run of neighbouring requests.

    page_table, kv_lens, kv_indptr: each prefix's pages and length, as for `paged_attention`.
    qo_indptr: [prefixes + 1], marking the query tokens that see each prefix.
    plan: from `plan_attention`, for this `kv_lens` and `qo_indptr`, with `causal=False`.
    caches: the K and V caches that hold these pages, if not the call's own.
    """

    page_table: Tensor
    kv_lens: Tensor
    qo_indptr: Tensor
    kv_indptr: Tensor | None = None
    plan: AttentionPlan | None = None
    caches: tuple[Tensor, Tensor] | None = None


def _checked_levels(prefixes: object) -> Sequence[SharedPrefixes]:
    is_list = isinstance(prefixes, list | tuple) and not isinstance(prefixes, SharedPrefixes)
    levels: Any = prefixes if is_list else [prefixes]
    for level in levels:
        if not isinstance(level, SharedPrefixes):
            raise TypeError(
                f"{_OP}: prefixes must be a SharedPrefixes or a list of them, "
                f"got {type(level).__name__}"
            )
        (count,) = checked_shape(_OP, "prefixes.kv_lens", level.kv_lens, 1)
        if checked_shape(_OP, "prefixes.qo_indptr", level.qo_indptr, 1)[0] != count + 1:
            raise ValueError(
                f"{_OP}: prefixes.qo_indptr must have shape [prefixes+1={count + 1}], "
                f"got {list(level.qo_indptr.shape)}"
            )
    return list(levels)


def shared_prefix_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    prefixes: SharedPrefixes | Sequence[SharedPrefixes],
    *,
    qo_indptr: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    sm_scale: float | None = None,
    causal: bool = True,
    logits_soft_cap: float | None = None,
    cache_dtype: torch.dtype | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    k_group_scale: Tensor | None = None,
    v_group_scale: Tensor | None = None,
    sinks: Tensor | None = None,
    plan: AttentionPlan | None = None,
    max_query_len: int | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`paged_attention` for requests that share prefixes, each of which is read once for them all.

    A query sees every key of its prefixes, and then its request's own keys. Arguments that are not
    described here are as in `paged_attention`.

    page_table, kv_lens, kv_indptr, causal, plan, max_query_len: for each request's own keys, after
        its prefixes.
    prefixes: one level of sharing, or a list of levels, such as a system prompt and documents.
    q_scale, k_scale, v_scale: one value, or one for each KV head.
    out: bf16 or fp16.
    """
    levels = _checked_levels(prefixes)
    for name, scale in {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}.items():
        if isinstance(scale, Tensor) and scale.dim() > 1 and len(scale) > 1:
            raise ValueError(
                f"{_OP}: requests that share keys share their scales, so {name} must have one "
                f"value or [kv_heads], got shape {list(scale.shape)}"
            )
    if k_group_scale is not None and any(level.caches is not None for level in levels):
        raise ValueError(f"{_OP}: with k_group_scale, prefixes.caches must be None, got a pair")
    if out is not None:
        require_tensors(_OP, out=(out, 3))
        if out.dtype not in (torch.bfloat16, torch.float16):
            raise TypeError(f"{_OP}: out must have dtype bfloat16 or float16, got {out.dtype}")
    options: dict[str, Any] = {
        "sm_scale": sm_scale, "logits_soft_cap": logits_soft_cap, "q_scale": q_scale,
        "k_scale": k_scale, "v_scale": v_scale, "k_group_scale": k_group_scale,
        "v_group_scale": v_group_scale, "cache_dtype": cache_dtype, "return_lse": True,
    }  # fmt: skip
    shared = [
        paged_attention(
            q, *(level.caches or (k_cache, v_cache)), level.page_table, level.kv_lens,
            qo_indptr=level.qo_indptr, kv_indptr=level.kv_indptr, causal=False, plan=level.plan,
            out=None if out is None else out.new_empty(out.shape), **options,
        )
        for level in levels
    ]  # fmt: skip
    result, lse = paged_attention(
        q, k_cache, v_cache, page_table, kv_lens, qo_indptr=qo_indptr, kv_indptr=kv_indptr,
        causal=causal, sinks=None if shared else sinks, plan=plan, max_query_len=max_query_len,
        out=out, **options,
    )  # fmt: skip
    for count, part in enumerate(shared, 1):
        last_sinks = sinks if count == len(shared) else None
        _, lse = merge_attention(result, lse, *part, sinks=last_sinks, out=result)
    return (result, lse) if return_lse else result
