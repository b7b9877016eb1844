"""The norms: what they compute, and what they refuse."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiter_like
from aiter_like.compat.aiter.ops import rmsnorm as aiter
from aiter_like.ops import norm
from aiter_like.testing import assert_rounded_alike, assert_same_bits, marked
from aiter_like.testing.norm import reference
from aiter_like.testing.quantize.reference import as_stored, quantize
from aiter_like.testing.reference import cast, raw
from op_tests.awkward import (
    BF16,
    FNUZ,
    FP8_TYPES,
    FP16,
    FP32,
    OCP,
    assert_refused,
    between_guards,
    every_other,
    expanded,
    misaligned,
    picker,
)

FORMS = [
    "rmsnorm",
    "gemma_rmsnorm",
    "fused_add_rmsnorm",
    "gemma_fused_add_rmsnorm",
    "rmsnorm_quant",
    "fused_add_rmsnorm_quant",
    "layernorm",
    "layernorm_quant",
]


def arguments_for(device, name, shape=(5, 256), dtype=BF16, fp8=OCP, parameter_dtype=FP32):
    def normal(*size, dtype=dtype):
        return torch.randn(size, dtype=dtype, device=device)

    a = {"input": normal(*shape), "eps": 1e-5}
    if "layer" in name:
        a["input"] += 3
        a["gemma"], a["beta"] = (normal(shape[-1], dtype=parameter_dtype) for _ in range(2))
    else:
        a["weight"] = normal(shape[-1])
    if "add" in name:
        a["residual"] = normal(*shape)
    if "quant" in name:
        a["out"], a["scale"] = marked(shape, fp8, device), 2**-7
    elif "add" not in name:
        a["out"] = marked(shape, dtype, device)
    return a


def run_and_check(name, a):
    """Returns the normalised rows."""
    x, residual = a["input"].clone(), a["residual"].clone() if "residual" in a else None
    if "layer" in name:
        expected = reference.layernorm(x, a["gemma"], a["beta"], a["eps"]) / a.get("scale", 1)
    else:
        options = {"residual": residual, "is_gemma": "gemma" in name}
        expected = reference.rmsnorm(x, a["weight"], a["eps"], **options) / a.get("scale", 1)
    getattr(norm, name)(**a)
    out = a.get("out", a["input"])
    atol = 1e-5 / a.get("scale", 1) if "beta" in a else 0
    if out.dtype == FP32:
        torch.testing.assert_close(out, expected, rtol=2e-6, atol=float(atol))
    else:
        assert_rounded_alike(out, cast(expected, out.dtype), atol=atol)
    if residual is not None:
        assert_same_bits(a["residual"], x + residual)
    if "out" in a:
        assert_same_bits(a["input"], x)
    return out


@pytest.mark.quick
@pytest.mark.parametrize("width", [1, 8, 111, 128, 520, 1024, 3584, 16392, 65536])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_at_every_kind_of_width(device, name, width):
    run_and_check(name, arguments_for(device, name, (2, width), FP16 if width % 3 else BF16))


@pytest.mark.quick
@settings(max_examples=60)
@given(data=st.data())
def test_fp32_inputs_fp32_weights_and_no_weight(device, data):
    pick = picker(data)
    name, dtype = pick(*FORMS), pick(FP32, BF16, FP16)
    weight_dtype = pick(FP32, *([BF16, FP16] if dtype == FP32 else []))
    width = pick(111, 128, 3584, 16392)
    a = arguments_for(device, name, (3, width), dtype, parameter_dtype=weight_dtype)
    if "weight" in a:
        a["weight"] = pick(torch.randn(width, device=device).to(weight_dtype), None)
    a, guards = between_guards(a, pick(16, 1))
    run_and_check(name, a)
    guards.assert_intact()


@settings(max_examples=120)
@given(data=st.data())
def test_strides_and_alignment_change_no_bit(device, data):
    pick = picker(data)
    name, dtype = pick(*FORMS), pick(BF16, FP16)
    width = data.draw(st.integers(1, 300)) * pick(1, 8, 64)
    shape = (*pick((1,), (3,), (2, 3), (19,) if width < 999 else (2,)), width)
    dense = arguments_for(device, name, shape, dtype, pick(*FP8_TYPES), pick(FP32, dtype))
    if "scale" in dense and pick(True, False):
        dense["scale"] = torch.full((1,), 0.25, device=device)
    strided, guards = between_guards(dense, pick(1, 4, 16))

    assert_same_bits(run_and_check(name, strided), run_and_check(name, dense))

    guards.assert_intact()


@pytest.mark.parametrize("width", [16392, 40000])
def test_a_wide_row_has_the_same_bits_held_or_read_again(device, width):
    a = arguments_for(device, "rmsnorm", (2, width))
    held = aiter_like.rmsnorm(a["input"], a["weight"])
    assert_same_bits(aiter_like.rmsnorm(misaligned(held).copy_(a["input"]), a["weight"]), held)


@pytest.mark.parametrize("width", [64, 7168])
def test_a_row_does_not_depend_on_its_batch(device, width):
    a = arguments_for(device, "rmsnorm", (70, width))
    whole = aiter_like.rmsnorm(a["input"], a["weight"])
    assert_same_bits(aiter_like.rmsnorm(a["input"][41:42], a["weight"]), whole[41:42])


@pytest.mark.parametrize("width", [128, 100, 40000])
def test_out_may_be_the_input(device, width):
    a = arguments_for(device, "rmsnorm", (3, width))
    expected = aiter_like.rmsnorm(a["input"], a["weight"])
    assert_same_bits(aiter_like.rmsnorm(a["input"], a["weight"], out=a["input"]), expected)


def test_rows_past_32_bit_offsets(device, on_gpu):
    if on_gpu:
        x = torch.ones(175000, 12288, dtype=FP16, device=device)
    else:  # pages that are never touched cost nothing
        x = torch.empty(2**31 + 12288, dtype=FP16).as_strided((3, 12288), (2**30, 1)).fill_(1)
    x[-1] = 4
    aiter_like.rmsnorm(x, x[0].clone(), out=x)
    assert (x[-1] == 1).all()


def test_heads_sliced_from_packed_qkv(device):
    qkv = torch.randn(4, 48, 128, device=device).bfloat16()
    before, q, weight = qkv.clone(), qkv[:, :32], qkv[0, 40].clone()
    expected = aiter_like.rmsnorm(q.contiguous(), weight)
    aiter_like.rmsnorm(q, weight, out=q)
    assert_same_bits(qkv, torch.cat([expected, before[:, 32:]], 1))


@pytest.mark.parametrize("width", [3584, 16384])
def test_adding_ones(device, width):
    x, residual, weight = torch.ones(3, 2, width, dtype=BF16, device=device)
    aiter_like.fused_add_rmsnorm(x, residual, weight[0])
    assert (x == 1).all()
    assert (residual == 2).all()


def test_layernorm_of_a_row_far_from_zero(device):
    """A variance taken as mean(x^2) - mean(x)^2 would lose every digit here."""
    a = arguments_for(device, "layernorm", (2, 1024), FP16)
    a["input"] = (2000 + torch.randint(2, (2, 1024), device=device)).half()
    run_and_check("layernorm", a)


@pytest.mark.parametrize("dtype", FP8_TYPES)
def test_quantising_saturates_at_the_range_of_out(device, dtype):
    x = torch.tensor([[1, -1] * 4], dtype=BF16, device=device)
    out = marked((1, 8), dtype, device)
    aiter_like.rmsnorm_quant(out, x, x[0].abs(), 1e-9)
    assert torch.equal(out.float(), x.float() * torch.finfo(dtype).max)


@pytest.mark.parametrize("name", FORMS)
def test_no_rows(device, name):
    assert run_and_check(name, arguments_for(device, name, (0, 64))).shape == (0, 64)


@pytest.mark.parametrize(
    ("op", "name", "spoil", "error", "message"),
    [
        ("rmsnorm", "input", torch.Tensor.double, TypeError, "input must have dtype bfloat16, "),
        ("rmsnorm", "input", lambda x: x[0], ValueError, r"input must have shape \[tokens, width"),
        ("rmsnorm", "input", every_other, ValueError, "input must have stride 1"),
        ("rmsnorm", "input", lambda x: x.new_empty(5, 65544), ValueError, "1 to 65536 wide"),
        ("rmsnorm", "weight", lambda x: x[:8], ValueError, r"\[width=256\], got \[8\]"),
        ("rmsnorm", "weight", torch.Tensor.half, TypeError, "weight must have dtype bfloat16"),
        ("rmsnorm", "out", lambda x: x[:4], ValueError, "out must have the shape of input"),
        ("rmsnorm", "out", expanded, ValueError, "out must not overlap itself"),
        ("gemma_rmsnorm", "out", lambda x: x.view(FP16), TypeError, "out must have dtype bfloat16"),
        ("gemma_rmsnorm", "eps", lambda x: -1, ValueError, "eps must be at least 0"),
        ("fused_add_rmsnorm", "input", expanded, ValueError, "input must not overlap itself"),
        ("fused_add_rmsnorm", "residual", torch.Tensor.half, TypeError, "residual must have dtype"),
        ("fused_add_rmsnorm_quant", "residual", lambda x: None, TypeError, "must be a tensor"),
        ("rmsnorm_quant", "out", raw, TypeError, "out must have dtype float8_e4m3fn, .*got uint8"),
        ("rmsnorm_quant", "scale", lambda x: 0.0, ValueError, "scale must be positive"),
        ("layernorm", "beta", torch.Tensor.bfloat16, TypeError, "beta must have dtype float32"),
    ],
)
def test_a_bad_argument_is_refused_by_name(device, op, name, spoil, error, message):
    assert_refused(getattr(aiter_like, op), arguments_for(device, op), name, spoil, error, message)


# ---- aiter's forms.


def test_aiters_plain_forms(device):
    a = arguments_for(device, "fused_add_rmsnorm")
    x, residual, weight = a["input"], a["residual"], a["weight"]
    out, total = torch.empty_like(x), misaligned(x)
    aiter.rmsnorm(out, x, weight, 0.1, gemma_norm=True)
    assert_same_bits(out, aiter_like.gemma_rmsnorm(x, weight, 0.1))
    expected = aiter_like.rmsnorm(x, weight, 0.1)
    assert_same_bits(aiter.rms_norm(x[None, None], weight, 0.1), expected[None, None])
    with pytest.raises(NotImplementedError, match="use_model_sensitive_rmsnorm"):
        aiter.rmsnorm2d_fwd(x, weight, 0.1, 1)

    aiter.rmsnorm2d_fwd_with_add(out, x, residual, total, weight, 0.1)
    aiter_like.fused_add_rmsnorm(x, residual, weight, 0.1)
    assert_same_bits(out, x)
    assert_same_bits(total, residual)


@pytest.mark.quick
@given(data=st.data())
def test_aiters_quantising_forms_compute_the_scales(device, data):
    pick = picker(data)
    group_size, width, dtype = pick(0, 32, 64, 128), pick(128, 384, 4096, 16512), pick(BF16, FP16)
    out_dtype, scale_dtype = pick(torch.int8, OCP, FNUZ), pick(FP32, torch.uint8)
    shuffle = pick(False, True) and (scale_dtype == FP32 or group_size != 32)
    a = arguments_for(device, "fused_add_rmsnorm", (3, width), dtype)
    a["out"], a["total"] = marked((3, width), out_dtype, device), marked((3, width), dtype, device)
    a, guards = between_guards(a, pick(1, 16))
    scales = guards.around(marked((3, width // (group_size or width)), scale_dtype, device), [1, 0])
    x, residual = a["input"], pick(None, a["residual"])
    options = (a["weight"], 1e-5, group_size, shuffle, pick(False, True))

    if residual is None:
        aiter.rmsnorm_quant(a["out"], x, scales, *options)
    else:
        aiter.add_rmsnorm_quant(a["out"], x, residual, a["total"], scales, *options)
        assert_same_bits(a["total"], x + residual)

    normed = reference.rmsnorm(x, a["weight"], 1e-5, residual=residual, is_gemma=options[-1])
    quantized, factors = quantize(
        normed, out_dtype, group_size or width, 1e-10, scale_dtype != FP32
    )
    ours = scales.view(-1, 3).T if shuffle else scales
    stored = as_stored(factors, scale_dtype).view(scale_dtype)
    torch.testing.assert_close(ours, stored, rtol=2e-6, atol=0)
    assert_rounded_alike(a["out"], quantized, atol=1 if out_dtype == torch.int8 else 0)
    guards.assert_intact()
