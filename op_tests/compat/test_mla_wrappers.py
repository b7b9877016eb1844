"""FlashInfer's and aiter's MLA interfaces, each with its own conventions."""

import math

import pytest
import torch

import aiter_like
from aiter_like.compat import aiter
from aiter_like.compat.aiter import mla as aiter_mla
from aiter_like.compat.flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata
from aiter_like.testing import relative_error
from aiter_like.testing.mla.cases import assert_attention_matches, expected_mla, mla_arguments
from aiter_like.testing.reference import raw
from aiter_like.testing.sparse.cases import (
    expected_sparse,
    sparse_arguments,
)

TENSORS = ("q_nope", "q_pe", "ckv_cache", "kpe_cache")
INDICES = ("qo_indptr", "kv_indptr", "page_table", "kv_lens")
STATIC = (torch.float8_e4m3fn, "static", 0)


def whole(a, latent, rope):
    parts = [raw(a[name]) for name in (latent, rope) if a[name] is not None]
    return torch.cat(parts, -1).view(a[latent].dtype)


def plan(wrapper, a):
    sizes = (*a["q_nope"].shape[1:], a["q_pe"].shape[-1], a["ckv_cache"].shape[1])
    dtypes = a["q_nope"].dtype, a["ckv_cache"].dtype
    indices = (a[name] if name == "page_table" else a[name].cpu() for name in INDICES)
    wrapper.plan(*indices, *sizes, True, a["sm_scale"], *dtypes)
    return wrapper


def run(wrapper, a, **options):
    return wrapper.run(*(a[name] for name in TENSORS), **options)


@pytest.fixture
def workspace(device):
    return torch.empty(0, dtype=torch.uint8, device=device)


def test_flashinfer_lse_is_in_base_2_unless_asked(device, workspace):
    a = mla_arguments(device, [70, 0, 9], [2, 1, 1], flat=True, page_size=1)
    wrapper, expected = plan(BatchMLAPagedAttentionWrapper(workspace), a), expected_mla(a)
    lse = torch.empty(4, 16, device=device)
    out = run(wrapper, a, lse=lse)
    assert_attention_matches((out, lse * math.log(2)), expected)
    assert_attention_matches(run(wrapper, a, return_lse=True, return_lse_base_on_e=True), expected)


def test_flashinfer_takes_a_table_whole_rows_and_sinks(device, workspace):
    sinks = torch.randn(16, device=device) + 4
    a = mla_arguments(device, [70, 9], [2, 1], page_size=16, sinks=sinks)
    wrapper = BatchMLAPagedAttentionWrapper(workspace)
    wrapper.plan(
        metadata=MLAPlanMetadata.dense(a["qo_indptr"], a["page_table"], a["kv_lens"]), num_heads=16,
        head_dim_ckv=512, head_dim_kpe=64, page_size=16, causal=True, sm_scale=a["sm_scale"],
        q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16, lse_mode="basee", use_sinks=True,
    )  # fmt: skip
    result = wrapper.run(
        query=whole(a, *TENSORS[:2]), kv_cache=(a["ckv_cache"], a["kpe_cache"]), sinks=sinks,
        return_lse=True, return_lse_base_on_e=True,
    )  # fmt: skip
    out, lse = expected_mla(a)
    assert_attention_matches(result, (out, lse.logaddexp(sinks.double())))
    with pytest.raises(ValueError, match="give either query or both of its parts"):
        run(wrapper, a, query=a["q_nope"])


@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_flashinfers_run_is_given_a_schedule(device, workspace, use_cuda_graph):
    """Which shows as a fault, once the lengths are no longer those that it was made for."""
    a = mla_arguments(device, [70, 9], [1, 1], flat=True)
    longer = a | {"kv_indptr": a["kv_indptr"][[0, 1, 2, 2]]}
    buffers = (a[name].clone() for name in INDICES)
    wrapper = plan(BatchMLAPagedAttentionWrapper(workspace, use_cuda_graph, *buffers), longer)
    result = run(wrapper, a, return_lse=True, return_lse_base_on_e=True)
    assert_attention_matches(result, expected_mla(a))
    wrapper._indices["kv_len_arr"].sub_(1)
    with pytest.raises(IndexError, match="plan"):
        run(wrapper, a), aiter_like.synchronize()


