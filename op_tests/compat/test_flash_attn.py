"""flash-attention 4's functions, in `compat.flash_attn.cute`."""

from types import SimpleNamespace

import pytest
import torch

import aiter_like
from aiter_like.compat.flash_attn.cute import (
    TensorwiseScales,
    flash_attn_func,
    flash_attn_varlen_func,
)
from aiter_like.compat.flash_attn.cute.interface import flash_attn_combine
from aiter_like.testing import assert_same_bits
from aiter_like.testing.attention.cases import attention_arguments, expected_attention, score_error
from aiter_like.testing.mla.cases import assert_attention_matches, expected_mla, mla_arguments


def test_ragged_with_a_window_a_cap_and_sinks(device):
    sinks = torch.randn(8, device=device).bfloat16()
    a = attention_arguments(device, [70, 9], [12, 9], page_size=None)
    out, lse = flash_attn_varlen_func(
        a["q"], a["k"], a["v"], None, a["qo_indptr"], a["kv_indptr"], 12, 70, softcap=2.0,
        window_size=(20, 0), learnable_sink=sinks, return_lse=True,
    )  # fmt: skip
    options = {"window_left": 20, "logits_soft_cap": 2.0, "sinks": sinks.float()}
    expected, without_sinks = expected_attention(a | options)
    assert_attention_matches((out, lse.T), (expected, without_sinks.logaddexp(sinks.double())))


@pytest.mark.parametrize(
    ("window", "causal", "nearest", "furthest"),
    [
        ((None, -2), False, 2, 99),
        ((7, -1), False, 1, 7),
        ((3, -3), False, 3, 3),
        ((None, -50), False, 50, 99),
        ((7, None), False, -99, 7),
        ((4, 3), False, -3, 4),
        ((None, 2), False, -2, 99),
        ((4, 3), True, 0, 4),
        ((-1, -1), False, -99, 99),
        ((-1, -1), True, 0, 99),
        ((-1, 0), True, 0, 99),
        ((7, -1), True, 0, 7),
    ],
)
def test_a_window_size(device, window, causal, nearest, furthest):
    """A query sees the keys from `nearest` to `furthest` before its own."""
    a = attention_arguments(device, [70, 9, 1], [12, 9, 4], page_size=None)
    out, lse = flash_attn_varlen_func(
        a["q"], a["k"], a["v"], None, a["qo_indptr"], a["kv_indptr"], causal=causal,
        window_size=window, return_lse=True,
    )  # fmt: skip
    back = torch.cat([
        (torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)).flatten()
        for queries, keys in [(12, 70), (9, 9), (4, 1)]
    ]).to(device)  # fmt: skip
    mask = (back >= nearest) & (back <= furthest)
    assert_attention_matches((out, lse.T), expected_attention(a | {"mask": mask}))


def test_paged_batched_and_partly_used_keys_agree(device):
    a = attention_arguments(device, [30, 9], [3, 3], page_size=32, causal=False)
    q, used = a["q"].unflatten(0, (2, 3)), {"seqused_k": a["kv_lens"]}
    caches = a["k_cache"], a["v_cache"]
    out, lse = flash_attn_varlen_func(
        q, *caches, page_table=a["page_table"], **used, return_lse=True
    )
    assert lse.shape == (2, 8, 3)
    assert_attention_matches((out.flatten(0, 1), lse.mT.flatten(0, 1)), expected_attention(a))
    k, v = (cache[a["page_table"][:, 0]] for cache in caches)
    batched, no_lse = flash_attn_varlen_func(q, k, v, **used)
    assert no_lse is None
    assert_same_bits(batched, out)
    ragged = {"k": k.flatten(0, 1), "v": v.flatten(0, 1), "cu_seqlens_k": a["qo_indptr"] // 3 * 32}
    assert_same_bits(flash_attn_varlen_func(q, **ragged, **used)[0], out)
    assert_same_bits(flash_attn_varlen_func(q[:1], k[:1, :30], v[:1, :30])[0], out[:1])


def test_a_batch_of_fp8_with_scales_for_each_request(device):
    fp8 = {"cache_dtype": torch.float8_e4m3fn, "has_fp8_queries": True}
    a = attention_arguments(device, [20, 20], [3, 3], page_size=None, **fp8)
    scales = TensorwiseScales(*torch.rand(3, 2, 2, device=device) + 0.2)
    q, k, v = (a[name][:40].unflatten(0, (2, -1)) for name in "qkv")
    out, lse = flash_attn_func(q, k, v, causal=True, scales=scales, return_lse=True)
    a |= dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True))
    result = out.flatten(0, 1), lse.mT.flatten(0, 1)
    assert_attention_matches(result, expected_attention(a), score_error(a))


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_seqused_q_leaves_out_each_requests_last_rows(device, page_size, is_ragged):
    a = attention_arguments(device, [30, 9], [2, 3], page_size=page_size)
    q = a["q"][[0, 1, 0, 0, 2, 3, 4, 0]]
    keys = {"k": a.get("k"), "v": a.get("v"), "cu_seqlens_k": a["kv_indptr"]}
    if page_size:
        keys = {"k": a["k_cache"], "v": a["v_cache"], "page_table": a["page_table"]}
        keys["seqused_k"] = a["kv_lens"]
    queries = {"q": q.unflatten(0, (2, 4))}
    if is_ragged:
        queries = {"q": q, "cu_seqlens_q": a["qo_indptr"].new_tensor([0, 4, 8])}
    out, lse = flash_attn_varlen_func(
        **queries, **keys, seqused_q=a["qo_indptr"].diff(), causal=True, return_lse=True
    )
    used, out = [0, 1, 4, 5, 6], out.flatten(0, -3)
    assert_attention_matches((out[used], lse.mT.flatten(0, -2)[used]), expected_attention(a))
    assert not out[[2, 3, 7]].any()


