"""Rows for the cache writers that copy or cast. The large ones read 256 MiB."""

from functools import partial
from typing import Any

import torch

import aiter_like
from aiter_like.bench.harness import Peer, Row, Workload
from aiter_like.bench.peers import flashinfer
from aiter_like.bench.timing import by_position
from aiter_like.testing.cache.cases import Arguments
from aiter_like.testing.paged import reference
from aiter_like.testing.paged.cases import (
    FP8,
    append_arguments,
    run_and_check,
    slot_arguments,
    tensors_of,
)


def _workload(name: str, a: Arguments, peers: tuple[Peer, ...] = ()) -> Workload:
    op, (first, second, cache, *_) = getattr(aiter_like, name), tensors_of(a)
    return Workload(
        run=by_position(op, a),
        check=partial(run_and_check, op, getattr(reference, name), a, exact=True),
        bytes_read=first.nbytes + second.nbytes,
        bytes_written=(first.numel() + second.numel()) * cache.itemsize,
        peers=peers,
    )


def append(tokens: int, **options: Any) -> Workload:
    a = append_arguments("cuda", tokens=tokens, per_request=min(tokens, 1024), **options)
    name = "append_paged_kv_cache" if "append_key" in a else "append_paged_mla_kv_cache"
    return _workload(name, a, (flashinfer(name, **a),))


def by_slot(name: str, tokens: int, **options: Any) -> Workload:
    return _workload(name, slot_arguments("cuda", name, tokens=tokens, kv_heads=8, **options))


_concat = partial(by_slot, "concat_and_cache_mla", widths=(512, 64))
_flash = partial(by_slot, "reshape_and_cache_flash")
_transposed = partial(by_slot, "reshape_and_cache", 65536, whole_pages=True)

ROWS = [
    Row("paged-1", partial(append, 1, kv_heads=8), time_host=True),
    Row("paged-nhd-65536", partial(append, 65536, kv_heads=8)),
    Row("paged-hnd-65536", partial(append, 65536, kv_heads=8, kv_layout="HND")),
    Row("paged-mla-233017", partial(append, 233017, kv_heads=None, widths=(512, 64))),
    Row("concat-233017", partial(_concat, 233017)),
    Row("concat-fp8-233017", partial(_concat, 233017, cache_dtype=FP8)),
    Row("flash-1", partial(_flash, 1, cache_dtype=FP8), time_host=True),
    Row("flash-65536", partial(_flash, 65536)),
    Row("flash-fp8-65536", partial(_flash, 65536, cache_dtype=FP8)),
    Row("flash-e5m2-65536", partial(_flash, 65536, cache_dtype=torch.float8_e5m2)),
    Row("transposed-65536", _transposed),
    Row("transposed-fp8-65536", partial(_transposed, cache_dtype=FP8)),
    Row("transposed-asm-65536", partial(_transposed, asm_layout=True)),
    Row("transposed-asm-fp8-65536", partial(_transposed, asm_layout=True, cache_dtype=FP8)),
]
