"""MLA over lists of cache slots. docs/ops/sparse.md describes it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.attention.mla import new_output, scale_tensor
from aiter_like.ops.attention.plan import AttentionPlan, mla_plan
from aiter_like.ops.checks import checked_shape, require_tensors


class ExtraKeys(NamedTuple):
    """More keys for the same softmax, from a second cache, whose format may differ. Each field
    means what the argument of `sparse_mla_attention` with its name does."""

    ckv_cache: Tensor
    kpe_cache: Tensor | None
    slots: Tensor
    slot_lens: Tensor | None = None
    ckv_scale: Tensor | float | None = None
    kpe_scale: Tensor | float | None = None


@compile_ops("sparse", mutates=("out", "lse", "max_logits"))
def _sparse_mla_attention(
    q_nope: Tensor,
    q_pe: Tensor | None,
    ckv_cache: Tensor,
    kpe_cache: Tensor | None,
    slots: Tensor,
    slot_lens: Tensor | None,
    ckv_scale: Tensor | None,
    kpe_scale: Tensor | None,
    extra_ckv_cache: Tensor | None,
    extra_kpe_cache: Tensor | None,
    extra_slots: Tensor | None,
    extra_slot_lens: Tensor | None,
    extra_ckv_scale: Tensor | None,
    extra_kpe_scale: Tensor | None,
    q_scale: Tensor | None,
    sinks: Tensor | None,
    sm_scale: float,
    logits_soft_cap: float,
    value_includes_pe: bool,
    empty_lse: float,
    batch_invariant: bool,
    skips_bad_slots: bool,
    plan: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    max_logits: Tensor | None,
) -> None: ...


def sparse_mla_attention(
    q_nope: Tensor,
    q_pe: Tensor | None,
    ckv_cache: Tensor,
    kpe_cache: Tensor | None,
    slots: Tensor,
    *,
    sm_scale: float,
    slot_lens: Tensor | None = None,
    extra: ExtraKeys | None = None,
    return_max_logits: bool = False,
    logits_soft_cap: float | None = None,
    q_scale: Tensor | float | None = None,
    ckv_scale: Tensor | float | None = None,
    kpe_scale: Tensor | float | None = None,
    value_includes_pe: bool = False,
    sinks: Tensor | None = None,
    plan: AttentionPlan | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    empty_lse: float = -math.inf,
    skip_bad_slots: bool = False,
) -> Any:
    """`mla_attention` in which each query token sees its own list of keys, in decode or prefill.

    Returns the output, or a tuple of it, then lse if asked for, then the largest logits if asked
    for. Arguments that are not described here are as in `mla_attention`.

    slots: [tokens, entries], with up to 2^22 entries. Each is `page * page_size + row`. A negative
        one is skipped, and a repeated one counts twice.
    slot_lens: [tokens]: how many of each token's entries count. By default all do.
    extra: more keys, from a second cache.
    return_max_logits: also return each row's largest scaled score, as fp32 [tokens, heads]; -inf if
        it sees no key.
    plan: from `plan_attention`, given each token's number of entries as `kv_lens`. It cannot be
        combined with `extra`.
    skip_bad_slots: a slot past its cache is padding, as in FlashMLA, and not a fault.
    """
    op = "sparse_mla_attention"
    tokens, heads, width = checked_shape(op, "q_nope", q_nope, 3)
    if extra is not None:
        if not isinstance(extra, ExtraKeys):
            raise TypeError(f"{op}: extra must be an ExtraKeys, got {type(extra).__name__}")
        require_tensors(op, extra_ckv_cache=(extra.ckv_cache, 3), extra_slots=(extra.slots, 2))
        if plan is not None:
            raise ValueError(f"{op}: plan cannot be combined with extra")
    planned = None
    if plan is not None:
        planned, _ = mla_plan(
            op, plan, False, batch=tokens, num_tokens=tokens, num_heads=heads,
            batch_invariant=batch_invariant, window_left=-1,
        )  # fmt: skip
    if out is None:
        out = new_output(q_nope, q_pe, tokens, heads, width, value_includes_pe)
    rows = (tokens, heads)
    if lse is None and return_lse:
        lse = q_nope.new_empty(rows, dtype=torch.float32)
    top = q_nope.new_full(rows, -torch.inf, dtype=torch.float32) if return_max_logits else None

    def fields(of: ExtraKeys | None, prefix: str = "") -> tuple[Any, ...]:
        if of is None:
            return (None,) * len(ExtraKeys._fields)
        ckv_scale = scale_tensor(op, prefix + "ckv_scale", of.ckv_scale, q_nope)
        return *of[:4], ckv_scale, scale_tensor(op, prefix + "kpe_scale", of.kpe_scale, q_nope)

    keys = ExtraKeys(ckv_cache, kpe_cache, slots, slot_lens, ckv_scale, kpe_scale)
    arguments: tuple[Any, ...] = (
        q_nope, q_pe, *fields(keys), *fields(extra, "extra_"),
        scale_tensor(op, "q_scale", q_scale, q_nope), sinks, sm_scale, logits_soft_cap or 0.0,
        value_includes_pe, empty_lse, batch_invariant, skip_bad_slots, planned, out, lse, top,
    )  # fmt: skip
    _sparse_mla_attention(*arguments)
    results = tuple(
        tensor for tensor in (out, lse if return_lse else None, top) if tensor is not None
    )
    return results if len(results) > 1 else out
