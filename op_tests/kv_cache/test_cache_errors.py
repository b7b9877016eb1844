"""Bad input to the fused MLA cache op and the gather: right or refused."""

import pytest
import torch

import aiter_like
from aiter_like import fused_qk_norm_rope_group_quant_concat_and_cache_mla as fused
from aiter_like.testing.cache.cases import (
    assert_fused_matches,
    cloned,
    format_of,
    fused_arguments,
    fused_expected,
)


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape)


REFUSALS = [
    ("q_nope", torch.Tensor.float, TypeError, "dtype bfloat16 or float16, got float32"),
    ("q_nope", lambda x: x[0], ValueError, r"shape \[tokens, heads, latent_dim\], got \[3, 512\]"),
    ("q_nope", misaligned, ValueError, "aligned to 16 bytes, got .* 2 bytes past"),
    ("q_nope", lambda x: None, TypeError, "be a tensor, got NoneType"),
    ("q_nope", lambda x: x.to("meta"), ValueError, "GPU or the CPU, got meta"),
    ("q_pe", lambda x: x[:4], ValueError, r"\[tokens=5, heads=3, rope_dim\], got \[4, 3, 64\]"),
    ("q_pe", lambda x: x[:, :1].expand_as(x), ValueError, "not overlap itself"),
    ("kv_c", lambda x: x[:, 0], ValueError, r"\[tokens=5, kv_heads, latent_dim=512\], got"),
    ("kv_c", torch.Tensor.half, TypeError, "dtype bfloat16, got float16"),
    ("kv_c", lambda x: x.repeat(1, 1, 2)[..., ::2], ValueError, "stride 1 on its last axis"),
    ("kv_c", lambda x: x.to("meta"), ValueError, "GPU or the CPU, got meta"),
    ("kv_c", lambda x: x.float().to_sparse(), ValueError, "dense tensor with storage"),
    ("k_pe", lambda x: x[..., :32], ValueError, r"rope_dim=64\], got \[5, 1, 32\]"),
    ("k_weight", lambda x: None, TypeError, "be a tensor, got NoneType"),
    ("k_weight", torch.Tensor.float, TypeError, "dtype bfloat16, got float32"),
    ("q_weight", lambda x: x[:448], ValueError, r"\[latent_dim=512\], got \[448\]"),
    ("kv_cache", lambda x: x.view(torch.float8_e5m2), TypeError, "e2m1fn_x2, got float8_e5m2"),
    ("kv_cache", lambda x: x.view(torch.uint8), TypeError, "got uint8"),
    ("kv_cache", lambda x: x[..., :512], ValueError, r"latent_dim\+rope_dim=576\], got"),
    ("q_out", lambda x: x.view(torch.float16), TypeError, "got float16"),
    ("q_out", lambda x: x[:1].expand_as(x), ValueError, "not overlap itself"),
    ("slot_mapping", lambda x: x.repeat(2), ValueError, "at most tokens=5 slots, got 10"),
    ("slot_mapping", torch.Tensor.float, TypeError, "int32 or int64, got float32"),
    ("slot_mapping", torch.Tensor.tolist, TypeError, "be a tensor, got list"),
    ("q_scale", lambda x: 1.0, TypeError, "be a tensor, got float"),
    ("q_scale", lambda x: x.repeat(2), ValueError, r"one element, got shape \[2\]"),
    ("q_scale", lambda x: torch.complex(x, x).conj().imag, ValueError, "resolve_neg"),
    ("positions", lambda x: x[:4], ValueError, r"\[tokens=5\], got \[4\]"),
    ("cos_cache", lambda x: x.repeat(1, 2), ValueError, r"rope_dim/2=32\], got \[4096, 64\]"),
    ("sin_cache", lambda x: x[:9], ValueError, r"shape of cos_cache, \[4096, 32\], got \[9, 32\]"),
    ("sin_cache", torch.Tensor.float, TypeError, "dtype bfloat16, got float32"),
    ("eps", lambda x: -1.0, ValueError, "at least 0 and finite in float32, got -1"),
    ("eps", lambda x: float("nan"), ValueError, "at least 0 and finite in float32, got nan"),
    ("eps", torch.tensor, TypeError, "be a float, got Tensor"),
    ("group_size", lambda x: 16, ValueError, "32, 64 or 128, got 16"),
    ("group_size", float, TypeError, "be an int, got float"),
    ("is_neox", lambda x: None, TypeError, "be a bool, got NoneType"),
    ("k_pe_cache", lambda x: x[:1], ValueError, r"\[pages=2, page_size=16, kv_heads=1"),
]


