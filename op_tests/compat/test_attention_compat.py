"""FlashInfer's prefill, decode and merge interfaces, against float64 and FlashInfer itself."""

import math
from functools import partial

import pytest
import torch

from aiter_like import AttentionRope
from aiter_like.compat import flashinfer
from aiter_like.compat.flashinfer import _attention
from aiter_like.testing import assert_same_bits, relative_error
from aiter_like.testing.attention.cases import (
    attention_arguments,
    expected_attention,
    run_attention,
)
from aiter_like.testing.mla.cases import assert_attention_matches

LN2 = math.log(2)
SCORING = {"window_left": 20, "logits_soft_cap": 3.0, "sm_scale": 0.2}


@pytest.fixture
def workspace(device):
    return torch.empty(0, dtype=torch.uint8, device=device)


def plan(wrapper, a, **options):
    """Lengths are on the CPU, as vLLM passes them."""
    options = {"q_data_type": a["q"].dtype} | options
    queries = [] if a["qo_indptr"] is None else [a["qo_indptr"].cpu()]
    k = a["k" if "k" in a else "k_cache"]
    shape = a["q"].shape[1], *k.shape[-2:]
    if "k" in a:
        wrapper.plan(*queries, a["kv_indptr"].cpu(), *shape, a["v"].shape[-1], **options)
    else:
        pages = a["kv_indptr"].cpu(), a["page_table"], (a["kv_lens"].cpu() - 1) % k.shape[1] + 1
        wrapper.plan(*queries, *pages, *shape, k.shape[1], **options)
    return wrapper


def tensors(a):
    return (a["q"], a["k"], a["v"]) if "k" in a else (a["q"], (a["k_cache"], a["v_cache"]))


def wrapper_for(a, library=flashinfer):
    if "k" in a:
        return library.BatchPrefillWithRaggedKVCacheWrapper
    if a["qo_indptr"] is None:
        return library.BatchDecodeWithPagedKVCacheWrapper
    return library.BatchPrefillWithPagedKVCacheWrapper


def assert_matches(result, a):
    assert_attention_matches((result[0], result[1] * LN2), expected_attention(a))


each_wrapper = pytest.mark.parametrize(
    ("q_lens", "page_size"),
    [(None, 16), ([9, 1, 3], 16), ([9, 1, 3], None)],
    ids=["decode", "paged", "ragged"],
)


@each_wrapper
def test_wrappers_use_the_plans_settings_until_forward(device, workspace, q_lens, page_size):
    a = attention_arguments(device, [70, 0, 33], q_lens, page_size=page_size, flat=True)
    causal = {"causal": True} if q_lens else {}
    wrapper = plan(wrapper_for(a)(workspace), a, **SCORING, **causal)
    lse = torch.empty(a["q"].shape[:2], device=device)
    out = wrapper.run(*tensors(a), q_scale=0.5, k_scale=3.0, v_scale=2.0, lse=lse)
    assert_matches((out, lse), a | SCORING | {"k_scale": 1.5, "v_scale": 2.0})
    rope = {"pos_encoding_mode": "ROPE_LLAMA", "rope_theta": 500.0, "rope_scale": 2.0}
    ours = run_attention(a | {"causal": False, "rope": AttentionRope(500.0, 2.0)})
    assert_same_bits(wrapper.forward(*tensors(a), **rope), ours[0])
    assert_matches(wrapper.forward_return_lse(*tensors(a)), a | {"causal": False})


def test_a_stacked_head_major_fp8_cache_with_sinks_and_two_queries(device, workspace):
    fp8, sinks = torch.float8_e4m3fn, torch.randn(8, device=device) + 3
    a = attention_arguments(device, [70, 33], [2, 2], flat=True, cache_dtype=fp8, sinks=sinks)
    cache = torch.stack([a[n].view(torch.uint8) for n in ("k_cache", "v_cache")], 1).view(fp8)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "HND")
    plan(wrapper, a | {"qo_indptr": None}, kv_data_type=fp8, q_len_per_req=2)
    out, lse = wrapper.run_return_lse(a["q"], cache.transpose(2, 3), sinks=sinks)
    assert_matches((out, ((lse * LN2).exp() - sinks.exp()).log2()), a)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_pages_of_one_key_need_no_axis(device, workspace, layout):
    a = attention_arguments(device, [20, 3], page_size=1, flat=True)
    wrapper = plan(wrapper_for(a)(workspace, layout), a)
    pair = a["k_cache"][:, 0], a["v_cache"][:, 0]
    for cache in (pair, torch.stack(pair, 1)):
        assert_matches(wrapper.run_return_lse(a["q"], cache), a)


