"""Paged and ragged attention under graphs, streams and torch.compile."""

import pytest
import torch

from aiter_like.testing import assert_same_bits
from aiter_like.testing.attention.cases import (
    attention_arguments,
    attention_plan,
    expected_attention,
    run_and_check_attention,
    run_attention,
)
from aiter_like.testing.mla.cases import assert_attention_matches


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("q_lens", "changes"),
    [
        (None, {"kv_lens": [5, 9, 0, 0]}),
        ([32, 32, 1, 1], {"kv_lens": [80, 9, 0, 0], "qo_indptr": [0, 63, 64, 65, 66]}),
    ],
)
def test_a_replay_follows_new_lengths_and_padding(device, q_lens, changes):
    a = attention_arguments(device, [2500, 90, 700, 3], q_lens)
    run_and_check_attention(a)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run_attention(a), run_attention(a | {"plan": attention_plan(a)})
    graph.replay()
    for name, values in changes.items():
        a[name].copy_(torch.tensor(values))
    a["page_table"][2:] = -1
    graph.replay()
    for result in results:
        assert_attention_matches(result, expected_attention(a))


@pytest.mark.gpu
def test_two_streams_may_share_a_plan(device):
    a = attention_arguments(device, [600] * 16, [600] * 16, heads=32, kv_heads=8)
    a["plan"] = attention_plan(a)
    expected, results = run_and_check_attention(a)[0], []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 3:
        with torch.cuda.stream(stream):
            results.append(run_attention(a)[0])
    torch.cuda.synchronize()
    for result in results:
        assert_same_bits(result, expected)


def test_torch_compile_traces_planning_and_both_ops(device, on_gpu, compile_backend):
    def step(paged, ragged):
        return *run_attention(paged | {"plan": attention_plan(paged)}), *run_attention(ragged)

    torch.compiler.reset()
    mode = "reduce-overhead" if on_gpu else None
    compiled = torch.compile(step, fullgraph=True, backend=compile_backend, mode=mode)
    for _ in range(3):
        paged = attention_arguments(device, [300, 9], k_scale=0.5)
        ragged = attention_arguments(device, [20, 9], [20, 9], page_size=None)
        for ours, eager in zip(compiled(paged, ragged), step(paged, ragged), strict=True):
            assert_same_bits(ours, eager)
