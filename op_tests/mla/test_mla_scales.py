"""MLA dequantises in several ways, by vendor and kind of scale. All must give the same bits."""

import pytest
import torch

import aiter_like
from aiter_like.testing import assert_same_bits
from aiter_like.testing.mla.cases import mla_arguments
from aiter_like.testing.mla.reference import rows_at
from aiter_like.testing.sparse.cases import sparse_arguments

pytestmark = [
    pytest.mark.quick,
    pytest.mark.parametrize("fp8_format", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str),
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


def assert_fp8_acts_as_rounded_values(op, a, fields):
    """`fields` maps each fp8 argument to its scale's."""
    rounded = dict(a)
    for data, scale in fields.items():
        values = rows_at(a[data], a[scale], (slice(None),))
        rounded |= {data: values.float().bfloat16(), scale: None}
    out = op(**a)
    assert out.isfinite().all()
    assert out.any()
    assert_same_bits(out, op(**rounded))


@pytest.mark.parametrize("heads", [16, 40])
@pytest.mark.parametrize("kind", SCALES)
def test_fp8_caches_give_the_bits_of_their_rounded_values(device, fp8_format, kind, heads):
    scaling = (fp8_format, "fp32", 64)
    a = mla_arguments(device, [70], heads=heads, latent_dim=448, cache_scaling=scaling)
    a["q_nope"].zero_()  # so that huge keys score modestly
    a["ckv_scale"] = SCALES[kind](a["ckv_scale"])
    assert_fp8_acts_as_rounded_values(aiter_like.mla_attention, a, {"ckv_cache": "ckv_scale"})


@pytest.mark.parametrize("heads", [16, 40])
@pytest.mark.parametrize("kind", ["static", "fp32"])
@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
def test_each_field_takes_any_scale(device, fp8_format, is_sparse, kind, heads):
    scaling = (fp8_format, kind, 128)
    options = {"heads": heads, "cache_scaling": scaling, "q_scaling": scaling}
    if is_sparse:
        op, a = aiter_like.sparse_mla_attention, sparse_arguments(device, 1, 70, **options)
    else:
        op, a = aiter_like.mla_attention, mla_arguments(device, [70], **options)
    fields = {"q_nope": "q_scale", "ckv_cache": "ckv_scale"}
    if kind == "static":
        fields |= {"kpe_cache": "kpe_scale"}
    if kind == "static" and is_sparse:
        fields |= {"q_pe": "q_scale"}
    elif kind == "static":  # with every field in fp8, the matrix products would be in fp8
        a["q_pe"] = rows_at(a["q_pe"], a["q_scale"], (slice(None),)).bfloat16()
    a |= {scale: SCALES["any"](a[scale]) for scale in fields.values()}
    assert_fp8_acts_as_rounded_values(op, a, fields)
