"""`moe_route`."""

import pytest
import torch
from awkward import BF16, FP16, FP32, assert_refused, expanded

from aiter_like.ops.moe.routing import moe_route
from aiter_like.testing import Guards, assert_same_bits, marked
from aiter_like.testing.routing.cases import ROUTERS, router_arguments, run_and_check_routing

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("model", ROUTERS)
def test_models_routers_match_float64(device, on_gpu, model, dtype):
    run_and_check_routing(router_arguments(device, model, 8191 if on_gpu else 13, dtype))


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("experts", "top_k", "groups", "top_groups"),
    [(1, 1, 1, 1), (5, 5, 1, 1), (6, 3, 6, 3), (60, 7, 3, 2), (513, 17, 1, 1), (1024, 32, 32, 1)],
)
def test_other_shapes_match_float64(
    device, experts, top_k, groups, top_groups, scoring, renormalize
):
    a = {"top_k": top_k, "groups": groups, "top_groups": top_groups, "scoring": scoring}
    a |= {"logits": torch.randn(experts, 3, device=device).to(FP16).T, "renormalize": renormalize}
    run_and_check_routing(a)
    run_and_check_routing(a | {"bias": (torch.randn(2 * experts, device=device) - 3).to(BF16)[::2]})


def test_ties_go_to_the_lower_id(device):
    logits = torch.zeros(2, 256, device=device)
    logits[0, ::2], logits[1, [255, 70, 6]] = -0.0, 1
    for options in ({}, {"bias": torch.zeros_like(logits[0]), "groups": 8, "top_groups": 3}):
        weights, ids = moe_route(logits, 4, **options)
        assert ids.tolist() == [[0, 1, 2, 3], [6, 70, 255, 0]]
        assert weights[0].tolist() == pytest.approx([0.25] * 4)


def test_ties_among_few_experts_go_to_the_lower_id(device):
    logits = torch.zeros(3, 8, device=device)
    logits[0, ::2], logits[1, [7, 2]], logits[2, 5] = -0.0, 1, 1
    assert moe_route(logits, 3)[1].tolist() == [[0, 1, 2], [2, 7, 0], [5, 0, 1]]


@pytest.mark.parametrize("model", ROUTERS)
def test_ids_are_distinct_and_in_range_whatever_the_logits(device, model):
    a = router_arguments(device, model, 5)
    a["logits"][:3] = torch.tensor([[torch.nan], [torch.inf], [-torch.inf]])
    a["logits"][3, 1:] = torch.nan
    weights, ids = moe_route(**a)
    assert ((ids >= 0) & (ids < a["logits"].shape[1])).all()
    assert (ids.sort().values.diff() > 0).all()
    assert weights[0].isnan().all()
    assert weights[4].isfinite().all()


@pytest.mark.parametrize("model", ["deepseek-v3", "mixtral"])
def test_results_and_padding_go_into_strided_tensors_and_int64(device, model):
    a, guards = router_arguments(device, model, 5), Guards()
    shape = (5, a["top_k"])
    weights, ids = (guards.around(marked(shape, dtype, device)) for dtype in (FP32, torch.int64))
    is_padding = torch.arange(5, device=device) % 3 == 1
    moe_route(**a, is_padding=is_padding, weights=weights, expert_ids=ids)
    assert_same_bits(weights, moe_route(**a)[0].masked_fill(is_padding[:, None], 0))
    assert_same_bits(ids, moe_route(**a)[1].long().masked_fill(is_padding[:, None], -1))
    guards.assert_intact()
    assert moe_route(a["logits"][:0], 8)[1].shape == (0, 8)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("logits", torch.Tensor.double, TypeError, "logits must"),
        ("logits", lambda x: x[0], ValueError, "logits must have 2 axes"),
        ("logits", lambda x: x.repeat(1, 5), ValueError, "1 to 1024 experts, got 1280"),
        ("top_k", lambda _: 33, ValueError, "top_k must be from 1 to 32 .* got 33"),
        ("top_k", lambda _: -1, ValueError, "top_k must be from 1"),
        ("top_k", float, TypeError, "top_k must be an int"),
        ("bias", lambda x: x[1:], ValueError, r"bias must have shape \[experts=256\]"),
        ("groups", lambda _: 7, ValueError, "groups must .* divide the 256 experts, got 7"),
        ("top_groups", lambda _: 9, ValueError, "top_groups must be from 1 to groups=8"),
        ("scoring", lambda _: "tanh", ValueError, "scoring must be 'softmax' or 'sigmoid'"),
        ("scale", lambda _: torch.nan, ValueError, "scale must be positive"),
        ("weights", expanded, ValueError, "weights must not overlap itself"),
    ],
)
def test_bad_arguments_are_refused(device, name, spoil, error, message):
    a = router_arguments(device, "deepseek-v3", 2) | {"weights": marked((2, 8), FP32, device)}
    assert_refused(moe_route, a, name, spoil, error, message)
