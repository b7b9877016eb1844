"""What paged and ragged attention compute, against float64. Unused cache is NaN throughout."""

import math

import pytest
import torch

import aiter_like
from aiter_like import AttentionRope
from aiter_like.ops.attention.variants import DEFINES
from aiter_like.testing import assert_same_bits, marked
from aiter_like.testing.attention.cases import (
    attention_arguments,
    expected_attention,
    packed,
    run_and_check_attention,
    run_attention,
)
from aiter_like.testing.attention.reference import rotated
from aiter_like.testing.mla.cases import assert_attention_matches
from aiter_like.testing.reference import raw

OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz

# Between them the simulator builds every head size and both dtypes.
SIMULATED_VARIANTS = [(torch.bfloat16, 128), (torch.float16, 64), (torch.bfloat16, 192),
                      (torch.bfloat16, 256), (torch.bfloat16, 512)]  # fmt: skip


def with_values(device, values, q_lens=None, **options):
    """Zero queries, so that an output is the mean of what it sees. `values` has a list for each
    request, whose j-th number fills value j."""
    a = attention_arguments(device, [len(request) for request in values], q_lens, **options)
    a["q"].zero_()
    cache = a["v_cache"]
    for pages, request in zip(a["page_table"], values, strict=True):
        key = torch.arange(len(request), device=device)
        where = pages[key // cache.shape[1]].long(), key % cache.shape[1]
        raw(cache)[where] = raw(torch.tensor(request).to(cache))[:, None, None]
    return a


def assert_rows_are(out, numbers):
    assert (out == torch.tensor(numbers).to(out)[:, None, None]).all()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kv_lens", "q_lens", "options"),
    [
        ([500, 3, 0, 65], None, {}),
        ([333, 64], [2, 2], {"heads": 14, "page_size": 1, "flat": True, "window_left": 100}),
        ([200, 9], None, {"cache_dtype": FNUZ, "k_scale": 0.5, "v_scale": 3.0, "head_major": True}),
        ([300, 1, 140], [70, 1, 1], {"heads": 6}),
        ([1100], [20], {"heads": 2, "kv_heads": 2, "page_size": 24, "logits_soft_cap": 2.0}),
        ([150, 0, 40], [150, 2, 0], {"heads": 2, "page_size": None}),
        ([290], [33], {"heads": 4, "kv_heads": 1, "cache_dtype": OCP, "window_left": 140}),
        ([20] * 12, [17] * 12, {"heads": 2, "page_size": 5, "causal": False}),
        ([600, 90], [300, 4], {"heads": 2, "causal": False, "window_left": 64, "window_right": 64}),
        ([30, 400], [70, 3], {"heads": 2, "page_size": None, "causal": False, "window_right": 1}),
        ([610], [75], {"heads": 4, "kv_heads": 1, "cache_dtype": FNUZ, "batch_invariant": True}),
    ],
)
def test_matches_the_reference(device, kv_lens, q_lens, options):
    run_and_check_attention(attention_arguments(device, kv_lens, q_lens, **options))


@pytest.mark.parametrize(("dtype", "head_dim"), DEFINES)
def test_every_dtype_and_head_size(device, on_gpu, dtype, head_dim):
    if not on_gpu and (dtype, head_dim) not in SIMULATED_VARIANTS:
        pytest.skip("a module of its own, from the same source")
    scale = 9 if on_gpu else 1
    for q_lens in (None, [40 * scale, 1]):
        for cache_dtype in (None, FNUZ, OCP):
            variant = {"dtype": dtype, "head_dim": head_dim, "cache_dtype": cache_dtype}
            a = attention_arguments(device, [170 * scale, 33], q_lens, heads=4, **variant)
            run_and_check_attention(a)
    slopes = torch.rand(4, device=device)
    run_and_check_attention({**a, "alibi_slopes": slopes})


@pytest.mark.parametrize("prefills", [0, 2, 12])
@pytest.mark.parametrize("window_left", [-1, 300])
def test_uneven_batches_that_give_blocks_many_items(device, on_gpu, prefills, window_left):
    kv_lens = torch.randint(0, 1500 if on_gpu else 40, (300 if on_gpu else 14,)).tolist()
    kv_lens[13] = (1500 if prefills == 12 else 40_000) // (1 if on_gpu else 30)
    q_lens = kv_lens[:prefills] + [1] * (len(kv_lens) - prefills)
    heads = {"heads": 40, "kv_heads": 10} if on_gpu else {"heads": 2}
    a = attention_arguments(device, kv_lens, q_lens, window_left=window_left, **heads)
    run_and_check_attention(a)


