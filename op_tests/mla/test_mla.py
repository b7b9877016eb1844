"""What `mla_attention` computes, against float64. Pages are shuffled and unused cache is NaN."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aiter_like
from aiter_like.testing import Guards, assert_same_bits, marked
from aiter_like.testing.mla.cases import (
    MXFP4,
    NVFP4,
    assert_attention_matches,
    expected_mla,
    mla_arguments,
    plan_for,
    run_and_check_mla,
)
from aiter_like.testing.reference import raw

OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
SCALINGS = [
    (OCP, "static", 0),
    (FNUZ, "static", 0),
    (OCP, "e8m0", 64),
    (FNUZ, "e8m0", 32),
    (OCP, "fp32", 32),
    (FNUZ, "fp32", 64),
    MXFP4,
    NVFP4,
]


def with_values(device, values, q_lens=None, **options):
    """Zero queries, so that an output is the mean of what it sees. `values` has a list for each
    request, whose j-th number fills key j's latent part."""
    a = mla_arguments(device, [len(request) for request in values], q_lens, **options)
    a["q_nope"].zero_()
    a["q_pe"].zero_()
    cache, scale = a["ckv_cache"], a["ckv_scale"]
    for pages, request in zip(a["page_table"], values, strict=True):
        key = torch.arange(len(request), device=device)
        rows = torch.tensor(request, device=device).float() / (1 if scale is None else scale)
        where = pages[key // cache.shape[1]].long(), key % cache.shape[1]
        raw(cache)[where] = raw(rows.to(cache.dtype))[:, None]
    return a


def assert_rows_are(out, numbers):
    expected = torch.tensor(numbers).to(out)[:, None, None].expand_as(out)
    torch.testing.assert_close(out, expected, rtol=0, atol=0)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kv_lens", "q_lens", "options"),
    [
        ([700, 3, 0, 65], None, {}),
        ([333, 64], [2, 1], {"heads": 40, "page_size": 64, "dtype": torch.float16}),
        ([200, 77], [3, 0], {"heads": 12, "page_size": 1, "flat": True}),
        ([260, 9], None, {"cache_scaling": SCALINGS[2], "q_scaling": SCALINGS[2]}),
        ([150], [2], {"heads": 24, "cache_scaling": SCALINGS[1], "rope_dim": 32}),
        ([90, 131], None, {"latent_dim": 448, "value_includes_pe": True, "page_size": 8}),
        ([70, 9], None, {"heads": 20}),
        ([129, 65], [2, 2], {"heads": 16, "cache_scaling": SCALINGS[2]}),
        ([70, 9], None, {"heads": 36}),
        ([90], None, {"latent_dim": 256, "rope_dim": 0, "heads": 128}),
    ],
)
def test_matches_the_reference(device, kv_lens, q_lens, options):
    run_and_check_mla(mla_arguments(device, kv_lens, q_lens, **options))


