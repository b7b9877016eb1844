from functools import partial
from typing import Any

import torch

import aiter_like
from aiter_like.testing import assert_same_bits
from aiter_like.testing.cache import reference
from aiter_like.testing.cache.cases import format_of, fused_arguments, run_and_check_fused
from aiter_like.testing.selftest import Checks


def _write_and_read(device: torch.device, **options: Any) -> None:
    a = fused_arguments(device, tokens=37, heads=16, has_k_pe_cache=True, **options)
    a["slot_mapping"][5] = -1
    run_and_check_fused(a)
    inputs = a["kv_cache"], a["slot_mapping"]
    found = aiter_like.dequantize_mla_cache(*inputs, **format_of(a), dtype=torch.bfloat16)
    assert_same_bits(found, reference.dequantize_mla_cache(*inputs, dtype=torch.bfloat16))


def checks(device: torch.device) -> Checks:
    run = partial(_write_and_read, device)
    yield "bf16 cache", partial(run, cache_dtype=None)
    for fp8 in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        yield f"{fp8} cache and queries", partial(run, cache_dtype=fp8, q_dtype=fp8)
    yield (
        "fp16, 1024 wide, no query norm",
        partial(run, dtype=torch.float16, latent_dim=1024, has_q_weight=False, is_neox=False),
    )
