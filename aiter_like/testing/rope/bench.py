"""Rows for RoPE, alone and fused with a cache write."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import aiter_like
from aiter_like.bench.harness import Row, Workload
from aiter_like.bench.peers import flashinfer
from aiter_like.bench.timing import by_position
from aiter_like.ops.kv_cache.norm_rope import (
    fused_mla_norm_rope_and_cache,
    fused_qk_norm_rope_and_cache,
)
from aiter_like.testing import assert_rounded_alike
from aiter_like.testing.paged.cases import (
    FP8,
    rope_append_arguments,
    rope_concat_arguments,
    run_and_check,
)
from aiter_like.testing.reference import cast
from aiter_like.testing.rope import norm_rope, reference


def append(tokens: int, heads: int, **options: Any) -> Workload:
    """A decode step: one token for each request."""
    a = rope_append_arguments("cuda", tokens=tokens, heads=heads, per_request=1, **options)
    op = aiter_like.rope_quantize_fp8_append_paged_kv_cache
    inputs = [a[name] for name in ("q_rope", "k_rope", "q_nope", "k_nope", "v")]
    read = sum(x.nbytes for x in inputs if x is not None)
    return Workload(
        run=by_position(op, a),
        check=partial(run_and_check, op, getattr(reference, op.__name__), a),
        bytes_read=read,
        bytes_written=read // 2,
        peers=(flashinfer(f"rope.{op.__name__}", **a),),
    )


def quantize(tokens: int, heads: int) -> Workload:
    a = rope_append_arguments("cuda", tokens=tokens, heads=heads, per_request=tokens)
    parts = [a[name] for name in ("q_rope", "k_rope", "q_nope", "k_nope")]
    arguments = (*parts, a["cos_sin_cache"], a["pos_ids"])
    run = partial(aiter_like.rope_quantize_fp8, *arguments)

    def check() -> None:
        angles = a["cos_sin_cache"][a["pos_ids"]]
        rotated = [reference.rotate_first(x, angles, True) for x in parts[:2]]
        for ours, theirs in zip(run(), rotated + parts[2:], strict=True):
            assert_rounded_alike(ours, cast(theirs, FP8))

    read = sum(x.nbytes for x in parts)
    peers = (flashinfer("rope.rope_quantize_fp8", *run.args),)
    return Workload(run, check, read, read // 2, peers=peers)


def concat(tokens: int, heads: int) -> Workload:
    a = rope_concat_arguments("cuda", tokens=tokens, heads=heads)
    op = aiter_like.fused_qk_rope_concat_and_cache_mla
    return Workload(
        run=by_position(op, a),
        check=partial(run_and_check, op, getattr(reference, op.__name__), a),
        bytes_read=tokens * (heads + 1) * 1152,
        bytes_written=tokens * (heads * 1152 + 576),
    )


def rotate(name: str, tokens: int, heads: int = 32, kv_heads: int = 8) -> Workload:
    q, k = (torch.randn(tokens, n, 128, device="cuda").bfloat16() for n in (heads, kv_heads))
    indptr = torch.linspace(0, tokens, 65, device="cuda").int()
    offsets = torch.randint(2048, (64,), dtype=torch.int32, device="cuda")
    positions = reference.ragged_positions(indptr, offsets, tokens).int()
    llama31: dict[str, Any] = {"rope_scale": 8, "rope_theta": 5e5, "old_context_len": 8192}
    every_position = torch.arange(4096, device="cuda")
    table = reference.computed_table(every_position, 128, **(llama31 if "llama" in name else {}))
    arguments: tuple[object, ...] = (
        (q, k, positions) if "pos_ids" in name else (q, k, indptr, offsets)
    )
    if "cache" in name:
        arguments = (positions, q.flatten(1), k.flatten(1), 128, table)
    run = partial(getattr(aiter_like, name), *arguments)

    def check() -> None:
        expected = [reference.rotate_first(x, table[positions], True).bfloat16() for x in (q, k)]
        results: tuple[Tensor, Tensor] = run() or (q, k)
        for ours, theirs in zip(results, expected, strict=True):
            assert_rounded_alike(ours.view_as(theirs), theirs, atol=2e-6)

    size = q.nbytes + k.nbytes
    return Workload(run, check, size, size, peers=(flashinfer(name, *arguments),))


def gqa_step(tokens: int, **options: Any) -> Workload:
    """With Qwen3-8B's heads."""
    a = norm_rope.gqa_arguments("cuda", tokens=tokens, heads=32, kv_heads=8, **options)
    cached = (a["k"].numel() + a["v"].numel()) * a["key_cache"].itemsize
    return Workload(
        run=by_position(fused_qk_norm_rope_and_cache, a | {"k_out": None}),
        check=partial(norm_rope.run_and_check_gqa, a),
        bytes_read=sum(a[name].nbytes for name in "qkv"),
        bytes_written=a["q"].nbytes + cached,
    )


def mla_step(tokens: int) -> Workload:
    a = norm_rope.mla_arguments("cuda", tokens=tokens, heads=16)
    read = sum(a[name].nbytes for name in ("q_pe", "kv_c", "k_pe"))
    run = by_position(fused_mla_norm_rope_and_cache, a)
    return Workload(run, partial(norm_rope.run_and_check_mla, a), read, read + tokens * 1152)


ROWS = [
    Row("append-1x128", partial(append, 1, 128), 3.2, time_host=True),
    Row("append-128x16", partial(append, 128, 16), 4.6),
    Row("append-128x128", partial(append, 128, 128), 14.5),
    Row("append-4096x16", partial(append, 4096, 16), 48),
    Row("append-4096x128", partial(append, 4096, 128), 320),
    Row("append-gqa-21845x32", partial(append, 21845, 32, kv_heads=8, rope_dim=128, nope_dim=0)),
    Row("rope-fp8-13706x16", partial(quantize, 13706, 16)),
    Row("rope-concat-13706x16", partial(concat, 13706, 16)),
    Row("qk-norm-1x32", partial(gqa_step, 1), time_host=True),
    Row("qk-norm-128x32", partial(gqa_step, 128)),
    Row("qk-norm-21845x32", partial(gqa_step, 21845)),
    Row("qk-norm-fp8-21845x32", partial(gqa_step, 21845, cache_dtype=FP8)),
    Row("mla-norm-128x16", partial(mla_step, 128)),
    Row("mla-norm-83886x16", partial(mla_step, 83886)),
    Row("rope-1", partial(rotate, "apply_rope_pos_ids_inplace", 1), time_host=True),
    Row("rope-26214", partial(rotate, "apply_rope", 26214)),
    Row("rope-llama31-26214", partial(rotate, "apply_llama31_rope_pos_ids_inplace", 26214)),
    Row("rope-table-26214", partial(rotate, "apply_rope_with_cos_sin_cache_inplace", 26214)),
]