@given(data=st.data())
def test_any_shape_and_format_matches_and_stays_inside_its_output(device, on_gpu, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    kv_lens = data.draw(st.lists(st.integers(0, 900 if on_gpu else 100), min_size=1, max_size=3))
    q_lens = draw(None, [data.draw(st.integers(0, 3)) for _ in kv_lens])
    heads, dtype = draw(1, 5, 8, 16, 20, 48, 72), draw(torch.bfloat16, torch.float16)
    latent_dim, rope_dim = draw(256, 448, 512), draw(0, 32, 64)
    torch.manual_seed(sum(kv_lens))
    a = mla_arguments(
        device,
        kv_lens,
        q_lens,
        heads=heads,
        latent_dim=latent_dim,
        rope_dim=rope_dim,
        page_size=draw(1, 3, 8, 16, 48, 64, 256),
        dtype=dtype,
        index_dtype=draw(torch.int32, torch.int64),
        flat=draw(False, True),
        cache_scaling=draw(None, draw(*SCALINGS)),
        q_scaling=draw(None, None, draw(*SCALINGS)),
        causal=(causal := draw(True, False)),
        window_left=draw(-1, -1, 0, 7, 70),
        window_right=draw(-1, 0) if causal else draw(-1, 0, 1),
        logits_soft_cap=draw(None, None, 2.0),
        value_includes_pe=latent_dim < 512 and draw(False, True),
        sinks=draw(None, torch.randn(heads, device=device) * 3),
        batch_invariant=draw(False, True),
    )
    guards = Guards()
    width = latent_dim + rope_dim * a["value_includes_pe"]
    a["out"] = guards.around(marked((len(a["q_nope"]), heads, width), dtype, device))
    a["q_nope"], a["page_table"] = guards.around(a["q_nope"]), guards.around(a["page_table"])
    a["plan"] = draw(None, plan_for(a))
    assert run_and_check_mla(a)[0] is a["out"]
    guards.assert_intact()


@pytest.mark.parametrize("heads", [16, 32, 128])
@pytest.mark.parametrize("scaling", [None, SCALINGS[2]])
def test_uneven_batches_that_give_blocks_many_items(device, on_gpu, heads, scaling):
    kv_lens = torch.randint(0, 700 if on_gpu else 40, (400 if on_gpu else 10,)).tolist()
    kv_lens[3] = 20_000 if on_gpu else 500
    run_and_check_mla(mla_arguments(device, kv_lens, heads=heads, cache_scaling=scaling))


@pytest.mark.quick
@pytest.mark.parametrize("fp8_format", [OCP, FNUZ], ids=str)
def test_rows_are_looked_up_in_several_batches_and_some_are_missing(device, fp8_format):
    options = {"heads": 40, "latent_dim": 64, "page_size": 3, "batch_invariant": True}
    a = mla_arguments(device, [850], [2], cache_scaling=(fp8_format, "e8m0", 32), **options)
    a["page_table"][0, 1::7] = -1
    run_and_check_mla(a)


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_of_extreme_magnitude(device, direction, dtype):
    a = mla_arguments(device, [300, 70], dtype=dtype, sm_scale=1.0)
    # One rope column carries the whole score, exactly: 128 times a whole number up to 250.
    a["q_nope"].zero_()
    a["q_pe"].zero_()[..., 0] = 128 * direction
    column = a["kpe_cache"][..., 0]
    column += torch.randint_like(column, 200, 251) - column
    out, lse = run_and_check_mla(a)
    assert (lse * direction > 25_000).all()
    assert out.isfinite().all()


def test_a_request_without_keys_gives_zero_and_minus_infinity(device):
    a = mla_arguments(device, [3, 0, 5], out=marked((3, 16, 512), torch.bfloat16, device))
    out, lse = run_and_check_mla(a)
    assert (out[1] == 0).all()
    assert (lse[1] == -math.inf).all()


def test_queries_before_the_first_key_see_nothing(device):
    out, lse = run_and_check_mla(with_values(device, [[10, 20]], [4]))
    assert_rows_are(out, [0, 0, 10, 15])
    assert lse[:, 0].tolist() == pytest.approx([-math.inf, -math.inf, 0, math.log(2)], abs=1e-6)


@pytest.mark.parametrize("keys", [65, 1025])
def test_rows_that_see_nothing_in_the_last_split(device, keys):
    a = with_values(device, [list(range(keys))], [4], dtype=torch.float16)
    assert_rows_are(run_and_check_mla(a)[0], [(keys - 4 + i) / 2 for i in range(4)])


@pytest.mark.parametrize("scaling", [None, SCALINGS[0], SCALINGS[1]])
def test_nan_beside_the_last_key_does_not_leak(device, scaling):
    a = with_values(device, [[1, 2, 3]], cache_scaling=scaling)
    assert_rows_are(run_and_check_mla(a)[0], [2])


@pytest.mark.parametrize("heads", [1, 4, 8, 12, 32, 127])
def test_heads_need_no_padding(device, heads):
    assert_rows_are(run_and_check_mla(with_values(device, [list(range(5))], heads=heads))[0], [2])


@pytest.mark.parametrize("page_size", [1, 16, 64])
def test_the_page_size_does_not_matter(device, page_size):
    a = with_values(device, [list(range(70))], page_size=page_size)
    assert_rows_are(run_and_check_mla(a)[0], [34.5])


@pytest.mark.parametrize("invariant", [False, True])
def test_a_long_fp8_context_keeps_its_mean(device, on_gpu, invariant):
    keys = 131_072 if on_gpu else 1024
    a = with_values(device, [[1] * keys], cache_scaling=SCALINGS[0], batch_invariant=invariant)
    out, lse = aiter_like.mla_attention(**a, return_lse=True)
    assert_rows_are(out, [1])
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(keys)))


def test_lse_is_the_natural_log(device):
    _, lse = run_and_check_mla(with_values(device, [[1] * 8]))
    torch.testing.assert_close(lse, torch.full_like(lse, 2.0794415))


@pytest.mark.parametrize("page_size", [1, 16])
def test_the_keys_of_a_negative_page_are_skipped(device, page_size):
    a = mla_arguments(device, [150, 16], page_size=page_size)
    a["page_table"][0, 1::3] = a["page_table"][1] = -1
    assert (run_and_check_mla(a)[0][1] == 0).all()


