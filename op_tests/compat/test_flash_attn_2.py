"""flash-attention 2's functions, at the top of `compat.flash_attn`."""

import exact
import pytest
import torch

import aiter_like
from aiter_like.compat import flash_attn
from aiter_like.testing import assert_same_bits
from aiter_like.testing.mla.cases import assert_attention_matches


@pytest.mark.parametrize(
    ("window", "causal"),
    [((-1, -1), False), ((-1, -1), True), ((-1, 0), False), ((7, -1), False), ((4, 3), True)],
)
def test_a_batch_with_windows_a_cap_and_alibi(device, randn, window, causal):
    q, kv, slopes = randn(2, 9, 4, 128), randn(2, 20, 2, 2, 128), torch.rand(2, 4, device=device)
    options = 0.0, 0.2, causal, window, 3.0, slopes
    out, lse, _ = flash_attn.flash_attn_func(q, *kv.unbind(2), *options, return_attn_probs=True)
    bounds = window[0], 0 if causal else window[1]
    expected = exact.attention(q, *kv.unbind(2), *bounds, cap=3, slopes=slopes, scale=0.2)
    assert_attention_matches((out, lse), expected)
    assert_same_bits(flash_attn.flash_attn_kvpacked_func(q, kv, *options), out)


@pytest.mark.parametrize("head_dim", [96, 111])
def test_packed_queries_of_any_width(randn, ints, head_dim):
    qkv = randn(2, 9, 3, 2, head_dim)
    out = flash_attn.flash_attn_qkvpacked_func(qkv, causal=True)
    exact.assert_output_matches(out, exact.attention(*qkv.unbind(2), right=0))
    rows = qkv.flatten(0, 1)
    out = flash_attn.flash_attn_varlen_qkvpacked_func(rows, ints(0, 5, 18), 13)
    exact.assert_output_matches(out, exact.ragged(*rows.unbind(1), [5, 13], [5, 13]))


def test_ragged_and_paged_keys_and_rows_that_see_none(randn, ints):
    q, kv = randn(8, 4, 128), randn(19, 2, 2, 128)
    bounds = ints(0, 3, 8), ints(0, 16, 19), 5, 16
    out, lse, _ = flash_attn.flash_attn_varlen_func(
        q, *kv.unbind(1), *bounds, causal=True, return_attn_probs=True
    )
    assert lse[:, 3:5].isposinf().all()
    expected = exact.ragged(q, *kv.unbind(1), [3, 5], [16, 3], -1, 0)
    assert_attention_matches((out, lse.where(lse.isfinite(), -torch.inf)), expected)
    assert_same_bits(flash_attn.flash_attn_varlen_kvpacked_func(q, kv, *bounds, causal=True), out)
    pages = torch.cat([kv, kv[:5]]).view(3, 8, 2, 2, 128).flip(0).unbind(2)
    table = ints([2, 1], [0, -1])
    paged = flash_attn.flash_attn_varlen_func(q, *pages, *bounds, causal=True, block_table=table)
    exact.assert_output_matches(paged, expected)


