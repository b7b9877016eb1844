"""aiter's attention, RoPE, quantising norms and cache writers, against float64."""

import inspect

import exact
import pytest
import torch

from aiter_like.compat import aiter
from aiter_like.compat.aiter.ops import rope
from aiter_like.testing import assert_same_bits
from aiter_like.testing.attention.cases import attention_arguments, expected_attention
from aiter_like.testing.mla.cases import assert_attention_matches
from aiter_like.testing.quantize.cases import run_and_check_v4, v4_arguments
from aiter_like.testing.reference import raw
from op_tests.awkward import FNUZ, OCP


def test_a_batch_with_a_bias_and_a_window(randn):
    q, (k, v), bias = randn(2, 9, 4, 128), randn(2, 2, 21, 2, 128), randn(9, 21)
    result = aiter.flash_attn_func(q, k, v, window_size=(6, 2, 0), bias=bias, return_lse=True)
    assert_attention_matches(result, exact.attention(q, k, v, 6, 2, bias=bias))
    with pytest.raises(NotImplementedError, match=r"window_size\[2\] is not supported"):
        aiter.flash_attn_func(q, k, v, window_size=(6, 2, 4))


def test_a_ragged_bias_has_a_row_for_each_token(randn, ints):
    q, (k, v), bias = randn(8, 4, 128), randn(2, 29, 2, 128), randn(8, 20)
    arguments = q, k, v, ints(0, 5, 8), ints(0, 20, 29), 5, 20
    out = aiter.flash_attn_varlen_func(*arguments, bias=bias)
    for rows, keys, count in (slice(5), slice(20), 20), (slice(5, 8), slice(20, 29), 9):
        request = q[None, rows], k[None, keys], v[None, keys]
        expected = exact.attention(*request, bias=bias[rows, :count])
        exact.assert_output_matches(out[None, rows], expected)
    with pytest.raises(ValueError, match=r"bias must have shape \[tokens=8, max_seqlen_k\]"):
        aiter.flash_attn_varlen_func(*arguments, bias=bias[:5])


def test_ragged_requests_that_are_too_short_are_left_alone(device, randn, ints):
    q, (k, v), slopes = randn(6, 4, 128), randn(2, 29, 2, 128), torch.rand(4, device=device)
    arguments = q, k, v, ints(0, 1, 6), ints(0, 20, 29), 5, 20
    options = {"logits_soft_cap": 3.0, "alibi_slopes": slopes}
    expected = exact.ragged(q, k, v, [1, 5], [20, 9], cap=3, slopes=slopes)
    result = aiter.flash_attn_varlen_func(*arguments, **options, return_lse=True)
    assert_attention_matches(result, expected)
    out = torch.zeros_like(q)
    assert aiter.flash_attn_varlen_func(*arguments, 1, **options, out=out) is out
    expected[0][0] = 0
    exact.assert_output_matches(out, expected)


@pytest.mark.parametrize("page_size", [1, 16])
def test_batch_prefill(device, page_size):
    a = attention_arguments(device, [40, 9], [3, 9], page_size=page_size, flat=True)
    out, lse = aiter.mha_batch_prefill_func(
        a["q"], a["k_cache"].squeeze(1), a["v_cache"].squeeze(1), a["qo_indptr"], a["kv_indptr"],
        a["page_table"], 9, 40, causal=True, window_size=(20, -1), return_lse=True,
        kv_last_page_lens=None if page_size == 1 else (a["kv_lens"] - 1) % 16 + 1,
    )  # fmt: skip
    assert_attention_matches((out, lse.T), expected_attention(a | {"window_left": 20}))


def test_paged_decode_among_prefills_ignores_scales_of_16_bit_keys(device):
    a = attention_arguments(device, [40, 9, 20], [1, 4, 1], sm_scale=0.2, window_left=15)
    out, scale = torch.zeros_like(a["q"]), torch.full((1,), 9.0, device=device)
    aiter.paged_attention_v1(
        out, out[:0], a["q"], a["k_cache"], a["v_cache"], 0.2, a["page_table"], a["qo_indptr"],
        a["kv_lens"], 40, None, "auto", "NHD", 0.0, scale, scale, sliding_window=16,
    )  # fmt: skip
    expected = expected_attention(a)
    expected[0][1:5] = 0
    exact.assert_output_matches(out, expected)


