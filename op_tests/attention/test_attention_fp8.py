"""fp8 queries, caches and outputs, against float64."""

import pytest
import torch

import aiter_like
from aiter_like.ops.attention.variants import VALUE_DIMS
from aiter_like.testing import Guards, assert_same_bits, marked
from aiter_like.testing.attention.cases import (
    attention_arguments,
    attention_plan,
    expected_attention,
    run_and_check_attention,
    run_attention,
)
from aiter_like.testing.attention.long_context import KINDS, long_gqa_arguments
from aiter_like.testing.reference import cast

OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
DECODE, PREFILL, SPLIT_PREFILL = ([300, 3, 0], None), ([200], [70]), ([1500], [9])
MIXED = [300, 140, 0, 129], [1, 70, 2, 3]


def fp8_arguments(device, lengths, dtype=OCP, **options):
    options = {"heads": 4, "kv_heads": 1, "has_fp8_queries": True} | options
    return attention_arguments(device, *lengths, cache_dtype=dtype, **options)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [OCP, FNUZ])
@pytest.mark.parametrize("lengths", [DECODE, MIXED])
def test_fp8_queries_match_the_reference(device, lengths, dtype):
    a = fp8_arguments(device, lengths, dtype, q_scale=0.7, k_scale=1.5, v_scale=3.0)
    assert run_and_check_attention(a)[0].dtype == torch.bfloat16


@pytest.mark.parametrize("has_fp8_queries", [False, True])
@pytest.mark.parametrize("dtype", [OCP, FNUZ])
@pytest.mark.parametrize(
    "options",
    [
        {"page_size": None, "causal": False},
        {"page_size": 1, "window_left": 90},
        {"page_size": 8, "heads": 3, "logits_soft_cap": 2.0},
        {"page_size": 64, "head_major": True, "batch_invariant": True},
        {"head_dim": 64, "dtype": torch.float16},
        {"head_dim": 192},
        {"head_dim": 256},
    ],
    ids=str,
)
def test_every_way_to_load_an_fp8_cache(device, on_gpu, options, dtype, has_fp8_queries):
    scale = 9 if on_gpu else 1
    a = attention_arguments(
        device, [600 * scale, 50, 140], [40 * scale, 1, 20], cache_dtype=dtype,
        has_fp8_queries=has_fp8_queries, **{"heads": 4, "kv_heads": 1} | options,
    )  # fmt: skip
    width = VALUE_DIMS[a["q"].shape[-1]]
    a["out"] = marked((*a["q"].shape[:2], width), options.get("dtype", torch.bfloat16), device)
    run_and_check_attention(a | {"plan": attention_plan(a)})


@pytest.mark.parametrize("lengths", [DECODE, MIXED])
def test_scales_for_each_head_and_the_slower_options(device, lengths):
    q_scale, k_scale, v_scale = torch.rand(3, 2, device=device) + 0.5
    a = fp8_arguments(device, lengths, kv_heads=2, q_scale=q_scale, v_scale=v_scale)
    run_and_check_attention(a)
    run_and_check_attention(a | {"k_scale": k_scale, "sinks": torch.randn(4, device=device)})
    run_and_check_attention(a | {"alibi_slopes": torch.rand(4, device=device) / 8})


