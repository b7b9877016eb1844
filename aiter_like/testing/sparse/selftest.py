from functools import partial
from typing import Any

import torch

from aiter_like.testing.selftest import Checks
from aiter_like.testing.sparse.cases import run_and_check_sparse, sparse_arguments


def _attend(device: torch.device, **options: Any) -> None:
    run_and_check_sparse(sparse_arguments(device, 2, 130, ragged=True, **options))


def checks(device: torch.device) -> Checks:
    yield "bf16 keys, 16 heads", partial(_attend, device)
    scaling = torch.float8_e4m3fn, "fp32", 128
    yield "fp8 keys, 64 heads", partial(_attend, device, heads=64, cache_scaling=scaling)