def test_paged_decode_on_fp8_bytes_with_heads_first(device):
    k_scale, v_scale = torch.tensor([[0.5], [3.0]], device=device)
    options = {"k_scale": k_scale, "v_scale": v_scale, "logits_soft_cap": 3.0, "sm_scale": 0.2}
    a = attention_arguments(device, [40, 0, 9], flat=True, cache_dtype=aiter.dtypes.fp8, **options)
    out, caches = torch.empty_like(a["q"]), (a["k_cache"], a["v_cache"])

    def run(name, last_page_lens=(a["kv_lens"] - 1) % 16 + 1):
        return aiter.paged_attention_ragged(
            out, out[:0], a["q"], *(raw(cache).transpose(1, 2) for cache in caches), 0.2,
            a["kv_indptr"], a["page_table"], last_page_lens, 16, 1, None, name, "HND",
            3.0, k_scale, v_scale,
        )  # fmt: skip

    exact.assert_output_matches(run("fp8"), expected_attention(a))
    with pytest.raises(ValueError, match="kv_cache_dtype must be 'fp8' or 'fp8_e4m3', got 'auto'"):
        run("auto")
    with pytest.raises(ValueError, match="pages of 16 keys need kv_last_page_lens, got None"):
        run("fp8", None)


def test_paged_decode_with_alibi_into_an_fp8_output(device):
    k_scale, v_scale, out_scale = torch.tensor([[0.5], [3.0], [0.25]], device=device)
    slopes = torch.rand(8, device=device)
    options = {"k_scale": k_scale, "v_scale": v_scale, "alibi_slopes": slopes, "sm_scale": 0.2}
    a = attention_arguments(device, [40, 9], cache_dtype=aiter.dtypes.fp8, **options)

    def run(out, **out_scale):
        return aiter.paged_attention_v1(
            out, out[:0], a["q"], a["k_cache"], a["v_cache"], 0.2, a["page_table"], None,
            a["kv_lens"], 40, slopes, "fp8", "NHD", 0.0, k_scale, v_scale, **out_scale,
        )  # fmt: skip

    out = run(torch.empty_like(a["q"]))
    exact.assert_output_matches(out, expected_attention(a))
    codes = run(torch.empty_like(out, dtype=aiter.dtypes.fp8), fp8_out_scale=out_scale)
    # Half a step of e4m3, and half a step of the bf16 that it is compared with.
    torch.testing.assert_close(codes.float(), out / out_scale, rtol=2**-4 + 2**-8, atol=2**-10)


