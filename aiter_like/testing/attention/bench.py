"""Rows for grouped-query attention: `decode-b<batch>-l<keys>-<heads>/<KV heads>` on pages of 16,
and causal `prefill<head_dim>-b<batch>-l<tokens>`, which is ragged unless it names a page size."""

from functools import partial
from typing import Any

import torch

from aiter_like import paged_attention, ragged_attention
from aiter_like.bench.harness import Peer, Row, Workload
from aiter_like.bench.timing import Work, by_position
from aiter_like.ops.attention.variants import VALUE_DIMS
from aiter_like.testing.attention.cases import (
    attention_arguments,
    attention_plan,
    run_and_check_attention,
)
from aiter_like.testing.mla.cases import Arguments


def _workspace() -> torch.Tensor:
    return torch.empty(128 << 20, dtype=torch.uint8, device="cuda")


def _flashinfer_decode(a: Arguments) -> Work:
    """With several queries to a request, that is its paged prefill."""
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper, BatchPrefillWithPagedKVCacheWrapper

    q, table, (_, page_size, kv_heads, head_dim) = a["q"], a["page_table"], a["k_cache"].shape
    indptr = torch.nn.functional.pad((table >= 0).sum(1).cumsum(0), (1, 0)).to(table)
    pages = indptr, table[table >= 0], (a["kv_lens"] - 1) % page_size + 1
    shape = q.shape[1], kv_heads, head_dim, page_size
    dtypes = {"q_data_type": q.dtype, "kv_data_type": a["k_cache"].dtype}
    if a["qo_indptr"] is None:
        wrapper = BatchDecodeWithPagedKVCacheWrapper(_workspace(), use_tensor_cores=True)
        wrapper.plan(*pages, *shape, **dtypes)
    else:
        wrapper = BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend="fa2")
        wrapper.plan(a["qo_indptr"], *pages, *shape, causal=True, **dtypes)
    return partial(wrapper.run, q, (a["k_cache"], a["v_cache"]))


def _flashinfer_prefill(a: Arguments) -> Work:
    from flashinfer import BatchPrefillWithRaggedKVCacheWrapper

    wrapper = BatchPrefillWithRaggedKVCacheWrapper(_workspace(), backend="fa3")
    q = a["q"]
    k, v = a["k"][: len(q)], a["v"][: len(q)]
    shape = q.shape[1], *k.shape[1:], v.shape[2]
    wrapper.plan(a["qo_indptr"], a["kv_indptr"], *shape, causal=True, q_data_type=q.dtype)
    return partial(wrapper.run, q, k, v)


def attention(batch: int, keys: int, queries: int, heads: int, **options: Any) -> Workload:
    q_lens = [queries] * batch if queries > 1 else None
    a = attention_arguments("cuda", [keys] * batch, q_lens, heads=heads, **options)
    op, k = (ragged_attention, a["k"]) if "k" in a else (paged_attention, a["k_cache"])
    kv_heads, head_dim = k.shape[-2:]
    width = head_dim + VALUE_DIMS[head_dim]
    planned, invariant = {**a, "plan": attention_plan(a)}, {**a, "batch_invariant": True}
    variants = {"no plan": partial(op, **a)}
    if batch >= 32:
        variants["invariant"] = partial(op, **invariant, plan=attention_plan(invariant))
    peer = _flashinfer_prefill if "k" in a else _flashinfer_decode
    has_peer = "k" in a or queries < keys
    return Workload(
        run=by_position(op, planned),
        check=partial(run_and_check_attention, planned),
        bytes_read=batch * keys * kv_heads * width * k.itemsize + a["q"].nbytes,
        bytes_written=batch * queries * heads * VALUE_DIMS[head_dim] * 2,
        flops=batch * heads * queries * (2 * keys - queries) * width,
        peers=(Peer("flashinfer", "flashinfer", partial(peer, a)),) if has_peer else (),
        variants=variants,
    )


def decode(batch: int, keys: int, heads: int, kv_heads: int, **options: Any) -> Workload:
    return attention(batch, keys, 1, heads, kv_heads=kv_heads, **options)


def prefill(head_dim: int, batch: int, tokens: int, page_size: int | None = None) -> Workload:
    heads, kv_heads = (16, 16) if head_dim == 192 else (32, 8)
    return attention(
        batch, tokens, tokens, heads, kv_heads=kv_heads, head_dim=head_dim, page_size=page_size
    )


ROWS = [
    Row("decode-b64-l4096-32/8", partial(decode, 64, 4096, 32, 8), 350),
    Row("decode-b128-l4096-8/1", partial(decode, 128, 4096, 8, 1), 93),
    Row("decode-b1-l65536-32/8", partial(decode, 1, 65536, 32, 8), 93),
    Row("decode-b8-l1024-32/8", partial(decode, 8, 1024, 32, 8), 17, time_host=True),
    Row(
        "decode-b64-l4096-32/8-fp8",
        partial(decode, 64, 4096, 32, 8, cache_dtype=torch.float8_e4m3fn),
    ),
    Row("prefill128-b16-l1024", partial(prefill, 128, 16, 1024), 270),
    Row("prefill128-b4-l4096", partial(prefill, 128, 4, 4096), 845),
    Row("prefill128-b1-l16384", partial(prefill, 128, 1, 16384), 3400),
    Row("prefill192-b4-l4096", partial(prefill, 192, 4, 4096), 515),
    Row("prefill192-b1-l16384", partial(prefill, 192, 1, 16384), 1960),
    Row("prefill128-b4-l4096-page16", partial(prefill, 128, 4, 4096, 16)),
    Row("prefill128-b4-l4096-page1", partial(prefill, 128, 4, 4096, 1)),
]
