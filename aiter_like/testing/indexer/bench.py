"""Rows for the indexer: `indexer-b<batch>-l<keys>-q<queries>`, 64 heads of 128, pages of 64."""

from functools import partial

import aiter_like
from aiter_like.bench.harness import Row, Workload
from aiter_like.testing.indexer.cases import indexer_arguments, run_and_check_indexer


def indexer(batch: int, keys: int, queries: int) -> Workload:
    a = indexer_arguments("cuda", [keys] * batch, [queries] * batch if queries > 1 else None)
    return Workload(
        run=partial(aiter_like.indexer_scores, **a),
        check=partial(run_and_check_indexer, a),
        bytes_read=batch * keys * 132 + a["q"].nbytes + a["weights"].nbytes,
        bytes_written=batch * queries * keys * 4,
        flops=batch * queries * (2 * keys - queries + 1) * 64 * 128,
    )


ROWS = [
    Row("indexer-b64-l32768-q1", partial(indexer, 64, 32768, 1)),
    Row("indexer-b1-l131072-q1", partial(indexer, 1, 131072, 1)),
    Row("indexer-b1-l32768-q512", partial(indexer, 1, 32768, 512)),
]
