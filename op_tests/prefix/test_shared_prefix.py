"""`shared_prefix_attention` against float64 attention over each request's whole sequence."""

import pytest
import torch

import aiter_like
from aiter_like import shared_prefix_attention
from aiter_like.testing import assert_same_bits
from aiter_like.testing.attention.cases import attention_plan, expected_attention
from aiter_like.testing.mla.cases import assert_attention_matches
from aiter_like.testing.prefix.cases import prefix_arguments

TWO_LEVELS = [[(4, 3)], [(1, 0), (3, 2)]]


def check(a, whole):
    result = shared_prefix_attention(**a, return_lse=True)
    assert_attention_matches(result, expected_attention(whole))
    return result


@pytest.mark.quick
def test_decode_after_one_prefix(device, on_gpu):
    batch, pages = (70, 130) if on_gpu else (5, 4)
    a, whole = prefix_arguments(device, [[(batch, pages)]], [1 + 7 * i for i in range(batch)])
    check(a | {"prefixes": a["prefixes"][0]}, whole)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("levels", [[], TWO_LEVELS], ids=["none", "two"])
def test_a_mixed_batch_with_sinks_and_a_cap(device, levels, causal):
    options = {"sinks": torch.randn(8, device=device) + 4, "logits_soft_cap": 3.0, "sm_scale": 0.2}
    a, whole = prefix_arguments(
        device, levels, [20, 0, 9, 1], [5, 0, 9, 1], causal=causal, **options
    )
    out = torch.empty_like(a["q"])
    assert check(a | {"out": out}, whole)[0] is out


def test_an_fp8_cache_and_a_request_with_no_keys_of_its_own(device):
    options = {"cache_dtype": torch.float8_e4m3fn, "k_scale": 0.5, "v_scale": 3.0}
    check(*prefix_arguments(device, TWO_LEVELS, [20, 0, 9, 1], **options))


def test_a_cache_that_holds_its_scales(device):
    a, whole = prefix_arguments(device, TWO_LEVELS, [20, 0, 9, 1], cache_dtype=torch.float8_e4m3fn)
    k_scales, v_scales = torch.rand(2, *a["k_cache"].shape[:3], 1, device=device) + 0.5
    scales = {"k_group_scale": k_scales, "v_group_scale": v_scales}
    check(a | scales, whole | scales)
    apart = a["prefixes"][0]._replace(caches=(a["k_cache"], a["v_cache"]))
    with pytest.raises(ValueError, match=r"prefixes\.caches must be None"):
        shared_prefix_attention(**a | scales | {"prefixes": apart})


def test_plans_and_a_captured_graph_follow_new_lengths(device, on_gpu):
    a, whole = prefix_arguments(device, [[(3, 2)]], [20, 5, 9])
    (level,) = a["prefixes"]
    lengths = {"kv_lens": level.kv_lens, "qo_indptr": level.qo_indptr, "causal": False}

    def step():
        planned = level._replace(plan=attention_plan(a | lengths))
        options = {"prefixes": planned, "plan": attention_plan(a), "return_lse": True}
        return shared_prefix_attention(**a | options)

    step()
    if on_gpu:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = step()
    a["kv_lens"] -= 3
    whole["kv_lens"] -= 3
    result = (graph.replay() or result) if on_gpu else step()
    assert_attention_matches(result, expected_attention(whole))


def test_it_is_traced_whole(device, compile_backend):
    a, _ = prefix_arguments(device, TWO_LEVELS, [20, 3, 9, 1])
    compiled = torch.compile(shared_prefix_attention, fullgraph=True, backend=compile_backend)
    assert_same_bits(compiled(**a), shared_prefix_attention(**a))


def test_a_bad_page_of_a_prefix_is_a_fault(device):
    a, _ = prefix_arguments(device, [[(2, 2)]], [3, 9])
    a["prefixes"][0].page_table[0, 1] = 1000
    with pytest.raises(IndexError, match="page"):
        shared_prefix_attention(**a), aiter_like.synchronize()


def test_misuse_is_refused(device):
    a, _ = prefix_arguments(device, [[(2, 2)]], [3, 9])
    (level,) = a["prefixes"]
    for change, error, message in [
        ({"prefixes": tuple(level)}, TypeError, "a list of them, got Tensor"),
        ({"prefixes": level._replace(qo_indptr=None)}, TypeError, "prefixes.qo_indptr must be"),
        ({"prefixes": level._replace(qo_indptr=a["kv_lens"][:1])}, ValueError, r"prefixes\+1=2"),
        ({"out": a["q"].to(torch.float8_e4m3fn)}, TypeError, "out must have dtype bfloat16 or"),
        ({"k_scale": torch.ones(2, 2, device=device)}, ValueError, "share their scales"),
        ({"out": a["q"]}, ValueError, "out must not overlap q"),
    ]:
        with pytest.raises(error, match=message):
            shared_prefix_attention(**a | change)
    with pytest.raises(RuntimeError, match="no backward pass"):
        shared_prefix_attention(**a | {"q": a["q"].requires_grad_()}).sum().backward()
