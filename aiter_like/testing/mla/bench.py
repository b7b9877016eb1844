"""Rows for paged MLA, 512 + 64 wide, on pages of 64. In a name, `fp8` is e4m3 queries and cache
with one scale each, and `fused` and `mxfp4` are the fp8 and fp4 caches of the fused cache op."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor

import aiter_like
from aiter_like.bench import vllm_peers
from aiter_like.bench.harness import Peer, Row, Workload
from aiter_like.bench.timing import Work, by_position
from aiter_like.bench.workloads import (
    PEER_ERROR_LIMITS,
    clear_nan,
    in_words,
    row_error,
    side_by_side,
    uneven,
)
from aiter_like.device import best_device, native_e4m3
from aiter_like.testing.attention.long_context import KINDS, long_mla_arguments
from aiter_like.testing.mla.cases import (
    MXFP4,
    Arguments,
    expected_mla,
    mla_arguments,
    plan_for,
    run_and_check_mla,
)
from aiter_like.testing.reference import raw

# In "fp8" a row has one scale. The others are the fused cache op's, with group scales.
Format = Literal["fp8", "fused", "mxfp4"] | None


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


def _stored(form: Format, latent: Tensor, rope: Tensor, scale: Any) -> tuple[Tensor, Tensor, Any]:
    """The same three, laid out in memory as an engine has them."""
    if form in (None, "fp8"):
        clear_nan(whole := side_by_side(latent, rope))
        return whole[..., :512], whole[..., 512:], scale
    entry, group_size = (576, 64) if form == "fused" else (272, 32)
    whole = raw(latent).new_empty((*latent.shape[:2], entry)).view(latent.dtype)
    codes, _, scales = aiter_like.split_mla_cache(
        whole, rope_dim=64, group_size=group_size, is_nope_first=True
    )
    assert scales is not None
    raw(codes).copy_(raw(latent))
    raw(scales).copy_(raw(scale))
    return codes, rope.contiguous(), scales


def _peers(a: Arguments, queries: int) -> tuple[Peer, ...]:
    peers = []
    if a["ckv_cache"].itemsize == 2:
        peers.append(Peer("flashinfer", "flashinfer", partial(flashinfer_mla, a, queries)))
        peers += vllm_peers.peer("FA3", vllm_peers.fa3_mla, a)
    if a["ckv_cache"].dtype == a["kpe_cache"].dtype and a["ckv_cache"].shape[1] == 64:
        peers += vllm_peers.peer("FlashMLA", vllm_peers.flashmla_dense, a)
    return tuple(peers)


def _row_bytes(latent: Tensor, rope: Tensor, scale: Tensor | None) -> int:
    groups = scale.shape[2] if scale is not None and scale.dim() == 3 else 0
    return latent.shape[-1] * latent.itemsize + 64 * rope.itemsize + groups


def _workload(a: Arguments, kv_lens: Sequence[int], queries: int) -> Workload:
    planned, q, page_size = a | {"plan": plan_for(a)}, a["q_nope"], a["ckv_cache"].shape[1]
    heads, rows, keys = q.shape[1], len(q) * q.shape[1], sum(kv_lens)
    expected = cache(partial(expected_mla, a))
    return Workload(
        run=by_position(aiter_like.mla_attention, planned),
        check=partial(run_and_check_mla, planned),
        bytes_read=keys * _row_bytes(a["ckv_cache"], a["kpe_cache"], a["ckv_scale"])
        + rows * _row_bytes(q, a["q_pe"], a["q_scale"]),
        bytes_written=rows * 1024,
        flops=2 * keys * queries * heads * (576 + 512),
        peers=_peers(a, queries),
        work=in_words(
            kv_lens,
            [queries] * len(kv_lens),
            f"{heads} heads",
            page_size != 64 and f"pages of {page_size}",
        ),
        in_fp8=q.itemsize == 1,
        error_of=lambda out: row_error(out, expected()[0]),
        peer_error_limit=PEER_ERROR_LIMITS[q.itemsize],
    )


def mla(
    kv_lens: Sequence[int],
    heads: int,
    queries: int = 1,
    *,
    page_size: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    cache: Format = None,
    q: Format = None,
    variants: Sequence[Literal["no plan", "invariant"]] = (),
) -> Workload:
    fp8 = native_e4m3(best_device())
    scalings = {None: None, "fp8": (fp8, "static", 0), "fused": (fp8, "e8m0", 64), "mxfp4": MXFP4}
    a = mla_arguments(
        best_device(), kv_lens, [queries] * len(kv_lens) if queries > 1 else None, heads=heads,
        page_size=page_size, dtype=dtype, cache_scaling=scalings[cache], q_scaling=scalings[q],
    )  # fmt: skip
    for form, *names in (
        (q, "q_nope", "q_pe", "q_scale"),
        (cache, "ckv_cache", "kpe_cache", "ckv_scale"),
    ):
        a |= zip(names, _stored(form, *(a[name] for name in names)), strict=True)
    others: dict[str, Work] = {}
    if "no plan" in variants:
        others["no plan"] = partial(aiter_like.mla_attention, **a)
    if "invariant" in variants:
        fixed: Arguments = a | {"batch_invariant": True}
        others["invariant"] = partial(aiter_like.mla_attention, **fixed, plan=plan_for(fixed))
    return replace(_workload(a, kv_lens, queries), variants=others)


def accuracy(kind: str, heads: int, queries: int, keys: int = 131072) -> Workload:
    """A peer may do badly here, so its error has no limit."""
    a = long_mla_arguments(best_device(), kind, keys, queries, heads=heads)
    return replace(_workload(a, [keys], queries), peer_error_limit=math.inf)


def _row(
    name: str,
    *shape: Any,
    target: float | None = None,
    alias: str | None = None,
    time_host: bool = False,
    **how: Any,
) -> Row:
    return Row(name, partial(mla, *shape, **how), target, time_host, alias)


_LARGE, _UNEVEN, _BOTH = [4096] * 128, uneven(64, 512, 32768), ["no plan", "invariant"]

# Keys, heads and queries; then the 16-bit row's target, alias and variants.
_SERVED: dict[str, tuple[Any, ...]] = {
    "b128-h16": ((_LARGE, 16), 197, "mla-b128-l4096-h16-q1", _BOTH),
    "b128-h64": ((_LARGE, 64), 203, "mla-b128-l4096-h64-q1", ()),
    "b128-h128": ((_LARGE, 128), 250, "mla-b128-l4096-h128-q1", _BOTH),
    "b128-h128-q2": ((_LARGE, 128, 2), 435, "mla-b128-l4096-h128-q2", ()),
    "b1-h16": (([65536], 16), 36, "mla-b1-l65536-h16-q1", _BOTH),
    "b8-h16": (([1024] * 8, 16), 10, "mla-b8-l1024-h16-q1", ["no plan"]),
    "uneven-h16-q4": ((_UNEVEN, 16, 4), None, None, ()),
    "uneven-h128": ((_UNEVEN, 128), None, None, ()),
}
_FUSED_ALIASES = {heads: f"mla-b128-l4096-h{heads}-q1-fp8" for heads in (16, 128)}

# fmt: off
ROWS = [
    *(_row(f"mla-fp8-{name}", *row[0], cache="fp8", q="fp8") for name, row in _SERVED.items()),
    *(
        _row(f"mla-{name}", *shape, target=target, alias=alias, variants=variants,
             time_host=name == "b8-h16")
        for name, (shape, target, alias, variants) in _SERVED.items()
    ),
    *(
        _row(f"mla-fused-b128-h{heads}{suffix}", _LARGE, heads, cache="fused", q=q,
             alias=None if q else _FUSED_ALIASES.get(heads))
        for heads in (16, 64, 128)
        for suffix, q in (("", None), ("-fp8q", "fp8"), ("-fp8q-groups", "fused"))
    ),
    *(_row(f"mla-mxfp4-b128-h{heads}", _LARGE, heads, cache="mxfp4") for heads in (16, 64, 128)),
    _row("mla-mxfp4-b128-h16-fp4q", _LARGE, 16, cache="mxfp4", q="mxfp4"),
    _row("mla-b1-l65536-h128-q1", [65536], 128, target=50, variants=["invariant"]),
    *(_row(f"mla-b32-h{heads}", [4096] * 32, heads, variants=["invariant"]) for heads in (16, 128)),
    _row("mla-b32-ramp-h16-q1", range(512, 16385, 512), 16, target=110),
    _row("mla-b128-l4096-h16-q1-page1", _LARGE, 16, page_size=1),
    _row("mla-b128-l4096-h128-q1-page1", _LARGE, 128, page_size=1),
    *(Row(f"accuracy-mla-h16-{kind}", partial(accuracy, kind, 16, 1)) for kind in KINDS),
    *(Row(f"accuracy-mla-h128-{kind}", partial(accuracy, kind, 128, 16)) for kind in KINDS),
]
# fmt: on