@pytest.mark.parametrize("is_explicit", [False, True])
@pytest.mark.parametrize("cache_dtype", [None, OCP])
def test_rope_equals_rotating_beforehand(device, batch_invariant, is_explicit, cache_dtype):
    options = {"page_size": None, "cache_dtype": cache_dtype, "batch_invariant": batch_invariant}
    a = attention_arguments(device, [90, 45], [3, 3], **options)
    q_at = torch.tensor([87, 88, 89, 42, 43, 44], device=device)
    k_at = torch.cat([torch.arange(90), torch.arange(48)]).to(device)
    rope = AttentionRope(5e5, 2.0)
    if is_explicit:
        q_at, k_at[90:] = torch.randint_like(q_at, 1 << 22), k_at[90:] + 1_000_000
        rope = AttentionRope(q_positions=q_at, k_offsets=k_at[[0, 90]].int())
    beforehand = {
        name: rotated(a[name].double(), at, rope, torch.bfloat16).bfloat16()
        for name, at in (("q", q_at), ("k", k_at))
    }
    expected = expected_attention(a | beforehand)
    torch.testing.assert_close(expected_attention(a | {"rope": rope}), expected)
    assert_attention_matches(run_attention(a | {"rope": rope}), expected)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("group", "q_lens"),
    [(1, [13, 13]), (1, [270, 2]), pytest.param(3, [45, 1], marks=pytest.mark.quick), (40, [3, 1])],
)
def test_each_row_takes_its_own_tokens_part_of_a_mask(device, group, q_lens, is_packed):
    kv_lens = [67, 163]
    a = attention_arguments(device, kv_lens, q_lens, heads=group, kv_heads=1)
    masks = [torch.rand(shape) < 0.3 for shape in zip(q_lens, kv_lens, strict=True)]
    for mask in masks:  # a last tile that only the last entry shows
        mask[:, -3:] = False
        mask[-1, -1] = True
    mask = packed(masks) if is_packed else torch.cat([mask.flatten() for mask in masks])
    run_and_check_attention(a | {"mask": mask.to(device)})


def test_keys_before_the_window_may_have_been_freed(device, batch_invariant):
    a = attention_arguments(device, [300], [3], window_left=50, batch_invariant=batch_invariant)
    a["v_cache"][a["page_table"][0, 15], :7] = math.nan  # the first query's window starts at 247
    expected = expected_attention(a)
    a["page_table"][0, :15] = 1 << 30
    assert_attention_matches(run_attention(a), expected)


@pytest.mark.parametrize("direction", [1, -1])
def test_scores_of_extreme_magnitude(device, batch_invariant, direction):
    a = attention_arguments(device, [300, 70], sm_scale=1.0, batch_invariant=batch_invariant)
    a["q"].zero_()[..., 0] = 128 * direction
    a["k_cache"][..., 0] = torch.randint(200, 251, a["k_cache"].shape[:-1])
    assert (run_and_check_attention(a)[1] * direction > 25_000).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_that_leap_part_way_through(device, batch_invariant, dtype):
    head_dim = 128 if dtype == torch.bfloat16 else 64
    options = {"dtype": dtype, "head_dim": head_dim, "batch_invariant": batch_invariant}
    a = attention_arguments(device, [1100], page_size=None, kv_heads=1, sm_scale=0.125, **options)
    a["q"][0, :, 0] = torch.tensor([0, 1, 2, 4, 8, 64, 800, -8])
    a["k"][:, :, 0] = 0
    for key, leap in ((130, 6), (500, 20), (501, 20), (700, 38), (701, 38)):
        a["k"][key, :, 0] = leap
    run_and_check_attention(a)
    a["k"][:1100] = a["k"][:1100].flip(0)  # kernels differ in which end they start from
    run_and_check_attention(a)


@pytest.mark.parametrize("exponent", [-60, 60])
def test_queries_beyond_fp16s_range_meet_fp8_keys(device, exponent):
    a = attention_arguments(device, [200], cache_dtype=OCP, sm_scale=2.0**-exponent / 11)
    a["q"] *= 2.0**exponent
    a["q"][:, 1] *= 2.0**-40
    run_and_check_attention(a)


