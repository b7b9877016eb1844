from functools import partial

import torch

from aiter_like.testing.indexer.cases import indexer_arguments, run_and_check_indexer
from aiter_like.testing.selftest import Checks


def _score(device: torch.device, q_lens: list[int] | None) -> None:
    run_and_check_indexer(indexer_arguments(device, [300, 7], q_lens))


def checks(device: torch.device) -> Checks:
    yield "decode", partial(_score, device, None)
    yield "causal prefill", partial(_score, device, [2, 3])