def test_data_type_is_also_the_queries_unless_it_is_fp8(device, workspace, monkeypatch):
    a = attention_arguments(device, [20], flat=True)
    wrapper = plan(wrapper_for(a)(workspace), a, q_data_type=None, data_type="bfloat16")
    assert_matches(wrapper.run_return_lse(*tensors(a)), a)
    monkeypatch.setattr(_attention, "plan_attention", lambda *_, **__: None)  # saves a build
    plan(wrapper, a, q_data_type=None, data_type=torch.float8_e4m3fn)
    with pytest.raises(ValueError, match=r"plan has q_data_type=torch\.float16"):
        wrapper.run(*tensors(a))


def test_single_requests_with_a_mask_and_alibi(device):
    a = attention_arguments(device, [40], [5], heads=6, page_size=None)
    q, k, v = a["q"], a["k"][:40], a["v"][:40]
    mask = torch.rand(5, 40, device=device) < 0.5
    head_major = {"k": k.transpose(0, 1), "v": v.transpose(0, 1), "kv_layout": "HND"}
    result = flashinfer.single_prefill_with_kv_cache_return_lse(q, **head_major, custom_mask=mask)
    assert_matches(result, a | {"mask": mask.flatten()})

    slopes = torch.tensor([-2.0, -4, -6, -8, -1, -3], device=device).exp2()
    out, lse = flashinfer.single_decode_with_kv_cache(
        q[0], **head_major, pos_encoding_mode="ALIBI", return_lse=True
    )
    last = {"q": q[:1], "qo_indptr": a["qo_indptr"].clamp(max=1), "alibi_slopes": slopes}
    assert_matches((out[None], (lse - 39 * slopes / LN2)[None]), a | last)
    with pytest.raises(ValueError, match="causal needs at least 5 keys, got 4"):
        flashinfer.single_prefill_with_kv_cache(q, k[:4], v[:4], causal=True)


def test_runs_use_their_own_plans_with_no_sync(device, on_gpu, workspace):
    cases = [attention_arguments(device, lens, flat=True) for lens in ([3, 5], [700, 1])]
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace)
    if on_gpu:
        torch.cuda._sleep(20_000_000)
    results = [plan(wrapper, a).run_return_lse(*tensors(a)) for a in cases]
    for result, a in zip(results, cases, strict=True):
        assert_matches(result, a)


def replayable(work, on_gpu):
    """Captured if there is a GPU. What it returns runs `work` again and gives its result."""
    if not on_gpu:
        return work
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = work()
    return lambda: graph.replay() or result


def test_captured_decode_follows_a_new_plan_with_padding(device, on_gpu, workspace):
    a = attention_arguments(device, [600, 35, 9], flat=True)
    buffers = [a[name].clone() for name in ("kv_indptr", "page_table", "kv_lens")]
    wrapper = plan(flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace, *buffers), a)
    replay = replayable(lambda: wrapper.run_return_lse(*tensors(a)), on_gpu)
    a["kv_indptr"], a["kv_lens"] = (
        torch.tensor(x).to(buffers[0]) for x in ([0, 1, 20, 20], [5, 300, 0])
    )
    plan(wrapper, a | {"page_table": a["page_table"][:20]})
    assert_matches(replay(), a)


@pytest.mark.parametrize("has_mask", [False, True])
def test_graph_mode_follows_a_new_plan(device, on_gpu, workspace, has_mask):
    a = attention_arguments(device, [65, 35], [32, 32], heads=2, flat=True)
    buffers = [a[name].clone() for name in ("qo_indptr", "kv_indptr", "page_table", "kv_lens")]
    mask_buffer = torch.empty(600, dtype=torch.uint8, device=device)
    wrapper = wrapper_for(a)(workspace, "NHD", True, *buffers, mask_buffer)

    def replan(*qo_indptr):
        a["qo_indptr"] = torch.tensor(qo_indptr, device=device).int()
        if has_mask:
            entries = int((a["qo_indptr"].diff() * a["kv_lens"]).sum())
            a["mask"] = torch.rand(entries, device=device) < 0.5
        plan(wrapper, a, causal=True, custom_mask=a.get("mask"))

    replan(0, 32, 64)
    replay = replayable(lambda: wrapper.run_return_lse(*tensors(a)), on_gpu)
    replan(0, 63, 64)
    assert_matches(replay(), a)
    with pytest.raises(ValueError, match="first plan's 64, got 65"):
        replan(0, 63, 65)


