"""The gated activations."""

import pytest
import torch
from awkward import BF16, FNUZ, FP16, OCP, assert_refused, every_other, expanded, misaligned

from aiter_like.ops import activation as ops
from aiter_like.testing import Guards, assert_same_bits, marked
from aiter_like.testing.activation.cases import assert_activation_matches, run_and_check_quantized

NAMES = ("silu", "gelu", "gelu_tanh", "swigluoai")


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("name", NAMES)
def test_strided_rows_match_float64(device, on_gpu, name, dtype):
    guards, rows = Guards(), 1999 if on_gpu else 65
    input = guards.around((4 * torch.randn(rows, 2 * 1032, device=device)).to(dtype))
    out = guards.around(marked((rows, 1032), dtype, device))
    assert getattr(ops, f"{name}_and_mul")(input, out) is out
    assert_activation_matches(out, input, name, interleaved=name == "swigluoai")
    guards.assert_intact()


@pytest.mark.parametrize("shape", [(16,), (2, 3, 32), (0, 16), (2, 0, 16), (3, 0)])
def test_any_leading_axes_are_rows(device, shape):
    input = torch.randn(shape, device=device).to(BF16)
    assert_activation_matches(ops.silu_and_mul(input), input)


@pytest.mark.parametrize("name", NAMES)
def test_nan_stays_nan_and_large_gates_do_not_become_it(device, name):
    input = torch.ones(6, 16, device=device, dtype=BF16)
    input[:5, 0] = torch.tensor([1e30, -1e30, -100, 0, torch.nan])
    input[5, 8:10] = torch.nan
    out = getattr(ops, f"{name}_and_mul")(input)
    assert_activation_matches(out, input, name, interleaved=name == "swigluoai")


def test_the_clamped_form_takes_other_constants_and_halves(device):
    input = (4 * torch.randn(3, 64, device=device)).to(BF16)
    options = {"alpha": 1.2, "limit": 3.0, "interleaved": False}
    assert_activation_matches(
        ops.swigluoai_and_mul(input, **options), input, "swigluoai", **options
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("dtype", "scales", "options"),
    [
        (OCP, torch.float32, {}),
        (FNUZ, torch.float32, {"group_size": 64, "power_of_two": True, "limit": 2.0}),
        (OCP, torch.uint8, {"group_size": 32, "activation": "swigluoai", "interleaved": True}),
    ],
)
def test_results_are_quantised_in_groups(device, dtype, scales, options):
    input = (3 * torch.randn(5, 768, device=device)).to(BF16)
    input[1] = 0
    guards, groups = Guards(), 384 // options.get("group_size", 128)
    out = guards.around(marked((5, 384), dtype, device))
    by_column = guards.around(marked((groups, 5), scales, device)).T
    run_and_check_quantized(input, out=out, scales=by_column, **options)
    guards.assert_intact()


def test_they_trace_and_refuse_a_backward_pass(device):
    def step(x):
        return ops.gelu_and_mul(x), *ops.act_and_mul_quant(x)

    x = torch.randn(3, 256, device=device).to(BF16)
    traced = torch.compile(step, fullgraph=True, backend="aot_eager")
    for ours, eager in zip(traced(x), step(x), strict=True):
        assert_same_bits(ours, eager)
    with pytest.raises(RuntimeError, match="silu_and_mul"):
        ops.silu_and_mul(x.requires_grad_()).sum().backward()


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("input", torch.Tensor.float, TypeError, "input must"),
        ("input", lambda x: x[..., :24], ValueError, "multiple of 16 columns, got 24"),
        ("input", lambda x: x[:, :2], ValueError, "input must have its rows equally far apart"),
        ("input", misaligned, ValueError, "input must"),
        ("out", every_other, ValueError, "out must"),
        ("out", expanded, ValueError, "out must not overlap itself"),
        ("out", lambda x: x[..., :64], ValueError, r"out must .*\[2, 3, 128\]"),
        ("scales", torch.Tensor.double, TypeError, "scales must"),
        ("group_size", lambda _: 48, ValueError, "group_size must be 32, 64 or 128"),
        ("activation", lambda _: "relu", ValueError, "activation must be 'silu'.* got 'relu'"),
        ("activation", lambda _: "swigluoai", ValueError, "interleaved must be given"),
        ("limit", lambda _: -1.0, ValueError, "limit must be positive"),
    ],
)
def test_bad_arguments_are_refused(device, name, spoil, error, message):
    a = {
        "input": torch.randn(2, 3, 256, device=device).to(BF16),
        "out": marked((2, 3, 128), OCP, device),
        "scales": marked((2, 3, 1), torch.float32, device),
    }
    assert_refused(ops.act_and_mul_quant, a, name, spoil, error, message)


def test_out_may_not_be_part_of_the_input(device):
    input = torch.ones(2, 32, device=device, dtype=BF16)
    with pytest.raises(ValueError, match=r"^silu_and_mul: out .*input"):
        ops.silu_and_mul(input, input[:, :16])
