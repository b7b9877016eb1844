from functools import partial

import torch

import aiter_like
from aiter_like.testing.mla import reference
from aiter_like.testing.mla.cases import assert_attention_matches
from aiter_like.testing.selftest import Checks


def _merge(device: torch.device, dtype: torch.dtype) -> None:
    outs = torch.randn(2, 19, 5, 128, dtype=dtype, device=device)
    lses, sinks = torch.randn(2, 19, 5, device=device), torch.randn(5, device=device)
    lses[0, 3] = -torch.inf
    found = aiter_like.merge_attention(outs[0], lses[0], outs[1], lses[1], sinks=sinks)
    assert_attention_matches(found, reference.merge_attention(outs, lses, sinks))


def checks(device: torch.device) -> Checks:
    for dtype in (torch.bfloat16, torch.float16):
        yield f"merge_attention, {dtype}", partial(_merge, device, dtype)