def test_flashinfer_fp8_scales(device, workspace):
    a = mla_arguments(device, [70], [1], flat=True, cache_scaling=STATIC)
    wrapper = plan(BatchMLAPagedAttentionWrapper(workspace), a)
    groups = torch.full((*a["ckv_cache"].shape[:2], 4), 1 / 32, device=device)
    options = {"kpe_scale": 1 / 32, "return_lse": True, "return_lse_base_on_e": True}
    for scale in ({"ckv_scale": 1 / 32}, {"ckv_scale_arr": groups}):
        assert_attention_matches(run(wrapper, a, **scale, **options), expected_mla(a))


def test_flashinfer_runs_use_their_own_plans_with_no_sync(device, on_gpu, workspace):
    cases = [mla_arguments(device, lens, [1, 1], flat=True) for lens in ([3, 5], [700, 1])]
    wrapper = BatchMLAPagedAttentionWrapper(workspace)
    if on_gpu:
        torch.cuda._sleep(20_000_000)
    options = {"return_lse": True, "return_lse_base_on_e": True}
    results = [run(plan(wrapper, a), a, **options) for a in cases]
    for result, a in zip(results, cases, strict=True):
        assert_attention_matches(result, expected_mla(a))


@pytest.mark.gpu
@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_flashinfer_plan_does_not_wait_for_the_gpu(device, workspace, use_cuda_graph):
    a = mla_arguments(device, [300, 40], [2, 2], flat=True)
    buffers = (torch.zeros_like(a[name]) for name in INDICES)
    wrapper = BatchMLAPagedAttentionWrapper(workspace, use_cuda_graph, *buffers)
    on_host = a | {name: a[name].cpu() for name in INDICES}
    torch.cuda.set_sync_debug_mode("error")
    try:
        plan(wrapper, on_host)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    result = run(wrapper, a, return_lse=True, return_lse_base_on_e=True)
    assert_attention_matches(result, expected_mla(a))


def test_flashinfer_graph_mode_follows_a_new_plan(device, on_gpu, workspace):
    a = mla_arguments(device, [300, 40], [2, 2], flat=True)
    wrapper = BatchMLAPagedAttentionWrapper(workspace, True, *(a[name].clone() for name in INDICES))
    results = []

    def step():
        results.append(run(wrapper, a, return_lse=True, return_lse_base_on_e=True))

    plan(wrapper, a)
    step()
    if on_gpu:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    a["qo_indptr"][1], a["kv_lens"][:], a["page_table"] = 3, 17, a["page_table"][:-1]
    a["kv_indptr"][-1] -= 1
    plan(wrapper, a)
    graph.replay() if on_gpu else step()
    assert_attention_matches(results[-1], expected_mla(a))
    with pytest.raises(ValueError, match="kv_len_arr must fit its buffer of 2 entries, got 1"):
        plan(wrapper, {**a, "kv_lens": a["kv_lens"][:1]})


def test_flashinfer_refuses_what_it_cannot_honour(device, workspace):
    a = mla_arguments(device, [5], [1], flat=True)
    with pytest.raises(RuntimeError, match="call plan first"):
        run(BatchMLAPagedAttentionWrapper(workspace), a)
    wrapper = plan(BatchMLAPagedAttentionWrapper(workspace), a)
    with pytest.raises(ValueError, match=r"q_data_type=torch\.bfloat16"):
        run(wrapper, {**a, "q_nope": a["q_nope"].half()})
    with pytest.raises(NotImplementedError, match="o_scale"):
        run(wrapper, a, o_scale=2.0)
    out = torch.empty_like(a["q_nope"])
    with pytest.raises(ValueError, match="lse must not overlap out"):
        run(wrapper, a, out=out, lse=out.view(torch.float32)[..., 0])
    with pytest.raises(ValueError, match="plan has 1 query tokens, but the tensors 3"):
        run(wrapper, a | {name: a[name].repeat(3, 1, 1) for name in TENSORS[:2]})


