from functools import partial

import torch

from aiter_like.testing.selftest import Checks
from aiter_like.testing.topk.cases import run_and_check_top_k


def _select(device: torch.device, dtype: torch.dtype, width: int, k: int) -> None:
    run_and_check_top_k(torch.randn(3, width, dtype=dtype, device=device), k, sorted=k < 100)


def checks(device: torch.device) -> Checks:
    for dtype, width, k in ((torch.float32, 131072, 2048), (torch.bfloat16, 5001, 50)):
        yield f"{k} of {width}, {dtype}", partial(_select, device, dtype, width, k)