@pytest.mark.parametrize("longest", [600, 2000])
def test_short_requests_that_fill_half_of_the_gpu(device, on_gpu, longest):
    kv_lens = [longest] + [590] * (7 if on_gpu else 3)
    heads = {"heads": 16, "kv_heads": 8} if on_gpu else {"heads": 2, "kv_heads": 1}
    run_and_check_attention(attention_arguments(device, kv_lens, **heads))


@pytest.mark.parametrize("requests", [1, 5, 9, 17, 40])
@pytest.mark.parametrize("option", [None, "cache_dtype", "alibi_slopes"])
def test_decode_with_any_number_of_waves_to_an_item(device, on_gpu, requests, option):
    kv_lens = torch.randint(0, 1000 if on_gpu else 1000 // requests + 40, (requests,)).tolist()
    heads = {"heads": 32, "kv_heads": 16} if on_gpu else {"heads": 2, "kv_heads": 1}
    value = OCP if option == "cache_dtype" else torch.rand(heads["heads"], device=device) / 64
    options = {option: value} if option else {}
    run_and_check_attention(attention_arguments(device, kv_lens, **heads, **options))


def test_a_request_without_keys_gives_zero_and_minus_infinity(device, batch_invariant):
    a = attention_arguments(device, [3, 0, 5], batch_invariant=batch_invariant)
    out, lse = run_and_check_attention(a | {"out": marked((3, 8, 128), torch.bfloat16, device)})
    assert not out[1].any()
    assert lse[1].isneginf().all()


def test_queries_before_the_first_key_see_nothing(device, batch_invariant):
    out, lse = run_attention(with_values(device, [[10, 20]], [4], batch_invariant=batch_invariant))
    assert_rows_are(out, [0, 0, 10, 15])
    assert lse[:, 5].tolist() == pytest.approx([-math.inf, -math.inf, 0, math.log(2)], abs=1e-6)


@pytest.mark.parametrize("cache_dtype", [None, OCP, FNUZ])
def test_nan_beside_the_last_key_does_not_leak(device, batch_invariant, cache_dtype):
    a = with_values(device, [[1, 2, 3]], cache_dtype=cache_dtype, batch_invariant=batch_invariant)
    assert_rows_are(run_attention(a)[0], [2])


def test_nan_in_one_ragged_request_stays_there(device):
    a = attention_arguments(device, [70, 70], [70, 70], heads=2, page_size=None)
    expected = expected_attention(a)
    a["k"][70:] = a["v"][70:] = a["q"][70:] = math.nan
    assert_attention_matches([x[:70] for x in run_attention(a)], [x[:70] for x in expected])


def test_the_entry_after_a_full_page_list_is_never_read(device, batch_invariant):
    a = attention_arguments(device, [256], [2], page_size=2, flat=True)
    longer = torch.cat([a["page_table"], a["page_table"].new_full((64,), 1 << 30)])
    for page_table in (a["page_table"].clone(), longer[:128]):
        run_and_check_attention(a | {"page_table": page_table, "batch_invariant": batch_invariant})


def test_keys_and_values_may_be_halves_of_one_buffer(device, batch_invariant):
    a = attention_arguments(device, [20, 9], [2, 2], batch_invariant=batch_invariant)
    k_half, v_half = torch.stack([a["k_cache"], a["v_cache"]], 1).unbind(1)
    halves = run_attention(a | {"k_cache": k_half, "v_cache": v_half})
    assert_same_bits(halves[0], run_attention(a)[0])


def test_a_cache_may_repeat_one_head(device, batch_invariant):
    a = attention_arguments(device, [200], kv_heads=1, batch_invariant=batch_invariant)
    run_and_check_attention(a | {n: a[n].expand(-1, -1, 4, -1) for n in ("k_cache", "v_cache")})


@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (24, 4), (40, 8), (64, 4), (22, 11)])
def test_each_head_reads_its_own_group(device, on_gpu, heads, kv_heads, batch_invariant):
    keys = 4096 if on_gpu else 40 if batch_invariant else 260
    a = attention_arguments(device, [keys], heads=heads, kv_heads=kv_heads)
    a["q"].zero_()
    a["v_cache"][:] = torch.arange(kv_heads, device=device)[:, None]
    out = aiter_like.paged_attention(**a, batch_invariant=batch_invariant)
    assert_rows_are(out.transpose(0, 1), [head * kv_heads // heads for head in range(heads)])


def test_a_long_fp8_context_keeps_its_mean_and_natural_log(device, on_gpu, batch_invariant):
    keys = 131_072 if on_gpu else 1024
    a = with_values(device, [[1] * keys, [1] * 8], cache_dtype=OCP, batch_invariant=batch_invariant)
    out, lse = run_attention(a)
    assert_rows_are(out, [1, 1])
    assert lse.T.tolist() == [pytest.approx([math.log(keys), 2.0794415], abs=1e-5)] * 8


def test_the_keys_of_a_negative_page_are_skipped(device, batch_invariant):
    a = attention_arguments(device, [250, 16], batch_invariant=batch_invariant)
    a["page_table"][0, 1::5] = a["page_table"][1] = -1
    assert not run_and_check_attention(a)[0][1].any()


@pytest.mark.parametrize("queries", [3, 20])
def test_tokens_outside_every_request_see_nothing(device, queries):
    a = attention_arguments(device, [40, 9], [queries] * 2, rope=AttentionRope())
    a["qo_indptr"].copy_(torch.tensor([1, 3, 4]))
    for rope in (None, AttentionRope(k_offsets=a["kv_lens"])):
        out, _ = run_and_check_attention(a | {"rope": rope})
        assert not out[0].any()
        assert not out[4:].any()


@pytest.mark.parametrize("page_size", [16, None])
@pytest.mark.parametrize(("kv_lens", "q_lens"), [([], None), ([5], [0])])
def test_no_tokens_is_a_no_op(device, kv_lens, q_lens, page_size):
    a = attention_arguments(device, kv_lens, q_lens, page_size=page_size)
    assert run_attention(a)[0].shape == (0, 8, 128)


@pytest.mark.parametrize("names", [("k", "v"), ("k_cache", "v_cache")])
def test_an_empty_cache_is_never_read(device, batch_invariant, names):
    a = attention_arguments(device, [0, 0], page_size=None if "k" in names else 16)
    a |= {name: a[name][:0] for name in names}
    assert not run_attention(a | {"batch_invariant": batch_invariant})[0].any()


@pytest.mark.gpu
@pytest.mark.parametrize("q_lens", [None, [40, 1], [4000, 50]])
def test_every_run_gives_the_same_bits(device, q_lens):
    a = attention_arguments(device, [9000, 50], q_lens, heads=32, kv_heads=8)
    first, _ = run_and_check_attention(a)
    for _ in range(20):
        assert_same_bits(run_attention(a)[0], first)


def test_very_many_requests(device, on_gpu, batch_invariant):
    a = attention_arguments(device, [1] * (65_536 if on_gpu else 20), heads=2, page_size=1)
    out = aiter_like.paged_attention(**a, batch_invariant=batch_invariant)
    assert torch.equal(out, a["v_cache"][a["page_table"][:, 0].long(), 0])


def test_pages_past_4_gib(device, batch_invariant):
    stride = 1 << 30  # a CPU maps only what it uses
    memory = torch.empty(2 * stride + 128 * 128, dtype=torch.bfloat16, device=device)
    cache = memory.as_strided((3, 128, 1, 128), (stride, 128, 128, 1))
    cache[0], cache[2] = 7, 1
    table, lens = torch.tensor([[2]], device=device), torch.tensor([128], device=device)
    q = torch.zeros_like(cache[0, :1])
    out = aiter_like.paged_attention(q, cache, cache, table, lens, batch_invariant=batch_invariant)
    assert_rows_are(out, [1])


@pytest.mark.gpu
def test_memory_is_linear_in_tokens(device):
    a = attention_arguments(device, [1 << 17], [1 << 17], page_size=None)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    out, lse = run_attention(a)
    assert torch.cuda.max_memory_allocated() - held < out.nbytes + lse.nbytes + (40 << 20)
    assert out.isfinite().all()


@pytest.mark.parametrize("causal", [False, True])
def test_agrees_with_torch(device, on_gpu, causal):
    tokens = 3000 if on_gpu else 50
    a = attention_arguments(device, [tokens], [tokens], page_size=None, causal=causal)
    q, k, v = (a[name][:tokens].transpose(0, 1)[None] for name in "qkv")
    attend = torch.nn.functional.scaled_dot_product_attention
    theirs = attend(q, k, v, is_causal=causal, enable_gqa=True)[0].transpose(0, 1)
    torch.testing.assert_close(run_attention(a)[0], theirs, rtol=2**-7, atol=2**-7)
