"""Rows for sparse MLA, where each query sees 2,048 random keys. Decode draws them from 2^20 keys in
FlashMLA's fp8 layout for queries of 576, or in `sparse512` rows of 512, unless the name has
another. Prefill has bf16 keys."""

from functools import cache, partial

import torch

import aiter_like
from aiter_like.bench import vllm_peers
from aiter_like.bench.harness import Row, Workload
from aiter_like.bench.workloads import PEER_ERROR_LIMITS, in_words, row_error, sample
from aiter_like.device import best_device
from aiter_like.testing.mla.cases import assert_attention_matches
from aiter_like.testing.sparse.cases import (
    PACKED_LAYOUTS,
    expected_sparse,
    pack,
    sparse_arguments,
)

_ENTRIES = 2048


def sparse(
    layout: str | None, batch: int, heads: int, queries: int, keys: int = 1 << 20
) -> Workload:
    device, options, tokens = best_device(), PACKED_LAYOUTS.get(layout, {}), batch * queries
    a = sparse_arguments(device, tokens, _ENTRIES, keys=keys, heads=heads, page_size=64, **options)
    if layout:
        packed = pack(a, layout)
        key_bytes = packed.shape[-1] + 128 * (layout == "mxfp4")
        peers = vllm_peers.peer("FlashMLA", vllm_peers.flashmla_sparse_decode, a, packed, batch)
        peers = peers if heads in (64, 128) and layout in ("flashmla_v32", "flashmla_v4") else []
    else:
        key_bytes, peers = 1152, vllm_peers.peer("FlashMLA", vllm_peers.flashmla_sparse_prefill, a)
    lens = torch.full((tokens,), _ENTRIES, device=device)
    plan = aiter_like.plan_attention(lens, num_tokens=tokens, num_heads=heads)
    run = partial(aiter_like.sparse_mla_attention, **a, plan=plan)
    chosen = sample([queries] * batch, device)[0]
    few = a | {name: a[name][chosen] for name in ("q_nope", "q_pe", "slots") if a[name] is not None}
    expected = cache(partial(expected_sparse, few))

    def check() -> None:
        result = run(return_lse=True)
        aiter_like.synchronize()
        assert result[0].isfinite().all(), "the output is not finite"
        assert_attention_matches([x[chosen] for x in result], expected()[:2])

    rows, width = tokens * heads, a["q_nope"].shape[-1] + options.get("rope_dim", 64)
    return Workload(
        run=run,
        check=check,
        bytes_read=len(a["slots"].unique()) * key_bytes + a["slots"].nbytes + rows * width * 2,
        bytes_written=rows * 1024,
        flops=2 * rows * _ENTRIES * (width + 512),
        peers=tuple(peers),
        variants={"no plan": partial(aiter_like.sparse_mla_attention, **a)} if batch == 8 else {},
        work=in_words([_ENTRIES] * batch, [queries] * batch, f"{heads} heads"),
        error_of=lambda out: row_error(out.flatten(0, -3)[chosen], expected()[0]),
        peer_error_limit=PEER_ERROR_LIMITS[2],
    )


def _decode(layout: str, batch: int, heads: int, queries: int) -> partial[Workload]:
    return partial(sparse, f"flashmla_{layout}", batch, heads, queries)


def _prefill(heads: int) -> partial[Workload]:
    return partial(sparse, None, 1, heads, 4096, 32768)


ROWS = [
    Row("sparse-b128-h128-q2", _decode("v32", 128, 128, 2), 340, alias="sparse576-b128-h128-q2"),
    Row("sparse-b128-h64-q1", _decode("v32", 128, 64, 1), 100, alias="sparse576-b128-h64-q1"),
    Row("sparse-b32-h64-q2", _decode("v32", 32, 64, 2)),
    Row("sparse-b8-h64-q1", _decode("v32", 8, 64, 1), 18, alias="sparse576-b8-h64-q1"),
    Row("sparse-prefill-h128", _prefill(128), 3900, alias="sparse-prefill"),
    Row("sparse-prefill-h64", _prefill(64)),
    Row("sparse-prefill-h16", _prefill(16)),
    Row("sparse576-b128-h16-q1", _decode("v32", 128, 16, 1)),
    Row("sparse512-b128-h128-q2", _decode("v4", 128, 128, 2), 315),
    Row("sparse512-b128-h64-q1", _decode("v4", 128, 64, 1), 100),
    Row("sparse512-b8-h64-q1", _decode("v4", 8, 64, 1), 18),
    *(
        Row(f"sparse-{name}-b128-h64-q1", _decode(name, 128, 64, 1))
        for name in ("v32_fp4", "v41", "v41_fp4")
    ),
    Row("sparse-mxfp4-b128-h64-q1", partial(sparse, "mxfp4", 128, 64, 1)),
]
