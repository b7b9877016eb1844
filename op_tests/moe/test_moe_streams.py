"""The five functions with all ranks on one GPU, a stream each, and the class under CUDA graphs."""

import pytest
import torch

import aiter_like
from aiter_like.testing.moe.cases import Case, RanksOnStreams

pytestmark = pytest.mark.gpu

DEEPSEEK = {"top_k": 8, "num_experts": 256, "hidden": 7168}


def refill(case, fresh):
    for rank in range(case.ranks):
        for old, new in zip(case.payloads[rank], fresh.payloads[rank], strict=True):
            old.copy_(new)
        case.results[rank].copy_(fresh.results[rank])


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("tokens", [[8] * 8, [0, 1, 700, 33] * 2, [2048] * 8], ids=str)
def test_matches_the_reference(device, size, tokens):
    case = Case(device, tokens[:size], extra=[(8, torch.float32), (7, torch.uint8)], **DEEPSEEK)
    ranks = RanksOnStreams(case, timeout=5)
    ranks.run_and_check(in_workspace=False)
    ranks.run_and_check(in_workspace=True)


@pytest.mark.parametrize("size", [2, 4, 8])
def test_rounds_queued_back_to_back_with_random_delays(device, size):
    cases = [Case(device, [0, 300, 17, 150, 1, 9, 64, 2][:size], seed=s) for s in range(3)]
    ranks, outs = RanksOnStreams(cases[0], timeout=5), []
    torch.cuda._sleep(1)

    def dispatch(rank):
        ranks.case = cases[len(outs) // size % 3]
        torch.cuda._sleep(int(torch.randint(200_000, ())))
        ranks.dispatch(rank)

    def combine(rank):
        torch.cuda._sleep(int(torch.randint(200_000, ())))
        outs.append((ranks.case, rank, ranks.combine(rank)))

    ranks.each(*[dispatch, combine] * 30)
    for case, rank, out in outs:
        case.assert_combined(rank, out)


@pytest.mark.parametrize("size", [2, 8])
def test_a_graph_replays_on_new_routes(device, size):
    tokens = [40, 0, 9, 1, 2, 3, 4, 5][:size]
    case = Case(device, tokens, **DEEPSEEK)
    ranks, graph = RanksOnStreams(case, timeout=5), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        received = ranks.each(ranks.dispatch)
        outs = ranks.each(ranks.combine)
    for seed in range(1, 4):
        refill(case, Case(device, tokens, seed=seed, **DEEPSEEK))
        graph.replay()
        for rank in range(size):
            case.assert_received(rank, received[rank])
            case.assert_combined(rank, outs[rank])


def test_a_rank_that_never_calls_is_named(device):
    ranks = RanksOnStreams(Case(device, [4, 4, 4]), timeout=0.5)
    ranks.each(lambda rank: rank == 1 or ranks.dispatch(rank))
    with pytest.raises(TimeoutError, match="timed out waiting for rank 1"):
        aiter_like.synchronize()


@pytest.mark.parametrize("transport", ["peer", "collective"])
def test_the_class_never_syncs_and_is_captured(device, nccl_group, transport):
    case = Case(device, [33])
    a2a = aiter_like.MoeAlltoAll(None, 33, 4, 16, case.workspace_size, transport=transport)

    def step():
        received = a2a.dispatch(case.experts[0], case.payloads[0], 33, -7, 1)
        return received, a2a.combine(case.results[0], 33)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a capture refuses any sync
        received, out = step()
    for seed in (1, 2):
        refill(case, Case(device, [33], seed=seed))
        graph.replay()
        case.assert_received(0, received, -7)
        case.assert_combined(0, out)
    graph.reset()
