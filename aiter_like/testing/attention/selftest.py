from functools import partial
from typing import Any

import torch

from aiter_like.testing.attention.cases import (
    attention_arguments,
    run_and_check_attention,
    with_group_scales,
)
from aiter_like.testing.formats import FP4
from aiter_like.testing.selftest import Checks


def _attend(device: torch.device, *lengths: list[int], **options: Any) -> None:
    run_and_check_attention(attention_arguments(device, *lengths, **options))


def _attend_to_nvfp4(device: torch.device) -> None:
    run_and_check_attention(with_group_scales(attention_arguments(device, [150, 90], [9, 1]), FP4))


def checks(device: torch.device) -> Checks:
    run = partial(_attend, device)
    yield "decode, split between blocks", partial(run, [700, 0, 33])
    yield "ragged prefill", partial(run, [150, 9], [150, 9], heads=2, page_size=None)
    yield "prefill beside decode, in a window", partial(run, [300, 90], [40, 1], window_left=150)
    mask = (torch.arange(200, device=device) % 90 > 40).view(1, 1, 1, -1)
    yield "heads of 96, under a mask", partial(run, [200, 90], [9, 1], head_dim=96, mask=mask)
    yield "batch invariant", partial(run, [2100], heads=2, kv_heads=1, batch_invariant=True)
    yield "NVFP4 cache", partial(_attend_to_nvfp4, device)
    for fp8 in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        yield f"{fp8} cache", partial(run, [150, 40], cache_dtype=fp8, k_scale=0.5)
