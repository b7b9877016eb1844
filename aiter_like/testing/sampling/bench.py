"""Rows for sampling. Each is one eager call that takes its seed from the torch generator."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import aiter_like
from aiter_like.bench.harness import Peer, Row, Workload
from aiter_like.bench.timing import Work, time_with_events
from aiter_like.testing.sampling import reference
from aiter_like.testing.sampling.cases import assert_drawn_from, random_logits

VOCABULARY = 129280
_CHECKED_DRAWS = 512


def _flashinfer(op: str, scores: Tensor, filters: dict[str, Any]) -> Work:
    import flashinfer

    return partial(getattr(flashinfer.sampling, op), scores, **filters)


def sample(op: str, batch: int, **filters: Any) -> Workload:
    logits = random_logits(batch, VOCABULARY, "cuda")
    scores = logits if op.endswith("logits") else logits.softmax(-1)
    run = partial(getattr(aiter_like, op), scores, **filters)

    def check() -> None:
        tokens = torch.stack([run() for _ in range(_CHECKED_DRAWS // batch)], 1)
        assert_drawn_from(tokens, reference.distribution(reference.softmax(logits), **filters))

    return Workload(
        run=run,
        check=check,
        bytes_read=scores.nbytes,
        bytes_written=batch * 4,
        peers=(Peer("flashinfer", "flashinfer", partial(_flashinfer, op, scores, filters)),),
        variants={"seed given": partial(run, seed=1, offset=0)},
        timer=time_with_events,
    )


ROWS = [
    Row(f"{name}-b{batch}", partial(sample, op, batch, **filters), target, time_host=batch == 1)
    for name, op, filters, targets in (
        ("sample", "sampling_from_probs", {}, (12, 22, 55)),
        ("topp", "top_p_sampling_from_probs", {"top_p": 0.9}, (20, 45, 90)),
        ("topktopp", "top_k_top_p_sampling_from_logits", {"top_k": 50, "top_p": 0.9}, (25, 45, 90)),
    )
    for batch, target in zip((1, 64, 256), targets, strict=True)
]
