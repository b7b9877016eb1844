"""AMD's MLA dequantises in several ways, by the kind of scale. All must give the same bits."""

import pytest
import torch

import aiter_like
from aiter_like.cases.mla import mla_arguments, run_and_check_mla
from aiter_like.jit.target import target_for
from aiter_like.reference.common import group_dequantize
from aiter_like.testing import assert_same_bits

pytestmark = [
    pytest.mark.quick,
    pytest.mark.parametrize("flavour", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str),
]

# Each changes some or all of a cache's scales, which start as powers of two near 2^-7.
SCALES = {
    "powers of two": lambda s: s,
    "any": lambda s: s * (1 + torch.rand_like(s)),
    "a few of any": lambda s: s.where(torch.rand_like(s) > 0.02, s * 1.3),
    "ties": lambda s: s * (1 + 2**-8),
    "negative or zero": lambda s: s * torch.randint_like(s, -1, 2),
    "tiny": lambda s: s * 2.0**-125,
    "tiny, and any": lambda s: s * 1.3 * 2.0**-125,
    "huge, and any": lambda s: s * 1.3 * 2.0**118,
}


@pytest.fixture(autouse=True)
def _on_amd(device):
    if target_for(device).vendor != "hip":
        pytest.skip("for AMD's kernels")


@pytest.mark.parametrize("heads", [16, 40])
@pytest.mark.parametrize("kind", SCALES)
def test_codes_give_the_bits_of_their_rounded_values(device, flavour, kind, heads):
    scaling = (flavour, "fp32", 64)
    a = mla_arguments(device, [70], heads=heads, latent_dim=448, cache_scaling=scaling)
    a["q_nope"].zero_()  # so that huge keys score modestly
    a["ckv_scale"] = SCALES[kind](a["ckv_scale"])
    values = group_dequantize(a["ckv_cache"], a["ckv_scale"]).bfloat16()
    out = aiter_like.mla_attention(**a)
    assert out.isfinite().all()
    assert out.any()
    assert_same_bits(out, aiter_like.mla_attention(**a | {"ckv_cache": values, "ckv_scale": None}))


def test_rows_are_listed_in_several_batches_and_some_are_missing(device, flavour):
    options = {"heads": 40, "latent_dim": 64, "page_size": 3, "batch_invariant": True}
    a = mla_arguments(device, [850], [2], cache_scaling=(flavour, "e8m0", 32), **options)
    a["page_table"][0, 1::7] = -1
    run_and_check_mla(a)
