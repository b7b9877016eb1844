"""Inputs for paged and ragged attention, and their comparison with the reference."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import aiter_like
from aiter_like.ops.attention.variants import VALUE_DIMS
from aiter_like.testing.attention import reference
from aiter_like.testing.formats import FP4, quantize_nvfp4
from aiter_like.testing.mla.cases import Arguments, assert_attention_matches, fp8_score_error
from aiter_like.testing.reference import cast, raw


def attention_arguments(
    device: torch.device | str,
    kv_lens: Sequence[int],
    q_lens: Sequence[int] | None = None,
    *,
    heads: int = 8,
    kv_heads: int = 2,
    head_dim: int = 128,
    value_dim: int | None = None,
    page_size: int | None = 16,
    head_major: bool = False,
    flat: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    cache_dtype: torch.dtype | None = None,
    has_fp8_queries: bool = False,
    index_dtype: torch.dtype = torch.int32,
    **options: Any,
) -> Arguments:
    """Pages are shuffled, and every row that no request holds is NaN. A `page_size` of None makes
    the arguments of `ragged_attention`."""

    def indices(values: Any) -> Tensor:
        return torch.as_tensor(values).to(device, index_dtype)

    def keys_and_values(unused: Tensor) -> list[Tensor]:
        both = []
        for width in (head_dim, value_dim or VALUE_DIMS.get(head_dim, head_dim)):
            rows = torch.randn(*unused.shape, kv_heads, width, dtype=dtype, device=device)
            rows[unused.to(device)] = torch.nan
            if head_major:
                rows = rows.transpose(-2, -3).contiguous().transpose(-2, -3)
            both.append(cast(rows, cache_dtype or dtype))
        return both

    if page_size is None and q_lens is None:
        q_lens = [1] * len(kv_lens)
    tokens = len(kv_lens) if q_lens is None else sum(q_lens)
    q = torch.randn(tokens, heads, head_dim, dtype=dtype, device=device)
    common = {
        "q": cast(q, cache_dtype) if has_fp8_queries and cache_dtype else q,
        "qo_indptr": None if q_lens is None else indices([0, *accumulate(q_lens)]),
        **options,
    }
    if page_size is None:
        k, v = keys_and_values(torch.arange(sum(kv_lens) + 3) >= sum(kv_lens))
        return {"k": k, "v": v, "kv_indptr": indices([0, *accumulate(kv_lens)]), **common}

    lengths = torch.tensor(kv_lens, dtype=torch.int64)
    held = lengths[:, None] - torch.arange(0, max(kv_lens, default=0) + 1, page_size)
    in_use = held > 0
    pages = torch.randperm(int(in_use.sum()) + 2)[2:]
    unused = torch.ones(len(pages) + 2, page_size, dtype=torch.bool)
    unused[pages] = torch.arange(page_size) >= held[in_use][:, None]
    k_cache, v_cache = keys_and_values(unused)
    table = torch.full_like(held, -1).masked_scatter(in_use, pages)
    return {
        "k_cache": k_cache,
        "v_cache": v_cache,
        "page_table": indices(pages if flat else table),
        "kv_lens": indices(kv_lens),
        "kv_indptr": indices([0, *accumulate(in_use.sum(1).tolist())]) if flat else None,
        **common,
    }


def with_group_scales(a: Arguments, dtype: torch.dtype) -> Arguments:
    """`a` with its 16-bit keys and values in NVFP4, or in fp8 with each row's scale after it. Their
    rows first get magnitudes of their own."""
    a = dict(a)
    for side in "kv":
        name = side if side in a else f"{side}_cache"
        rows = a[name].float() * (torch.rand_like(a[name][..., :1]) * 2 + 0.05)
        if dtype == FP4:
            values, scales = quantize_nvfp4(rows)
        else:
            scales = rows.abs().amax(-1, keepdim=True) / torch.finfo(dtype).max
            entries = torch.cat(
                [raw(cast(rows / scales, dtype)), scales.contiguous().view(torch.uint8)], -1
            ).contiguous()
            values, scales = entries[..., :-4].view(dtype), entries[..., -4:].view(torch.float32)
        a[name], a[f"{side}_group_scale"] = values, scales
    return a


def packed(masks: Sequence[Tensor]) -> Tensor:
    """The requests' masks as one flat mask of bits."""
    padded = torch.cat([torch.nn.functional.pad(m.flatten(), (0, -m.numel() % 8)) for m in masks])
    return (padded.view(-1, 8) * 2 ** torch.arange(8)).sum(1).to(torch.uint8)


def op_name(arguments: Arguments) -> str:
    return "ragged_attention" if "k" in arguments else "paged_attention"


def run_attention(arguments: Arguments) -> tuple[Tensor, Tensor]:
    op = aiter_like.ragged_attention if "k" in arguments else aiter_like.paged_attention
    result: tuple[Tensor, Tensor] = op(**arguments, return_lse=True)
    return result


def expected_attention(arguments: Arguments) -> tuple[Tensor, Tensor]:
    relevant = arguments.keys() - {"plan", "batch_invariant", "max_query_len", "out", "lse"}
    result: tuple[Tensor, Tensor] = getattr(reference, op_name(arguments))(
        **{name: arguments[name] for name in relevant}
    )
    return result


def score_error(a: Arguments) -> float:
    if a["q"].itemsize > 1:
        return 0
    scale = a.get("sm_scale") or a["q"].shape[-1] ** -0.5
    for name in ("q_scale", "k_scale"):
        scale *= 1 if a.get(name) is None else float(torch.as_tensor(a[name]).max())
    return fp8_score_error(a["q"], a["k" if "k" in a else "k_cache"], scale)


def run_and_check_attention(arguments: Arguments) -> tuple[Tensor, Tensor]:
    result = run_attention(arguments)
    aiter_like.synchronize()
    assert_attention_matches(result, expected_attention(arguments), score_error(arguments))
    return result


_PLANNED = (
    "qo_indptr", "window_left", "window_right", "chunk_size", "bidirectional_ranges",
    "max_query_len", "batch_invariant",
)  # fmt: skip


def attention_plan(a: Arguments, **options: Any) -> aiter_like.AttentionPlan:
    tokens, heads, head_dim = a["q"].shape
    values = a["v" if "k" in a else "v_cache"]
    return aiter_like.plan_attention(
        a["kv_indptr"].diff() if "k" in a else a["kv_lens"],
        num_tokens=tokens,
        num_heads=heads,
        num_kv_heads=values.shape[-2],
        head_dim=head_dim,
        value_dim=reference.width_of(values),
        dtype=a["q"].dtype,
        causal=reference.causal_of(a.get("causal"), a.get("mask")),
        **{name: a[name] for name in _PLANNED if name in a},
        **options,
    )
