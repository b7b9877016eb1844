"""Rows for paged MLA: `mla-b<batch>-l<keys>-h<heads>-q<queries>`, 512 + 64 wide, pages of 64."""

from collections.abc import Sequence
from functools import partial

import torch

import aiter_like
from aiter_like.bench.harness import Peer, Row, Workload
from aiter_like.bench.timing import Work, by_position
from aiter_like.testing.mla.cases import Arguments, mla_arguments, plan_for, run_and_check_mla


def flashinfer_mla(a: Arguments, queries: int) -> Work:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    workspace = torch.empty(128 << 20, dtype=torch.uint8, device="cuda")
    wrapper = BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
    lens, table, dtype = a["kv_lens"], a["page_table"], a["q_nope"].dtype
    qo_indptr = torch.arange(len(lens) + 1).to(lens) * queries
    kv_indptr = torch.nn.functional.pad((table >= 0).sum(1).cumsum(0), (1, 0)).to(lens)
    shape = (a["q_nope"].shape[1], 512, 64, a["ckv_cache"].shape[1])
    wrapper.plan(
        qo_indptr,
        kv_indptr,
        table[table >= 0],
        lens,
        *shape,
        queries > 1,
        a["sm_scale"],
        dtype,
        dtype,
    )
    return partial(wrapper.run, a["q_nope"], a["q_pe"], a["ckv_cache"], a["kpe_cache"])


def _as_fused_fp8(a: Arguments) -> Arguments:
    """The same keys as the fused cache op writes them: fp8 entries, and the rotary key apart."""
    cache = a["ckv_cache"].new_empty((*a["ckv_cache"].shape[:2], 576))
    views = aiter_like.split_mla_cache(cache, rope_dim=64, group_size=64, is_nope_first=True)
    views.ckv_cache.copy_(a["ckv_cache"])
    assert views.ckv_scale is not None
    views.ckv_scale.view(torch.uint8).copy_(a["ckv_scale"].view(torch.uint8))
    return {**a, **views._asdict(), "kpe_cache": a["kpe_cache"].contiguous()}


def mla(
    kv_lens: Sequence[int],
    heads: int,
    queries: int = 1,
    *,
    page_size: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    fp8: bool = False,
) -> Workload:
    a = mla_arguments(
        "cuda",
        kv_lens,
        [queries] * len(kv_lens) if queries > 1 else None,
        heads=heads,
        page_size=page_size,
        dtype=dtype,
        cache_scaling=(torch.float8_e4m3fn, "e8m0", 64) if fp8 else None,
    )
    a = _as_fused_fp8(a) if fp8 else a
    planned, invariant = {**a, "plan": plan_for(a)}, {**a, "batch_invariant": True}
    variants = {"no plan": partial(aiter_like.mla_attention, **a)}
    if len(kv_lens) >= 32:
        variants["invariant"] = partial(
            aiter_like.mla_attention, **invariant, plan=plan_for(invariant)
        )
    rows, keys = len(kv_lens) * queries * heads, sum(kv_lens)
    return Workload(
        run=by_position(aiter_like.mla_attention, planned),
        check=partial(run_and_check_mla, planned),
        bytes_read=keys * (520 + 128 if fp8 else 1152) + rows * 1152,
        bytes_written=rows * 1024,
        flops=2 * keys * queries * heads * (576 + 512),
        peers=()
        if fp8
        else (Peer("flashinfer", "flashinfer", partial(flashinfer_mla, a, queries)),),
        variants=variants,
    )


_LARGE = [4096] * 128

ROWS = [
    Row("mla-b128-l4096-h16-q1", partial(mla, _LARGE, 16), 197),
    Row("mla-b128-l4096-h64-q1", partial(mla, _LARGE, 64), 203),
    Row("mla-b128-l4096-h128-q1", partial(mla, _LARGE, 128), 250),
    Row("mla-b128-l4096-h128-q2", partial(mla, _LARGE, 128, 2), 435),
    Row("mla-b1-l65536-h16-q1", partial(mla, [65536], 16), 36),
    Row("mla-b1-l65536-h128-q1", partial(mla, [65536], 128), 50),
    Row("mla-b8-l1024-h16-q1", partial(mla, [1024] * 8, 16), 10, time_host=True),
    Row("mla-b32-ramp-h16-q1", partial(mla, range(512, 16385, 512), 16), 110),
    Row("mla-b128-l4096-h16-q1-page1", partial(mla, _LARGE, 16, page_size=1)),
    Row("mla-b128-l4096-h128-q1-page1", partial(mla, _LARGE, 128, page_size=1)),
    Row("mla-b128-l4096-h16-q1-fp8", partial(mla, _LARGE, 16, fp8=True)),
    Row("mla-b128-l4096-h128-q1-fp8", partial(mla, _LARGE, 128, fp8=True)),
]
