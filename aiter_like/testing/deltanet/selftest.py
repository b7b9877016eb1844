from functools import partial

import torch

from aiter_like.testing.deltanet import cases
from aiter_like.testing.selftest import Checks

_LENGTHS = 1, 70, 3


def _rule(device: torch.device, per_channel: bool, dtype: torch.dtype) -> None:
    a = cases.make_rule(device, _LENGTHS, per_channel=per_channel, dtype=dtype)
    cases.run_and_check_rule(cases.with_raw_gates(a))


def _norm(device: torch.device) -> None:
    x, gate = torch.randn(2, 5, 4, 128, dtype=torch.bfloat16, device=device)
    cases.run_and_check_norm(x, gate, torch.randn(128, device=device))


def checks(device: torch.device) -> Checks:
    for dtype in (torch.bfloat16, torch.float16):
        yield f"gated delta rule, {dtype}", partial(_rule, device, False, dtype)
        yield f"KDA, {dtype}", partial(_rule, device, True, dtype)
    yield "convolution", lambda: cases.run_and_check_conv(cases.make_conv(device, _LENGTHS))
    yield "gated RMSNorm", partial(_norm, device)