@pytest.mark.parametrize(
    ("style", "reuses", "nope_first"),
    [(0, True, False), (1, True, True), (0, False, True), (1, False, False)],
)
@pytest.mark.parametrize("name", [name for name in rope.__all__ if "inplace" not in name])
def test_each_rope_function(device, randn, ints, name, style, reuses, nope_first):
    """Where each channel has its own angle, the two of a pair differ."""
    x, y = randn(2, 6, 3, 64).transpose(0, 1), randn(6, 2, 1, 64)
    freqs = torch.rand(12, 1, 1, 8 if reuses else 16, device=device) * 6
    positions, offsets = torch.randint(6, (2, 6, 2), device=device)
    angles = exact.for_each_channel(freqs, style == 0) if reuses else freqs
    at = torch.arange(6, device=device)[:, None]
    if "positions" in name:
        at = positions + offsets if "offsets" in name else positions
    elif "thd" in name:
        x, at = x[:, 0], ints(0, 1, 0, 1, 2, 3)

    def turned(part, at):
        rows = angles[at, 0].double()
        return exact.rotated(part, rows.cos(), rows.sin(), style == 0, nope_first)

    if "2d" in name:
        x = x.transpose(0, 1)
        by_row, by_column = x.chunk(2, -1)
        expected = [torch.cat([turned(by_row, at.T // 3), turned(by_column, at.T % 3)], -1)]
    else:
        expected = [turned(each, at) for each in ((x, y) if "2c" in name else (x,))]
    cos, sin = freqs.cos(), freqs.sin()
    known = {
        "input": x, "input_x": x, "input_y": y, "freqs": freqs, "cos": cos, "sin": sin,
        "positions": positions, "offsets": offsets, "cu_seqlens": ints(0, 2, 6), "img_height": 2,
        "img_width": 3, "cos_h": cos, "sin_h": sin, "cos_w": cos, "sin_w": sin,
        "rotate_style": style, "reuse_freqs_front_part": reuses, "nope_first": nope_first,
        "transpose_output": True,
    }  # fmt: skip

    def call(function):
        return function(*(known[each] for each in inspect.signature(function).parameters))

    results = call(getattr(aiter, name))
    call(getattr(aiter, f"{name}_inplace"))
    results = results if "2c" in name else [results]
    for result, written, values in zip(results, (x, y), expected, strict=False):
        exact.assert_rounded(result, values)
        assert_same_bits(written, result)
        assert result.transpose(0, 1).is_contiguous() or "thd" in name or "2d" in name


def test_rotary_embedding_with_offsets(device, randn):
    packed, angles = randn(2, 3, 3 * 64), torch.rand(12, 16, device=device) * 6
    positions, offsets = torch.randint(6, (2, 2, 3), device=device)
    rows = exact.for_each_channel(angles, False)[positions + offsets][:, :, None].double()
    expected = exact.rotated(packed.view(2, 3, 3, 64), rows.cos(), rows.sin(), False, True)
    tables = angles.cos(), angles.sin()
    aiter.batched_rotary_embedding(
        positions, *packed.split(128, -1), 64, *tables, False, True, 32, offsets
    )
    exact.assert_rounded(packed, expected.flatten(2))


def assert_quantised(codes, scales, values):
    """With a scale for each row, and to within half a step."""
    is_fp8 = codes.is_floating_point()
    largest, scaled = torch.finfo(codes.dtype).max if is_fp8 else 127, values / scales
    torch.testing.assert_close(
        scales.double(), values.abs().amax(-1, True) / largest, rtol=1e-5, atol=0
    )
    step = 1
    if is_fp8:
        step = scaled.abs().clamp(min=torch.finfo(codes.dtype).tiny).log2().floor().exp2() / 8
    assert ((codes.double() - scaled).abs() <= 0.501 * step).all()


@pytest.mark.parametrize("dtype", [torch.int8, OCP, FNUZ])
def test_norms_with_a_scale_for_each_token(device, randn, dtype):
    (x, residual), weight = randn(2, 3, 128), randn(128)
    out, scales = torch.empty_like(x, dtype=dtype), torch.empty(3, 1, device=device)
    aiter.rmsnorm2d_fwd_with_dynamicquant(out, x, scales, weight, 1e-5)
    assert_quantised(out, scales, torch.rms_norm(x.double(), (128,), weight.double(), 1e-5))
    total, summed = x.double() + residual, torch.empty_like(x)
    aiter.rmsnorm2d_fwd_with_add_dynamicquant(out, x, residual, summed, scales, weight, 1e-5)
    assert_quantised(out, scales, torch.rms_norm(total, (128,), weight.double(), 1e-5))
    exact.assert_rounded(summed, total)


@pytest.mark.parametrize("asm_layout", [False, True])
@pytest.mark.parametrize("dtype", [torch.int8, OCP, FNUZ])
def test_a_cache_with_a_scale_for_each_token(device, randn, asm_layout, dtype):
    (key, value), slots = randn(2, 3, 2, 64), torch.tensor([37, 2, 16], device=device)
    k_cache = torch.zeros(3, 2, 4, 16, 16, dtype=dtype, device=device)
    v_cache = k_cache.new_zeros((3, 2, 1, 64, 16) if asm_layout else (3, 2, 64, 16))
    scales = torch.zeros((2, 3, 2, 16) if asm_layout else (2, 2, 48), device=device)
    aiter.reshape_and_cache_with_pertoken_quant(
        key, value, k_cache, v_cache, *scales, slots, asm_layout
    )
    pages, rows = slots // 16, slots % 16
    written = [
        (each[pages, :, rows] if asm_layout else each.T[slots])[..., None] for each in scales
    ]
    keys = raw(k_cache)[pages, :, :, rows].flatten(2)
    values = raw(v_cache).view(3, 2, 64, 16)[pages, :, :, rows]
    assert_quantised(keys.view(dtype), written[0], key.double())
    assert_quantised(values.view(dtype), written[1], value.double())


@pytest.mark.parametrize("way", ["swa_dest_row", "swa_block_tables", "state_slot_mapping"])
@pytest.mark.parametrize("head_dim", [512, 192])
def test_keys_also_go_to_the_sliding_window_cache(ints, device, way, head_dim):
    a = v4_arguments(device, tokens=3, head_dim=head_dim) | {"positions": ints(5, 9, 2).long()}
    run_and_check_v4(a)
    k_nope, k_rope = a.pop("k_nope_scale_buff"), a.pop("k_rope_buff")
    where = {
        "swa_dest_row": {"swa_dest_row": ints(9, 0, 2)},
        "swa_block_tables": {"swa_block_tables": ints([0, 1], [1, 2]), "swa_block_size": 4},
        "state_slot_mapping": {"state_slot_mapping": ints(0, 2)},
    }[way]
    rows = (3, 4) if way == "state_slot_mapping" else (12,)
    nope, turned = (keys.new_zeros(*rows, keys.shape[-1]) for keys in (k_nope, k_rope))
    *_, returned, returned_rope = aiter.fused_qk_norm_rope_group_quant(
        **a, swa_nope_scale_buff=nope, swa_rope_buff=turned, batch_id_per_token=ints(1, -1, 0),
        **where,
    )  # fmt: skip
    used = (head_dim - 64) // 64 * (64 + 2)  # each group's codes, and its scale twice
    assert_same_bits(returned[..., :used], k_nope[..., :used])
    assert_same_bits(returned_rope, k_rope)
    for cache, keys in ((nope[..., :used], k_nope[..., :used]), (turned, k_rope)):
        expected = torch.zeros_like(raw(cache).flatten(0, -2))
        expected[[9, 2]] = raw(keys)[[0, 2], 0]
        assert torch.equal(raw(cache).flatten(0, -2), expected)
