"""Rows for grouped-query attention. Unless a row says otherwise it is bf16 and causal, with heads
32/8 x 128 on pages of 16. In a name, `fp8` is e4m3 queries and cache, and `fp8cache` the cache."""

import math
from collections.abc import Callable, Sequence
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
    sample,
    take,
    uneven,
)
from aiter_like.device import best_device, native_e4m3
from aiter_like.testing.attention import torch_peers
from aiter_like.testing.attention.cases import (
    attention_arguments,
    attention_plan,
    expected_attention,
    op_name,
    run_and_check_attention,
    run_attention,
    score_error,
    with_group_scales,
)
from aiter_like.testing.attention.long_context import KINDS, long_gqa_arguments
from aiter_like.testing.attention.reference import width_of
from aiter_like.testing.formats import FP4
from aiter_like.testing.mla.cases import Arguments, assert_attention_matches

_BEYOND_FLASHINFER_ROWS = {
    "causal",
    "window_left",
    "logits_soft_cap",
    "sinks",
    "q_scale",
    "k_group_scale",
}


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


def _peers(a: Arguments, has_prefill: bool) -> tuple[Peer, ...]:
    peers = []
    if a["q"].dtype == a["k" if "k" in a else "k_cache"].dtype:
        peers += vllm_peers.peer("FA3", vllm_peers.fa3_attention, a)
    if not a.keys() & _BEYOND_FLASHINFER_ROWS and a["q"].shape[2] % 64 == 0:  # it refuses others
        if "k" in a and a["k"].itemsize == 2:
            peers.append(Peer("flashinfer", "flashinfer", partial(_flashinfer_prefill, a)))
        elif not has_prefill:
            peers.append(Peer("flashinfer", "flashinfer", partial(_flashinfer_decode, a)))
    return tuple(peers)


def _sampled(a: Arguments, q_lens: Sequence[int]) -> tuple[Tensor, Arguments]:
    """Some tokens, and the arguments that make each a request of its own."""
    tokens, requests, later = sample(q_lens, a["q"].device)
    a = {**a, "q": take(a["q"], tokens), "qo_indptr": None}
    if "k" in a:  # which is a cache with pages of one key
        k, v, starts = a.pop("k"), a.pop("v"), a["kv_indptr"]
        a |= {"k_cache": k[:, None], "v_cache": v[:, None], "kv_lens": starts.diff()}
        a |= {"page_table": torch.arange(len(k), device=k.device), "kv_indptr": starts[requests]}
    else:
        a["page_table"] = a["page_table"][requests]
    return tokens, a | {"kv_lens": a["kv_lens"][requests] - later * a.get("causal", True)}


def _planned(a: Arguments, **changes: Any) -> Work:
    a = a | changes
    return by_position(getattr(aiter_like, op_name(a)), a | {"plan": attention_plan(a)})


def _workload(a: Arguments, kv_lens: Sequence[int], q_lens: Sequence[int]) -> Workload:
    q, k, v = (a[name] for name in (("q", "k", "v") if "k" in a else ("q", "k_cache", "v_cache")))
    heads, kv_heads, width = q.shape[1], k.shape[-2], width_of(k) + width_of(v)
    stored = k, v, *(a[name] for name in ("k_group_scale", "v_group_scale") if name in a)
    window = a["window_left"] + 1 if "window_left" in a else max(kv_lens)
    pairs = keys_read = 0
    for keys, queries in zip(kv_lens, q_lens, strict=True):
        seen = keys - torch.arange(queries) * a.get("causal", True)
        pairs += int(seen.clamp(max=window).sum())
        keys_read += min(keys, window + queries - 1)
    tokens, few = _sampled(a, q_lens)
    expected = cache(partial(expected_attention, few))

    def check() -> None:
        result = run_attention(a | {"plan": attention_plan(a)})
        aiter_like.synchronize()
        assert result[0].isfinite().all(), "the output is not finite"
        assert_attention_matches([x[tokens] for x in result], expected(), score_error(a))

    shape = f"{heads}/{kv_heads} x {width_of(k)}"
    return Workload(
        run=_planned(a),
        check=check,
        bytes_read=keys_read * kv_heads * sum(x.shape[-1] * x.itemsize for x in stored) + q.nbytes,
        bytes_written=len(q) * heads * width_of(v) * 2,
        flops=2 * pairs * heads * width,
        peers=_peers(a, has_prefill=max(q_lens) > 64),
        work=in_words(
            kv_lens,
            q_lens,
            shape != "32/8 x 128" and f"heads {shape}",
            "no pages" if "k" in a else k.shape[1] != 16 and f"pages of {k.shape[1]}",
            not a.get("causal", True) and "not causal",
        ),
        in_fp8=q.itemsize == 1,
        error_of=lambda out: row_error(out[tokens], expected()[0]),
        peer_error_limit=PEER_ERROR_LIMITS[q.itemsize],
    )


