"""Scales, settings and indptrs that no result can follow from: a number is refused at once, and a
tensor is reported after the kernel has read it."""

import math

import pytest
import torch

import aiter_like
from aiter_like.testing import assert_same_bits, marked
from aiter_like.testing.attention.cases import attention_arguments, run_attention
from aiter_like.testing.cache.cases import fused_arguments
from aiter_like.testing.paged import cases as paged
from aiter_like.testing.quantize import cases as quantize

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
FUSED = "fused_qk_norm_rope_group_quant_concat_and_cache_mla"
NOT_SCALES = [0.0, -1.0, math.inf, math.nan, 1e-42]
NOT_SIZES = [-1.0, math.inf, math.nan, 1e39]


def norm_arguments(device, width=64, adds=False):
    x, residual = torch.randn(2, 3, width, dtype=BF16, device=device)
    out, scale = marked(x.shape, FP8, device), torch.ones(1, device=device)
    a = {"out": out, "input": x, "weight": torch.ones_like(x[0]), "scale": scale}
    return a | {"residual": residual} if adds else a


def rope_arguments(device):
    q, k = torch.randn(2, 6, 2, 16, dtype=BF16, device=device)
    indptr, offsets = torch.tensor([0, 2, 4, 6], device=device), torch.arange(3, device=device)
    return {"q": q, "k": k, "indptr": indptr, "offsets": offsets}


def rope_quantize_arguments(device):
    a = paged.rope_append_arguments(device)
    return {
        name: a[name]
        for name in ["q_rope", "k_rope", "q_nope", "k_nope", "cos_sin_cache", "pos_ids"]
    }


def mla_arguments(device, **keys):
    q = torch.zeros(1, 1, 96, dtype=FP8, device=device)
    a = {"q_nope": q[..., :64], "q_pe": q[..., 64:], "sm_scale": 1.0}
    a |= {"ckv_cache": q[..., :64], "kpe_cache": q[..., 64:]}
    a |= {"q_scale": 1.0, "ckv_scale": 1.0, "kpe_scale": 1.0}
    return a | {name: torch.tensor(value, device=device) for name, value in keys.items()}


def slot_arguments(op):
    return lambda device: paged.slot_arguments(device, op, cache_dtype=FP8)


ARGUMENTS = {
    FUSED: lambda device: fused_arguments(device, q_dtype=FP8, has_q_weight=False),
    "fused_qk_rope_concat_and_cache_mla": lambda d: paged.rope_concat_arguments(d, q_dtype=FP8),
    "concat_and_cache_mla": slot_arguments("concat_and_cache_mla"),
    "reshape_and_cache": slot_arguments("reshape_and_cache"),
    "reshape_and_cache_flash": slot_arguments("reshape_and_cache_flash"),
    "rmsnorm_quant": norm_arguments,
    "fused_add_rmsnorm_quant": lambda device: norm_arguments(device, 67, adds=True),
    "apply_llama31_rope": rope_arguments,
    "rope_quantize_fp8": rope_quantize_arguments,
    "rope_quantize_fp8_append_paged_kv_cache": paged.rope_append_arguments,
    "fused_qk_norm_rope_group_quant": quantize.v4_arguments,
    "fused_kv_norm_rope_group_quant": lambda device: quantize.v4_arguments(device, heads=None),
    "mla_attention": lambda device: mla_arguments(device, page_table=[[0]], kv_lens=[1]),
    "sparse_mla_attention": lambda device: mla_arguments(device, slots=[[0]]),
    "softmax": lambda device: {"logits": torch.randn(2, 8, device=device)},
}