def test_block_sparse_tensors(device):
    a = attention_arguments(device, [32, 32], [16, 16], page_size=None, causal=False)
    lists = torch.tensor([[[1, 3], [0, 2]], [[2, 0], [3, 1]]], device=device).int()[:, None, None]
    counts = torch.tensor([[1, 2], [1, 0]], device=device).int()[:, None, None]
    blocks = SimpleNamespace(
        mask_block_cnt=counts[0], mask_block_idx=lists[0], full_block_cnt=counts[1],
        full_block_idx=lists[1], block_size=(8, 8),
    )  # fmt: skip
    q, k, v = (a[name][:64].unflatten(0, (2, -1)) for name in "qkv")
    out, lse = flash_attn_func(q, k, v, block_sparse_tensors=blocks, return_lse=True)
    kept = torch.tensor([[0, 1, 1, 0], [1, 0, 1, 0]], device=device).bool()
    a["mask"] = kept.repeat_interleave(8, 0).repeat_interleave(8, 1)[None, None]
    assert_attention_matches((out.flatten(0, 1), lse.mT.flatten(0, 1)), expected_attention(a))


def test_combine(device):
    parts, lses = torch.randn(3, 2, 4, 2, 64, device=device), torch.randn(3, 2, 4, 2, device=device)
    lses[1, 0] = -torch.inf
    exact = (parts.double() * lses.double().softmax(0)[..., None]).sum(0)
    out, lse = flash_attn_combine(parts, lses, out_dtype=torch.bfloat16)
    assert_attention_matches((out, lse), (exact, lses.double().logsumexp(0)))
    assert out.dtype == torch.bfloat16
    out = torch.zeros(8, 2, 64, device=device)
    bounds, used = torch.tensor([0, 4, 7], device=device), torch.tensor([1, 3], device=device)
    flat = parts.flatten(1, 2), lses.flatten(1, 2)
    assert flash_attn_combine(*flat, out, None, bounds, used, return_lse=False)[1] is None
    exact[0, 1:], exact[1, 3:] = 0, 0
    torch.testing.assert_close(out, exact.flatten(0, 1).float())


@pytest.mark.parametrize("is_latent", [False, True])
def test_a_batch_with_no_keys_gives_zeros(device, is_latent):
    q = torch.randn(2, 3, 4, 128, device=device).bfloat16()
    v = q.new_empty(2, 0, 1, 128)
    arguments = (None, None, v, q) if is_latent else (q, v, v)
    out, lse = flash_attn_varlen_func(*arguments, return_lse=True)
    assert_same_bits(out, torch.zeros_like(q))
    assert lse.isneginf().all()


