"""The sampling ops under graphs, streams and torch.compile, and through the adapters."""

from importlib.util import find_spec

import pytest
import torch

import aiter_like
from aiter_like.compat import flashinfer
from aiter_like.compat.aiter.ops import sampling as aiter_sampling
from aiter_like.testing import assert_same_bits
from aiter_like.testing.sampling import reference
from aiter_like.testing.sampling.cases import assert_drawn_from, random_logits


def every_op(logits, top_p, seed):
    probs = aiter_like.softmax(logits, 0.8)
    tokens = aiter_like.top_k_top_p_sampling_from_logits(logits, 50, top_p, seed=seed)
    target = torch.stack([probs, probs], 1)
    return (
        tokens,
        *aiter_like.min_p_sampling_from_probs(probs, 0.1, seed=seed, return_valid=True),
        aiter_like.sampling_from_uniforms(probs, top_p),
        aiter_like.top_k_mask_logits(logits, 9),
        aiter_like.top_p_renorm_probs(aiter_like.top_k_renorm_probs(probs, 30), top_p),
        *aiter_like.chain_speculative_sampling(
            probs.flip(0)[:, None], tokens[:, None], target, seed=seed
        ),
    )


def inputs_of_every_op(rows, vocabulary, device):
    logits = random_logits(rows, vocabulary, device)
    return logits, torch.rand(rows, device=device), torch.randint(1 << 40, (rows,), device=device)


def assert_all_equal(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bits(ours, theirs)


def test_torch_compile_traces_every_op(device, compile_backend):
    torch.compiler.reset()
    compiled = torch.compile(every_op, fullgraph=True, backend=compile_backend)
    for shape in ((2, 100), (3, 5000)):
        inputs = inputs_of_every_op(*shape, device)
        assert_all_equal(compiled(*inputs), every_op(*inputs))


def test_a_compiled_sampler_draws_anew_on_each_call(device, compile_backend):
    def step(probs):
        return [aiter_like.top_p_sampling_from_probs(probs, 0.9) for _ in range(2)]

    compiled = torch.compile(step, fullgraph=True, backend=compile_backend)
    probs = torch.full((4, 1000), 1e-3, device=device)
    assert len(torch.stack(compiled(probs) + compiled(probs)).unique(dim=0)) == 4


@pytest.mark.gpu
def test_a_graph_replays_every_op_on_new_contents(device):
    inputs = inputs_of_every_op(3, 32_000, device)
    every_op(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = every_op(*inputs)
    for tensor, fresh in zip(inputs, inputs_of_every_op(3, 32_000, device), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    assert_all_equal(results, every_op(*inputs))


@pytest.mark.gpu
def test_replays_follow_the_random_state(device):
    probs = torch.full((1, 1000), 1e-3, device=device)
    aiter_like.sampling_from_probs(probs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        token = aiter_like.sampling_from_probs(probs)
    state = torch.cuda.get_rng_state()
    first = [graph.replay() or token.item() for _ in range(100)]
    assert len(set(first)) > 80
    torch.cuda.set_rng_state(state)
    assert [graph.replay() or token.item() for _ in range(100)] == first


@pytest.mark.gpu
def test_the_sampler_follows_the_current_stream(device):
    logits = torch.zeros(2, 32_000, device=device)
    aiter_like.sampling_from_logits(logits)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        logits[:, 777].fill_(100)
        tokens = aiter_like.sampling_from_logits(logits)
    torch.cuda.synchronize()
    assert tokens.tolist() == [777, 777]


@pytest.mark.gpu
def test_scratch_is_a_small_part_of_the_input(device):
    logits = random_logits(64, 129_280, device).bfloat16()
    torch.cuda.reset_peak_memory_stats()
    aiter_like.top_k_top_p_sampling_from_logits(logits, 50, 0.9)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < logits.nbytes / 16


def test_flashinfer_s_paths(device):
    scores = torch.tensor([[0.0, 1, 1, 0]], device=device)
    assert flashinfer.top_k(scores, 1, tie_break=flashinfer.TopKTieBreak.LARGE)[1].item() == 2
    assert flashinfer.sampling.top_k_renorm_prob(scores, 1).tolist() == [[0, 0.5, 0.5, 0]]
    assert flashinfer.sampling_from_probs(scores / 2).item() in (1, 2)


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("ops", [aiter_sampling, torch.ops.aiter], ids=["module", "torch.ops"])
def test_aiter_s_forms(device, per_row, ops):
    if ops is torch.ops.aiter and find_spec("aiter"):
        pytest.skip("aiter has its own")

    def split(value):
        return (torch.tensor([value], device=device), 0) if per_row else (None, value)

    probs = torch.tensor([[3, 2, 6, 2, 3, 0]], device=device) / 16
    indices = torch.zeros(40, dtype=torch.int32, device=device)
    assert_drawn_from(
        ops.top_p_sampling_from_probs(probs, indices, *split(0.5)),
        reference.distribution(probs, top_p=0.5),
    )
    assert_drawn_from(
        ops.top_k_top_p_sampling_from_probs(
            probs, indices, *split(3), *split(0.45), deterministic=True
        ),
        reference.distribution(probs, top_k=3, top_p=0.45, filter_apply_order="joint"),
    )
    assert ops.top_k_renorm_probs(probs, *split(1)).tolist() == [[0, 0, 1, 0, 0, 0]]
    assert ops.top_p_sampling_from_probs(probs, None, *split(0.3)).tolist() == [2]
    assert ops.top_k_top_p_sampling_from_probs(probs, None, *split(2), *split(0.3)).tolist() == [2]
