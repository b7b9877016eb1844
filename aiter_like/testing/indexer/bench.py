"""Rows for the indexer, with 64 heads of 128 and pages of 64. Queries are e4m3, except in the rows
`indexer-b<batch>-l<keys>-q<queries>`, where they are bf16."""

from functools import cache, partial

import torch
from torch import Tensor

import aiter_like
from aiter_like.bench import vllm_peers
from aiter_like.bench.harness import Row, Workload
from aiter_like.bench.workloads import in_words, row_error, sample, take
from aiter_like.device import best_device, native_e4m3
from aiter_like.testing.cache.cases import Arguments
from aiter_like.testing.formats import FP4
from aiter_like.testing.indexer import reference
from aiter_like.testing.indexer.cases import (
    assert_scores_match,
    indexer_arguments,
    ragged_indexer_arguments,
)

_PEER_ERROR_LIMIT = 0.005


def indexer(
    batch: int,
    keys: int,
    queries: int,
    *,
    fp8: bool = True,
    ragged: bool = False,
    fp4: bool = False,
) -> Workload:
    device, kv_lens, q_lens = best_device(), [keys] * batch, [queries] * batch
    dtype = native_e4m3(device) if fp8 else torch.bfloat16
    tokens, requests, later = sample(q_lens, device)
    if ragged:
        op, peer = "ragged_indexer_scores", vllm_peers.deepgemm_ragged
        a = ragged_indexer_arguments(device, kv_lens, q_lens, dtype=dtype)
        few = {name: a[name][tokens] for name in ("key_begins", "key_ends")}
    else:  # each sampled token is a request of its own
        op, peer = "indexer_scores", vllm_peers.deepgemm_paged
        options: Arguments = {"dtype": dtype, "cache_dtype": FP4 if fp4 else None}
        a = indexer_arguments(device, kv_lens, q_lens if queries > 1 else None, **options)
        few = {"page_table": a["page_table"][requests], "kv_lens": keys - later, "qo_indptr": None}
    few = a | few | {name: take(a[name], tokens) for name in ("q", "weights")}
    run = partial(getattr(aiter_like, op), **a)
    expected = cache(partial(getattr(reference, op), **few))

    def check() -> None:
        scores = run()
        aiter_like.synchronize()
        assert_scores_match(scores[tokens], few)

    def error_of(scores: Tensor) -> float:
        """Over the keys that a token sees, since DeepGEMM writes no others."""
        unseen = expected()[0].isinf()
        return row_error(*(x.masked_fill(unseen, 0) for x in (scores[tokens], expected()[0])))

    return Workload(
        run=run,
        check=check,
        bytes_read=batch * keys * (68 if fp4 else 132) + a["q"].nbytes + a["weights"].nbytes,
        bytes_written=batch * queries * keys * 4,
        flops=batch * queries * (2 * keys - queries + 1) * 64 * 128,
        peers=tuple(vllm_peers.peer("DeepGEMM", peer, a)) if fp8 and not fp4 else (),
        work=in_words(
            kv_lens, q_lens, ragged and "no pages", not fp8 and "bf16 queries", fp4 and "MXFP4 keys"
        ),
        in_fp8=fp8,
        error_of=error_of,
        peer_error_limit=_PEER_ERROR_LIMIT,
    )


ROWS = [
    Row("indexer-decode-b64", partial(indexer, 64, 32768, 1)),
    Row("indexer-draft-b64-q2", partial(indexer, 64, 32768, 2)),
    Row("indexer-decode-b1", partial(indexer, 1, 131072, 1)),
    Row("indexer-decode-b64-mxfp4", partial(indexer, 64, 32768, 1, fp4=True)),
    Row("indexer-prefill-4096x4096", partial(indexer, 1, 4096, 4096, ragged=True)),
    Row("indexer-prefill-2048x32768", partial(indexer, 1, 32768, 2048, ragged=True)),
    Row("indexer-b64-l32768-q1", partial(indexer, 64, 32768, 1, fp8=False)),
    Row("indexer-b1-l131072-q1", partial(indexer, 1, 131072, 1, fp8=False)),
    Row("indexer-b1-l32768-q512", partial(indexer, 1, 32768, 512, fp8=False)),
]
