"""aiter's MoE functions, called as its users call them."""

import pytest
import torch

from aiter_like.compat.aiter.fused_moe import fused_moe, fused_topk
from aiter_like.compat.aiter.ops import activation
from aiter_like.compat.aiter.ops.enum import ActivationType, QuantType
from aiter_like.compat.aiter.ops.moe_op import topk_softmax
from aiter_like.compat.aiter.ops.shuffle import shuffle_weight
from aiter_like.compat.aiter.ops.topk import biased_grouped_topk, grouped_topk
from aiter_like.testing import marked
from aiter_like.testing.activation.cases import assert_activation_matches
from aiter_like.testing.experts.cases import assert_layer_matches, layer_arguments
from aiter_like.testing.routing import reference


def by_position(a):
    return a["x"], shuffle_weight(a["w1"]), shuffle_weight(a["w2"]), a["weights"], a["expert_ids"]


def test_fused_moe_takes_flat_block_scales(device):
    a = layer_arguments(device, 3, torch.float8_e4m3fn, experts=2)
    scales = a["w1_scale"].flatten(1), a["w2_scale"]
    out = fused_moe(
        *by_position(a), None, ActivationType.Gelu, QuantType.per_128x128, False, *scales
    )
    assert_layer_matches(out, a | {"activation": "gelu"})


def test_fused_moe_takes_a_mask_a_count_and_biases(device):
    a = layer_arguments(
        device, 9, torch.bfloat16, experts=3, hidden=64, inner=8, biases=True, num_experts=6
    )
    out = fused_moe(
        *by_position(a), torch.tensor([0, 1, 1, 0, 0, 1], device=device).int(),
        ActivationType.Swiglu, num_local_tokens=torch.tensor([7], device=device),
        bias1=a["w1_bias"].float(), bias2=a["w2_bias"].float(), swiglu_limit=2.0,
    )  # fmt: skip
    ids = torch.tensor([-1, 0, 1, -1, -1, 2], device=device)[a["expert_ids"]]
    ids[7:] = -1
    assert_layer_matches(out, a | {"expert_ids": ids, "activation": "swigluoai", "limit": 2})


def test_fused_moe_refuses_what_it_would_get_wrong(device):
    arguments = by_position(layer_arguments(device, 1, torch.bfloat16, hidden=8, inner=8))
    for name, value in (
        ("quant_type", QuantType.per_Token),
        ("activation", ActivationType.No),
        ("doweight_stage1", True),
    ):
        with pytest.raises(NotImplementedError, match=f"^fused_moe: {name} "):
            fused_moe(*arguments, **{name: value})
    arguments[2].is_shuffled = True
    with pytest.raises(ValueError, match="marked is_shuffled"):
        fused_moe(*arguments)


def test_the_routers_write_into_their_arguments(device):
    logits, bias = torch.randn(3, 16, device=device), torch.randn(16, device=device)
    weights, ids, rows = (marked((3, 2), t, device) for t in (torch.float, torch.int, torch.int))

    def check(**options):
        expected_weights, expected_ids = reference.moe_route(logits, 2, **options)
        torch.testing.assert_close((weights, ids), (expected_weights.float(), expected_ids))

    topk_softmax(weights, ids, rows, logits, False)
    check(renormalize=False)
    assert rows.tolist() == [[0, 3], [1, 4], [2, 5]]
    fused_topk(logits, logits, 2, True, ids, weights)
    check()
    grouped_topk(logits, weights, ids, 4, 1, False, False, 2.0)
    check(scoring="sigmoid", groups=4, top_groups=1, renormalize=False, scale=2.0)
    biased_grouped_topk(logits, bias, weights, ids, 4, 2, True, 2.5)
    check(scoring="sigmoid", bias=bias, groups=4, top_groups=2, scale=2.5)


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
def test_the_activations_take_their_result_first(device, name):
    input, out = torch.randn(3, 64, device=device).half(), marked((3, 32), torch.half, device)
    getattr(activation, f"{name}_and_mul")(out, input)
    assert_activation_matches(out, input, name)
