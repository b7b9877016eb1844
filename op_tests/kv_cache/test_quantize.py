"""Quantisation in groups: alone, into packed caches, and fused for DeepSeek-V4."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aiter_like
from aiter_like.compat.aiter.ops import fused_qk_norm_rope_cache_quant as aiter_v4
from aiter_like.compat.aiter.ops.quant import per_group_quant_hip
from aiter_like.testing import Guards, assert_same_bits, relative_error
from aiter_like.testing.paged.cases import run_and_check
from aiter_like.testing.quantize import cases, reference
from aiter_like.testing.reference import group_dequantize, raw
from op_tests.awkward import (
    BF16,
    FNUZ,
    FP16,
    FP32,
    INDEX_TYPES,
    OCP,
    assert_refused,
    assert_skipped_with_fault,
    between_guards,
    cloned,
    misaligned,
    picker,
)

GROUPS, FLASHMLA = "dynamic_per_group_scaled_quant", "quantize_and_cache_mla"
INDEXER, GATHER = "indexer_k_quant_and_cache", "cp_gather_indexer_k_quant_cache"
V4, V4_KEYS = "fused_qk_norm_rope_group_quant", "fused_kv_norm_rope_group_quant"
E8M0 = torch.float8_e8m0fnu
LAYOUTS = ("flashmla_v32", "flashmla_v4")


def check(name, arguments):
    run_and_check(getattr(aiter_like, name), getattr(reference, name), arguments, exact=True)


def with_guarded_pages(arguments, gap):
    """Every tensor between guards, but with contiguous pages that lie `2 * gap` bytes apart."""
    cache = arguments.pop("kv_cache")
    arguments, guards = between_guards(arguments, 16)
    arguments["kv_cache"] = guards.around(cache.flatten(1), [1, gap]).view(cache.shape)
    return arguments, guards


@pytest.mark.quick
@given(data=st.data())
def test_groups_between_guards(device, data):
    pick = picker(data)
    group_size, scale_dtype = pick(32, 64, 128), pick(FP32, E8M0, torch.uint8)
    a = cases.group_arguments(
        device,
        rows=pick((1,), (37,), (2, 3)),
        width=group_size * pick(1, 3, 56),
        group_size=group_size,
        dtype=pick(BF16, FP16),
        out_dtype=pick(torch.int8, OCP, FNUZ),
        scale_dtype=scale_dtype,
        shuffle_scale=pick(False, True) and (scale_dtype == FP32 or group_size != 32),
    )
    guards, outer = Guards(), [1] + [0] * (a["out"].dim() - 2)
    for name, margin in [("input", 8), ("out", pick(4, 16)), ("scales", 1 - a["shuffle_scale"])]:
        a[name] = guards.around(a[name], [*outer, margin])
    if pick(False, True):
        a["num_rows"] = torch.tensor([pick(-1, 0, 2, 2**30)], dtype=torch.int32, device=device)
        a["num_rows_factor"] = pick(1, 8)
    check(GROUPS, a)
    guards.assert_intact()


@pytest.mark.parametrize("scale_type", [FP32, E8M0])
@pytest.mark.parametrize("dtype", [torch.int8, OCP, FNUZ])
def test_groups_of_zeros_tiny_values_and_ones(device, dtype, scale_type):
    x = torch.tensor([0, 1e-38, 1], device=device).repeat_interleave(64)[None].bfloat16()
    quantized, scales = per_group_quant_hip(x, None, dtype, 64, scale_type=scale_type)
    assert ((scales.float() > 0) & scales.float().isfinite()).all()
    expected = x.float().round()
    torch.testing.assert_close(group_dequantize(quantized, scales), expected, rtol=2e-7, atol=0)


def test_aiters_static_scale_is_refused(device):
    x = torch.ones(1, 128, dtype=BF16, device=device)
    with pytest.raises(NotImplementedError, match="per_group_quant_hip: scale"):
        per_group_quant_hip(x, x)


@pytest.mark.quick
@given(data=st.data())
def test_flashmlas_layouts_byte_for_byte(device, data):
    pick = picker(data)
    a = cases.flashmla_arguments(
        device,
        pick(*LAYOUTS),
        tokens=pick(0, 1, 23),
        page_size=pick(1, 3, 64),
        dtype=pick(BF16, FP16),
        cache_dtype=pick(torch.uint8, torch.int8, OCP),
    )
    a["kv_c"][:1, :128], a["kv_c"][:1, 128:256], a["slot_mapping"][2::5] = 0, 448, -1
    a["slot_mapping"] = a["slot_mapping"][: pick(None, 9)].to(pick(*INDEX_TYPES))
    a["kv_cache"] = a["kv_cache"][:, :, pick(0, slice(None))]
    a, guards = with_guarded_pages(a, pick(4, 288))
    check(FLASHMLA, a)
    guards.assert_intact()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_flashmlas_layouts_read_back(device, layout):
    a = cases.flashmla_arguments(device, layout, tokens=40)
    aiter_like.quantize_and_cache_mla(**a)
    rows = aiter_like.dequantize_mla_cache(a["kv_cache"], a["slot_mapping"], layout)[:, 0]
    assert relative_error(rows[:, :-64], a["kv_c"]) < 0.03
    assert_same_bits(rows[:, -64:], a["k_pe"])


@pytest.mark.quick
@given(data=st.data())
def test_the_indexers_cache_between_guards(device, data):
    pick = picker(data)
    preshuffle = pick(False, True)
    a = cases.indexer_arguments(
        device,
        tokens=pick(0, 1, 50),
        head_dim=pick(128, 256),
        group_size=pick(32, 128),
        page_size=pick(16, 64) if preshuffle else pick(1, 3, 64),
        dtype=pick(BF16, FP16),
        cache_dtype=pick(OCP, FNUZ),
        scale_fmt=pick("ue8m0", "", None),
        preshuffle=preshuffle,
    )
    a["k"][:1], a["slot_mapping"][2::5] = 0, -1
    shortened = pick("k", "slot_mapping")
    a[shortened] = a[shortened][:45]
    a, guards = with_guarded_pages(a, pick(4, 16))
    check(INDEXER, a)
    guards.assert_intact()


@pytest.mark.quick
@given(data=st.data())
def test_gathering_the_indexers_cache_between_guards(device, data):
    pick = picker(data)
    preshuffle = pick(False, True)
    a = cases.gather_arguments(
        device,
        data.draw(st.lists(st.integers(0, 150), min_size=1, max_size=4)),
        head_dim=pick(128, 256),
        groups=pick(1, 4),
        page_size=pick(16, 64) if preshuffle else pick(1, 7),
        preshuffle=preshuffle,
        index_dtype=pick(*INDEX_TYPES),
    )
    a["block_table"][0, pick(slice(0), 0)] = -1
    a["dst_scale"] = a["dst_scale"].view(pick(FP32, torch.uint8))
    a, guards = with_guarded_pages(a, pick(4, 16))
    check(GATHER, a)
    guards.assert_intact()


@pytest.mark.quick
@given(data=st.data())
def test_deepseek_v4_between_guards(device, data):
    pick = picker(data)
    head_dim, rope_dim = pick((512, 64), (512, 64), (192, 64), (384, 128), (128, 64))
    a = cases.v4_arguments(
        device,
        head_dim=head_dim,
        rope_dim=rope_dim,
        tokens=pick(0, 1, 11),
        heads=pick(None, 1, 5),
        dtype=pick(BF16, FP16),
        q_dtype=pick(None, OCP, FNUZ),
        k_dtype=pick(OCP, FNUZ),
        has_q_weight=pick(True, False),
        table_dtype=pick(None, FP32),
        is_neox=pick(False, True),
        group_size=pick(32, 64),
        page_size=pick(1, 48),
        max_positions=50,
    )
    a["kv"][:1] *= pick(0, 1)
    if "slot_mapping" in a:
        a["slot_mapping"][1::3], a["positions"][1::3] = -1, 2**31 - 1
        a["slot_mapping"] = a["slot_mapping"][:9]
    a["positions"] = a["positions"].to(pick(*INDEX_TYPES))
    a, guards = between_guards(a, 16)
    cases.run_and_check_v4(a)
    guards.assert_intact()


@pytest.mark.parametrize("q_dtype", [None, FNUZ])
def test_deepseek_v4_allocates_what_is_missing(device, q_dtype):
    a = cases.v4_arguments(device, q_dtype=q_dtype, k_dtype=q_dtype or OCP)
    given = aiter_like.fused_qk_norm_rope_group_quant(**a)
    inputs = {name: value for name, value in a.items() if not name.endswith("buff")}
    made = aiter_v4.fused_qk_norm_rope_group_quant(
        **inputs, q_out_dtype=q_dtype or BF16, swa_rope_buff=None
    )
    assert (made[1] is None) == (q_dtype is None)
    for ours, theirs in zip(made, given, strict=True):
        if theirs is not None and not (torch.version.hip and ours.dtype != theirs.dtype):
            assert_same_bits(ours, theirs)
    with pytest.raises(ValueError, match="sliding-window cache needs"):
        aiter_v4.fused_qk_norm_rope_group_quant(**inputs, swa_rope_buff=a["k_rope_buff"])


@pytest.mark.parametrize("group_size", [32, 64])
def test_deepseek_v4s_cache_reads_back(device, group_size):
    a = cases.v4_arguments(device, heads=None, group_size=group_size)
    cache, rope = aiter_like.fused_kv_norm_rope_group_quant(**a)
    rows = aiter_like.dequantize_mla_cache(
        cache, a["slot_mapping"], "aiter_v4", group_size=group_size, k_pe_cache=rope
    )
    angles = a["cos_cache"][a["positions"]], a["sin_cache"][a["positions"]]
    expected = reference.v4_values(a["kv"][:, None], a["kv_weight"], *angles, 1e-6, False)
    assert relative_error(rows, expected) < 0.04


ARGUMENTS = {
    GROUPS: cases.group_arguments,
    FLASHMLA: lambda device: cases.flashmla_arguments(device, "flashmla_v4"),
    INDEXER: cases.indexer_arguments,
    GATHER: cases.gather_arguments,
    V4: cases.v4_arguments,
    V4_KEYS: lambda device: cases.v4_arguments(device, heads=None),
}


@pytest.mark.parametrize(
    ("op", "name", "padded"),
    [
        (FLASHMLA, "slot_mapping", "slot_mapping"),
        (INDEXER, "slot_mapping", "slot_mapping"),
        (GATHER, "block_table", "block_table"),
        (V4_KEYS, "slot_mapping", "slot_mapping"),
        (V4_KEYS, "positions", "slot_mapping"),
    ],
)
def test_an_index_past_its_table_skips_its_token(device, op, name, padded):
    a = ARGUMENTS[op](device)
    as_padding = cloned(a)
    a[name][2], as_padding[padded][2] = 4096, -1
    assert_skipped_with_fault(getattr(aiter_like, op), a, as_padding, name)


def test_a_gather_must_be_told_whether_the_cache_is_preshuffled(device):
    a = cases.gather_arguments(device)
    del a["preshuffle"]
    with pytest.raises(TypeError, match="preshuffle"):
        aiter_like.cp_gather_indexer_k_quant_cache(**a)


def test_a_request_longer_than_its_block_table_is_cut_short(device):
    a = cases.gather_arguments(device)
    as_padding = cloned(a)
    a["block_table"], as_padding["block_table"][:, 2:] = a["block_table"][:, :2], -1
    op = aiter_like.cp_gather_indexer_k_quant_cache
    assert_skipped_with_fault(op, a, as_padding, "cu_seq_lens")


@pytest.mark.parametrize(
    ("op", "name", "spoil", "error", "message"),
    [
        (GROUPS, "group_size", lambda x: 48, ValueError, "32, 64 or 128 and divide the width, 256"),
        (GROUPS, "input", misaligned, ValueError, "input must have every row aligned to 16 bytes"),
        (GROUPS, "out", raw, TypeError, "out must have dtype int8, .*got uint8"),
        (GROUPS, "scales", lambda x: x[:, :1], ValueError, r"\[rows=5, groups=2\], got \[5, 1\]"),
        (FLASHMLA, "layout", lambda x: "fused", ValueError, "layout must be one of .*'mxfp4'"),
        (FLASHMLA, "layout", lambda x: "flashmla_v32", ValueError, "latent_dim=512"),
        (FLASHMLA, "kv_cache", lambda x: x.view(FNUZ), TypeError, "got float8_e4m3fnuz"),
        (FLASHMLA, "kv_cache", lambda x: x[:, ::2], ValueError, "must have contiguous pages"),
        (INDEXER, "quant_block_size", lambda x: 64, ValueError, r"head_dim\+4\*groups=136"),
        (INDEXER, "k", torch.Tensor.float, TypeError, "k must have dtype bfloat16 or float16"),
        (GATHER, "dst_k", lambda x: x.view(FNUZ), TypeError, "dst_k must have dtype float8_e4m3fn"),
        (GATHER, "cu_seq_lens", lambda x: x[1:], ValueError, r"\[batch\+1=4\], got \[3\]"),
        (V4, "q", lambda x: x[..., :448], ValueError, "head_dim=448"),
        (V4, "quant_group_size", lambda x: 128, ValueError, "must be 32 or 64, got 128"),
        (V4, "scale_dtype", lambda x: "fp32", ValueError, "scale_dtype must be 'e8m0'"),
        (V4_KEYS, "k_rope_buff", lambda x: x.view(FP16), TypeError, "must have dtype bfloat16"),
    ],
)
def test_a_bad_argument_is_refused_by_name(device, op, name, spoil, error, message):
    assert_refused(getattr(aiter_like, op), ARGUMENTS[op](device), name, spoil, error, message)
