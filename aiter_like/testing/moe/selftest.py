from functools import partial

import torch

import aiter_like
from aiter_like.testing.moe.cases import Case, RanksOnStreams
from aiter_like.testing.selftest import Checks


def _one_rank(device: torch.device) -> None:
    case = Case(device, [70], hidden=512, extra=[(3, torch.uint8)])
    workspace = torch.empty(1, case.workspace_size, dtype=torch.uint8, device=device)
    metainfo = aiter_like.moe_a2a_initialize(workspace, 0, 1, case.rows, timeout=30)
    common = workspace, metainfo, case.rows, 0, 1, case.top_k
    received, offset = aiter_like.moe_a2a_dispatch(
        case.experts[0], case.payloads[0], *common, case.num_experts
    )
    case.assert_received(0, received)
    out = aiter_like.moe_a2a_combine(case.results[0], case.tokens[0], *common, offset)
    case.assert_combined(0, out)


def _two_ranks(device: torch.device) -> None:
    RanksOnStreams(Case(device, [70, 5], hidden=512), timeout=30).run_and_check()


def checks(device: torch.device) -> Checks:
    yield "dispatch and combine, one rank", partial(_one_rank, device)
    if device.type == "cuda":
        yield "dispatch and combine, two ranks as streams", partial(_two_ranks, device)
