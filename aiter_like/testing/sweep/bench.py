"""Decode shapes between the other rows, to find cliffs. Each line varies one thing.

A name gives the batch, the keys, the heads or heads/KV heads, and the queries of a request."""

from functools import partial
from itertools import product
from typing import Any

import torch

from aiter_like.bench.harness import Row
from aiter_like.testing.attention.bench import attention
from aiter_like.testing.mla.bench import mla

# Sizes are (batch, keys).
_MIDDLE, _LARGE = (16, 2048), (128, 1024)
_HEADS = 8, 12, 20, 32, 96
_SIZES = [
    *product((1, 5, 16, 50, 100, 512), (128, 2048)),
    *product((1, 4), (1000, 10_000, 100_000)),
    (1, 1 << 20),
]


def _name(family: str, batch: int, keys: int, heads: object, queries: int, extra: str) -> str:
    return f"sweep-{family}-b{batch}-l{keys}-h{heads}-q{queries}{extra and '-' + extra}"


def _mla(size: tuple[int, int], heads: int, queries: int = 1, extra: str = "", **how: Any) -> Row:
    make = partial(mla, [size[1]] * size[0], heads, queries, **how)
    return Row(_name("mla", *size, heads, queries, extra), make)


def _gqa(
    size: tuple[int, int], heads: int = 32, queries: int = 1, extra: str = "", **how: Any
) -> Row:
    kv_heads = 8 if heads % 32 == 0 else heads // 4 if heads % 8 else 1
    make = partial(attention, [size[1]] * size[0], queries, heads=heads, kv_heads=kv_heads, **how)
    name = _name("gqa", *size, f"{heads}/{kv_heads}", queries, extra)
    return Row(name, make)


ROWS = [
    *(_mla(size, heads) for heads in (16, 128) for size in _SIZES),
    *(_mla(size, heads) for size in ((32, 512), _MIDDLE, _LARGE) for heads in _HEADS),
    *(_mla(_MIDDLE, heads, queries) for heads in (8, 16, 128) for queries in (2, 3, 8)),
    *(
        _mla(_MIDDLE, heads, 1, f"page{size}", page_size=size)
        for heads in (16, 128)
        for size in (1, 16, 256)
    ),
    *(_mla(_MIDDLE, heads, 1, "fp16", dtype=torch.float16) for heads in (16, 128)),
    *(_mla(_MIDDLE, heads, 1, "fp8", cache="fused") for heads in (16, 128)),
    *(_gqa(size) for size in _SIZES),
    *(_gqa(size, heads) for size in (_MIDDLE, _LARGE) for heads in _HEADS if heads != 32),
    *(_gqa(size, 32, queries) for size in (_MIDDLE, _LARGE) for queries in (2, 3, 5, 8)),
    *(_gqa(_MIDDLE, 32, 1, f"page{size}", page_size=size) for size in (1, 64, 256)),
    _gqa(_MIDDLE, 32, 1, "fp16", dtype=torch.float16),
    _gqa(_MIDDLE, 32, 1, "fp8", fp8="cache"),
]
