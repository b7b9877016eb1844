"""NVFP4 caches, and fp8 ones with a scale for each token and head, against float64."""

import pytest
import torch

import aiter_like
from aiter_like.testing import assert_same_bits
from aiter_like.testing.attention.cases import (
    attention_arguments,
    attention_plan,
    run_and_check_attention,
    run_attention,
    with_group_scales,
)
from aiter_like.testing.formats import E4M3, FP4, dequantize


@pytest.mark.parametrize("dtype", [FP4, E4M3], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.quick),
        {"value_dim": 64, "page_size": None, "window_left": 70},
        {"head_dim": 64, "dtype": torch.float16, "page_size": 1},
        {"head_dim": 192},
        {"head_dim": 256},
        {"head_dim": 512},
    ],
    ids=str,
)
def test_decode_and_prefill_match_the_reference(device, on_gpu, dtype, options):
    scale = 9 if on_gpu else 1
    a = attention_arguments(
        device, [170 * scale, 90 * scale, 33], [1, 20 * scale, 5], heads=6, **options
    )
    a = with_group_scales(a, dtype) | {"k_scale": 0.7, "v_scale": torch.rand(2, device=device) + 1}
    run_and_check_attention(a | {"plan": attention_plan(a)})


@pytest.mark.parametrize("requests", [1, 9, 70])
def test_nvfp4_decode_with_any_number_of_waves_to_an_item(device, on_gpu, requests):
    kv_lens = torch.randint(0, 400 if on_gpu else 900 // requests + 30, (requests,)).tolist()
    heads = {"heads": 32, "kv_heads": 16} if on_gpu else {"heads": 2, "kv_heads": 1}
    run_and_check_attention(with_group_scales(attention_arguments(device, kv_lens, **heads), FP4))


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_row_scales_far_outside_the_range_of_fp16(device, scale):
    a = with_group_scales(attention_arguments(device, [300, 70], [1, 9]), E4M3)
    expected = run_and_check_attention(a)[0]
    a["v_group_scale"] *= scale
    assert_same_bits(run_attention(a | {"v_scale": 1 / scale})[0], expected)


@pytest.mark.parametrize("layout", ["nvfp4", "fp8_per_token_head"])
@pytest.mark.parametrize("is_hnd", [False, True])
def test_attention_reads_what_the_writer_wrote(device, layout, is_hnd):
    a = attention_arguments(device, [40], [3], page_size=None)
    caches = torch.full((2, 3, 16, 2, 72 if layout == "nvfp4" else 132), 255, device=device).byte()
    caches = caches.transpose(2, 3).contiguous().transpose(2, 3) if is_hnd else caches
    (k, k_scales), (v, v_scales) = (aiter_like.split_kv_cache(side, layout) for side in caches)
    slots = torch.arange(40, device=device)
    aiter_like.quantize_and_cache_kv(a["k"][:40], a["v"][:40], k, v, k_scales, v_scales, slots)
    paged = {"k_cache": k, "v_cache": v, "k_group_scale": k_scales, "v_group_scale": v_scales}
    paged |= {"page_table": slots[None, :3], "kv_lens": slots[-1:] + 1}
    out, _ = run_and_check_attention(paged | {name: a[name] for name in ("q", "qo_indptr")})
    exact = run_attention(a)[0].float()
    assert (out - exact).norm() < exact.norm() * (0.2 if layout == "nvfp4" else 0.06)


@pytest.mark.quick
@pytest.mark.parametrize("heads", [1, 32])
def test_every_code_under_every_scale_is_exact(device, heads):
    """With one key, the output is its value."""
    a = with_group_scales(
        attention_arguments(device, [1] * 16, heads=heads, kv_heads=1, page_size=None), FP4
    )
    codes = torch.arange(64 * 16, device=device).view(16, 1, 64)
    a["v"].view(torch.uint8)[:16] = (codes % 8 * 0x22 + 0x10).byte()
    a["v_group_scale"].view(torch.uint8)[:16] = (codes[..., ::8] // 8 % 127).byte()
    expected = dequantize(a["v"][:16], a["v_group_scale"][:16]).expand(-1, heads, -1)
    out = run_attention(a)[0]
    assert torch.equal(out.double(), expected)
    bytes_only = {name: a[name].view(torch.uint8) for name in "kv"}
    assert_same_bits(run_attention(a | bytes_only | {"cache_dtype": FP4})[0], out)


@pytest.mark.parametrize(
    ("dtype", "name", "change", "message"),
    [
        (FP4, "k_group_scale", lambda _: None, "k_cache must come with k_group_scale"),
        (FP4, "v_group_scale", lambda t: t[..., :4], r"v_group_scale must have shape .*groups=8"),
        (FP4, "k_group_scale", lambda t: t.float(), "k_group_scale must have dtype float8_e4m3fn"),
        (FP4, "k_cache", lambda t: t[..., :32], "k_cache must have shape .*head_dim/2=64"),
        (FP4, "v_cache", lambda t: t[..., :48], "v_cache must have heads of a multiple of 64"),
        (FP4, "rope", lambda _: aiter_like.AttentionRope(), "rope must not be given with"),
        (E4M3, "k_group_scale", lambda t: t.half(), "k_group_scale must have dtype float32"),
    ],
)
def test_bad_arguments_are_refused_by_name(device, dtype, name, change, message):
    a = with_group_scales(attention_arguments(device, [5, 9]), dtype)
    with pytest.raises((TypeError, ValueError), match=f"paged_attention: {message}"):
        run_attention(a | {name: change(a.get(name))})
