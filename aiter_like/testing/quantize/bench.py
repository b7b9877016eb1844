"""Rows for the ops that quantise in groups. The large ones read 256 MiB."""

from functools import partial
from typing import Any

import aiter_like
from aiter_like.bench.harness import Row, Workload
from aiter_like.bench.timing import by_position
from aiter_like.testing.cache.cases import Arguments
from aiter_like.testing.formats import FP4
from aiter_like.testing.paged.cases import FP8, run_and_check
from aiter_like.testing.quantize import cases, reference


def _workload(name: str, a: Arguments, bytes_read: int, bytes_written: int) -> Workload:
    op = getattr(aiter_like, name)
    check = partial(run_and_check, op, getattr(reference, name), a, exact=True)
    return Workload(by_position(op, a), check, bytes_read, bytes_written)


def groups(rows: int, width: int, **options: Any) -> Workload:
    a = cases.group_arguments("cuda", rows=(rows,), width=width, **options)
    written = a["out"].nbytes + a["scales"].nbytes
    return _workload("dynamic_per_group_scaled_quant", a, a["input"].nbytes, written)


def flashmla(layout: str, tokens: int) -> Workload:
    a = cases.flashmla_arguments("cuda", layout, tokens=tokens, page_size=64, whole_pages=True)
    read = sum(a[name].nbytes for name in ("kv_c", "k_pe") if a[name] is not None)
    return _workload("quantize_and_cache_mla", a, read, tokens * a["kv_cache"].shape[-1])


def gqa(layout: str, tokens: int) -> Workload:
    a = cases.kv_arguments("cuda", layout, tokens=tokens, kv_heads=8, whole_pages=True)
    written = tokens * 16 * (72 if layout == "nvfp4" else 132)
    return _workload("quantize_and_cache_kv", a, 2 * a["key"].nbytes, written)


def indexer(tokens: int, **options: Any) -> Workload:
    a = cases.indexer_arguments("cuda", tokens=tokens, page_size=64, whole_pages=True, **options)
    return _workload(
        "indexer_k_quant_and_cache", a, tokens * (256 + 8), tokens * a["kv_cache"].shape[-1]
    )


def indexer_gather(requests: int, length: int) -> Workload:
    a = cases.gather_arguments("cuda", (length,) * requests, page_size=64)
    moved = requests * length * 132
    return _workload("cp_gather_indexer_k_quant_cache", a, moved, moved)


def v4(tokens: int, heads: int | None, **options: Any) -> Workload:
    a = cases.v4_arguments("cuda", tokens=tokens, heads=heads, **options)
    name = "fused_qk_norm_rope_group_quant" if heads else "fused_kv_norm_rope_group_quant"
    q_row = 640 if "q_dtype" in options else 1024
    return Workload(
        run=by_position(getattr(aiter_like, name), a),
        check=partial(cases.run_and_check_v4, a),
        bytes_read=tokens * ((heads or 0) + 1) * 1024,
        bytes_written=tokens * ((heads or 0) * q_row + 640),
    )


ROWS = [
    Row("groups-1x8192", partial(groups, 1, 8192), time_host=True),
    Row("groups-16384x8192", partial(groups, 16384, 8192)),
    Row("groups-shuffled-16384x8192", partial(groups, 16384, 8192, shuffle_scale=True)),
    Row("flashmla-v32-233017", partial(flashmla, "flashmla_v32", 233017)),
    Row("flashmla-v4-262144", partial(flashmla, "flashmla_v4", 262144)),
    Row("flashmla-v32-fp4-233017", partial(flashmla, "flashmla_v32_fp4", 233017)),
    Row("flashmla-v41-262144", partial(flashmla, "flashmla_v41", 262144)),
    Row("flashmla-v41-fp4-262144", partial(flashmla, "flashmla_v41_fp4", 262144)),
    Row("mxfp4-262144", partial(flashmla, "mxfp4", 262144)),
    Row("nvfp4-65536", partial(gqa, "nvfp4", 65536)),
    Row("per-token-head-65536", partial(gqa, "fp8_per_token_head", 65536)),
    Row("indexer-mxfp4-1048576", partial(indexer, 1048576, cache_dtype=FP4, group_size=32)),
    Row("indexer-1048576", partial(indexer, 1048576)),
    Row("indexer-preshuffled-1048576", partial(indexer, 1048576, preshuffle=True)),
    Row("indexer-gather-64x31775", partial(indexer_gather, 64, 31775)),
    Row("v4-1x128", partial(v4, 1, 128), time_host=True),
    Row("v4-2032x128", partial(v4, 2032, 128)),
    Row("v4-fp8-2032x128", partial(v4, 2032, 128, q_dtype=FP8)),
    Row("v4-keys-262144", partial(v4, 262144, None)),
]
