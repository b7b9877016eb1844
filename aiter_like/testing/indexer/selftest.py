from collections.abc import Callable
from functools import partial

import torch

from aiter_like.testing.indexer.cases import (
    indexer_arguments,
    matrix_e4m3,
    ragged_indexer_arguments,
    run_and_check_indexer,
)
from aiter_like.testing.mla.cases import Arguments
from aiter_like.testing.selftest import Checks


def checks(device: torch.device) -> Checks:
    def score(make: Callable[..., Arguments], q_lens: list[int] | None, dtype: torch.dtype) -> None:
        run_and_check_indexer(make(device, [300, 7], q_lens, dtype=dtype))

    fp8 = matrix_e4m3(device)
    yield "decode", partial(score, indexer_arguments, None, torch.bfloat16)
    yield "causal prefill", partial(score, indexer_arguments, [2, 3], torch.bfloat16)
    yield "fp8 decode", partial(score, indexer_arguments, None, fp8)
    yield "fp8 ragged prefill", partial(score, ragged_indexer_arguments, [9, 3], fp8)
