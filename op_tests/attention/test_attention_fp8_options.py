"""fp8 queries with the options that only the portable kernels have."""

import pytest
import torch

from aiter_like import AttentionRope
from aiter_like.jit.target import target_for
from aiter_like.testing.attention.cases import attention_arguments, run_and_check_attention

KV_LENS, Q_LENS = [150, 200, 37], [1, 70, 2]


def arguments(device, **options):
    """In the GPU's own format, which its matrix instructions take."""
    fp8 = target_for(device).hardware.fp8 or torch.float8_e4m3fn
    scales = {"q_scale": 0.7, "k_scale": 1.5, "v_scale": 3.0}
    return attention_arguments(
        device, KV_LENS, Q_LENS, heads=4, kv_heads=1, cache_dtype=fp8, has_fp8_queries=True,
        **scales, **options,
    )  # fmt: skip


@pytest.mark.parametrize("head_dim", [64, pytest.param(128, marks=pytest.mark.quick), 192, 256])
def test_a_mask_and_alibi(device, head_dim):
    entries = sum(keys * queries for keys, queries in zip(KV_LENS, Q_LENS, strict=True))
    mask, slopes = torch.rand(entries, device=device) < 0.7, torch.rand(4, device=device) / 8
    run_and_check_attention(arguments(device, head_dim=head_dim, mask=mask, alibi_slopes=slopes))


def test_rope_on_the_fly(device):
    run_and_check_attention(arguments(device, rope=AttentionRope()))
