"""The five moe_a2a functions, their FlashInfer forms, and bad input."""

import multiprocessing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiter_like
from aiter_like import MoeAlltoAll
from aiter_like.compat.flashinfer import comm
from aiter_like.ops.moe import collective as moe_collective
from aiter_like.ops.moe.endpoint import ALIGNMENT, padded
from aiter_like.testing import Guards, assert_same_bits, marked
from aiter_like.testing.moe.cases import Case


def round_of_functions(case, rank, workspace, metainfo):
    common = case.rows, rank, case.ranks, case.top_k
    received, offset = aiter_like.moe_a2a_dispatch(
        case.experts[rank], case.payloads[rank], workspace, metainfo, *common, case.num_experts
    )
    aiter_like.moe_a2a_sanitize_expert_ids(received[1], workspace, metainfo, rank, -7)
    received = [tensor.clone() for tensor in received]
    return received, aiter_like.moe_a2a_combine(
        case.results[rank], case.tokens[rank], workspace, metainfo, *common, offset
    )


def run_rank(case, rank, workspace, metainfo, barrier):
    for _ in range(2):
        barrier.wait(60)  # a rank that waits in a kernel takes a core from those it waits for
        received, out = round_of_functions(case, rank, workspace, metainfo)
        if rank % 21 in (0, 1):  # the reference takes longer than the ranks do
            case.assert_received(rank, received, -7)
            case.assert_combined(rank, out)
    aiter_like.synchronize("cpu")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.quick), 64])
def test_simulated_ranks_share_one_workspace_tensor(size):
    tokens = [(5 + rank) % 7 for rank in range(size)]
    case = Case("cpu", tokens, top_k=32, num_experts=200, hidden=8, extra=[(3, torch.uint8)])
    whole = marked((size, case.workspace_size + 128), torch.uint8, "cpu").share_memory_()
    workspace, processes = whole[:, 64:-64], []
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(size)
    for rank in range(size):
        metainfo = aiter_like.moe_a2a_initialize(workspace, rank, size, case.rows, timeout=60)
        arguments = case, rank, workspace, metainfo, barrier
        processes.append(context.Process(target=run_rank, args=arguments))
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * size
    assert (whole[:, :64] == 0xFF).all()
    assert (whole[:, -64:] == 0xFF).all()


