"""Context-parallel attention between real processes, against attention over all keys in one."""

import pytest
import torch
import torch.distributed as dist

import aiter_like
from aiter_like import merge_attention_across_ranks
from aiter_like.testing import Guards, assert_same_bits
from aiter_like.testing.mla import reference
from aiter_like.testing.mla.cases import assert_attention_matches, expected_mla, mla_arguments


def pages_dealt_in_turn(device, rank, size):
    torch.manual_seed(0)
    page_size, sinks = 16, torch.randn(16, device=device)
    whole = mla_arguments(device, [100, 3, 0, 17], page_size=page_size)
    held = [
        sum(key // page_size % size == rank for key in range(length))
        for length in whole["kv_lens"].tolist()
    ]
    share = {
        "page_table": whole["page_table"][:, rank::size].contiguous(),
        "kv_lens": whole["kv_lens"].new_tensor(held),
    }
    out, lse = aiter_like.mla_attention(**whole | share, return_lse=True)

    merged = merge_attention_across_ranks(out, lse, sinks=sinks)

    assert_attention_matches(merged, expected_mla(whole | {"sinks": sinks}))
    for ours in merged:
        first_ranks = ours.clone()
        dist.broadcast(first_ranks, 0)
        assert_same_bits(ours, first_ranks)


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_with_a_share_of_the_keys_all_get_the_whole_attention(ranks, size):
    ranks(size).run(pages_dealt_in_turn, size)


def results(device, parts, tokens, dtype, seed=0):
    """The first part has no keys for token 0, and NaN there."""
    torch.manual_seed(seed)
    outs = torch.randn(parts, tokens, 3, 24, device=device).to(dtype)
    lses = 5 * torch.randn(parts, tokens, 3, device=device)
    outs[0, :1], lses[0, :1] = torch.nan, -torch.inf
    return outs, lses


def strided_in_subgroups(device, rank):
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    for tokens, dtype in ((5, torch.float16), (1, torch.float32), (0, torch.bfloat16)):
        outs, lses = results(device, 2, tokens, dtype, seed=rank % 2)
        out, lse = Guards().around(outs[rank // 2]), lses[rank // 2].T.contiguous().T
        merged = merge_attention_across_ranks(out, lse, group)
        assert_attention_matches(merged, reference.merge_attention(outs, lses))


def test_any_dtype_and_layout_in_two_groups_side_by_side(ranks):
    ranks(4).run(strided_in_subgroups)


def refusals(device, rank):
    outs, lses = results(device, 2, 4, torch.bfloat16)
    out, lse = outs[rank], lses[rank]
    if rank == 0:
        for arguments, sinks, error, message in (
            ((out[..., :20], lse), None, ValueError, "out must have a width that is a multiple"),
            ((out, lse[1:]), None, ValueError, r"lse must have shape \[tokens=4, heads=3\]"),
            ((out, lse.half()), None, TypeError, "lse must have dtype float32"),
            ((out, lse), lse[0, :2], ValueError, r"sinks must have shape \[heads=3\]"),
        ):
            with pytest.raises(error, match=f"merge_attention_across_ranks: {message}"):
                merge_attention_across_ranks(*arguments, sinks=sinks)
    alone = dist.new_group([1])
    if rank == 0:
        with pytest.raises(ValueError, match="group must hold this rank"):
            merge_attention_across_ranks(out, lse, alone)
    merged = merge_attention_across_ranks(out, lse)
    assert_attention_matches(merged, reference.merge_attention(outs, lses))


def test_a_refused_call_sends_nothing(ranks):
    ranks(2).run(refusals)


def compiled(_, rank):
    """On the CPU: torch's traced collectives crash on GPU tensors over gloo."""
    traced = torch.compile(merge_attention_across_ranks, fullgraph=True, backend="aot_eager")
    for tokens in (2, 7):
        outs, lses = results("cpu", 2, tokens, torch.bfloat16)
        merged = traced(outs[rank], lses[rank])
        assert_attention_matches(merged, reference.merge_attention(outs, lses))


def test_torch_compile_traces_it(ranks):
    ranks(2).run(compiled)


@pytest.mark.gpu
def test_torch_compile_traces_it_over_nccl(device, nccl_group):
    outs, lses = results(device, 1, 5, torch.bfloat16)
    merged = torch.compile(merge_attention_across_ranks, fullgraph=True)(outs[0], lses[0])
    assert_attention_matches(merged, reference.merge_attention(outs, lses))


@pytest.mark.gpu
def test_a_graph_replays_it_over_nccl(device, nccl_group):
    out, lse = (parts[1] for parts in results(device, 2, 5, torch.bfloat16))
    merge_attention_across_ranks(out, lse, nccl_group)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        merged = merge_attention_across_ranks(out, lse, nccl_group)
    out.normal_()
    graph.replay()
    assert_attention_matches(merged, reference.merge_attention(out[None], lse[None]))
    graph.reset()
