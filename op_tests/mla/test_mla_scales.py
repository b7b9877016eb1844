"""MLA dequantises in several ways, by vendor and kind of scale. All must give the same bits."""

import pytest
import torch

import aiter_like
from aiter_like.testing import assert_same_bits
from aiter_like.testing.mla.cases import (
    assert_attention_matches,
    expected_mla,
    mla_arguments,
    run_and_check_mla,
)
from aiter_like.testing.mla.reference import rows_at
from aiter_like.testing.sparse.cases import run_and_check_sparse, sparse_arguments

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


def either_op(device, is_sparse, **options):
    if is_sparse:
        return aiter_like.sparse_mla_attention, sparse_arguments(device, 1, 70, **options)
    return aiter_like.mla_attention, mla_arguments(device, [70], **options)


@pytest.mark.parametrize("heads", [16, 40])
@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
def test_queries_and_keys_take_any_group_scales(device, fp8_format, is_sparse, heads):
    scaling = (fp8_format, "fp32", 128)
    op, a = either_op(device, is_sparse, heads=heads, cache_scaling=scaling, q_scaling=scaling)
    fields = {"q_nope": "q_scale", "ckv_cache": "ckv_scale"}
    a |= {scale: SCALES["any"](a[scale]) for scale in fields.values()}
    assert_fp8_acts_as_rounded_values(op, a, fields)


@pytest.mark.parametrize(
    ("is_sparse", "heads", "wide_fields", "options"),
    [
        (False, 16, ["q_nope", "q_pe"], {}),
        (False, 40, ["q_pe"], {"latent_dim": 192, "rope_dim": 32}),
        (False, 24, ["q_pe", "kpe_cache"], {}),
        (True, 40, [], {}),
        (True, 16, ["kpe_cache"], {}),
    ],
)
def test_single_scales_round_nothing(device, fp8_format, is_sparse, heads, wide_fields, options):
    """Rounding each value times its scale to bf16 would move these scores by 0.01 and more."""
    scaling = (fp8_format, "static", 0)
    _, a = either_op(
        device, is_sparse, heads=heads, cache_scaling=scaling, q_scaling=scaling, **options
    )
    a |= {"q_scale": 0.1703, "ckv_scale": 0.0411, "kpe_scale": 0.0287}
    for name in wide_fields:
        a[name] = a[name].bfloat16() / 32
    a |= {"q_scale": None} if "q_nope" in wide_fields else {}
    a |= {"kpe_scale": None} if "kpe_cache" in wide_fields else {}
    (run_and_check_sparse if is_sparse else run_and_check_mla)(a)


@pytest.mark.parametrize("is_rope_fp8", [False, True])
def test_one_query_scale_rounds_nothing_beside_group_scales(device, fp8_format, is_rope_fp8):
    scalings = {"cache_scaling": (fp8_format, "e8m0", 64), "q_scaling": (fp8_format, "static", 0)}
    a = mla_arguments(device, [70], **scalings) | {"q_scale": 0.1703}
    a["q_pe"] = a["q_pe"] if is_rope_fp8 else a["q_pe"].bfloat16() / 32
    assert_attention_matches(aiter_like.mla_attention(**a, return_lse=True), expected_mla(a))