@pytest.mark.parametrize("where", ["block_table", "cache_batch_idx", "cache_leftpad"])
@pytest.mark.parametrize("causal", [False, True])
def test_a_cache_is_appended_to_rotated_and_read(device, randn, ints, where, causal):
    q, k, v, lens = randn(2, 3, 4, 128), randn(2, 3, 2, 128), randn(2, 3, 2, 128), [30, 14]
    caches, angles = randn(2, 2, 48, 2, 128), torch.rand(48, 32, device=device) * 6
    tables, is_neox = (angles.cos().bfloat16(), angles.sin().bfloat16()), causal
    given, rows, starts = caches.clone(), [0, 1], [0, 0]
    if where == "block_table":
        given, place = given.view(2, 6, 16, 2, 128), ints([0, 1, 2], [3, 4, 5])
    elif where == "cache_batch_idx":
        place = ints(*(rows := [1, 0]))
    else:
        place = ints(*(starts := [5, 13]))
    out, lse = flash_attn.flash_attn_with_kvcache(
        q, *given, k, v, *tables, ints(*lens), **{where: place}, causal=causal,
        rotary_interleaved=not is_neox, return_softmax_lse=True,
    )  # fmt: skip
    given = given.view_as(caches)
    cos, sin = (exact.for_each_channel(t, is_neox)[:, None] for t in tables)
    for i, (row, old, first) in enumerate(zip(rows, lens, starts, strict=True)):
        new = slice(old, old + 3)
        exact.assert_rounded(given[0, row, new], exact.rotated(k[i], cos[new], sin[new], is_neox))
        caches[0, row, new], caches[1, row, new] = given[0, row, new], v[i]
        at = new if causal else old
        query = exact.rotated(q[i], cos[at], sin[at], is_neox).bfloat16()[None]
        keys = caches[:, row, None, : old + 3]
        expected = exact.attention(query, *keys, right=0 if causal else -1, first=first)
        assert_attention_matches((out[i, None], lse[i, None]), expected)
    assert_same_bits(given, caches)


@pytest.mark.parametrize("queries", [1, 12])
def test_left_padding_may_hold_nan(randn, ints, queries):
    q, caches, rows, pads = randn(2, queries, 4, 128), randn(2, 3, 60, 2, 128), [2, 0], [5, 40]
    for row, pad in zip(rows, pads, strict=True):
        caches[:, row, :pad] = torch.nan
    out = flash_attn.flash_attn_with_kvcache(
        q, *caches, cache_seqlens=55, cache_batch_idx=ints(*rows), cache_leftpad=ints(*pads)
    )
    for i, (row, pad) in enumerate(zip(rows, pads, strict=True)):
        expected = exact.attention(q[i, None], *caches[:, row, None, pad:55])
        exact.assert_output_matches(out[i, None], expected)
    with pytest.raises(ValueError, match=r"cache_leftpad must have shape \[batch=2\], got \[1\]"):
        flash_attn.flash_attn_with_kvcache(q, *caches, cache_leftpad=ints(5))


@pytest.mark.parametrize("length", [None, 11])
def test_a_cache_is_only_read(randn, length):
    q, caches = randn(2, 1, 4, 128), randn(2, 3, 20, 2, 128)
    out = flash_attn.flash_attn_with_kvcache(q, *caches, cache_seqlens=length)
    exact.assert_output_matches(out, exact.attention(q, *caches[:, :2, :length]))


def test_a_cache_is_read_with_a_window_a_cap_and_alibi(device, randn):
    q, caches, slopes = randn(2, 3, 4, 128), randn(2, 2, 40, 2, 128), torch.rand(4, device=device)
    out = flash_attn.flash_attn_with_kvcache(
        q, *caches, cache_seqlens=33, window_size=(9, 1), softcap=3.0, alibi_slopes=slopes
    )
    expected = exact.attention(q, *caches[:, :, :33], 9, 1, cap=3, slopes=slopes)
    exact.assert_output_matches(out, expected)


def test_misuse_is_refused(randn):
    q = randn(1, 2, 2, 128)
    with pytest.raises(NotImplementedError, match="flash_attn_func: dropout_p is not supported"):
        flash_attn.flash_attn_func(q, q, q, 0.1)
    with pytest.raises(ValueError, match=r"must have shape \[..., 3, heads, d\], got \[1, 2, 2"):
        flash_attn.flash_attn_qkvpacked_func(q)
    with pytest.raises(ValueError, match="k and v must be given together, and with cache_seqlens"):
        flash_attn.flash_attn_with_kvcache(q, q, q, q, q)
    full = q.clone(), q.clone()
    with pytest.raises(IndexError):
        (
            flash_attn.flash_attn_with_kvcache(q, *full, q, q, cache_seqlens=1),
            aiter_like.synchronize(),
        )
