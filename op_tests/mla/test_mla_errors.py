"""Bad input to `mla_attention`: refused by name, or a fault that touches no memory."""

import math

import pytest
import torch

import aiter_like
from aiter_like.testing.mla.cases import (
    MXFP4,
    assert_attention_matches,
    expected_mla,
    mla_arguments,
    plan_for,
    run_and_check_mla,
)

GROUPS = (torch.float8_e4m3fn, "fp32", 64)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q_nope", lambda t: t[0], ValueError, "q_nope must have 3 axes"),
        ("q_nope", lambda t: t.float(), TypeError, "q_nope must .*float32"),
        ("q_nope", lambda t: t[..., :500], ValueError, "q_nope must .*multiple of 64"),
        ("q_pe", lambda t: t[..., :16], ValueError, "q_pe must be 0, 32 or 64 wide"),
        ("q_pe", lambda t: t.half(), TypeError, "q_pe must .*float16"),
        ("q_pe", lambda t: None, ValueError, r"kpe_cache must have shape .*rope_dim=0"),
        ("kpe_cache", lambda t: t[1:], ValueError, "kpe_cache must have shape"),
        ("kpe_cache", lambda t: t.repeat(1, 1, 2)[..., ::2], ValueError, "kpe_cache must"),
        ("kpe_cache", lambda t: t.repeat(1, 1, 2)[..., 1:65], ValueError, "kpe_cache must"),
        ("ckv_scale", lambda t: None, ValueError, "ckv_cache must come with ckv_scale"),
        ("ckv_scale", lambda t: t[..., :3], ValueError, "ckv_scale must cut"),
        ("kpe_scale", lambda t: 1.0, ValueError, "kpe_cache must be fp8 if kpe_scale"),
        ("page_table", lambda t: t[:1], ValueError, r"page_table must have shape \[batch=2"),
        ("kv_lens", lambda t: t.float(), TypeError, "kv_lens must"),
        ("kv_lens", lambda t: t.tolist(), TypeError, "kv_lens must be a tensor"),
        ("sm_scale", lambda s: math.nan, ValueError, "sm_scale must be positive"),
        ("window_left", lambda n: -2, ValueError, "window_left must be at least -1"),
        ("window_right", lambda n: 1, ValueError, "window_right=1 needs causal=False"),
        ("logits_soft_cap", lambda c: -1.0, ValueError, "logits_soft_cap must be positive"),
        ("sinks", lambda t: t[1:], ValueError, r"sinks must have shape \[heads=16\]"),
        ("value_includes_pe", lambda f: True, ValueError, "value_includes_pe needs"),
        ("plan", lambda p: "plan", TypeError, "plan must come from plan_attention"),
    ],
)
def test_bad_arguments_are_refused_by_name(device, name, change, error, message):
    a = mla_arguments(device, [5, 9], cache_scaling=GROUPS, sinks=torch.zeros(16, device=device))
    with pytest.raises(error, match=f"mla_attention: {message}"):
        aiter_like.mla_attention(**{**a, name: change(a.get(name))})


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("ckv_cache", lambda t: t[..., :128], ValueError, "ckv_cache must .*latent_dim/2=256"),
        ("ckv_scale", lambda t: None, ValueError, "ckv_cache must come with ckv_scale.* fp4"),
        ("ckv_scale", lambda t: 1.0, ValueError, "ckv_scale must have shape"),
        ("ckv_scale", lambda t: t.float(), TypeError, "ckv_scale must .*float32"),
        ("kpe_cache", lambda t: t.view(MXFP4[0])[..., :64], TypeError, "kpe_cache must"),
    ],
)
def test_bad_fp4_arguments_are_refused_by_name(device, name, change, error, message):
    a = mla_arguments(device, [5], cache_scaling=MXFP4)
    with pytest.raises(error, match=f"mla_attention: {message}"):
        aiter_like.mla_attention(**{**a, name: change(a[name])})


def faulting(a, message):
    result = aiter_like.mla_attention(**a, return_lse=True)
    with pytest.raises(IndexError, match=f"mla_attention: {message}"):
        aiter_like.synchronize()
    return result


@pytest.mark.quick
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("page_size", [4, 16])
def test_a_length_past_its_pages_is_a_fault_and_not_an_overrun(device, flat, page_size):
    a = mla_arguments(device, [32, 32], flat=flat, page_size=page_size)
    if not flat:
        a["page_table"] = a["page_table"][:, :-1].contiguous()
    expected = expected_mla(a)
    a["kv_lens"] += 300
    assert_attention_matches(faulting(a, "kv_lens holds a length that exceeds"), expected)


@pytest.mark.parametrize("page", [None, 1 << 32])
@pytest.mark.parametrize("page_size", [4, 16])
def test_a_page_past_the_cache_is_skipped(device, page, page_size):
    a = mla_arguments(device, [40, 20], index_dtype=torch.int64, page_size=page_size)
    a["page_table"][0, 1] = -1
    expected = expected_mla(a)
    a["page_table"][0, 1] = page or len(a["ckv_cache"])
    assert_attention_matches(faulting(a, "page_table holds a page past"), expected)


@pytest.mark.parametrize("length", [-1, (1 << 24) + 1])
def test_an_impossible_length_counts_as_zero(device, length):
    a = mla_arguments(device, [0, 20])
    expected = expected_mla(a)
    a["kv_lens"][0] = length
    assert_attention_matches(faulting(a, "kv_lens holds a length outside"), expected)


@pytest.mark.parametrize("indptr", [[0, 3, 2], [0, 2, 99], [-5, 2, 4]])
def test_a_broken_qo_indptr_is_a_fault(device, indptr):
    a = mla_arguments(device, [10, 20], [2, 2])
    faulting({**a, "qo_indptr": torch.tensor(indptr, device=device)}, "qo_indptr decreases")
    run_and_check_mla(a)


def test_a_plan_for_another_batch_is_refused_or_a_fault(device):
    a = mla_arguments(device, [10, 20])
    a["plan"] = plan_for(a)
    with pytest.raises(ValueError, match="plan must have causal=False, got True"):
        aiter_like.mla_attention(**a, causal=False)
    with pytest.raises(ValueError, match="plan must have window_left=4, got -1"):
        aiter_like.mla_attention(**a, window_left=4)
    a["kv_lens"][1] = 19
    faulting(a, "plan was made for other lengths")


@pytest.mark.parametrize(("planned", "now"), [([1, 2, 2], [1, 2, 3]), ([1, 1, 2], [0, 1, 2])])
def test_a_plan_is_stale_once_padding_tokens_join_a_request(device, planned, now):
    a = mla_arguments(device, [10, 20], [1, 2])
    a["qo_indptr"].copy_(torch.tensor(planned))
    a["plan"] = plan_for(a)
    run_and_check_mla(a)
    a["qo_indptr"].copy_(torch.tensor(now))
    faulting(a, "plan was made for other lengths")
