"""The fused MLA cache op under graphs, streams, threads, devices and torch.compile."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aiter_like
from aiter_like import fused_qk_norm_rope_group_quant_concat_and_cache_mla as fused
from aiter_like.testing import assert_same_bits
from aiter_like.testing.cache.cases import (
    assert_fused_matches,
    cloned,
    format_of,
    fused_arguments,
    fused_expected,
    run_and_check_fused,
)


def refill(arguments, fresh):
    for name, tensor in fresh.items():
        if isinstance(tensor, torch.Tensor):
            arguments[name].copy_(tensor)


@pytest.mark.gpu
def test_a_graph_replays_on_new_contents(device):
    arguments = fused_arguments(device, tokens=9)
    fused(**cloned(arguments))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fused(**arguments)
        keys = aiter_like.dequantize_mla_cache(
            arguments["kv_cache"], arguments["slot_mapping"], **format_of(arguments)
        )
    for live in (9, 4):
        refill(arguments, fused_arguments(device, tokens=9))
        arguments["slot_mapping"][live:] = -1
        expected = fused_expected(arguments)
        graph.replay()
        assert_fused_matches(arguments, expected)
        assert_same_bits(
            keys,
            aiter_like.dequantize_mla_cache(
                arguments["kv_cache"], arguments["slot_mapping"], **format_of(arguments)
            ),
        )


@pytest.mark.gpu
def test_the_op_follows_the_current_stream(device):
    arguments, fresh = fused_arguments(device), fused_arguments(device)
    expected = fused_expected(fresh)
    fused(**arguments)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        refill(arguments, fresh)
        fused(**arguments)
    torch.cuda.synchronize()
    assert_fused_matches(arguments, expected)


@pytest.mark.gpu
def test_back_to_back_launches_see_each_other(device):
    """Launches overlap on Hopper, and each call rotates what the one before it wrote."""
    a = fused_arguments(device, tokens=300, heads=16)
    a["cos_cache"].fill_(0)
    a["sin_cache"].fill_(1)
    start = a["q_pe"].clone()
    torch.cuda._sleep(20_000_000)
    for _ in range(402):
        fused(**a)
    assert torch.equal(a["q_pe"], -start)


@pytest.mark.gpu
def test_the_op_allocates_nothing(device):
    arguments = fused_arguments(device)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    fused(**arguments)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current():
    with torch.cuda.device(0):
        arguments = fused_arguments("cuda:1")
        run_and_check_fused(arguments)
        assert torch.cuda.current_device() == 0
        with pytest.raises(ValueError, match="q_scale must be on cuda:1 like q_nope, got cuda:0"):
            fused(**{**arguments, "q_scale": arguments["q_scale"].to("cuda:0")})


@pytest.mark.parametrize("shares_the_cache", [False, True])
def test_torch_compile_traces_the_whole_step(device, compile_backend, shares_the_cache):
    def step(a):
        spare = a["kv_cache"][..., 512:] if shares_the_cache else a["k_pe_cache"]
        fused(**{**a, "k_pe_cache": spare})
        return 2 * aiter_like.dequantize_mla_cache(
            a["kv_cache"], a["slot_mapping"], k_pe_cache=spare, **format_of(a)
        )

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend=compile_backend)
    for tokens in (5, 21):
        cache_dtype = None if shares_the_cache else torch.float8_e4m3fn
        traced = fused_arguments(
            device, tokens=tokens, cache_dtype=cache_dtype, has_k_pe_cache=True
        )
        for name in ("kv_cache", "k_pe_cache", "q_out"):  # a trace may copy, and NaN has many forms
            traced[name].view(torch.uint8).zero_()
        eager = cloned(traced)
        assert_same_bits(compiled(traced), step(eager))
        assert_fused_matches(traced, eager)


@pytest.mark.quick
def test_several_python_threads_at_once(device):
    cases = [fused_arguments(device, tokens=8 + i, heads=16) for i in range(12)]
    expected = [fused_expected(arguments) for arguments in cases]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda arguments: fused(**arguments), cases))
    for arguments, wanted in zip(cases, expected, strict=True):
        assert_fused_matches(arguments, wanted)