def attention(
    kv_lens: Sequence[int],
    queries: int | Sequence[int] | None = 1,
    *,
    heads: int = 32,
    kv_heads: int = 8,
    fp8: Literal["cache", "all"] | None = None,
    is_nvfp4: bool = False,
    has_sinks: bool = False,
    variants: Sequence[Literal["no plan", "invariant"]] = (),
    **options: Any,
) -> Workload:
    """`queries` is for every request or for each. With None, each request is a whole prompt."""
    device = best_device()
    q_lens = [queries] * len(kv_lens) if isinstance(queries, int) else queries or kv_lens
    if fp8:
        options["cache_dtype"] = native_e4m3(device)
    if fp8 == "all":
        scales = torch.tensor([[0.8], [1.2], [0.7]], device=device)
        options |= {f"{x}_scale": scale.clone() for x, scale in zip("qkv", scales, strict=True)}
    if has_sinks:
        options["sinks"] = torch.randn(heads, device=device).bfloat16().float()
    a = attention_arguments(
        device, kv_lens, None if queries == 1 else q_lens, heads=heads, kv_heads=kv_heads,
        has_fp8_queries=fp8 == "all", **options,
    )  # fmt: skip
    clear_nan(*(a[name] for name in a.keys() & {"k", "v", "k_cache", "v_cache"}))
    if is_nvfp4:
        a = with_group_scales(a, FP4)
    others: dict[str, Work] = {}
    if "no plan" in variants:
        others["no plan"] = partial(getattr(aiter_like, op_name(a)), **a)
    if "invariant" in variants:
        others["invariant"] = _planned(a, batch_invariant=True)
    return replace(_workload(a, kv_lens, q_lens), variants=others)


def masked(batch: int, queries: int, keys: int, kv_heads: int) -> Workload:
    """The mask hides half of the entries at random, so no tile is skipped."""
    device, lengths = best_device(), ([keys] * batch, [queries] * batch)
    a = attention_arguments(
        device, *lengths, heads=32, kv_heads=kv_heads, page_size=None, causal=False
    )
    mask = torch.rand(batch * queries * keys, device=device) < 0.5
    packed = (mask.view(-1, 8) << torch.arange(8, device=device)).sum(1).to(torch.uint8)
    return replace(
        _workload(a, *lengths),
        run=_planned(a, mask=mask),
        check=partial(run_and_check_attention, a | {"mask": mask}),
        peers=(),
        variants={"packed": _planned(a, mask=packed), "no mask": _planned(a)},
        error_of=None,
    )


def beside_torch(
    batch: int,
    queries: int,
    keys: int,
    options_for: Callable[[Arguments], Arguments] = lambda _: {},
    peers: Sequence[Literal["SDPA", "FlexAttention"]] = ("FlexAttention",),
    *,
    heads: int = 32,
    kv_heads: int = 8,
    causal: bool = False,
    **how: Any,
) -> Workload:
    """For what FA3 refuses. The work is counted as if the options hid nothing."""
    lengths = [keys] * batch, [queries] * batch
    plain = attention_arguments(
        best_device(), *lengths, heads=heads, kv_heads=kv_heads, page_size=None, causal=causal,
        **how,
    )  # fmt: skip
    options = options_for(plain)
    a = plain | options
    expected = cache(partial(expected_attention, a))
    prepare = {"SDPA": torch_peers.sdpa, "FlexAttention": torch_peers.flex}
    return replace(
        _workload(plain, *lengths),
        run=_planned(a),
        check=lambda: assert_attention_matches(run_attention(a), expected()),
        peers=tuple(Peer(name, "torch", partial(prepare[name], a)) for name in peers),
        variants={"no mask": _planned(plain)} if options else {},
        error_of=lambda out: row_error(out, expected()[0]),
    )


def _sizes(a: Arguments) -> tuple[int, int, int]:
    """The batch, the heads, and the length of each prompt."""
    batch = len(a["qo_indptr"]) - 1
    return batch, a["q"].shape[1], len(a["q"]) // batch


def random_mask(a: Arguments) -> Arguments:
    batch, _, length = _sizes(a)
    return {"mask": torch.rand(batch, 1, length, length, device=a["q"].device) < 0.5}


def document_mask(a: Arguments) -> Arguments:
    """Each prompt is about four documents, whose tokens see only their own."""
    batch, _, length = _sizes(a)
    document = (torch.rand(batch, 1, length, 1, device=a["q"].device) < 3 / length).cumsum(2)
    return {"mask": document == document.mT}


