"""Rows for sparse MLA: `sparse<query width>-b<batch>-h<heads>-q<queries>`. Each query sees 2,048
random keys of 2^20, in FlashMLA's fp8 layout for that width."""

from functools import partial

import torch

import aiter_like
from aiter_like.bench.harness import Row, Workload
from aiter_like.testing.sparse.cases import (
    FLASHMLA_LAYOUTS,
    pack,
    run_and_check_sparse,
    sparse_arguments,
)

_ENTRIES = 2048


def sparse(layout: str | None, tokens: int, heads: int, keys: int = 1 << 20) -> Workload:
    options = FLASHMLA_LAYOUTS.get(layout, {})
    a = sparse_arguments("cuda", tokens, _ENTRIES, keys=keys, heads=heads, page_size=64, **options)
    key_bytes = pack(a, layout).shape[-1] if layout else 1152
    lens = torch.full((tokens,), _ENTRIES, device="cuda")
    planned = {**a, "plan": aiter_like.plan_attention(lens, num_tokens=tokens, num_heads=heads)}
    rows, width = tokens * heads, a["q_nope"].shape[-1] + 64
    return Workload(
        run=partial(aiter_like.sparse_mla_attention, **planned),
        check=partial(run_and_check_sparse, planned),
        bytes_read=len(a["slots"].unique()) * key_bytes + a["slots"].nbytes + rows * width * 2,
        bytes_written=rows * 1024,
        flops=2 * rows * _ENTRIES * (width + 512),
        variants={"no plan": partial(aiter_like.sparse_mla_attention, **a)},
    )


ROWS = [
    Row("sparse576-b128-h128-q2", partial(sparse, "flashmla_v32", 256, 128), 340),
    Row("sparse576-b128-h64-q1", partial(sparse, "flashmla_v32", 128, 64), 100),
    Row("sparse576-b128-h16-q1", partial(sparse, "flashmla_v32", 128, 16)),
    Row("sparse576-b8-h64-q1", partial(sparse, "flashmla_v32", 8, 64), 18),
    Row("sparse512-b128-h128-q2", partial(sparse, "flashmla_v4", 256, 128), 315),
    Row("sparse512-b128-h64-q1", partial(sparse, "flashmla_v4", 128, 64), 100),
    Row("sparse512-b8-h64-q1", partial(sparse, "flashmla_v4", 8, 64), 18),
    Row("sparse-prefill", partial(sparse, None, 4096, 128, 32768), 3900),
]
