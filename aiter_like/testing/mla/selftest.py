from functools import partial
from typing import Any

import torch

from aiter_like.testing.mla.cases import mla_arguments, run_and_check_mla
from aiter_like.testing.selftest import Checks


def _attend(device: torch.device, *lengths: list[int], **options: Any) -> None:
    run_and_check_mla(mla_arguments(device, *lengths, **options))


def checks(device: torch.device) -> Checks:
    run = partial(_attend, device)
    yield "decode, split between blocks", partial(run, [700, 0, 33], page_size=64)
    yield "128 heads, two queries", partial(run, [130], [2], heads=128, page_size=64)
    yield "fp16 prefill", partial(run, [70, 9], [5, 9], heads=8, page_size=1, dtype=torch.float16)
    for fp8 in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        yield f"{fp8} cache", partial(run, [150, 40], cache_scaling=(fp8, "e8m0", 64))
