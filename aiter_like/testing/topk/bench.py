"""Rows for top-k."""

from functools import partial

import torch
from torch import Tensor

import aiter_like
from aiter_like.bench.harness import Peer, Row, Workload
from aiter_like.bench.timing import Work
from aiter_like.testing.topk.cases import run_and_check_top_k


def _flashinfer(scores: Tensor, k: int) -> Work:
    import flashinfer

    return partial(flashinfer.top_k, scores, k)


def top_k(rows: int, width: int, k: int) -> Workload:
    scores = torch.randn(rows, width, device="cuda")
    return Workload(
        run=partial(aiter_like.top_k, scores, k),
        check=partial(run_and_check_top_k, scores, k),
        bytes_read=scores.nbytes,
        bytes_written=rows * k * (4 + 8),
        peers=(Peer("flashinfer", "flashinfer", partial(_flashinfer, scores, k)),),
        variants={"sorted": partial(aiter_like.top_k, scores, k, sorted=True)},
    )


ROWS = [
    Row("topk-1x131072-k2048", partial(top_k, 1, 131072, 2048), 15, time_host=True),
    Row("topk-64x131072-k2048", partial(top_k, 64, 131072, 2048), 30),
    Row("topk-256x129280-k50", partial(top_k, 256, 129280, 50), 60),
    Row("topk-4096x8192-k2048", partial(top_k, 4096, 8192, 2048), 140),
]