@pytest.mark.quick
@settings(max_examples=20)
@given(
    size=st.sampled_from([1, 2, 3, 8, 33, 64]),
    tokens=st.sampled_from([0, 1, 7, 70, 300]),
    top_k=st.integers(1, 32),
    num_experts=st.integers(1, 300),
    width=st.sampled_from([1, 2, 4, 20, 300]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_any_placement_of_experts(device, size, tokens, top_k, num_experts, width, dtype):
    """The last rank's kernels alone, with every peer sending its message straight back."""
    rank = size - 1
    case = Case(
        device, [0] * rank + [tokens], top_k=top_k, num_experts=num_experts, hidden=8, dtype=dtype,
        extra=[(width, torch.uint8)],
    )  # fmt: skip
    experts, payloads, goes_to = case.experts[rank], case.payloads[rank], case.goes_to(rank)
    length = ALIGNMENT + sum(padded(case.rows * p.shape[1] * p.itemsize) for p in payloads)
    messages = marked((size, length), torch.uint8, device)
    routes = marked((case.rows, 32), torch.int32, device)
    received = [marked((size, case.rows, p.shape[1]), p.dtype, device) for p in payloads]
    expected = [tensor.clone() for tensor in received]
    for target in range(size):
        for tensor, payload in zip(expected, payloads, strict=True):
            rows = payload[goes_to[:, target]]
            tensor[target, : len(rows)] = rows

    moe_collective._moe_a2a_pack(
        experts, payloads, messages, routes, case.rows, rank, num_experts, None, None
    )
    moe_collective._moe_a2a_unpack(
        experts, payloads, messages, received, case.rows, rank, None, None
    )
    out = marked((tokens, 8), dtype, device)
    moe_collective._moe_a2a_reduce(torch.stack([r[rank] for r in case.results]), routes, out, top_k)

    for ours, theirs in zip(received, expected, strict=True):
        assert_same_bits(ours, theirs)
    case.assert_combined(rank, out)


def alone(case, api=aiter_like):
    workspace = Guards().around(
        case.experts[0].new_empty(1, case.workspace_size, dtype=torch.uint8)
    )
    return workspace, api.moe_a2a_initialize(workspace, 0, 1, case.rows)


def test_torch_compile_traces_the_functions(device, compile_backend):
    case = Case(device, [6], padding=0.7)
    workspace, metainfo = alone(case)
    traced = torch.compile(round_of_functions, fullgraph=True, backend=compile_backend)
    for _ in range(2):
        received, out = traced(case, 0, workspace, metainfo)
        case.assert_received(0, received, -7)
        case.assert_combined(0, out)


def test_the_workspace_formula():
    assert aiter_like.moe_a2a_get_workspace_size_per_rank(3, 5, 10, 20) == 4096 + 256 + 384
    a2a = MoeAlltoAll(None, 64, 4, 8, hidden_size=32)
    assert a2a.workspace_size_per_rank == 4096 + 64 * (64 + 32) + 64 * 64


@pytest.mark.quick
def test_flashinfer_forms(device):
    case = Case(device, [5], padding=0.7)
    workspace, metainfo = alone(case, comm)
    received, offset, statistics = comm.moe_a2a_dispatch(
        case.experts[0], case.payloads[0], workspace, metainfo, 5, 0, 1, 4, 16, enable_pdl=True
    )
    comm.moe_a2a_sanitize_expert_ids(received[1], workspace, metainfo, 0, -7)
    case.assert_received(0, received, -7)
    assert statistics is None
    area = comm.moe_a2a_wrap_payload_tensor_in_workspace(
        workspace[0], [1, 5], offset, offset + case.results[0].nbytes, case.dtype
    )
    arguments = area.copy_(case.results[0]), 5, workspace, metainfo, 5, 0, 1, 4, offset, True
    with pytest.raises(NotImplementedError, match="output_dtype is not supported"):
        comm.moe_a2a_combine(*arguments, torch.float8_e4m3fn)
    case.assert_combined(0, comm.moe_a2a_combine(*arguments, case.dtype))

    size = comm.MoeAlltoAll.get_moe_workspace_size_per_rank(1, 4, 5, 64)
    a2a, out = comm.MoeAlltoAll(comm.Mapping(), 5, 4, 16, size), torch.empty_like(area[0])
    case.assert_received(0, a2a.dispatch(case.experts[0], case.payloads[0], 5, -7, 1), -7)
    a2a.combine(case.results[0], 5, output=out)
    case.assert_combined(0, out)


def test_flashinfer_mapping():
    mapping = comm.Mapping(16, 14, tp_size=8, pp_size=2, moe_ep_size=4)
    assert (mapping.moe_tp_size, mapping.moe_tp_rank, mapping.moe_ep_rank) == (2, 1, 2)
    assert mapping.moe_ep_group == [12, 13, 14, 15]
    with pytest.raises(ValueError, match="world_size=4 must be tp_size=1"):
        comm.Mapping(4, moe_ep_size=4)


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape)


def initialize_arguments(case):
    workspace = alone(case)[0]
    return {"workspace": workspace, "ep_rank": 0, "ep_size": 1, "max_num_tokens": 5, "timeout": 1}


def dispatch_arguments(case):
    workspace, metainfo = alone(case)
    return {
        "token_selected_experts": case.experts[0], "input_payloads": case.payloads[0],
        "workspace": workspace, "metainfo": metainfo, "runtime_max_tokens_per_rank": 5,
        "ep_rank": 0, "ep_size": 1, "top_k": 4, "num_experts": 16,
    }  # fmt: skip


def combine_arguments(case):
    arguments = dispatch_arguments(case)
    offset = aiter_like.moe_a2a_dispatch(**arguments)[1]
    for name in ("token_selected_experts", "input_payloads", "num_experts"):
        del arguments[name]
    return arguments | {
        "payload": case.results[0], "local_num_tokens": 5, "combine_payload_offset": offset,
        "payload_in_workspace": False, "out": torch.empty_like(case.results[0][0]),
    }  # fmt: skip


ARGUMENTS = {
    "initialize": initialize_arguments,
    "dispatch": dispatch_arguments,
    "combine": combine_arguments,
}
EXPERTS, ROWS = "token_selected_experts", "runtime_max_tokens_per_rank"
REFUSALS = [
    ("initialize", "workspace", torch.Tensor.int, TypeError, "dtype uint8, got torch.int32"),
    ("initialize", "workspace", lambda x: x[0], ValueError, r"shape \[ep_size, bytes\]"),
    ("initialize", "workspace", lambda x: x[:, :99], ValueError, "at least 2048, got 99"),
    ("initialize", "workspace", misaligned, ValueError, "aligned to 16 bytes"),
    ("initialize", "ep_size", lambda x: 65, ValueError, "from 1 to 64, got 65"),
    ("initialize", "ep_size", lambda x: 2, ValueError, "be 1, as in workspace, got 2"),
    ("initialize", "ep_rank", lambda x: 1, ValueError, "from 0 to 0, got 1"),
    ("initialize", "max_num_tokens", float, TypeError, "be an int, got float"),
    ("initialize", "timeout", lambda x: float("nan"), ValueError, "above 0"),
    ("dispatch", EXPERTS, lambda x: x.repeat(2, 1), ValueError, "per_rank=5 tokens, got 10"),
    ("dispatch", EXPERTS, torch.Tensor.float, TypeError, "int32 or int64, got float32"),
    ("dispatch", EXPERTS, torch.Tensor.tolist, TypeError, "be a tensor, got list"),
    ("dispatch", "input_payloads", lambda x: x[0], TypeError, "be a list, got Tensor"),
    ("dispatch", "input_payloads", lambda x: [], ValueError, "1 to 8 tensors, got 0"),
    ("dispatch", "input_payloads", lambda x: x[1:] * 9, ValueError, "1 to 8 tensors, got 9"),
    ("dispatch", "input_payloads", lambda x: [x[0][:4]], ValueError, r"\[tokens=5, width\], got"),
    ("dispatch", "input_payloads", lambda x: [x[0][:, 0]], ValueError, r"\[tokens, width\], got"),
    ("dispatch", "input_payloads", lambda x: [x[0][:, ::2]], ValueError, "stride 1 on its last"),
    ("dispatch", "workspace", torch.Tensor.clone, ValueError, "that metainfo was made for"),
    ("dispatch", "metainfo", lambda x: torch.zeros(9), TypeError, "from moe_a2a_initialize"),
    ("dispatch", ROWS, lambda x: 6, ValueError, "from 1 to 5, got 6"),
    ("dispatch", ROWS, lambda x: 0, ValueError, "from 1 to 5, got 0"),
    ("dispatch", "ep_rank", lambda x: 1, ValueError, "be 0, as in metainfo, got 1"),
    ("dispatch", "top_k", lambda x: 8, ValueError, "be 4, as in token_selected_experts, got 8"),
    ("dispatch", "num_experts", lambda x: 0, ValueError, "at least 1, got 0"),
    ("combine", "payload", torch.Tensor.float, TypeError, "bfloat16 or float16, got float32"),
    ("combine", "payload", lambda x: x[:, :4], ValueError, r"per_rank=5, hidden\], got \[1, 4, "),
    ("combine", "payload", lambda x: x[0], ValueError, r"hidden\], got \[5, 64\]"),
    ("combine", "payload_in_workspace", lambda x: True, ValueError, "is set"),
    ("combine", "local_num_tokens", lambda x: 4, ValueError, "be 5, as in the dispatch, got 4"),
    ("combine", ROWS, lambda x: 4, ValueError, "be 5, as in the dispatch, got 4"),
    ("combine", "combine_payload_offset", lambda x: 0, ValueError, "as in the dispatch, got 0"),
    ("combine", "out", lambda x: x[:4], ValueError, "be 5, as in the dispatch, got 4"),
    ("combine", "out", torch.Tensor.half, TypeError, "dtype bfloat16, got float16"),
    ("combine", "out", misaligned, ValueError, "aligned to 16 bytes"),
]


@pytest.mark.host
@pytest.mark.parametrize(("op", "name", "spoil", "error", "message"), REFUSALS)
def test_bad_input_is_refused_by_name_and_loses_nothing(device, op, name, spoil, error, message):
    function = getattr(aiter_like, f"moe_a2a_{op}")
    arguments = ARGUMENTS[op](Case(device, [5]))
    with pytest.raises(error, match=f"^moe_a2a_{op}: .*{name}.*{message}"):
        function(**{**arguments, name: spoil(arguments[name])})
    function(**arguments)


def test_calls_out_of_order_are_refused(device):
    case = Case(device, [5])
    a2a = MoeAlltoAll(None, 5, 4, 16, hidden_size=64)
    with pytest.raises(RuntimeError, match="moe_a2a_combine: must come after a dispatch"):
        a2a.combine(case.results[0], 5)
    with pytest.raises(RuntimeError, match="in_workspace: must come after a dispatch"):
        a2a.get_combine_payload_tensor_in_workspace(5, 64, case.dtype)
    a2a.dispatch(case.experts[0], case.payloads[0], 5)
    with pytest.raises(RuntimeError, match="has not been followed by a combine"):
        a2a.dispatch(case.experts[0], case.payloads[0], 5)
    case.assert_combined(0, a2a.combine(case.results[0], 5))


def test_a_small_workspace_is_refused(device):
    case = Case(device, [5], hidden=1024)
    a2a = MoeAlltoAll(None, 5, 4, 16, hidden_size=64)
    with pytest.raises(ValueError, match="dispatch: the workspace must have at least 12416 bytes"):
        a2a.dispatch(case.experts[0], case.payloads[0], 5)
    a2a.dispatch(case.experts[0], case.payloads[0][1:], 5)
    with pytest.raises(ValueError, match="combine: the workspace must have at least 12416 bytes"):
        a2a.combine(case.results[0], 5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hidden_size": None}, ValueError, "needs workspace_size_per_rank or hidden_size"),
        ({"transport": "nvlink"}, ValueError, "must be peer or collective, got 'nvlink'"),
        ({"transport": "collective"}, ValueError, "needs a group"),
        ({"mnnvl_config": object()}, NotImplementedError, "pass group instead"),
        ({"mapping": comm.Mapping(2, tp_size=2, moe_ep_size=2)}, RuntimeError, "process group"),
    ],
)
def test_bad_set_up_is_refused(device, options, error, message):
    good = {"mapping": None, "max_num_tokens": 5, "top_k": 4, "num_experts": 16, "hidden_size": 8}
    with pytest.raises(error, match=message):
        MoeAlltoAll(**good | options)
