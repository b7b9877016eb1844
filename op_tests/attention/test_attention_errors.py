"""Bad input to paged and ragged attention: refused by name, or a fault that touches no memory."""

import math

import pytest
import torch

import aiter_like
from aiter_like import AttentionRope
from aiter_like.testing.attention.cases import (
    attention_arguments,
    attention_plan,
    expected_attention,
    op_name,
    run_and_check_attention,
    run_attention,
)
from aiter_like.testing.mla.cases import assert_attention_matches


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda t: t[0], ValueError, "q must have 3 axes"),
        ("q", lambda t: t.float(), TypeError, "q must .*float32"),
        ("q", lambda t: t[..., :92], ValueError, "head_dim and value_dim must .*got 92 and 128"),
        ("q", lambda t: t[:, :7], ValueError, "q must .*multiple of k_cache's 2, got 7"),
        ("k_cache", lambda t: t.half(), TypeError, "k_cache must .*float16"),
        ("k_cache", lambda t: t.repeat(1, 1, 1, 2)[..., 1:129], ValueError, "k_cache must"),
        ("v_cache", lambda t: t[1:], ValueError, "v_cache must have shape"),
        ("v_cache", lambda t: t.to(torch.float8_e4m3fn), TypeError, "v_cache must"),
        ("page_table", lambda t: t[:1], ValueError, r"page_table must have shape \[batch=2"),
        ("kv_lens", lambda t: t.float(), TypeError, "kv_lens must"),
        ("kv_lens", lambda t: t.tolist(), TypeError, "kv_lens must be a tensor"),
        ("sm_scale", lambda _: math.nan, ValueError, "sm_scale must be positive"),
        ("window_right", lambda _: -2, ValueError, "window_right must be at least -1"),
        ("window_right", lambda _: 2, ValueError, "window_right=2 needs causal=False"),
        ("window_left", lambda _: -2, ValueError, "window_left must be at least -1"),
        ("logits_soft_cap", lambda _: -1.0, ValueError, "logits_soft_cap must"),
        ("k_scale", lambda _: "1", TypeError, "k_scale must be a number or a tensor"),
        ("sm_scale", lambda _: math.inf, ValueError, "sm_scale must be positive"),
        *[
            (name, lambda _, bad=bad: bad, ValueError, f"{name} must be positive and finite")
            for name in ("k_scale", "v_scale")
            for bad in (0.0, -1.0, math.inf, math.nan)
        ],
        *[
            (name, lambda _, value=value: value, ValueError, message)
            for bad in (math.inf, math.nan)
            for name, value, message in [
                ("logits_soft_cap", bad, "logits_soft_cap must be positive"),
                ("rope", AttentionRope(theta=bad), "rope's (theta|scale) must"),
                ("rope", AttentionRope(scale=bad), "rope's (theta|scale) must"),
            ]
        ],
        ("v_scale", lambda t: t.repeat(2), ValueError, r"v_scale must have shape \[kv_heads=2\]"),
        ("sinks", lambda t: t[1:], ValueError, r"sinks must have shape \[heads=8\]"),
        ("rope", lambda _: "llama", TypeError, "rope must be an AttentionRope"),
        ("rope", lambda _: AttentionRope(theta=0), ValueError, "rope's (theta|scale) must"),
        ("plan", lambda _: "plan", TypeError, "plan must come from plan_attention"),
    ],
)
def test_bad_arguments_are_refused_by_name(device, name, change, error, message):
    ones = torch.ones(8, device=device)
    a = attention_arguments(device, [5, 9], sinks=ones, v_scale=ones[:2])
    with pytest.raises(error, match=f"paged_attention: {message}"):
        aiter_like.paged_attention(**{**a, name: change(a.get(name))})


def faulting(a, message):
    result = run_attention(a)
    with pytest.raises(IndexError, match=f"{op_name(a)}: {message}"):
        aiter_like.synchronize()
    return result