@pytest.mark.parametrize("lengths", [DECODE, PREFILL])
def test_bf16_queries_of_any_magnitude_keep_their_accuracy(device, lengths):
    """They go through fp16, whose range is far smaller, so each row is scaled by itself."""
    a = fp8_arguments(device, lengths, has_fp8_queries=False, sm_scale=2.0**-45)
    a["q"] *= torch.tensor([2.0**42, 1, 2.0**-60, 0]).to(a["q"])[:, None]
    run_and_check_attention(a)
    a["q"][:, 0] = torch.nan
    out, expected = run_attention(a | {"sm_scale": 0.1}), expected_attention(a | {"sm_scale": 0.1})
    torch.testing.assert_close(out[1][:, 1:].double(), expected[1][:, 1:], rtol=2e-5, atol=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("queries", [1, 8])
@pytest.mark.parametrize("kind", KINDS)
def test_a_long_context_keeps_its_accuracy(device, on_gpu, kind, queries):
    """With batch_invariant a prefill sums all of its keys in one accumulator. The same queries in
    bf16 are held to the bound of a 16-bit cache."""
    shape = {"keys": 131072} if on_gpu else {"keys": 700, "heads": 4, "kv_heads": 1}
    a = long_gqa_arguments(device, kind, queries=queries, **shape)
    for batch_invariant in (False, True) if on_gpu else (True,):
        a["batch_invariant"] = batch_invariant
        run_and_check_attention(a)
        run_and_check_attention(a | {"q": a["q"].bfloat16()})


@pytest.mark.parametrize("dtype", [OCP, FNUZ])
@pytest.mark.parametrize("is_tensor", [False, True])
@pytest.mark.parametrize("lengths", [DECODE, SPLIT_PREFILL, MIXED])
def test_an_fp8_output_is_the_result_over_its_scale(device, lengths, is_tensor, dtype):
    scale = 2**-12
    a = fp8_arguments(device, lengths, dtype, has_fp8_queries=is_tensor)
    expected = run_and_check_attention(a)[0].float() / scale
    guards = Guards()
    a["out"] = guards.around(marked(expected.shape, dtype, device))
    a["out_scale"] = torch.tensor(scale, device=device) if is_tensor else scale
    found, largest = run_attention(a)[0].float(), torch.finfo(dtype).max
    guards.assert_intact()
    assert (expected.abs() > largest).any()
    # Half a step of e4m3, and half a step of the bf16 that it is compared with.
    expected = expected.clamp(-largest, largest)
    torch.testing.assert_close(found, expected, rtol=2**-4 + 2**-8, atol=2**-10)


@pytest.mark.parametrize("dtype", [None, OCP])
def test_a_decode_has_the_same_bits_beside_a_prefill(device, dtype):
    """Which shows that the decode kernel serves it: the prefill kernel sums in another order."""
    a = fp8_arguments(device, ([31, 100], [1, 100]), dtype)
    alone = a | {name: a[name][:1] for name in ("q", "page_table", "kv_lens")} | {"qo_indptr": None}
    assert_same_bits(run_attention(a)[1][:1], run_attention(alone)[1])


@pytest.mark.gpu
def test_one_graph_serves_any_mix(device):
    a = fp8_arguments(device, ([900] * 4, [100] * 4))
    run_attention(a)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run_attention(a | {"plan": attention_plan(a)})
    for starts in ([0, 1, 2, 3, 400], [0, 1, 2, 3, 4], [0, 200, 200, 204, 400]):
        a["qo_indptr"].copy_(torch.tensor(starts))
        graph.replay()
        for found, expected in zip(result, run_and_check_attention(a), strict=True):
            assert_same_bits(found, expected)


def test_dtypes_that_do_not_go_together_are_refused(device):
    a = fp8_arguments(device, DECODE)
    wide = {name: a[name].bfloat16() for name in ("k_cache", "v_cache")}
    with pytest.raises(TypeError, match="k_cache must have dtype float8_e4m3fn, got bfloat16"):
        run_attention(a | wide)
    with pytest.raises(TypeError, match="k_cache must have dtype float8_e4m3fnuz"):
        run_attention(a | {"q": cast(a["q"].float(), FNUZ)})
    with pytest.raises(TypeError, match="out must have dtype bfloat16, got float8_e4m3fn"):
        run_attention(a | wide | {"q": a["q"].bfloat16(), "out": torch.empty_like(a["q"])})
    with pytest.raises(ValueError, match="out must be fp8 if out_scale is given, got bfloat16"):
        run_attention(a | {"out_scale": 2.0})


@pytest.mark.parametrize("name", ["q_scale", "out_scale"])
def test_a_scale_of_zero_is_refused_or_reported(device, name):
    a = fp8_arguments(device, DECODE)
    a["out"] = torch.empty_like(a["q"])
    with pytest.raises(ValueError, match=f"{name} must be positive and finite"):
        run_attention(a | {name: 0.0})
    run_attention(a | {name: torch.zeros(1, device=device)})
    with pytest.raises(IndexError, match=f"{name} is not positive and finite"):
        aiter_like.synchronize()
