"""The MoE all-to-all beside FlashInfer's, with the ranks on one GPU."""

import inspect

import pytest
import torch

from aiter_like.compat.flashinfer import comm as ours
from aiter_like.testing import relative_error
from aiter_like.testing.moe.bench import FLASHINFER_MODULE
from aiter_like.testing.moe.cases import Case, RanksOnStreams

pytest.importorskip(FLASHINFER_MODULE)
theirs = pytest.importorskip("flashinfer.comm")
pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ours.__all__)
def test_the_same_parameters(name):
    mine, expected = (inspect.signature(getattr(api, name)).parameters for api in (ours, theirs))
    assert [parameter for parameter in mine if parameter != "options"] == list(expected)


@pytest.mark.parametrize(("size", "num_experts"), [(2, 16), (4, 18), (8, 256)])
def test_the_same_rows_arrive_and_return(device, size, num_experts):
    """Rows may arrive in another order, so the experts are the identity and rows are sorted."""
    options = {"top_k": 8, "hidden": 2048, "padding": 0}
    case = Case(
        device, [8, 3, 5, 1] * 2 if size == 8 else [7] * size, num_experts=num_experts, **options
    )
    arrived, returned = [], []
    for api in (ours, theirs):
        RanksOnStreams(Case(device, [1], **options), api).run_and_check(True)  # loads the kernels
        ranks = RanksOnStreams(case, api)
        for rank, (x, ids) in enumerate(ranks.each(ranks.dispatch)):
            api.moe_a2a_sanitize_expert_ids(ids, ranks.workspace, ranks.metainfo[rank], rank, -1)
            ranks.payload_area(rank).copy_(x)
            rows = torch.cat([ids, x], -1).float() * (ids[..., :1] >= 0)
            arrived.append(rows.nan_to_num().sort(1).values)
        returned.append(torch.cat(ranks.each(lambda rank, ranks=ranks: ranks.combine(rank, True))))
    assert torch.equal(torch.stack(arrived[:size]), torch.stack(arrived[size:]))
    assert relative_error(*returned) < 1e-2