def random_bias(a: Arguments, *, for_heads: bool, dtype: torch.dtype = torch.bfloat16) -> Arguments:
    """For each head, as T5 has it, or else for each request."""
    batch, heads, length = _sizes(a)
    shape = (1, heads) if for_heads else (batch, 1)
    return {"bias": torch.randn(*shape, length, length, dtype=dtype, device=a["q"].device)}


def alibi(a: Arguments) -> Arguments:
    _, heads, _ = _sizes(a)
    return {"alibi_slopes": 2 ** (-8 / heads * torch.arange(1, heads + 1, device=a["q"].device))}


def sparse_blocks(a: Arguments) -> Arguments:
    """Each 128 queries of a KV head see their own block of keys, and up to 15 before it."""
    count = _sizes(a)[2] // 128
    order = torch.rand(1, a["k"].shape[1], count, count, device=a["q"].device).tril()
    weights, blocks = (order + torch.eye(count).to(order)).topk(min(count, 16))
    return {"block_indices": blocks.where(weights > 0, -1).int()}


def accuracy(kind: str, queries: int, keys: int = 131072) -> Workload:
    """A peer may do badly here, so its error has no limit."""
    a = long_gqa_arguments(best_device(), kind, keys, queries)
    return replace(_workload(a, [keys], [queries]), peer_error_limit=math.inf)


def _row(
    name: str,
    kv_lens: Sequence[int],
    queries: int | Sequence[int] | None = 1,
    *,
    target: float | None = None,
    alias: str | None = None,
    time_host: bool = False,
    **how: Any,
) -> Row:
    return Row(name, partial(attention, kv_lens, queries, **how), target, time_host, alias)


def _mixed(name: str, decoding: list[int], queries: int, keys: int, **how: Any) -> Row:
    return _row(name, [*decoding, keys], [1] * len(decoding) + [queries], **how)


_DECODES, _PROMPTS, _UNEVEN = [4096] * 64, [4096] * 4, uneven(256, 128, 16384)
_MIXED = {
    "128+2048": (uneven(128, 512, 8192), 2048, 8192),
    "256+256": (uneven(256, 512, 8192), 256, 256),
    "16long+512": ([32768] * 16, 512, 2048),
}
_NO_PLAN, _INVARIANT, _BOTH = ["no plan"], ["invariant"], ["no plan", "invariant"]
_D64: Arguments = {"heads": 64, "head_dim": 64, "has_sinks": True}
_D192: Arguments = {"heads": 16, "kv_heads": 16, "head_dim": 192, "page_size": None}
_D256: Arguments = {"heads": 16, "head_dim": 256}
_D512: Arguments = {"heads": 16, "kv_heads": 2, "head_dim": 512, "causal": True}
_ENCODER: Arguments = {"heads": 16, "kv_heads": 16, "page_size": None, "causal": False}
_TORCH: Any = "SDPA", "FlexAttention"
_prompts = partial(partial, beside_torch, 4, 2048, 2048)