@pytest.mark.parametrize(
    ("op", "names", "values"),
    [
        ("rmsnorm_quant", "scale", NOT_SCALES),
        ("fused_add_rmsnorm_quant", "scale", NOT_SCALES),
        ("rope_quantize_fp8", "quant_scale_q quant_scale_kv", NOT_SCALES),
        ("rope_quantize_fp8_append_paged_kv_cache", "quant_scale_q quant_scale_kv", NOT_SCALES),
        ("apply_llama31_rope", "rope_scale rope_theta", NOT_SCALES),
        ("apply_llama31_rope", "low_freq_factor high_freq_factor old_context_len", NOT_SIZES),
        ("mla_attention", "q_scale ckv_scale kpe_scale", NOT_SCALES),
        ("sparse_mla_attention", "q_scale ckv_scale kpe_scale", NOT_SCALES),
        (FUSED, "eps", NOT_SIZES),
        ("rmsnorm_quant", "eps", NOT_SIZES),
        ("fused_qk_norm_rope_group_quant", "eps", NOT_SIZES),
        ("fused_kv_norm_rope_group_quant", "eps", NOT_SIZES),
        ("softmax", "temperature", NOT_SIZES),
    ],
)
def test_a_bad_number_is_refused(device, op, names, values):
    a = ARGUMENTS[op](device)
    for name in names.split():
        for value in values:
            with pytest.raises(ValueError, match=f"^{op}: {name} must be .* finite in float32"):
                getattr(aiter_like, op)(**a | {name: value})


def test_a_bad_scale_of_the_extra_keys_is_named(device):
    a = ARGUMENTS["sparse_mla_attention"](device)
    extra = aiter_like.ExtraKeys(a["ckv_cache"], a["kpe_cache"], a["slots"], None, 1.0, 0.0)
    with pytest.raises(ValueError, match="extra_kpe_scale must be positive"):
        aiter_like.sparse_mla_attention(**a, extra=extra)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("op", "name", "untouched"),
    [
        (FUSED, "q_scale", "q_out"),
        ("fused_qk_rope_concat_and_cache_mla", "q_scale", "q_out"),
        ("fused_qk_rope_concat_and_cache_mla", "k_scale", "kv_cache"),
        ("concat_and_cache_mla", "scale", "kv_cache"),
        ("reshape_and_cache", "k_scale", "key_cache"),
        ("reshape_and_cache", "v_scale", "value_cache"),
        ("reshape_and_cache_flash", "k_scale", "key_cache"),
        ("reshape_and_cache_flash", "v_scale", "value_cache"),
        ("rmsnorm_quant", "scale", "out"),
        ("fused_add_rmsnorm_quant", "scale", "out"),
    ],
)
def test_a_bad_scale_tensor_is_reported_and_writes_nothing(device, op, name, untouched):
    a = ARGUMENTS[op](device)
    before = a[untouched].clone()
    for value in NOT_SCALES:
        getattr(aiter_like, op)(**a | {name: torch.tensor([value], device=device)})
        with pytest.raises(IndexError, match=f"{op}: {name} is not positive and finite"):
            aiter_like.synchronize()
        assert_same_bits(a[untouched], before)


@pytest.mark.parametrize("op", [FUSED, "fused_qk_rope_concat_and_cache_mla"])
def test_a_scale_that_is_not_used_may_hold_anything(device, op):
    a = ARGUMENTS[op](device)
    a["q_out"] = torch.zeros_like(a["q_out"], dtype=BF16)
    getattr(aiter_like, op)(**a | {"q_scale": torch.zeros(1, device=device)})
    aiter_like.synchronize()
    assert_same_bits(a["q_out"][..., :512], a["q_nope"])


@pytest.mark.parametrize(
    ("op", "name", "values"),
    [
        ("softmax", "temperature", [-1.0, math.inf, math.nan]),
        ("top_p_renorm_probs", "top_p", [math.nan]),
        ("top_p_sampling_from_probs", "top_p", [math.nan]),
        ("min_p_sampling_from_probs", "min_p", [math.nan]),
        ("sampling_from_uniforms", "uniforms", [-0.1, 1.5, math.nan]),
    ],
)
def test_a_bad_entry_of_a_sampling_setting_is_reported(device, op, name, values):
    probs = torch.rand(2, 8, device=device)
    for value in values:
        getattr(aiter_like, op)(probs, torch.tensor([0.5, value], device=device))
        with pytest.raises(IndexError, match=f"{op}: {name} holds"):
            aiter_like.synchronize()


def ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def append(indptr):
    """One token of request 0, whose own range is sound."""
    row, first = torch.zeros(1, 8, dtype=BF16, device=indptr.device), ints(indptr.device, 0)
    caches = torch.zeros(2, 6, 4, 8, dtype=BF16, device=indptr.device)
    pages = torch.arange(6, device=indptr.device)
    aiter_like.append_paged_mla_kv_cache(row, row, first, first, *caches, pages, indptr, None)


