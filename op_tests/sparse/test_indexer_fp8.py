"""The indexer with queries in the cache's format, which are multiplied in fp8."""

import pytest
import torch

import aiter_like
from aiter_like.testing import Guards, assert_same_bits, marked
from aiter_like.testing.indexer import reference
from aiter_like.testing.indexer.cases import (
    indexer_arguments,
    matrix_e4m3,
    ragged_indexer_arguments,
    run_and_check_indexer,
)
from aiter_like.testing.quantize.reference import indexer_k_quant_and_cache


def small_integers(like):
    return torch.randint(-3, 4, like.shape, device=like.device).float().to(like.dtype)


def with_exact_sums(a):
    """Small integers times powers of two, which even 14 bits sum without rounding."""
    a["q"], a["weights"] = small_integers(a["q"]), small_integers(a["weights"])
    if "k" in a:
        a["k"], a["k_scale"] = small_integers(a["k"]), 2 ** small_integers(a["k_scale"])
    else:
        keys = small_integers(a["k_cache"].flatten(0, 1)[:, :128].bfloat16())
        keys *= 2 ** small_integers(keys[:, :1])
        slots = torch.arange(len(keys), device=keys.device)
        indexer_k_quant_and_cache(keys, a["k_cache"], slots, 128, "ue8m0", a["preshuffle"])
    return a


def assert_exact(name, a):
    expected, _ = getattr(reference, name)(**a)
    guards = Guards()
    out = guards.around(marked(expected.shape, torch.float32, expected.device))
    getattr(aiter_like, name)(**a, out=out)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=0)
    guards.assert_intact()


@pytest.mark.parametrize(
    ("heads", "page_size", "preshuffle"),
    [
        pytest.param(64, 64, False, marks=pytest.mark.quick),
        pytest.param(64, 16, True, marks=pytest.mark.quick),
        pytest.param(24, 8, False, marks=pytest.mark.quick),
        (32, 128, False),
        (40, 48, False),
        (128, 32, False),
        (100, 1, False),
    ],
)
def test_a_mixed_batch_is_exact_where_no_sum_rounds(device, on_gpu, heads, page_size, preshuffle):
    kv_lens = [n * (41 if on_gpu else 1) for n in (700, 5, 0, 200, 130, 90, 64)]
    q_lens = [1, 7, 1, 2, 0, 300 if on_gpu else 13, 4]
    a = indexer_arguments(
        device, kv_lens, q_lens, heads=heads, page_size=page_size, preshuffle=preshuffle,
        dtype=matrix_e4m3(device),
    )  # fmt: skip
    a["page_table"][[0, 5], [3, 0]] = -1
    a["qo_indptr"][-1] -= 1
    a["max_kv_len"] += 4200
    a["weights"] = a["weights"].to(torch.bfloat16 if heads == 40 else torch.float32)
    assert_exact("indexer_scores", with_exact_sums(a))


@pytest.mark.parametrize(
    "heads",
    [pytest.param(64, marks=pytest.mark.quick), 7, 8, pytest.param(120, marks=pytest.mark.quick)],
)
def test_ragged_requests_are_exact_where_no_sum_rounds(device, on_gpu, heads):
    kv_lens, q_lens = (
        ([9001, 3, 70, 2000], [700, 5, 1, 99]) if on_gpu else ([131, 3, 70], [9, 5, 3])
    )
    a = ragged_indexer_arguments(device, kv_lens, q_lens, heads=heads, dtype=matrix_e4m3(device))
    assert_exact("ragged_indexer_scores", with_exact_sums(a))


def test_a_long_request_among_many_short_and_empty_ones(device, on_gpu):
    kv_lens = [i % 7 // 6 * 9 for i in range(400)] + [131072 if on_gpu else 2500]
    a = indexer_arguments(device, kv_lens, heads=8, page_size=8, dtype=matrix_e4m3(device))
    run_and_check_indexer(a)


def test_a_score_does_not_depend_on_where_its_keys_are_split(device):
    a = ragged_indexer_arguments(device, [600], [1], dtype=matrix_e4m3(device))
    whole = aiter_like.ragged_indexer_scores(**a)
    a["key_begins"] += 333
    assert_same_bits(aiter_like.ragged_indexer_scores(**a)[:, 333:], whole[:, 333:])


def test_nan_shows_in_the_scores_of_its_token_or_key_alone(device):
    a = ragged_indexer_arguments(device, [80], [9], dtype=matrix_e4m3(device))
    nan = torch.tensor(torch.nan, device=device).to(a["q"].dtype)
    a["q"][1, 5, 7], a["k"][3, 100], a["weights"][6, 63], a["k_scale"][70] = (
        nan,
        nan,
        *[torch.nan] * 2,
    )
    expected, _ = reference.ragged_indexer_scores(**a)
    scores = aiter_like.ragged_indexer_scores(**a)
    assert torch.equal(scores.isnan(), expected.isnan())
    assert torch.equal(scores.isneginf(), expected.isneginf())