@pytest.mark.parametrize(("name", "spoil", "error", "message"), REFUSALS)
def test_a_bad_argument_is_refused_by_name_and_nothing_is_written(
    device, name, spoil, error, message
):
    arguments = fused_arguments(device, has_k_pe_cache=True)
    before = cloned(arguments)
    with pytest.raises(error, match=f"^{fused.__name__}: {name} must .*{message}"):
        fused(**{**arguments, name: spoil(arguments[name])})
    assert_fused_matches(arguments, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_dtype": None, "q_dtype": torch.float8_e4m3fn}, "q_out must be bfloat16 when"),
        ({"latent_dim": 1088}, "up to 1024, got 1088"),
        ({"latent_dim": 448, "group_size": 128}, "multiple of group_size=128"),
        ({"rope_dim": 48}, "q_pe must be 32, 64 or 128 wide, got 48"),
    ],
)
def test_unsupported_combinations_are_refused(device, options, message):
    with pytest.raises(ValueError, match=message):
        fused(**fused_arguments(device, **options))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("slot_mapping", 32),
        ("slot_mapping", 2**32 + 1),
        ("positions", 4096),
        ("positions", 2**32),
        ("positions", -1),
    ],
)
def test_a_bad_index_skips_its_token_and_raises_once(device, name, index):
    arguments = fused_arguments(device, has_k_pe_cache=True)
    skipped = cloned(arguments)
    skipped["slot_mapping"][3] = -1
    expected = fused_expected(skipped)
    arguments[name][3] = index

    fused(**arguments)

    with pytest.raises(IndexError, match=f"^{fused.__name__}: {name} holds"):
        aiter_like.synchronize()
    aiter_like.synchronize()
    indices = {key: arguments[key] for key in ("slot_mapping", "positions")}
    assert_fused_matches(arguments, {**expected, **indices})


def test_a_fault_is_raised_by_the_next_op_of_any_family(device):
    from aiter_like.bench.floor import move_bytes

    cache = fused_arguments(device, cache_dtype=torch.bfloat16)["kv_cache"]
    source, copy = torch.rand(2, 1000, 4, device=device)
    values = aiter_like.dequantize_mla_cache(cache, torch.tensor([99], device=device))
    assert values.count_nonzero().item() == 0  # which also waits for the kernel

    with pytest.raises(IndexError, match=r"^dequantize_mla_cache: slots holds a slot past"):
        move_bytes(source, copy)

    move_bytes(source, copy)
    assert torch.equal(copy, source)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layout": "B"}, ValueError, "layout must be .*, got 'B'"),
        ({"group_size": 48}, ValueError, "group_size must be"),
        ({"rope_dim": 576}, ValueError, "rope_dim=576"),
        ({"dtype": torch.float32}, TypeError, "dtype must be bfloat16 or float16"),
        ({"layout": "concat"}, TypeError, "'concat' cache must be 16-bit"),
        ({"slots": None}, TypeError, "slots must be a tensor, got NoneType"),
        ({"slots": torch.tensor(1)}, ValueError, "slots must have 1 axes"),
        ({"k_pe_cache": 3}, TypeError, "k_pe_cache must be a tensor, got int"),
        ({"k_pe_cache": torch.tensor(1)}, ValueError, "k_pe_cache must have 4 axes"),
        ({"out": 3, "dtype": torch.float16}, TypeError, "out must be a tensor, got int"),
    ],
)
def test_dequantize_refuses_what_does_not_fit(device, options, error, message):
    a = fused_arguments(device)
    with pytest.raises(error, match=f"^dequantize_mla_cache: .*{message}"):
        aiter_like.dequantize_mla_cache(
            a["kv_cache"], **{"slots": a["slot_mapping"], **format_of(a), **options}
        )


@pytest.mark.gpu
def test_tensors_on_mixed_devices_are_refused(device):
    a = fused_arguments(device)
    with pytest.raises(ValueError, match=r"positions must be on cuda:\d like q_nope, got cpu"):
        fused(**{**a, "positions": a["positions"].cpu()})
