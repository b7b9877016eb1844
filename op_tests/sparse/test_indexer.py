"""What `indexer_scores` computes, against float64, and the chain of sparse attention around it."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aiter_like
from aiter_like.device import native_e4m3
from aiter_like.testing import Guards, assert_same_bits, marked
from aiter_like.testing.indexer.cases import (
    assert_scores_match,
    indexer_arguments,
    run_and_check_indexer,
)
from aiter_like.testing.mla.cases import assert_attention_matches
from aiter_like.testing.quantize import reference as writers
from aiter_like.testing.sparse.cases import expected_sparse

OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


@given(data=st.data())
def test_any_shape_and_format_matches_and_stays_inside_its_output(device, on_gpu, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    kv_lens = data.draw(st.lists(st.integers(0, 20000 if on_gpu else 300), min_size=1, max_size=3))
    page_size = draw(1, 5, 16, 64)
    torch.manual_seed(sum(kv_lens))
    a = indexer_arguments(
        device,
        kv_lens,
        draw(None, [draw(0, 1, 3) for _ in kv_lens]),
        heads=draw(64, 1, 20, 32, 128),
        page_size=page_size,
        dtype=draw(torch.bfloat16, torch.float16, OCP, FNUZ),
        cache_dtype=draw(OCP, FNUZ),
        index_dtype=draw(torch.int32, torch.int64),
        preshuffle=page_size % 16 == 0 and draw(False, True),
    )
    a["max_kv_len"] += draw(0, 1, 500)
    a["weights"] = (
        a["weights"].to(draw(torch.float32, torch.bfloat16, torch.float16)).T.contiguous().T
    )
    guards = Guards()
    a["out"] = guards.around(marked((len(a["q"]), a["max_kv_len"]), torch.float32, device))
    run_and_check_indexer(a)
    guards.assert_intact()


@pytest.mark.parametrize("factor", [1e-25, 1e-6, 1e6, 1e25])
def test_queries_outside_the_range_of_fp16(device, factor):
    a = indexer_arguments(device, [40])
    a["q"] *= factor
    a["q"][0, 3] = 0
    run_and_check_indexer(a)


@pytest.mark.quick
@pytest.mark.parametrize("e4m3", [OCP, FNUZ])
def test_every_fp8_value_is_read_exactly_and_nan_shows(device, dtype, e4m3):
    bits = torch.arange(256, dtype=torch.uint8, device=device)
    page = torch.cat([bits.repeat_interleave(128), torch.ones(256).to(device).view(torch.uint8)])
    q = torch.ones(1, 8, 128, dtype=torch.bfloat16, device=device) / 128
    q[0, 1] *= -1
    weights = torch.tensor([[1.0, -1.0] + [0.0] * 6], device=device)
    table, lens = (torch.tensor(x, device=device) for x in ([[0]], [256]))
    cache = page.view(1, 256, 132).view(e4m3)
    scores = aiter_like.indexer_scores(
        q.to(dtype), weights, cache, table, lens, max_kv_len=256, preshuffle=False
    )
    torch.testing.assert_close(scores[0], bits.view(e4m3).float(), rtol=0, atol=0, equal_nan=True)


def test_a_cache_of_bytes_is_in_the_fp8_format_of_the_device(device):
    a = indexer_arguments(device, [70])
    as_bytes = a["k_cache"].view(torch.uint8)[:, :, None]
    assert_scores_match(aiter_like.indexer_scores(**{**a, "k_cache": as_bytes}), a)


def test_padding_pages_and_tokens_outside_every_request_are_hidden(device, dtype):
    a = indexer_arguments(device, [100, 50], [2, 3], page_size=16, dtype=dtype)
    a["page_table"][0, 2] = -1
    a["qo_indptr"][0], a["qo_indptr"][2] = 1, 4
    scores = run_and_check_indexer(a)
    assert scores.isfinite().sum(1).tolist() == [0, 84, 49, 50, 0]


@pytest.mark.parametrize(
    ("name", "at", "value", "message"),
    [
        ("page_table", (0, 1), 1000, "page_table holds a page past the cache"),
        ("kv_lens", 0, 101, "kv_lens holds a length past max_kv_len"),
        ("kv_lens", 1, -1, "kv_lens holds a length outside"),
        ("qo_indptr", 1, 9, "qo_indptr decreases or runs past"),
    ],
)
def test_bad_indices_are_faults(device, dtype, name, at, value, message):
    a = indexer_arguments(device, [100, 50], [2, 1], dtype=dtype)
    a[name][at] = value
    aiter_like.indexer_scores(**a)
    with pytest.raises(IndexError, match=f"indexer_scores: {message}"):
        aiter_like.synchronize()


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda t: t[..., :64], ValueError, "q must have shape .*head_dim=128"),
        ("q", lambda t: t.repeat(1, 3, 1), ValueError, "q must have 1 to 128 heads, got 192"),
        ("q", lambda t: t.float(), TypeError, "q must .*bfloat16"),
        ("weights", lambda t: t[:, :3], ValueError, "weights must have shape"),
        ("k_cache", lambda t: t[..., :128], ValueError, "k_cache must have shape .*=132"),
        ("page_table", lambda t: t[0], ValueError, "page_table must have shape"),
        ("max_kv_len", lambda n: -1, ValueError, "max_kv_len must be from 0 to 2"),
        ("max_kv_len", torch.tensor, TypeError, "max_kv_len must be an int"),
    ],
)
def test_bad_arguments_are_refused_by_name(device, name, change, error, message):
    a = indexer_arguments(device, [9, 3])
    with pytest.raises(error, match=f"indexer_scores: {message}"):
        aiter_like.indexer_scores(**{**a, name: change(a[name])})


def test_it_compiles_whole(device, compile_backend):
    a = indexer_arguments(device, [70, 3])
    compiled = torch.compile(aiter_like.indexer_scores, fullgraph=True, backend=compile_backend)
    assert_same_bits(compiled(**a), aiter_like.indexer_scores(**a))


def test_write_score_select_and_attend_as_lengths_change(device, on_gpu):
    """On a GPU the whole step is one captured graph."""
    batch, pages, page_size, picks = 2, 3, 64, 40
    most, fp8 = pages * page_size, native_e4m3(device)
    table = torch.randperm(batch * pages).view(batch, pages).to(device)
    caches = [marked((batch * pages, page_size, n), fp8, device) for n in (656, 132)]
    caches[0] = caches[0].view(OCP)
    expected_caches = [cache.clone() for cache in caches]
    views = aiter_like.split_mla_cache(caches[0], "flashmla_v32")._asdict()

    def random(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    def write(ops, into, keys, slots):
        latent, rope, index = keys.split([512, 64, 128], -1)
        ops.quantize_and_cache_mla(latent, rope, into[0], slots, "flashmla_v32")
        ops.indexer_k_quant_and_cache(index, into[1], slots, 128, "ue8m0")

    def slots_of(positions):
        return table.gather(1, positions // page_size) * page_size + positions % page_size

    context = random(batch * most, 704), torch.arange(batch * most, device=device)
    write(writers, caches, *context)
    write(writers, expected_caches, *context)
    keys, lens = random(batch, 704), torch.ones(batch, dtype=torch.int64, device=device)
    attending = {"q_nope": random(batch, 16, 512), "q_pe": random(batch, 16, 64), "sm_scale": 0.07}
    scoring = {"q": random(batch, 64, 128), "weights": random(batch, 64), "max_kv_len": most}
    scoring |= {"page_table": table, "kv_lens": lens}
    results = []

    def step():
        write(aiter_like, caches, keys, slots_of(lens[:, None] - 1)[:, 0])
        scores = aiter_like.indexer_scores(k_cache=caches[1], **scoring | {"preshuffle": False})
        paging = {"lengths": lens, "page_table": table, "page_size": page_size}
        _, slots = aiter_like.top_k(scores, picks, **paging)
        state = aiter_like.sparse_mla_attention(**attending, **views, slots=slots, return_lse=True)
        results[:] = scores, state

    replay = step
    if on_gpu:
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        replay = graph.replay
    for lengths in ([1, 1], [2, 39], [65, 41], [most, 130]):
        lens.copy_(torch.tensor(lengths))
        keys.normal_()
        replay()
        write(writers, expected_caches, keys, slots_of(lens[:, None] - 1)[:, 0])
        assert_scores_match(results[0], {**scoring, "k_cache": expected_caches[1]})
        best, positions = results[0].topk(picks)
        slots = slots_of(positions).masked_fill(best == -math.inf, -1)
        cache = aiter_like.split_mla_cache(expected_caches[0], "flashmla_v32")._asdict()
        expected = expected_sparse({**attending, **cache, "slots": slots})
        assert_attention_matches(results[1], expected[:2])