@pytest.mark.gpu
def test_flashinfer_itself_agrees(device):
    theirs = pytest.importorskip("flashinfer.mla").BatchMLAPagedAttentionWrapper
    a = mla_arguments(device, [700, 64, 9], [2, 1, 3], flat=True)
    for name in ("ckv_cache", "kpe_cache"):
        a[name].nan_to_num_()
    workspace = torch.empty(128 << 20, dtype=torch.uint8, device=device)
    (out, lse), (their_out, their_lse) = (
        run(plan(wrapper(workspace), a), a, return_lse=True)
        for wrapper in (BatchMLAPagedAttentionWrapper, theirs)
    )
    assert_attention_matches((out, lse * math.log(2)), expected_mla(a))
    assert relative_error(out, their_out) < torch.finfo(torch.bfloat16).eps
    torch.testing.assert_close(lse, their_lse, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("page_size", "scaling"), [(1, None), (16, None), (1, STATIC)])
def test_aiter_decode_and_prefill(device, page_size, scaling):
    options = {"page_size": page_size, "cache_scaling": scaling, "q_scaling": scaling}
    a = mla_arguments(device, [70, 0, 32], [2, 1, 3], flat=True, sm_scale=576**-0.5, **options)
    o = torch.empty(6, 16, 512, dtype=torch.bfloat16, device=device)
    tensors = whole(a, *TENSORS[:2]), whole(a, *TENSORS[2:])[:, :, None], o
    first_eight = (
        *tensors,
        *(a[name] for name in INDICES[:3]),
        (a["kv_lens"] - 1) % page_size + 1,
        3,
    )
    scale = torch.tensor([1 / 32], device=device)
    for schedule in None, aiters_schedule(a["qo_indptr"], False):
        o.fill_(math.nan)
        _, lse = aiter_mla.mla_decode_fwd(
            *first_eight, work_meta_data=schedule, q_scale=scale, kv_scale=scale, return_lse=True
        )
        assert_attention_matches((o, lse), expected_mla(a))
    if scaling is None:
        o.fill_(math.nan)
        out, lse = aiter_mla.mla_prefill_fwd(*first_eight)
        assert_attention_matches((out, lse[:, 0, :, 0]), expected_mla(a))
        _, lse = aiter_mla.mla_decode_fwd(*first_eight, logit_cap=2.0, return_lse=True)
        assert_attention_matches((o, lse), expected_mla(a | {"logits_soft_cap": 2.0}))


def aiters_schedule(indptr, is_sparse, **options):
    sizes = aiter.get_mla_metadata_info_v1(2, 2, 16, torch.bfloat16, torch.bfloat16, is_sparse)
    schedule = [indptr.new_empty(size, dtype=dtype) for size, dtype in sizes]
    aiter.get_mla_metadata_v1(indptr, indptr, indptr[1:], 16, 1, True, *schedule, **options)
    return schedule[0]


def test_aiters_sparse_decode_reads_topk_slots_for_each_token(device):
    a = sparse_arguments(device, 3, 20, sm_scale=576**-0.5)
    qo_indptr, kv_indptr = torch.tensor([[0, 2, 3], [0, 50, 57]], device=device).int()
    o = torch.empty_like(a["q_nope"])
    arguments = (
        whole(a, *TENSORS[:2]), whole(a, *TENSORS[2:]).view(-1, 1, 1, 576), o, qo_indptr, kv_indptr,
        a["slots"].flatten(), torch.ones_like(qo_indptr[1:]), 2,
    )  # fmt: skip
    schedule = aiters_schedule(qo_indptr, True, topk=20)
    _, lse = aiter_mla.mla_decode_fwd(*arguments, work_meta_data=schedule[:], return_lse=True)
    a["slot_lens"] = torch.tensor([20, 20, 7], device=device)
    assert_attention_matches((o, lse), expected_sparse(a)[:2])
    with pytest.raises(ValueError, match="must have been given to get_mla_metadata_v1 itself"):
        aiter_mla.mla_decode_fwd(*arguments, work_meta_data=schedule.clone())
    with pytest.raises(ValueError, match="kv_indices 63 entries, got 1 and 60"):
        aiter_mla.mla_decode_fwd(
            *arguments, work_meta_data=aiters_schedule(qo_indptr, True, topk=21)
        )


def test_aiters_schedule_refuses_what_would_change_the_result():
    indptr = torch.tensor([0, 1])
    aiters_schedule(indptr, False, kv_granularity=32, dtype_q=torch.bfloat16)
    with pytest.raises(NotImplementedError, match="is_cp_round_robin is not supported"):
        aiters_schedule(indptr, False, is_cp_round_robin=True)
    with pytest.raises(ValueError, match=r"with topk=8, .* is_sparse=True"):
        aiters_schedule(indptr, False, topk=8)