@pytest.mark.parametrize("q_lens", [None, [3, 2]])
def test_graph_mode_fills_its_buffers_and_follows_writes_to_them(device, on_gpu, workspace, q_lens):
    a = attention_arguments(device, [48, 32], q_lens, flat=True)
    names = ["qo_indptr"] * bool(q_lens) + ["kv_indptr", "page_table", "kv_lens"]
    *_, indptr, _, last_page_len = buffers = [torch.zeros_like(a[name]) for name in names]
    options = (True,) if q_lens else (True, False)
    wrapper = wrapper_for(a)(workspace, "NHD", *options, *buffers)
    plan(wrapper, a, **({"causal": True} if q_lens else {}))
    assert last_page_len.tolist() == [16, 16]
    replay = replayable(lambda: wrapper.run_return_lse(*tensors(a)), on_gpu)
    last_page_len[0], last_page_len[1], indptr[2] = 1, 9, 4
    assert_matches(replay(), a | {"kv_lens": torch.tensor([33, 9], device=device)})


@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_seq_lens_overrule_last_page_len(device, workspace, use_cuda_graph):
    a = attention_arguments(device, [48, 32], flat=True)
    buffers = [a[name].clone() for name in ("kv_indptr", "page_table", "kv_lens")]
    wrapper = wrapper_for(a)(workspace, "NHD", use_cuda_graph, False, *buffers)
    lens = torch.tensor([7, 20], device=device)
    result = plan(wrapper, a, seq_lens=lens.cpu().to(torch.uint32)).run_return_lse(*tensors(a))
    assert_matches(result, a | {"kv_lens": lens})
    with pytest.raises(ValueError, match="seq_lens must have an entry for each of 2 requests"):
        plan(wrapper, a, seq_lens=lens[:1])


@pytest.mark.parametrize("page_size", [16, None])
@pytest.mark.parametrize("tokens", [7, 12])
def test_prefill_takes_only_the_planned_number_of_queries(device, workspace, page_size, tokens):
    a = attention_arguments(device, [9, 9], [5, 3], page_size=page_size, flat=True)
    wrapper = plan(wrapper_for(a)(workspace), a)
    with pytest.raises(ValueError, match=f"plan has 8 query tokens, but the tensors {tokens}"):
        wrapper.run(a["q"].repeat(2, 1, 1)[:tokens], *tensors(a)[1:])


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "error", "message"),
    [
        ("custom_mask", (5, 40), torch.float32, TypeError, "must have dtype bool or uint8"),
        ("custom_mask", (5, 40), torch.int32, TypeError, "must have dtype bool or uint8"),
        ("custom_mask", (5, 48), torch.bool, ValueError, r"must have 200 entries.*\[5, 48\]"),
        ("custom_mask", (40, 5), torch.bool, ValueError, "must have 200 entries"),
        ("custom_mask", (199,), torch.bool, ValueError, "must have 200 entries"),
        ("custom_mask", (25,), torch.uint8, ValueError, "must have 200 entries"),
        ("packed_custom_mask", (200,), torch.uint8, ValueError, r"must have shape \[25\]"),
        ("packed_custom_mask", (25,), torch.bool, TypeError, "holds bits"),
    ],
)
def test_a_mask_of_the_wrong_size_or_kind_is_refused(
    device, workspace, name, shape, dtype, error, message
):
    mask = {name: torch.zeros(shape, dtype=dtype, device=device)}
    for page_size in (16, None):
        a = attention_arguments(device, [40], [5], page_size=page_size, flat=True)
        with pytest.raises(error, match=f"plan: {name} {message}"):
            plan(wrapper_for(a)(workspace), a, **mask)
    with pytest.raises(error, match=f"single_prefill_with_kv_cache: {name} {message}"):
        flashinfer.single_prefill_with_kv_cache(a["q"], a["k"][:40], a["v"][:40], **mask)


