"""MLA with the op that writes its cache, under graphs and torch.compile, and its profiler."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aiter_like
from aiter_like.testing import assert_same_bits
from aiter_like.testing.cache.cases import fused_arguments
from aiter_like.testing.formats import FP4
from aiter_like.testing.mla.cases import (
    assert_attention_matches,
    expected_mla,
    mla_arguments,
    plan_for,
    run_and_check_mla,
)

OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def attention_after(f):
    """The arguments that read what the fused op wrote, as views."""
    layout = {
        "rope_dim": f["k_pe"].shape[-1],
        "group_size": f["group_size"],
        "is_nope_first": f["is_nope_first"],
    }
    cache = aiter_like.split_mla_cache(f["kv_cache"], **layout)
    q = aiter_like.split_mla_cache(f["q_out"], **layout)
    return {
        "q_nope": q.ckv_cache,
        "q_pe": f["q_pe"],
        "q_scale": q.ckv_scale,
        "ckv_cache": cache.ckv_cache,
        "kpe_cache": f["k_pe_cache"][:, :, 0],
        "ckv_scale": cache.ckv_scale,
        "sm_scale": 0.02,
    }


@pytest.mark.parametrize(
    "options",
    [
        {"cache_dtype": None},
        {"q_dtype": OCP, "group_size": 32},
        {"cache_dtype": FNUZ, "q_dtype": FNUZ, "latent_dim": 448, "is_nope_first": False},
        {"cache_dtype": FP4, "group_size": 32},
        {"cache_dtype": FP4, "q_dtype": FP4, "group_size": 32},
        {"latent_dim": 256, "rope_dim": 32, "group_size": 128},
    ],
)
def test_attention_reads_what_the_fused_op_wrote_with_no_copy(device, options):
    f = fused_arguments(device, tokens=40, heads=2, has_k_pe_cache=True, **options)
    f["slot_mapping"] = torch.arange(40, device=device)
    aiter_like.fused_qk_norm_rope_group_quant_concat_and_cache_mla(**f)
    indices = {"page_table": [[0, 1, 2]], "kv_lens": [40], "qo_indptr": [0, 40]}
    a = attention_after(f) | {k: torch.tensor(v, device=device) for k, v in indices.items()}
    assert run_and_check_mla(a)[0].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", [None, OCP])
def test_one_graph_writes_schedules_and_attends_as_the_lengths_grow(device, cache_dtype):
    steps, batch = 200, 3
    options = {"heads": 16, "has_k_pe_cache": True, "cache_dtype": cache_dtype}
    f = fused_arguments(device, tokens=batch, **options)
    roomy = fused_arguments(device, tokens=batch * 208, **options)
    f |= {name: roomy[name] for name in ("kv_cache", "k_pe_cache")}
    table = torch.randperm(batch * 13, device=device).view(batch, 13)
    lens = torch.zeros(batch, dtype=torch.int32, device=device)
    a = attention_after(f) | {"page_table": table, "kv_lens": lens}

    def step():
        aiter_like.fused_qk_norm_rope_group_quant_concat_and_cache_mla(**f)
        return aiter_like.mla_attention(**a, plan=plan_for(a), return_lse=True)

    f["slot_mapping"].fill_(-1)
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    for index in range(steps):
        for name in ("q_nope", "q_pe", "kv_c", "k_pe"):
            f[name].normal_()
        live = 2 if index < 70 else 3  # the last request is padding at first
        slots = table.gather(1, lens[:, None].long() // 16)[:, 0] * 16 + lens % 16
        f["slot_mapping"][:live] = slots[:live]
        lens[:live] += 1
        graph.replay()
        if index % 11 == 0:
            assert_attention_matches(result, expected_mla(a))


@pytest.mark.gpu
def test_a_replay_with_padding_requests(device):
    a = mla_arguments(device, [50, 90, 700, 3])
    run_and_check_mla(a)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = aiter_like.mla_attention(**a, return_lse=True)
    a["kv_lens"].copy_(torch.tensor([5, 9, 0, 0]))
    a["page_table"][2:] = -1
    graph.replay()
    assert_attention_matches(result, expected_mla(a))


def test_a_thread_that_has_not_used_the_device_yet(device):
    a = mla_arguments(device, [100])
    expected = run_and_check_mla(a)[0]
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(aiter_like.mla_attention, **a).result(), expected)


@pytest.mark.gpu
def test_threads_and_streams_do_not_share_scratch(device):
    cases = [mla_arguments(device, [9000]) for _ in range(4)]
    expected = [run_and_check_mla(a)[0] for a in cases]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()] * 2

    def repeat(a, stream):
        with torch.cuda.stream(stream):
            return torch.stack([aiter_like.mla_attention(**a) for _ in range(50)])

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(repeat, cases, streams))
    torch.cuda.synchronize()
    for ours, alone in zip(results, expected, strict=True):
        assert_same_bits(ours, alone.expand_as(ours))


@pytest.mark.gpu
def test_no_room_for_scratch_is_torchs_own_error(device):
    a = mla_arguments(device, [9000])
    out = run_and_check_mla(a)[0]
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):  # which has no free block to reuse
        torch.cuda.set_per_process_memory_fraction(1e-9)
        try:
            with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
                aiter_like.mla_attention(**a, out=out)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    run_and_check_mla(a)


def test_torch_compile_traces_planning_attention_and_merging(device, on_gpu, compile_backend):
    def step(a):
        first = aiter_like.mla_attention(**a, plan=plan_for(a), return_lse=True)
        second = aiter_like.mla_attention(**a, return_lse=True)
        return aiter_like.merge_attention(*first, *second)

    torch.compiler.reset()
    mode = "reduce-overhead" if on_gpu else None
    compiled = torch.compile(step, fullgraph=True, backend=compile_backend, mode=mode)
    for _ in range(3):
        a = mla_arguments(device, [300, 9])
        for ours, eager in zip(compiled(a), step(a), strict=True):
            assert_same_bits(ours, eager)


def test_the_profiler_writes_a_trace_of_every_phase(device, tmp_path):
    a = mla_arguments(device, [1500])
    plain = aiter_like.mla_attention(**a)
    with aiter_like.profile_attention(tmp_path / "trace.json"):
        assert_same_bits(aiter_like.mla_attention(**a), plain)
    trace = json.loads((tmp_path / "trace.json").read_text())
    spans = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    assert {span["name"] for span in spans} == {"load", "compute", "merge"}
    assert len({span["pid"] for span in spans if span["name"] == "compute"}) > 1
    assert min(span["ts"] for span in spans) == 0 <= min(span["dur"] for span in spans)
    assert trace["droppedSpans"] == 0

    with aiter_like.profile_attention(tmp_path / "short.json", max_spans=3):
        aiter_like.mla_attention(**a)
    assert json.loads((tmp_path / "short.json").read_text())["droppedSpans"] == len(spans) - 3