def gather(indptr):
    a = quantize.gather_arguments(indptr.device, (2, 2, 2))
    a |= {"cu_seq_lens": indptr, "dst_k": a["dst_k"][:6], "dst_scale": a["dst_scale"][:6]}
    aiter_like.cp_gather_indexer_k_quant_cache(**a)


def rotate(indptr):
    aiter_like.apply_rope(**rope_arguments(indptr.device) | {"indptr": indptr})


def number(indptr):
    aiter_like.get_batch_indices_positions(indptr, ints(indptr.device, 9, 9, 9), 6)


@pytest.mark.quick
@pytest.mark.parametrize("call", [append, gather, rotate, number])
def test_a_broken_indptr_is_reported(device, call):
    call(ints(device, 0, 2, 2, 5))
    aiter_like.synchronize()
    for broken in ([0, 4, 2, 6], [0, 2, 4, 3], [-1, 2, 4, 6], [0, 2, 4, 7]):
        call(ints(device, *broken))
        with pytest.raises(IndexError, match=r"(indptr|cu_seq_lens) decreases or points outside"):
            aiter_like.synchronize()


def test_an_indptr_is_checked_past_the_first_block_of_requests(device):
    indptr = torch.full((1000,), 6, device=device)
    indptr[0], indptr[-1] = 0, 5
    a = rope_arguments(device) | {"indptr": indptr, "offsets": torch.zeros_like(indptr[1:])}
    aiter_like.apply_rope(**a)
    with pytest.raises(IndexError, match="apply_rope: indptr decreases"):
        aiter_like.synchronize()


def test_a_length_that_leaves_out_the_appended_tokens_is_reported(device):
    _, positions = aiter_like.get_batch_indices_positions(ints(device, 0, 3), ints(device, 1), 3)
    with pytest.raises(IndexError, match="seq_lens holds a length below"):
        aiter_like.synchronize()
    assert positions.tolist() == [-1, -1, 0]


@pytest.mark.parametrize("spelling", ["UE8M0", "e8m0", "ue8m0 "])
def test_an_unknown_scale_format_is_refused(device, spelling):
    a = quantize.indexer_arguments(device, scale_fmt=spelling)
    with pytest.raises(ValueError, match=f"scale_fmt must be 'ue8m0', .* got '{spelling}'"):
        aiter_like.indexer_k_quant_and_cache(**a)


@pytest.mark.parametrize("kv_heads", [None, 2])
def test_an_unknown_kv_layout_is_refused(device, kv_heads):
    a = paged.rope_append_arguments(device, kv_heads=kv_heads) | {"kv_layout": "hnd"}
    with pytest.raises(ValueError, match="kv_layout must be 'NHD' or 'HND', got 'hnd'"):
        aiter_like.rope_quantize_fp8_append_paged_kv_cache(**a)


@pytest.mark.parametrize("value", NOT_SCALES)
@pytest.mark.parametrize("q_lens", [None, [20, 3]])
@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_attention_reports_a_bad_scale_of_any_head(device, name, q_lens, value):
    a = attention_arguments(device, [40, 3], q_lens, heads=4, kv_heads=2)
    run_attention(a | {name: torch.tensor([0.5, 1, value], device=device)[::2]})
    with pytest.raises(IndexError, match=f"paged_attention: {name} is not positive and finite"):
        aiter_like.synchronize()


@pytest.mark.parametrize("value", NOT_SCALES)
@pytest.mark.parametrize("name", ["q_scale", "ckv_scale", "kpe_scale"])
@pytest.mark.parametrize(
    ("op", "keys"),
    [
        ("mla_attention", {"page_table": [[0]], "kv_lens": [1]}),
        ("sparse_mla_attention", {"slots": [[0]]}),
    ],
)
def test_mla_reports_a_bad_scale_tensor(device, op, keys, name, value):
    bad = {name: torch.tensor(value, device=device)}
    getattr(aiter_like, op)(**mla_arguments(device, **keys) | bad)
    with pytest.raises(IndexError, match=f"{op}: {name} is not positive and finite"):
        aiter_like.synchronize()