def test_each_form_of_a_mask_gives_one_result(device, workspace):
    a = attention_arguments(device, [7, 30], [3, 2], page_size=None)
    mask = torch.rand(81, device=device) < 0.5
    buffers = a["qo_indptr"].clone(), a["kv_indptr"].clone()
    bits, starts = mask.new_full((99,), 255, dtype=torch.uint8), torch.zeros_like(buffers[0])
    graphed = wrapper_for(a)(workspace, "NHD", True, *buffers, bits, starts)
    result = plan(graphed, a, custom_mask=mask).run_return_lse(*tensors(a))
    assert_matches(result, a | {"mask": mask})
    assert starts.tolist() == [0, 3, 11]
    for form in ({"custom_mask": mask.byte()}, {"packed_custom_mask": bits[:11]}):
        assert_same_bits(plan(wrapper_for(a)(workspace), a, **form).run(*tensors(a)), result[0])
    with pytest.raises(TypeError, match="custom_mask_buf holds bits"):
        wrapper_for(a)(workspace, "NHD", True, *buffers, bits.bool(), starts)


def test_buffers_that_overlap_are_refused_unless_they_hold_the_same(device, workspace):
    a = attention_arguments(device, [7, 30], [7, 30], page_size=None, causal=False)
    shared = torch.zeros(4, dtype=torch.int32, device=device)
    wrapper = plan(wrapper_for(a)(workspace, "NHD", True, shared[:3], shared[:3]), a)
    assert_matches(wrapper.run_return_lse(*tensors(a)), a)
    with pytest.raises(ValueError, match="buffer of qo_indptr must not overlap that of kv_indptr"):
        plan(wrapper, a | {"kv_indptr": a["kv_indptr"] // 2})
    with pytest.raises(ValueError, match="must not overlap"):
        plan(wrapper_for(a)(workspace, "NHD", True, shared[:3], shared[1:]), a)
    assert shared.tolist() == [0, 7, 37, 0]


@each_wrapper
def test_an_lse_that_overlaps_is_refused(device, workspace, q_lens, page_size):
    a = attention_arguments(device, [70, 0, 33], q_lens, page_size=page_size, flat=True)
    wrapper, out = plan(wrapper_for(a)(workspace), a), torch.zeros_like(a["q"])
    for name, other in {"out": out, "q": a["q"]}.items():
        with pytest.raises(ValueError, match=f"lse must not overlap {name}"):
            wrapper.run(*tensors(a), out=out, lse=other.view(torch.float32)[..., 0])
    assert not out.any()


@pytest.mark.parametrize("page_size", [16, None])
def test_a_natural_lse_with_heads_first_and_narrow_heads(device, workspace, page_size):
    sizes = {"head_dim": 96, "value_dim": 72, "page_size": page_size}
    a = attention_arguments(device, [40, 9], [3, 9], flat=True, causal=False, **sizes)
    wrapper = plan(wrapper_for(a)(workspace), a, **({"head_dim_vo": 72} if page_size else {}))
    out, lse = wrapper.run(*tensors(a), return_lse=True, lse_base="ln", lse_layout="HN")
    assert lse.is_contiguous()
    assert_attention_matches((out, lse.T), expected_attention(a))
    with pytest.raises(ValueError, match="lse_base must be 'log2' or 'ln'"):
        wrapper.run(*tensors(a), lse_base="e")


@pytest.mark.parametrize("q_lens", [None, [3, 2]])
def test_block_tables_overrule_indices_and_indptr_may_go_on(device, workspace, q_lens):
    a = attention_arguments(device, [40, 9], q_lens, cache_dtype=torch.float8_e5m2)
    indptr = torch.tensor([0, 3, 4, 4, 4], device=device).int()
    flat = a | {"kv_indptr": indptr, "page_table": indptr.new_zeros(4)}
    options = {"kv_data_type": torch.float8_e5m2} | ({"causal": True} if q_lens else {})
    wrapper = plan(wrapper_for(a)(workspace), flat, block_tables=a["page_table"], **options)
    assert_matches(wrapper.run_return_lse(*tensors(a)), a)


def test_fast_decode_plan_stands_in_for_plan(device, workspace):
    a = attention_arguments(device, [40, 9], [2, 2], flat=True, causal=False)
    decode = a | {"qo_indptr": None}
    buffers = [a[name].clone() for name in ("kv_indptr", "page_table", "kv_lens")]
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace, *buffers)
    plan(wrapper, decode, q_len_per_req=2, is_causal=False)
    wrapper.plan = partial(flashinfer.fast_decode_plan, wrapper)
    decode["kv_lens"] -= 2
    plan(wrapper, decode, q_len_per_req=2, global_override_indptr_cpu=a["kv_indptr"].cpu())
    assert_matches(wrapper.run_return_lse(*tensors(a)), a)


def test_a_batch_invariant_wrapper_may_grow_to_its_declared_rows(device, workspace):
    a = attention_arguments(device, [300, 9], [3, 2], flat=True, causal=False)
    buffers = [a[name].clone() for name in ("qo_indptr", "kv_indptr", "page_table", "kv_lens")]
    wrapper = wrapper_for(a)(
        workspace, "NHD", True, *buffers, max_total_num_rows=5, batch_invariant=True
    )
    plan(wrapper, a | {"qo_indptr": a["qo_indptr"] // 2})
    out = plan(wrapper, a).run(*tensors(a))
    assert_same_bits(out, run_attention(a | {"batch_invariant": True})[0])


@pytest.mark.parametrize("page_size", [16, None])
def test_multi_item_scoring(device, workspace, page_size):
    """Two keys of prefix, then a delimiter, two tokens, a delimiter and one token."""
    a = attention_arguments(device, [7, 7], [7, 3], page_size=page_size, flat=True)
    rows = "1000000 1100000 1100000 1101000 1101100 1100000 1100001".split()  # noqa: SIM905
    mask = torch.tensor([bit == "1" for bit in "".join(rows + rows[4:])], device=device)
    items = {
        "prefix_len_ptr": torch.tensor([2, 2], device=device).to(torch.uint32),
        "token_pos_in_items_ptr": torch.tensor([0, 1, 2, 0, 1, 0] * 2).to(device, torch.uint16),
        "token_pos_in_items_len": 6,
        "max_item_len_ptr": torch.tensor([2, 2], device=device).to(torch.uint16),
    }
    wrapper = plan(wrapper_for(a)(workspace), a, causal=True, **items)
    assert_matches(wrapper.run_return_lse(*tensors(a)), a | {"mask": mask})
    with pytest.raises(ValueError, match="must have 5 entries for request 1, got 3"):
        plan(wrapper, a, **items | {"token_pos_in_items_len": 9})


def test_a_large_batch_needs_no_workspace(device, on_gpu, workspace):
    a = attention_arguments(device, [20] * (528 if on_gpu else 3), heads=64, kv_heads=4, flat=True)
    assert_matches(plan(wrapper_for(a)(workspace), a).run_return_lse(*tensors(a)), a)


def test_misuse_is_refused(device, workspace):
    a = attention_arguments(device, [5, 9], flat=True)
    wrapper = wrapper_for(a)(workspace)
    with pytest.raises(RuntimeError, match="call plan first"):
        wrapper.run(*tensors(a))
    with pytest.raises(ValueError, match=r"plan has q_data_type=torch\.float16"):
        plan(wrapper, a, q_data_type="float16").run(*tensors(a))
    with pytest.raises(ValueError, match="window_left must be the plan's -1, got 4"):
        plan(wrapper, a).run(*tensors(a), window_left=4)
    with pytest.raises(ValueError, match="plan has 2 query tokens, but the tensors 4"):
        wrapper.run(a["q"].repeat(2, 1, 1), tensors(a)[1])
    with pytest.raises(ValueError, match="pos_encoding_mode must be"):
        wrapper.forward(*tensors(a), "ROPE")
    with pytest.raises(ValueError, match="theta must be positive"):
        wrapper.forward(*tensors(a), "ROPE_LLAMA", rope_theta=0.0)
    with pytest.raises(NotImplementedError, match="o_data_type"):
        plan(wrapper, a, o_data_type=torch.float32)
    with pytest.raises(ValueError, match="needs a buffer"):
        wrapper_for(a)(workspace, use_cuda_graph=True)


def test_merges_are_in_base_2(device):
    v = torch.tensor([[10.0, 20], [7, 7], [1, 5]], device=device).bfloat16()
    v = v[..., None, None].repeat(1, 1, 2, 8)
    s = torch.tensor([[1, 3], [-math.inf] * 2, [0, 0]], device=device)[..., None].repeat(1, 1, 2)
    states = v[:, 0], s[:, 0], v[:, 1], s[:, 1]

    def check(result, values, sums):
        assert result[0][:, 1, 3].tolist() == values
        assert result[1][:, 1].exp2().tolist() == pytest.approx(sums, rel=1e-5)

    check(flashinfer.merge_state(*states), [18, 0, 3], [10, 0, 2])
    check(flashinfer.merge_states(v, s), [18, 0, 3], [10, 0, 2])
    check(flashinfer.merge_states(v[:, :0], s[:, :0]), [0, 0, 0], [0, 0, 0])
    flashinfer.merge_state_in_place(*states, torch.tensor([True, False, False], device=device))
    check(states, [18, 7, 1], [10, 0, 1])
    with pytest.raises(TypeError, match="mask must have dtype bool or uint8"):
        flashinfer.merge_state_in_place(*states, torch.zeros(3, device=device))
    for mask in (None, torch.ones(3, dtype=torch.bool, device=device)):
        with pytest.raises(ValueError, match="must not overlap"):
            flashinfer.merge_state_in_place(
                v[:, 0], v[:, 0].view(torch.float32)[..., 0], *states[2:], mask
            )
    s[0, 1] = -math.inf
    flashinfer.merge_state_in_place(*states)
    check(states, [18, 0, 3], [10, 0, 2])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("q_lens", "page_size", "head_dim"),
    [
        (None, 16, 128),
        ([700, 1, 33], 16, 128),
        ([700, 1, 33], None, 128),
        ([700, 1, 33], None, 192),
    ],
)
def test_agrees_with_flashinfer(device, q_lens, page_size, head_dim):
    theirs = pytest.importorskip("flashinfer")
    shape = {"heads": 32, "kv_heads": 8, "head_dim": head_dim, "page_size": page_size}
    a = attention_arguments(device, [3000, 500, 33], q_lens, **shape, flat=True)
    for name in a.keys() & {"k", "v", "k_cache", "v_cache"}:
        a[name].nan_to_num_()
    workspace = torch.empty(128 << 20, dtype=torch.uint8, device=device)
    built, planned = ({}, {"causal": True}) if q_lens else ({"use_tensor_cores": True}, {})
    (out, lse), (their_out, their_lse) = (
        plan(wrapper_for(a, library)(workspace, **built), a, **planned).run_return_lse(*tensors(a))
        for library in (flashinfer, theirs)
    )
    assert_matches((out, lse), a)  # first, to tell whose fault a disagreement is
    assert relative_error(out, their_out) < 2**-7
    torch.testing.assert_close(lse, their_lse, rtol=0, atol=5e-3)  # theirs sums rounded weights


@pytest.mark.parametrize("q_lens", [None, [20, 3]])
def test_the_output_of_fp8_queries_has_the_planned_dtype(device, workspace, q_lens):
    fp8 = {"cache_dtype": torch.float8_e4m3fn, "has_fp8_queries": True}
    a = attention_arguments(device, [40, 3], q_lens, flat=True, causal=False, **fp8)
    for dtype in (None, torch.bfloat16):
        wrapper = plan(wrapper_for(a)(workspace), a, o_data_type=dtype)
        ours = a | {"q_scale": 0.5, "out": torch.empty_like(a["q"], dtype=dtype)}
        assert_same_bits(wrapper.run(*tensors(a), q_scale=0.5), run_attention(ours)[0])


def test_a_single_request_with_fp8_scales_for_each_head(device):
    fp8 = {"cache_dtype": torch.float8_e4m3fn, "has_fp8_queries": True}
    a = attention_arguments(device, [40], [5], heads=2, page_size=None, causal=False, **fp8)
    scales = dict(zip(("q_scale", "k_scale", "v_scale"), torch.rand(3, 2).to(device), strict=True))
    q, k, v = a["q"], a["k"][:40], a["v"][:40]
    out = flashinfer.single_prefill_with_kv_cache(q, k, v, *scales.values(), torch.bfloat16)
    assert_same_bits(out, run_attention(a | scales)[0])
