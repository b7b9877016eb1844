"""MoeAlltoAll between real processes, over both transports, against the one-process reference."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import LOOPBACK, PATIENCE

import aiter_like
from aiter_like import MoeAlltoAll
from aiter_like.ops.moe import all_to_all as moe
from aiter_like.testing import Guards, assert_same_bits
from aiter_like.testing.moe.cases import Case

both_transports = pytest.mark.parametrize("transport", ["peer", "collective"])


def connect(case, transport, size=None, **options):
    size = size or case.workspace_size
    options = {"transport": transport, "timeout": 60, **options}
    return MoeAlltoAll(None, case.rows, case.top_k, case.num_experts, size, **options)


def dispatch(a2a, case, *sanitizing):
    rank = a2a.ep_rank
    return a2a.dispatch(case.experts[rank], case.payloads[rank], case.rows, *sanitizing)


def run_round(a2a, case, in_workspace=False, pause=lambda: None):
    rank = a2a.ep_rank
    pause()
    received = dispatch(a2a, case, -7, 1)
    pause()
    case.assert_received(rank, received, -7)
    payload = case.results[rank]
    if in_workspace:
        area = a2a.get_combine_payload_tensor_in_workspace(case.rows, case.hidden, case.dtype)
        payload = area.copy_(payload)
    case.assert_combined(rank, a2a.combine(payload, case.rows, in_workspace))


def one_case(device, rank, transport, tokens, options):
    case = Case(device, tokens, **options)
    a2a = connect(case, transport)
    for in_workspace in (False, True):
        run_round(a2a, case, in_workspace)


SIX_MORE_PAYLOADS = [
    (2100, torch.float8_e4m3fn), (301, torch.uint8), (3, torch.float16), (1, torch.float64),
    (1032, torch.float32), (1, torch.int8),
]  # fmt: skip
CASES = {
    "eight-payloads": ([5, 2], {"extra": SIX_MORE_PAYLOADS, "hidden": 1032, "spare_rows": 3}),
    "several-tiles": ([600, 257], {"hidden": 8, "top_k": 1, "dtype": torch.float16}),
    "empty-ranks": ([0, 9, 0, 1], {"top_k": 8, "num_experts": 256}),
    "no-tokens-at-all": ([0, 0], {}),
    "uneven-experts": ([7, 3, 40, 11], {"top_k": 3, "num_experts": 14}),
    "fewer-experts-than-ranks": ([4, 5, 6, 7], {"top_k": 5, "num_experts": 3}),
    "top-32-int64": ([6, 6, 6, 6], {"top_k": 32, "num_experts": 99, "index_dtype": torch.int64}),
    "deepseek": ([3, 2, 0, 4], {"top_k": 8, "num_experts": 256, "hidden": 7168}),
}


@both_transports
@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(ranks, transport, name):
    tokens, options = CASES[name]
    ranks(len(tokens)).run(one_case, transport, tokens, options)


def identity_experts(device, rank, transport):
    mapping = SimpleNamespace(moe_ep_size=2, moe_ep_rank=rank)
    a2a = MoeAlltoAll(mapping, 4, 2, 4, hidden_size=16, transport=transport)
    count = 4 if rank == 0 else 0
    experts = torch.tensor([[0, 3], [2, 3], [1, 0], [-1, -1]], device=device).int()[:count]
    weights = torch.full((count, 2), 0.5, device=device)
    x = torch.randn(count, 16, device=device).bfloat16()

    rows, ids, scales = a2a.dispatch(experts, [x, experts, weights], 4, -1, 1)
    assert (ids >= 0).any(-1).sum(-1).tolist() == [2, 0]
    share = torch.where(ids // 2 == rank, scales, 0).sum(-1, keepdim=True)
    out = a2a.combine(rows * share.bfloat16(), 4)

    x[3:] = 0
    assert_same_bits(out, x)


@both_transports
def test_an_empty_rank_takes_part_and_padding_goes_nowhere(ranks, transport):
    ranks(2).run(identity_experts, transport)


def many_rounds(device, rank, transport, size):
    """Wide and narrow payloads take turns in a workspace that only fits one wide one at a time."""
    shapes, delays = random.Random(0), random.Random(rank + 1)
    wide = [(1000, torch.uint8)]
    largest = Case(device, [12] * size, hidden=8, extra=wide)
    a2a = connect(largest, transport)
    for seed in range(40):
        tokens = [shapes.choice([0, 1, 5, 12]) for _ in range(size)]
        shape = shapes.choice([{"hidden": 8, "extra": wide}, {"hidden": 256}])
        case = Case(device, tokens, seed=seed, **shape)
        run_round(a2a, case, seed % 3 == 0, lambda: time.sleep(delays.choice([0, 0, 0.001, 0.004])))


@both_transports
@pytest.mark.parametrize("size", [2, 4])
def test_many_rounds_with_random_delays(ranks, transport, size):
    ranks(size).run(many_rounds, transport, size)


def overtaking(device, rank):
    slow = Case(device, [0, 256], num_experts=2, hidden=2048, padding=0)
    wide = Case(device, [1, 0], num_experts=2, hidden=8, padding=0, extra=[(8000, torch.uint8)])
    wide.rows = slow.rows
    wide.payloads = [[p.repeat(256, 1) for p in mine] for mine in wide.payloads]
    wide.experts = [mine[1] for mine in wide.payloads]
    a2a = connect(slow, "peer")
    dispatch(a2a, slow)
    out = a2a.combine(slow.results[rank], slow.rows)
    received = dispatch(a2a, wide)
    slow.assert_combined(rank, out)
    wide.assert_received(rank, received)


def test_a_dispatch_does_not_overwrite_what_a_slower_rank_still_combines(ranks):
    ranks(2).run(overtaking)


def strided(device, rank, transport):
    case, guards = Case(device, [5, 7], extra=[(6, torch.uint8)]), Guards()
    a2a = connect(case, transport)
    payloads = [guards.around(payload, (1, 3)) for payload in case.payloads[rank]]
    experts = case.experts[rank].T.contiguous().T
    case.assert_received(rank, a2a.dispatch(experts, payloads, case.rows))
    out = guards.around(torch.zeros_like(case.payloads[rank][0]))
    assert a2a.combine(guards.around(case.results[rank], (1, 1, 1)), case.rows, out=out) is out
    case.assert_combined(rank, out)
    guards.assert_intact()


@both_transports
def test_strided_and_misaligned_rows(ranks, transport):
    ranks(2).run(strided, transport)


def bad_expert(device, rank, transport):
    case = Case(device, [6, 6], index_dtype=torch.int64)
    case.experts[1][2] = torch.tensor([16, 1 << 32, 3, -(1 << 32)])
    a2a = connect(case, transport)
    aiter_like.synchronize()
    received = dispatch(a2a, case)
    if rank == 1:
        with pytest.raises(IndexError, match="token_selected_experts holds an id past the last"):
            aiter_like.synchronize()
    case.assert_received(rank, received)
    case.assert_combined(rank, a2a.combine(case.results[rank], case.rows))


@both_transports
def test_an_id_past_the_last_expert_is_a_fault_and_the_round_goes_on(ranks, transport):
    ranks(2).run(bad_expert, transport)


def refusals(device, rank, transport):
    case = Case(device, [3, 3])
    a2a, x = connect(case, transport), case.payloads[rank][0]
    if rank == 0:
        with pytest.raises(ValueError, match="at most runtime_max_tokens_per_rank=2 tokens"):
            a2a.dispatch(case.experts[0], [x], 2)
        with pytest.raises(TypeError, match="dtype int32 or int64"):
            a2a.dispatch(case.experts[0].float(), [x], 3)
        with pytest.raises(ValueError, match="must name a payload of int32 or int64"):
            dispatch(a2a, case, -1, 0)
    case.assert_received(rank, dispatch(a2a, case))
    if rank == 0:
        with pytest.raises(ValueError, match="multiple of 8, got 60"):
            a2a.combine(case.results[0][..., :60], 3)
    case.assert_combined(rank, a2a.combine(case.results[rank], 3))


@both_transports
def test_a_refused_call_sends_nothing_and_can_be_made_again(ranks, transport):
    ranks(2).run(refusals, transport)


def disagreement(device, rank):
    with pytest.raises(ValueError, match="num_experts on rank 1 must be 8, as in rank 0, got 9"):
        MoeAlltoAll(None, 4, 2, 8 + rank, hidden_size=8)
    with pytest.raises((RuntimeError, ValueError)[rank], match="top_k must be from 1 to 32"):
        MoeAlltoAll(None, 4, 32 + rank, 8, hidden_size=8)
    with pytest.raises(ValueError, match="moe_ep_size must be 2, as in group, got 4"):
        MoeAlltoAll(SimpleNamespace(moe_ep_size=4, moe_ep_rank=rank), 4, 2, 8, hidden_size=8)

    case = Case(device, [2, 2], spare_rows=1)
    connect(case, "peer").dispatch(case.experts[rank], case.payloads[rank], 2 + rank)
    with pytest.raises(IndexError, match="differ in their call, runtime_max_tokens_per_rank"):
        aiter_like.synchronize()
    dist.barrier()


def test_ranks_that_disagree_all_get_an_error(ranks):
    ranks(2).run(disagreement)


def default_transport(device, rank):
    case = Case(device, [3, 1])
    assert connect(case, None).transport == "peer"
    here = moe.place_of(device)
    for place in (here._replace(reaches=frozenset()), here._replace(machine=str(rank))):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(moe, "place_of", lambda device, place=place: place)
            a2a = connect(case, None)
            assert a2a.transport == "collective"
            run_round(a2a, case)
            if place.machine != here.machine:
                with pytest.raises(ValueError, match="needs all ranks on one machine"):
                    connect(case, "peer")


def test_the_transport_follows_where_the_ranks_are(ranks):
    ranks(2).run(default_transport)


def subgroups(device, rank, transport):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    case = Case(device, [4, 6], seed=rank % 2)
    run_round(connect(case, transport, group=groups[rank % 2]), case)


@both_transports
def test_two_groups_side_by_side(ranks, transport):
    ranks(4).run(subgroups, transport)


def compiled(device, rank, backend):
    for transport in ("peer", "collective"):
        a2a = connect(Case(device, [9, 9]), transport)

        def step(experts, payloads, result, a2a=a2a):
            rows = result.shape[1]
            received = [tensor.clone() for tensor in a2a.dispatch(experts, payloads, rows, -7, 1)]
            area = a2a.get_combine_payload_tensor_in_workspace(rows, 64, result.dtype)
            return received, a2a.combine(area.copy_(result), rows, True)

        traced = torch.compile(step, fullgraph=True, backend=backend)
        for seed, tokens in enumerate([[3, 5], [9, 2], [8, 4]]):
            case = Case(device, tokens, seed=seed)
            received, out = traced(case.experts[rank], case.payloads[rank], case.results[rank])
            case.assert_received(rank, received, -7)
            case.assert_combined(rank, out)
        run_round(a2a, case)


def test_torch_compile_traces_a_whole_round(ranks, compile_backend):
    ranks(2).run(compiled, compile_backend)


kept = {}  # in a worker, between calls


def set_up(device, rank, transport, size, is_mid_round):
    case = kept["case"] = Case(device, [3] * size)
    a2a = kept["a2a"] = connect(case, transport, timeout=1, group=dist.new_group())
    dist.barrier()
    run_round(a2a, case, pause=dist.barrier)
    if is_mid_round:
        dist.barrier()
        dispatch(a2a, case)
    aiter_like.synchronize()
    dist.barrier()


def time_out(device, rank, is_mid_round, missing):
    case, a2a = kept["case"], kept["a2a"]

    def call():
        a2a.combine(case.results[rank], case.rows) if is_mid_round else dispatch(a2a, case)
        aiter_like.synchronize()

    with pytest.raises(TimeoutError, match=f"timed out waiting for rank {missing}"):
        call()


def combine_is_nan(device, rank):
    out = kept["a2a"].combine(kept["case"].results[rank], kept["case"].rows)
    with pytest.raises(TimeoutError, match="rank 1, and is unusable on every rank"):
        aiter_like.synchronize()
    assert out.isnan().all()


def test_a_rank_that_comes_too_late_fails_too(ranks):
    pool = ranks(2)
    pool.run(set_up, "peer", 2, False)
    pool.run(time_out, False, 1, on=[0])
    pool.run(time_out, False, 1, on=[1])
    pool.run(combine_is_nan)


def test_a_rank_that_never_joins_the_collective_is_named(ranks):
    pool = ranks(2)
    pool.run(set_up, "collective", 2, False)
    pool.run(time_out, False, 1, on=[0])


@both_transports
@pytest.mark.parametrize(("size", "is_mid_round"), [(2, False), (4, True)])
def test_a_killed_rank_is_named(ranks, transport, size, is_mid_round):
    pool, victim = ranks(size), size // 2
    pool.run(set_up, transport, size, is_mid_round)
    pool.kill(victim)
    pool.run(time_out, is_mid_round, victim, on=[r for r in range(size) if r != victim])
    pool.close()


@pytest.mark.host
def test_the_example_runs_under_torchrun(tmp_path):
    root = Path(__file__).parents[2]
    finished = subprocess.run(
        [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path}/store"),
            *("--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
            root / "examples/expert_parallel_moe.py",
        ],
        env={**os.environ, **LOOPBACK, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("matches the layer on one device") == 2