def latent_call(a, is_paged):
    """With pages of one key, ragged keys are the pages in order."""
    pages = slice(None) if is_paged else (a["page_table"][a["page_table"] >= 0], 0)
    k, v = (None if a[n] is None else a[n][pages].unsqueeze(-2) for n in ("kpe_cache", "ckv_cache"))
    keys = {"page_table": a["page_table"], "seqused_k": a["kv_lens"]}
    if not is_paged:
        keys = {"cu_seqlens_k": torch.nn.functional.pad(a["kv_lens"].cumsum(0), (1, 0))}
    queries = {"q": a["q_pe"], "qv": a["q_nope"], "cu_seqlens_q": a["qo_indptr"]}
    return {**queries, "k": k, "v": v, **keys, "causal": a["causal"], "return_lse": True}


@pytest.mark.parametrize(("page_size", "rope_dim"), [(16, 64), (1, 0)], ids=["paged", "ragged"])
@pytest.mark.parametrize("causal", [False, True])
def test_qv_dense_and_gathered(device, page_size, rope_dim, causal):
    options = {"page_size": page_size, "rope_dim": rope_dim, "causal": causal, "heads": 4}
    a = mla_arguments(device, [40, 9], [3, 2], **options, sm_scale=(512 + rope_dim) ** -0.5)
    call = latent_call(a, page_size > 1)
    assert_attention_matches(flash_attn_varlen_func(**call), expected_mla(a))
    # Every key but those of the first page, shuffled, among indices that are out of range.
    keys = torch.stack([torch.randperm(64) for _ in range(5)]).to(device).int()
    keys[keys < page_size] = -1
    result = flash_attn_varlen_func(**call, gather_kv_indices=keys)
    a["page_table"][:, 0] = -1
    assert_attention_matches(result, expected_mla(a))


def test_qv_with_a_window_and_a_cap(device):
    options = {"page_size": 16, "causal": False, "heads": 4, "sm_scale": 576**-0.5}
    a = mla_arguments(device, [40, 9], [3, 2], **options)
    result = flash_attn_varlen_func(**latent_call(a, True), window_size=(6, 1), softcap=2.0)
    a |= {"window_left": 6, "window_right": 1, "logits_soft_cap": 2.0}
    assert_attention_matches(result, expected_mla(a))


@pytest.mark.parametrize("causal", [False, True])
def test_gathered_tokens_outside_every_request_see_nothing(device, causal):
    options = {"page_size": 1, "causal": causal, "heads": 4, "sm_scale": 576**-0.5}
    a = mla_arguments(device, [5, 3], [2, 3], **options)
    a["qo_indptr"][0], a["qo_indptr"][-1] = 1, 3
    keys = torch.arange(8, device=device).repeat(5, 1)
    result = flash_attn_varlen_func(**latent_call(a, False), gather_kv_indices=keys)
    assert_attention_matches(result, expected_mla(a))


@pytest.mark.parametrize("is_paged", [False, True])
def test_a_gathered_key_past_its_requests_pages_is_a_fault(device, is_paged):
    options = {"page_size": 1, "causal": True, "heads": 4, "sm_scale": 576**-0.5}
    a = mla_arguments(device, [5, 3], [1, 1], **options)
    a["page_table"] = a["page_table"][:, :5]
    call = latent_call(a, is_paged) | {"seqused_k": torch.tensor([7, 3], device=device)}
    keys = torch.arange(8, device=device).repeat(2, 1)
    result = flash_attn_varlen_func(**call, gather_kv_indices=keys)
    with pytest.raises(IndexError, match="a slot past the cache"):
        aiter_like.synchronize()
    assert_attention_matches(result, expected_mla(a))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"window_size": (-1, 0)}, ValueError, r"ambiguous.* as \(None, 0\).* as an offset"),
        ({"window_size": (-1, None)}, ValueError, "ambiguous"),
        ({"window_size": (2, -5)}, ValueError, "ambiguous"),
        ({"mask_mod": print}, NotImplementedError, "mask_mod"),
        ({"gather_kv_indices": torch.zeros(1)}, NotImplementedError, "without qv"),
        ({"k": None}, ValueError, "q and k may only be None together"),
        ({"cu_seqlens_k": None}, ValueError, "3 axes with cu_seqlens_k and 4 without"),
    ],
)
def test_misuse_is_refused(device, change, error, message):
    a = attention_arguments(device, [5], page_size=None)
    call = {n: a[n] for n in "qkv"} | {
        "cu_seqlens_q": a["qo_indptr"],
        "cu_seqlens_k": a["kv_indptr"],
    }
    with pytest.raises(error, match=message):
        flash_attn_varlen_func(**call | change)