# fmt: off
ROWS = [
    _row("decode-fp8", _DECODES, fp8="all"),
    _row("decode-fp8-uneven", _UNEVEN, fp8="all"),
    _row("draft4-fp8-64/8", _DECODES, 4, heads=64, fp8="all"),
    _row("prefill-fp8", _PROMPTS, None, fp8="all"),
    _row("prefill-fp8-chunk", [32768], 2048, fp8="all"),
    _row("prefill-fp8-ragged", [16384], None, page_size=None, fp8="all"),
    *(_mixed(f"mixed-fp8-{name}", *batch, fp8="all") for name, batch in _MIXED.items()),

    _row("decode-b1-l65536", [65536], variants=_NO_PLAN, target=93, alias="decode-b1-l65536-32/8"),
    _row("decode-b8-l1024", [1024] * 8, variants=_NO_PLAN, target=17, time_host=True,
         alias="decode-b8-l1024-32/8"),
    _row("decode-b64-l4096", _DECODES, variants=_BOTH, target=350, alias="decode-b64-l4096-32/8"),
    _row("decode-b128-8/1", [4096] * 128, heads=8, kv_heads=1, variants=_BOTH, target=93,
         alias="decode-b128-l4096-8/1"),
    _row("decode-uneven", _UNEVEN),
    _row("decode-d64-sinks", [4096] * 128, **_D64),
    _row("decode-d64-window128", [4096] * 128, window_left=127, **_D64),
    _row("decode-d256", _DECODES, kv_heads=2, **_D256),
    _row("decode-d96", [2048] * 64, kv_heads=32, head_dim=96),
    _row("draft4-32/8", _DECODES, 4),
    _row("draft4-64/8", _DECODES, 4, heads=64),
    _row("draft-uneven", uneven(64, 512, 16384), [1, 2, 3, 4] * 16),
    _row("prefill-ragged", _PROMPTS, None, page_size=None, variants=_NO_PLAN, target=845,
         alias="prefill128-b4-l4096"),
    _row("prefill-paged", _PROMPTS, None, alias="prefill128-b4-l4096-page16"),
    _row("prefill-paged-l16384", [16384], None),
    _row("prefill-page1", _PROMPTS, None, page_size=1, alias="prefill128-b4-l4096-page1"),
    _row("prefill-chunk", [32768], 2048),
    _row("prefill-short", uneven(64, 32, 512), None),
    _row("prefill-suffix", [8192] * 16, 64),
    _row("prefill-d64-sinks", _PROMPTS, None, **_D64),
    _row("prefill-d64-window128", _PROMPTS, None, window_left=127, **_D64),
    _row("prefill-d256", _PROMPTS, None, kv_heads=2, **_D256),
    _row("prefill-d256-window1024", _PROMPTS, None, window_left=1023, **_D256),
    _row("prefill-cap", _PROMPTS, None, kv_heads=16, logits_soft_cap=50.0),
    _row("prefill-192/128", _PROMPTS, None, target=515, alias="prefill192-b4-l4096", **_D192),
    _row("encoder-d64", uneven(128, 64, 512), None, head_dim=64, **_ENCODER),
    _row("encoder-d72", _PROMPTS, None, head_dim=72, **_ENCODER),
    _row("encoder-d80", _PROMPTS, None, head_dim=80, **_ENCODER),
    *(_mixed(f"mixed-{name}", *batch) for name, batch in _MIXED.items()),

    _row("decode-fp8cache", _DECODES, fp8="cache", alias="decode-b64-l4096-32/8-fp8"),
    _row("prefill-fp8cache", _PROMPTS, None, fp8="cache"),
    _row("prefill-fp8cache-chunk", [32768], 2048, fp8="cache"),
    _row("prefill-fp8cache-short", uneven(64, 32, 512), None, fp8="cache"),
    _mixed("mixed-fp8cache-128+2048", *_MIXED["128+2048"], fp8="cache"),
    _row("nvfp4-decode", _DECODES, is_nvfp4=True),
    _row("nvfp4-prefill", _PROMPTS, None, is_nvfp4=True),

    _row("prefill128-b16-l1024", [1024] * 16, None, page_size=None, target=270),
    _row("prefill128-b1-l16384", [16384], None, page_size=None, target=3400),
    _row("prefill192-b1-l16384", [16384], None, target=1960, **_D192),
    _row("decode-b512-l128", [128] * 512, variants=_INVARIANT),
    _mixed("mixed-63+512", [4096] * 63, 512, 4096, variants=_INVARIANT),
    Row("mask-decode", partial(masked, 64, 1, 4096, 8)),
    Row("mask-draft16", partial(masked, 32, 16, 4096, 8)),
    Row("mask-prefill", partial(masked, 4, 2048, 2048, 8)),
    Row("mask-prefill-32/32", partial(masked, 4, 2048, 2048, 32)),
    Row("mask-dense", _prompts(random_mask, _TORCH)),
    Row("mask-documents", partial(beside_torch, 4, 4096, 4096, document_mask, causal=True)),
    Row("mask-bias", _prompts(partial(random_bias, for_heads=False), _TORCH)),
    Row("mask-bias-heads", _prompts(partial(random_bias, for_heads=True), _TORCH)),
    Row("mask-bias-odd",
        partial(beside_torch, 4, 2047, 2047, partial(random_bias, for_heads=False), ("SDPA",))),
    Row("mask-bias-fp32", _prompts(partial(random_bias, for_heads=False, dtype=torch.float32))),
    Row("mask-alibi", partial(beside_torch, 4, 4096, 4096, alibi, causal=True)),
    Row("mask-blocks", partial(beside_torch, 1, 8192, 8192, sparse_blocks, causal=True)),
    Row("wide-decode-d512", partial(beside_torch, 64, 1, 4096, peers=_TORCH, **_D512)),
    Row("wide-prefill-d512", partial(beside_torch, 2, 4096, 4096, peers=_TORCH, **_D512)),

    *(Row(f"accuracy-decode-{kind}", partial(accuracy, kind, 1)) for kind in KINDS),
    *(Row(f"accuracy-prefill-{kind}", partial(accuracy, kind, 1024)) for kind in KINDS),
]
# fmt: on
