"""What `ragged_indexer_scores` computes, against float64 and against the paged op."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aiter_like
from aiter_like.testing import Guards, assert_same_bits, marked
from aiter_like.testing.indexer.cases import (
    assert_scores_match,
    indexer_arguments,
    matrix_e4m3,
    ragged_indexer_arguments,
    run_and_check_indexer,
)

OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


@given(data=st.data())
def test_any_ranges_match_and_stay_inside_the_output(device, on_gpu, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    keys = data.draw(st.integers(0, 20000 if on_gpu else 300))
    tokens, native = data.draw(st.integers(0, 200 if on_gpu else 14)), matrix_e4m3(device)
    torch.manual_seed(keys)
    a = ragged_indexer_arguments(
        device,
        [keys],
        [tokens],
        heads=draw(64, 1, 20, 32, 128),
        dtype=draw(native, torch.bfloat16, torch.float16, OCP, FNUZ),
        cache_dtype=draw(native, OCP, FNUZ),
    )
    ranges = torch.randint(keys + 1, (tokens, 2)).sort().values
    a["key_begins"], a["key_ends"] = ranges.to(device, draw(torch.int32, torch.int64)).unbind(1)
    guards = Guards()
    a["out"] = guards.around(marked((tokens, keys), torch.float32, device))
    run_and_check_indexer(a)
    guards.assert_intact()


@pytest.mark.quick
def test_gathered_keys_score_as_they_do_in_their_pages(device, dtype):
    paged = indexer_arguments(device, [70, 131], [3, 10], dtype=dtype)
    k = marked((201, 128), paged["k_cache"].dtype, device)
    k_scale, bounds = marked((201, 4), torch.uint8, device), torch.tensor([0, 70, 201]).to(device)
    aiter_like.cp_gather_indexer_k_quant_cache(
        paged["k_cache"], k, k_scale, paged["page_table"], bounds, preshuffle=False
    )
    ranges = ragged_indexer_arguments(device, [70, 131], [3, 10])
    ranges = ranges["key_begins"], ranges["key_ends"]
    scores = aiter_like.ragged_indexer_scores(paged["q"], paged["weights"], k, k_scale, *ranges)
    assert scores[:3, 70:].isneginf().all()
    assert scores[3:, :70].isneginf().all()
    from_zero = torch.cat([scores[:3, :131], scores[3:, 70:]])
    assert_scores_match(from_zero, paged)


@pytest.mark.parametrize("row_bytes", [132, 144])
def test_keys_and_scales_may_be_views_of_packed_rows(device, dtype, row_bytes):
    a = ragged_indexer_arguments(device, [67], [5], dtype=dtype)
    rows = marked((67, row_bytes), torch.uint8, device)
    k, k_scale = rows[:, :128].view(a["k"].dtype), rows[:, 128:132].view(torch.float32)
    run_and_check_indexer(
        {**a, "k": k.copy_(a["k"]), "k_scale": k_scale.copy_(a["k_scale"][:, None])}
    )


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("key_begins", -1, "key_begins holds a begin that is negative or past its end"),
        ("key_begins", 100, "key_begins holds a begin that is negative or past its end"),
        ("key_ends", 101, "key_ends holds an end past the keys"),
        ("key_ends", 2**32 + 1, "key_ends holds an end past the keys"),
    ],
)
def test_bad_ranges_are_faults_and_spare_the_other_tokens(device, dtype, name, value, message):
    a = ragged_indexer_arguments(device, [100], [3], dtype=dtype, index_dtype=torch.int64)
    bad = a[name].clone()
    bad[1] = value
    scores = aiter_like.ragged_indexer_scores(**{**a, name: bad})
    with pytest.raises(IndexError, match=f"ragged_indexer_scores: {message}"):
        aiter_like.synchronize()
    a["key_ends"][1] = 100 if name == "key_ends" else 0
    assert_scores_match(scores, a)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda t: t[..., :64], ValueError, "q must have shape .*head_dim=128"),
        ("weights", lambda t: t[:1], ValueError, "weights must have shape"),
        ("k", lambda t: t[0], ValueError, "k must have 2 axes"),
        ("k", lambda t: t[:, :64], ValueError, "k must have shape .*head_dim=128"),
        ("k", lambda t: t.bfloat16(), TypeError, "k must .*float8_e4m3fn"),
        ("k_scale", lambda t: t[1:], ValueError, r"k_scale must have shape \[keys=9\]"),
        ("k_scale", lambda t: t[:, None].repeat(1, 2), ValueError, "k_scale must have shape"),
        ("k_scale", lambda t: t.half(), TypeError, "k_scale must .*float32"),
        ("key_begins", lambda t: t[1:], ValueError, r"key_begins must have shape \[tokens=3\]"),
        ("key_ends", lambda t: t.float(), TypeError, "key_ends must .*int32"),
    ],
)
def test_bad_arguments_are_refused_by_name(device, name, change, error, message):
    a = ragged_indexer_arguments(device, [9], [3])
    with pytest.raises(error, match=f"ragged_indexer_scores: {message}"):
        aiter_like.ragged_indexer_scores(**{**a, name: change(a[name])})


def test_it_compiles_whole(device, compile_backend):
    a = ragged_indexer_arguments(device, [70, 3], [2, 3], dtype=matrix_e4m3(device))
    op = aiter_like.ragged_indexer_scores
    assert_same_bits(torch.compile(op, fullgraph=True, backend=compile_backend)(**a), op(**a))


@pytest.mark.gpu
def test_a_captured_graph_follows_the_ranges(device, dtype):
    a = ragged_indexer_arguments(device, [3000], [50], dtype=dtype)
    run_and_check_indexer(a)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scores = aiter_like.ragged_indexer_scores(**a)
    for kv_lens, q_lens in ([1000, 2000], [49, 1]), ([7] * 50, [1] * 50):
        other = ragged_indexer_arguments(device, kv_lens, q_lens)
        a["key_begins"].copy_(other["key_begins"])
        a["key_ends"].copy_(other["key_ends"])
        graph.replay()
        assert_scores_match(scores, a)
