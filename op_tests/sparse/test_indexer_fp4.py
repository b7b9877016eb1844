"""The indexer on MXFP4 keys."""

import pytest
import torch

import aiter_like
from aiter_like.testing import assert_same_bits, marked
from aiter_like.testing.formats import E8M0, FP4, quantize_mxfp4
from aiter_like.testing.indexer.cases import (
    indexer_arguments,
    ragged_indexer_arguments,
    run_and_check_indexer,
)
from aiter_like.testing.quantize.cases import uneven
from op_tests.awkward import BF16, OCP, assert_refused


def with_keys(device, keys, tokens=3, dtype=BF16):
    a = ragged_indexer_arguments(device, [len(keys)], [tokens], heads=16, dtype=dtype)
    a["k"], a["k_scale"] = quantize_mxfp4(keys)
    return a


@pytest.mark.quick
@pytest.mark.parametrize(
    ("dtype", "heads", "page_size"),
    [(BF16, 5, 64), (OCP, 64, 3), (OCP, 96, 16), (OCP, 32, 8), (OCP, 64, 128)],
)
def test_paged_keys(device, on_gpu, dtype, heads, page_size):
    lengths = [5000 if on_gpu else 1500, 0, 17, 700, 700]
    a = indexer_arguments(
        device,
        lengths,
        [2, 1, 6, 1, 3],
        heads=heads,
        page_size=page_size,
        dtype=dtype,
        cache_dtype=FP4,
    )
    a["page_table"][0, 1] = -1
    scores = run_and_check_indexer(a)
    as_bytes = a | {"k_cache": a["k_cache"].view(torch.uint8)}
    assert_same_bits(aiter_like.indexer_scores(**as_bytes), scores)


def test_a_prefill_of_fp8_queries_on_groups_of_many_sizes(device, on_gpu):
    keys = uneven(device, BF16, 20_000 if on_gpu else 900, 128)
    a = with_keys(device, keys, 500 if on_gpu else 21, OCP)
    a["key_begins"][3:] = 70
    run_and_check_indexer(a)


def test_written_and_gathered_keys_give_the_caches_scores(device):
    keys, cache = uneven(device, BF16, 70, 128), marked((5, 16, 68), torch.uint8, device)
    table, ends = torch.arange(5, device=device)[None], torch.tensor([0, 70], device=device)
    aiter_like.indexer_k_quant_and_cache(keys, cache, torch.arange(70, device=device), 32, "ue8m0")
    a = with_keys(device, keys, tokens=1)
    k, k_scale = marked((70, 64), FP4, device), marked((70, 4), E8M0, device)
    aiter_like.cp_gather_indexer_k_quant_cache(cache, k, k_scale, table, ends, False)
    assert_same_bits(k, a["k"])
    assert_same_bits(k_scale, a["k_scale"])
    paged = aiter_like.indexer_scores(
        a["q"], a["weights"], cache, table, ends[1:], max_kv_len=70, preshuffle=False
    )
    assert_same_bits(paged, run_and_check_indexer(a))


@pytest.mark.parametrize("group", range(4))
def test_a_group_is_exact_down_to_2_to_the_minus_26_of_its_keys_largest_scale(device, group):
    """The queries see that group alone."""
    keys, columns = torch.full((28, 128), 6.0, device=device), slice(32 * group, 32 * group + 32)
    keys[:, columns] = torch.randn(28, 32, device=device).clamp(-6, 6)
    keys[:, 32 * group] = 6
    keys[:, columns] *= torch.arange(0, -28, -1, device=device).exp2()[:, None]
    a = with_keys(device, keys * 2.0**40, tokens=1)
    seen = a["q"][..., columns].clone()
    a["q"].zero_()[..., columns] = seen
    assert aiter_like.ragged_indexer_scores(**a)[0, 27] == 0
    run_and_check_indexer(a | {"key_ends": a["key_ends"] - 1})


@pytest.mark.parametrize("dtype", [BF16, OCP])
def test_a_key_with_a_nan_has_a_score_of_nan(device, dtype):
    keys = torch.randn(4, 128, device=device)
    keys[2, 77] = torch.nan
    scores = aiter_like.ragged_indexer_scores(**with_keys(device, keys, 1, dtype))
    assert scores.isnan().tolist() == [[False, False, True, False]]


def test_a_wrong_size_is_refused_by_name(device):
    a = with_keys(device, torch.randn(4, 128, device=device))
    op, message = aiter_like.ragged_indexer_scores, "k_scale must have shape .*head_dim/32=4"
    assert_refused(op, a, "k_scale", lambda x: x[:, :1], ValueError, message)
    a = indexer_arguments(device, [5], cache_dtype=FP4)
    op, wrong = aiter_like.indexer_scores, marked((1, 64, 132), FP4, device)
    assert_refused(op, a, "k_cache", lambda _: wrong, ValueError, "k_cache must have shape .*=68")
