"""Paged multi-head latent attention. docs/ops/mla.md is its manual."""

import math
from typing import Any

import torch
from torch import Tensor

from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.attention.plan import AttentionPlan, mla_plan
from aiter_like.ops.attention.profiler import Recorder
from aiter_like.ops.checks import checked_shape


def _mla_attention(
    q_nope: Tensor,
    q_pe: Tensor | None,
    ckv_cache: Tensor,
    kpe_cache: Tensor | None,
    page_table: Tensor,
    kv_lens: Tensor,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor | None,
    q_scale: Tensor | None,
    ckv_scale: Tensor | None,
    kpe_scale: Tensor | None,
    sinks: Tensor | None,
    sm_scale: float,
    causal: bool,
    window_left: int,
    window_right: int,
    logits_soft_cap: float,
    value_includes_pe: bool,
    empty_lse: float,
    max_query_len: int,
    batch_invariant: bool,
    plan: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    profile: Tensor | None,
) -> None: ...


_LEAST_SCALE, _LARGEST_SCALE = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
_WRITTEN = ("out", "lse", "profile")
_plain = compile_ops("mla", mutates=_WRITTEN)(_mla_attention)
_profiled = compile_ops("mla", mutates=_WRITTEN, defines=("AL_PROFILE",))(_mla_attention)


def scale_tensor(op: str, name: str, scale: Tensor | float | None, like: Tensor) -> Tensor | None:
    """A scale as the binding takes it. e8m0 goes as bytes, which every compiler can trace."""
    if scale is None:
        return None
    if isinstance(scale, int | float):
        if not _LEAST_SCALE <= scale <= _LARGEST_SCALE:
            raise ValueError(f"{op}: {name} must be positive and finite in float32, got {scale}")
        return like.new_full((1,), scale, dtype=torch.float32)
    if isinstance(scale, Tensor) and scale.dtype == torch.float8_e8m0fnu:
        return scale.view(torch.uint8)
    return scale


def new_output(
    q_nope: Tensor, q_pe: Tensor | None, tokens: int, heads: int, width: int, includes_pe: bool
) -> Tensor:
    if q_nope.dtype == torch.float4_e2m1fn_x2:
        width *= 2
    if includes_pe and isinstance(q_pe, Tensor):
        width += q_pe.shape[-1]
    if q_nope.itemsize == 1:
        return q_nope.new_empty(tokens, heads, width, dtype=torch.bfloat16)
    return q_nope.new_empty(tokens, heads, width)


def mla_attention(
    q_nope: Tensor,
    q_pe: Tensor | None,
    ckv_cache: Tensor,
    kpe_cache: Tensor | None,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    sm_scale: float,
    qo_indptr: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    causal: bool = True,
    window_left: int = -1,
    window_right: int = -1,
    logits_soft_cap: float | None = None,
    q_scale: Tensor | float | None = None,
    ckv_scale: Tensor | float | None = None,
    kpe_scale: Tensor | float | None = None,
    value_includes_pe: bool = False,
    sinks: Tensor | None = None,
    max_query_len: int | None = None,
    plan: AttentionPlan | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    empty_lse: float = -math.inf,
) -> Any:
    """Attention over a paged latent cache, for decode, speculation and chunked prefill alike.

    A score is `sm_scale * (q_nope . ckv + q_pe . kpe)`, and the value is `ckv`. Returns the output,
    [tokens, heads, D], or with `return_lse` a pair of that and the fp32 log-sum-exp of the scores,
    [tokens, heads], in natural log. A row that sees no key gives 0 and -inf.

    D is a multiple of 64 up to 512, and R is 0, 32 or 64. Each of the four inputs is X (bf16 or
    fp16) or e4m3 values, and may be a strided view. The two latent parts may also be
    float4_e2m1fn_x2, whose last axis is D / 2. Index tensors are int32 or int64.

    q_nope, q_pe: [tokens, heads, D] and [tokens, heads, R]. No RoPE is applied.
    ckv_cache, kpe_cache: [pages, page_size, D] and [pages, page_size, R]. Both rope parts may be
        None. `split_mla_cache` makes these views of a packed cache.
    page_table: [batch, max_pages]; or flat, with `kv_indptr` [batch + 1] marking each request's
        pages. The keys of a negative page are skipped.
    kv_lens: [batch], in keys, each up to 2^24.
    qo_indptr: [batch + 1], marking each request's query tokens. By default each has one. Tokens
        outside every request see no key.
    causal: a request's last query sees its last key, and each earlier query one key fewer.
    window_left: unless -1, a query sees at most this many keys before its own.
    window_right: likewise for keys after its own. More than 0 needs `causal=False`.
    logits_soft_cap: c turns a scaled score s into `c * tanh(s / c)`. None and 0 mean no cap.
    q_scale, ckv_scale, kpe_scale: what fp8 values are multiplied by: one positive value or, for the
        two latent parts, one per group of columns, as [..., groups] in fp32 or e8m0. An fp8 `q_pe`
        needs an fp8 `q_nope`, and one `q_scale` value serves both. fp4 needs groups, in e8m0 or
        e4m3fn. Groups may also come in fours, as [..., groups / 4, 4].
    value_includes_pe: the value is `ckv` followed by `kpe`; D + R is then at most 512.
    sinks: fp32 [heads]. `exp(sinks)` joins the softmax's denominator, but not lse.
    max_query_len: a hint, for a batch of decodes that may also hold a long request. A plan's own
        takes its place.
    plan: from `plan_attention`, to share one schedule between layers.
    batch_invariant: a token's bits depend neither on the rest of the batch nor on how its prompt
        is cut into chunks. That slows small batches.
    out: X. With quantised queries either 16-bit dtype, by default bf16.
    lse: where to write lse, whether or not it is returned.
    empty_lse: the lse of a row that sees no key.
    """
    op = "mla_attention"
    tokens, heads, width = checked_shape(op, "q_nope", q_nope, 3)
    (batch,) = checked_shape(op, "kv_lens", kv_lens, 1)
    planned = None
    if plan is not None:
        planned, max_query_len = mla_plan(
            op, plan, qo_indptr is not None, batch=batch, num_tokens=tokens, num_heads=heads,
            causal=causal, batch_invariant=batch_invariant, window_left=window_left,
            window_right=window_right,
        )  # fmt: skip
    if out is None:
        out = new_output(q_nope, q_pe, tokens, heads, width, value_includes_pe)
    if lse is None and return_lse:
        lse = q_nope.new_empty(tokens, heads, dtype=torch.float32)
    recorder = Recorder.current
    (_profiled if recorder else _plain)(
        q_nope, q_pe, ckv_cache, kpe_cache, page_table, kv_lens, qo_indptr, kv_indptr,
        scale_tensor(op, "q_scale", q_scale, q_nope),
        scale_tensor(op, "ckv_scale", ckv_scale, q_nope),
        scale_tensor(op, "kpe_scale", kpe_scale, q_nope), sinks, sm_scale, causal, window_left,
        window_right, logits_soft_cap or 0.0, value_includes_pe, empty_lse, max_query_len or 0,
        batch_invariant, planned, out, lse, recorder.buffer(q_nope.device) if recorder else None,
    )  # fmt: skip
    return (out, lse) if return_lse else out