@pytest.mark.parametrize("flat", [False, True])
def test_a_length_past_its_pages_is_a_fault_and_not_an_overrun(device, flat, batch_invariant):
    a = attention_arguments(device, [32, 32], flat=flat, batch_invariant=batch_invariant)
    if not flat:
        a["page_table"] = a["page_table"][:, :-1].contiguous()
    expected = expected_attention(a)
    a["kv_lens"] += 300
    assert_attention_matches(faulting(a, "kv_lens holds a length that exceeds"), expected)


@pytest.mark.parametrize("page", [None, 1 << 32])
def test_a_page_past_the_cache_is_skipped(device, page, batch_invariant):
    a = attention_arguments(device, [140], index_dtype=torch.int64, batch_invariant=batch_invariant)
    a["page_table"][0, 1] = -1
    expected = expected_attention(a)
    a["page_table"][0, 1] = page or len(a["k_cache"])
    assert_attention_matches(faulting(a, "page_table holds a page past"), expected)


@pytest.mark.parametrize("name", ["qo_indptr", "kv_indptr"])
@pytest.mark.parametrize("indptr", [[0, 3, 2], [0, 2, 999], [-5, 2, 4]])
def test_a_broken_indptr_is_a_fault(device, name, indptr):
    a = attention_arguments(device, [10, 20], [3, 9], page_size=None)
    faulting(a | {name: torch.tensor(indptr, device=device)}, f"{name} decreases")
    run_and_check_attention(a)


def test_a_short_mask_skips_the_requests_that_it_lacks(device):
    a = attention_arguments(device, [10, 20])
    mask = torch.arange(30, device=device) < 10
    expected = expected_attention(a | {"mask": mask})
    short = torch.ones_like(mask[:29])
    assert_attention_matches(faulting(a | {"mask": short}, "mask ends before"), expected)


@pytest.mark.parametrize("kv_lens", [[10, 20], [30, 0]])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bool, 31), (torch.uint8, 30), (torch.uint8, 6)])
def test_a_long_mask_is_a_fault_unless_padded(device, kv_lens, dtype, size, batch_invariant):
    """30 bytes are zeros and ones that should have been bool."""
    a = attention_arguments(device, kv_lens, batch_invariant=batch_invariant)
    a["mask"] = torch.randint(2, (size,), device=device).to(dtype)
    faulting(a, "mask is longer than")
    assert_attention_matches(run_attention(a | {"padded_mask": True}), expected_attention(a))


@pytest.mark.parametrize("page_size", [16, None])
def test_a_long_mask_is_found_when_the_last_request_has_no_queries(device, page_size):
    a = attention_arguments(device, [10, 20, 7], [3, 5, 0], page_size=page_size)
    mask = torch.rand(131, device=device) < 0.5
    faulting(a | {"mask": mask}, "mask is longer than")
    run_and_check_attention(a | {"mask": mask[:130]})


def test_a_plan_for_longer_requests_needs_qo_indptr(device):
    with_it = attention_arguments(device, [10, 20, 5, 5, 5], [1] * 5, max_query_len=99)
    without = with_it | {"qo_indptr": None}
    run_and_check_attention(with_it | {"plan": attention_plan(without)})
    with pytest.raises(ValueError, match="qo_indptr must be given, as it was for plan"):
        aiter_like.paged_attention(**without, plan=attention_plan(with_it))


def test_a_plan_for_another_batch_is_refused_or_a_fault(device):
    a = attention_arguments(device, [10, 20])
    a["plan"] = attention_plan(a)
    with pytest.raises(ValueError, match="plan must have window_left=3, got -1"):
        aiter_like.paged_attention(**a, window_left=3)
    with pytest.raises(ValueError, match=r"plan must have dtype=torch\.float16"):
        aiter_like.paged_attention(**a | {"q": a["q"].half()})
    a["kv_lens"][1] = 19
    faulting(a, "plan was made for other lengths")
