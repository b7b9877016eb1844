"""MLA on the quantised caches of engines and the fused op: 512 + 64 wide, on whole pages."""

import pytest
import torch

import aiter_like
from aiter_like.testing import Guards, marked
from aiter_like.testing.attention.long_context import KINDS, long_mla_arguments
from aiter_like.testing.mla.cases import (
    MXFP4,
    NVFP4,
    assert_attention_matches,
    expected_mla,
    mla_arguments,
    quantized,
    run_and_check_mla,
)
from aiter_like.testing.mla.reference import rows_at
from aiter_like.testing.reference import raw

OCP = torch.float8_e4m3fn
SINGLE, GROUPS = (OCP, "static", 0), (OCP, "e8m0", 64)
FORMATS = {
    "single scales": {"cache_scaling": SINGLE, "q_scaling": SINGLE},
    "single scales, fp16": {"cache_scaling": SINGLE, "q_scaling": SINGLE, "dtype": torch.float16},
    "groups": {"cache_scaling": GROUPS},
    "groups, fp16": {"cache_scaling": (OCP, "e8m0", 128), "dtype": torch.float16},
    "groups, queries in groups": {"cache_scaling": GROUPS, "q_scaling": GROUPS},
    "groups, queries with one scale": {"cache_scaling": GROUPS, "q_scaling": SINGLE},
    "mxfp4": {"cache_scaling": MXFP4},
    "mxfp4, queries too": {"cache_scaling": MXFP4, "q_scaling": MXFP4},
    "mxfp4, fp16": {"cache_scaling": MXFP4, "q_scaling": GROUPS, "dtype": torch.float16},
}
main_formats = pytest.mark.parametrize("name", ["single scales", "groups", "mxfp4"])


@pytest.mark.parametrize("heads", [3, 14, pytest.param(37, marks=pytest.mark.quick)])
@pytest.mark.parametrize("name", FORMATS)
def test_every_tile_with_masks_padding_and_sinks(device, name, heads):
    a = mla_arguments(device, [210, 2, 0], [2, 3, 1], heads=heads, **FORMATS[name])
    a["page_table"][0, 2] = -1
    a["sinks"] = torch.randn(heads, device=device) + 4
    guards = Guards()
    dtype = FORMATS[name].get("dtype", torch.bfloat16)
    a["out"] = guards.around(marked((6, heads, 512), dtype, device))
    run_and_check_mla(a)
    guards.assert_intact()


@pytest.mark.parametrize("heads", [16, 128])
@main_formats
def test_blocks_with_many_items_and_many_tiles(device, on_gpu, name, heads):
    kv_lens = torch.randint(0, 700 if on_gpu else 40, (400 if on_gpu else 6,)).tolist()
    kv_lens[3] = 20_000 if on_gpu else 340
    a = mla_arguments(device, kv_lens, heads=heads, page_size=64, **FORMATS[name])
    run_and_check_mla(a)


def test_fp8_queries_give_fp16_beside_a_bf16_rope_part(device):
    a = mla_arguments(device, [100], **FORMATS["groups, queries in groups"])
    out = marked((1, 16, 512), torch.float16, device)
    _, lse = aiter_like.mla_attention(**a, out=out, return_lse=True)
    assert_attention_matches((out.bfloat16(), lse), expected_mla(a))


def test_the_rope_part_has_its_own_scale(device):
    a = mla_arguments(device, [100], **FORMATS["single scales"])
    a["q_scale"], a["ckv_scale"], a["kpe_scale"] = 0.011, 0.023, 0.19
    run_and_check_mla(a)


def test_a_16_bit_rope_part_beside_queries_with_one_scale(device):
    a = mla_arguments(device, [100], heads=40, **FORMATS["groups, queries with one scale"])
    run_and_check_mla(a | {"q_scale": 0.023, "q_pe": a["q_pe"].bfloat16() / 32})


@pytest.mark.parametrize("heads", [16, 64])
@main_formats
def test_scores_that_keep_rising(device, name, heads):
    a = mla_arguments(device, [256], heads=heads, page_size=256, **FORMATS[name])
    rope = a["kpe_cache"][int(a["page_table"][0, 0])]
    ramp = torch.arange(256, device=device) * (1 if rope.itemsize == 1 else 1 / 32)
    raw(rope)[:, :16] = raw(ramp.to(rope.dtype))[:, None]
    ones = torch.full((), 128 if rope.itemsize == 1 else 4, device=device).to(a["q_pe"].dtype)
    raw(a["q_pe"])[:, ::2, :16] = raw(ones)
    run_and_check_mla(a | {"batch_invariant": True})


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize(("exponent", "scaling"), [(-40, GROUPS), (40, GROUPS), (-40, MXFP4)])
def test_group_scales_far_outside_the_range_of_fp16(device, exponent, scaling, heads):
    a = mla_arguments(device, [150], heads=heads, cache_scaling=scaling)
    scales = a["ckv_scale"].view(torch.uint8)
    lower = torch.randint_like(scales, 12) + torch.randint_like(scales[..., :1], 20)
    scales.copy_(scales.int() + exponent - lower)
    a["q_nope"] *= 2.0 ** (8 - exponent)
    a["q_nope"][:, 1] *= 2.0**-30
    run_and_check_mla(a)


@pytest.mark.parametrize("page_size", [4, 16])
@pytest.mark.parametrize(
    ("field", "scaling"),
    [
        ("ckv_cache", GROUPS),
        *(("ckv_scale", each) for each in (GROUPS, (OCP, "e8m0", 32), MXFP4, NVFP4)),
    ],
)
def test_nan_in_a_key_reaches_its_request_alone(device, field, scaling, page_size):
    a = mla_arguments(device, [40, 40], cache_scaling=scaling, page_size=page_size)
    raw(a[field])[int(a["page_table"][0, 1]), 3, 5] = 0xFF
    out = aiter_like.mla_attention(**a)
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


def with_group_scales(a, scaling):
    """The same values, with 16-bit queries and the fused op's kind of cache."""
    everything = (slice(None),)
    pairs = {"q_nope": "q", "q_pe": "q", "ckv_cache": "ckv", "kpe_cache": "kpe"}
    a = a | {k: rows_at(a[k], a[f"{v}_scale"], everything).bfloat16() for k, v in pairs.items()}
    a["ckv_cache"], a["ckv_scale"] = quantized(a["ckv_cache"], scaling)
    return a | {"q_scale": None, "kpe_scale": None}


@pytest.mark.parametrize("invariant", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", KINDS)
@main_formats
def test_a_long_context_loses_no_more_than_a_short_one(device, on_gpu, name, kind, invariant):
    """P in e4m3, or P V in a short accumulator, would be off by several percent."""
    a = long_mla_arguments(device, kind, 131_072 if on_gpu else 512, 2 if invariant else 1)
    if name != "single scales":
        a = with_group_scales(a, FORMATS[name]["cache_scaling"])
    a["batch_invariant"] = invariant
    out, (expected, _) = aiter_like.mla_attention(**a), expected_mla(a)
    assert (out - expected).norm() <= torch.finfo(out.dtype).eps / 2 * expected.norm()