def test_tokens_outside_every_request_see_nothing(device):
    a = mla_arguments(device, [40, 9], [3, 3])
    a["qo_indptr"].copy_(torch.tensor([1, 3, 4]))
    out, _ = run_and_check_mla(a)
    assert (out[[0, 4, 5]] == 0).all()


@pytest.mark.parametrize(("kv_lens", "q_lens"), [([], None), ([5], [0])])
def test_no_tokens_is_a_no_op(device, kv_lens, q_lens):
    assert aiter_like.mla_attention(**mla_arguments(device, kv_lens, q_lens)).shape == (0, 16, 512)


def test_an_empty_cache_is_never_read(device):
    a = mla_arguments(device, [0, 0])
    a["ckv_cache"], a["kpe_cache"] = a["ckv_cache"][:0], a["kpe_cache"][:0]
    assert (aiter_like.mla_attention(**a) == 0).all()


def test_split_results_have_the_same_bits_on_every_run(device, on_gpu):
    a = mla_arguments(device, [9000 if on_gpu else 600, 50])
    first = aiter_like.mla_attention(**a)
    for _ in range(20 if on_gpu else 1):
        assert_same_bits(aiter_like.mla_attention(**a), first)


@pytest.mark.parametrize("heads", [16, 72])
def test_decodes_beside_a_prefill_whose_tokens_divide_evenly(device, heads):
    a = mla_arguments(device, [400, 90, 0, 33], [1, 18, 1, 0], heads=heads, latent_dim=128)
    assert_same_bits(
        run_and_check_mla({**a, "plan": plan_for(a)})[0], aiter_like.mla_attention(**a)
    )


def test_max_query_len_gives_a_long_request_among_decodes_its_own_tile(device):
    a = mla_arguments(device, [90, 70, *[0] * 7], [8, 1, *[0] * 7], latent_dim=128)
    hinted = aiter_like.mla_attention(**a, max_query_len=8, return_lse=True)
    assert_attention_matches(hinted, expected_mla(a))
    plan = aiter_like.plan_attention(
        a["kv_lens"], num_tokens=9, num_heads=16, qo_indptr=a["qo_indptr"], max_query_len=8
    )
    assert_same_bits(aiter_like.mla_attention(**a, plan=plan), hinted[0])


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_lse_goes_where_it_is_asked_with_any_value_for_empty_rows(device, batch_invariant):
    a = mla_arguments(device, [400, 0], latent_dim=64, batch_invariant=batch_invariant)
    lse = marked((16, 2), torch.float32, device).T
    out = aiter_like.mla_attention(**a, lse=lse, empty_lse=7.0)
    expected, expected_lse = expected_mla(a)
    assert_attention_matches((out, lse), (expected, expected_lse.nan_to_num(neginf=7.0)))


def test_a_long_prefill_chunk(device, on_gpu):
    queries, heads = (4096, 128) if on_gpu else (20, 32)
    a = mla_arguments(device, [queries + 50], [queries], heads=heads)
    out, lse = aiter_like.mla_attention(**a, return_lse=True)
    some = {name: a[name][:, ::31] for name in ("q_nope", "q_pe")}  # float64 scores are large
    assert_attention_matches((out[:, ::31], lse[:, ::31]), expected_mla(a | some))
    assert out.isfinite().all()


def test_very_many_requests(device, on_gpu):
    batch = 65_536 if on_gpu else 150
    a = mla_arguments(device, [1] * batch, page_size=1, heads=128 if on_gpu else 2)
    out = aiter_like.mla_attention(**a)
    only_value = a["ckv_cache"][a["page_table"][:, 0].long()]
    assert torch.equal(out, only_value.expand_as(out))


@pytest.mark.gpu
def test_a_million_keys_need_little_scratch_memory(device):
    a = mla_arguments(device, [1 << 20], page_size=64, heads=8)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    result = aiter_like.mla_attention(**a, return_lse=True)
    assert torch.cuda.max_memory_allocated() - held < 128 << 20
    assert_attention_matches(result, expected_mla(a))


@pytest.mark.parametrize("heads", [16, 12])
def test_pages_past_4_gib(device, on_gpu, heads):
    pages, stride = (262_145, 32 * 512) if on_gpu else (3, 1 << 30)  # a CPU maps only what it uses
    memory = torch.empty((pages - 1) * stride + 32 * 512, dtype=torch.bfloat16, device=device)
    cache = memory.as_strided((pages, 32, 512), (stride, 512, 1))
    cache[0], cache[-1] = 7, 1
    q = torch.zeros(1, heads, 512, dtype=torch.bfloat16, device=device)
    table, lens = torch.tensor([[pages - 1]], device=device), torch.tensor([32], device=device)
    assert_rows_are(aiter_like.mla_attention(q, None, cache, None, table, lens, sm_scale=1.0), [1])
