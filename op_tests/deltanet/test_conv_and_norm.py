"""The causal convolution and the gated RMSNorm."""

import pytest
import torch

import aiter_like
from aiter_like.ops.deltanet import causal_conv1d, gated_rmsnorm
from aiter_like.testing import Guards, assert_same_bits
from aiter_like.testing.deltanet.cases import make_conv, run_and_check_conv, run_and_check_norm

MIXED = [1, 2, 3, 0, 4, 37, 15, 16, 1]


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("lengths", [[1, 1, 1], MIXED], ids=["decode", "mixed"])
def test_conv(device, lengths, width, dtype):
    run_and_check_conv(make_conv(device, lengths, channels=516, width=width, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_by_channel", [False, True])
def test_conv_with_a_bias_and_other_layouts(device, is_by_channel, dtype):
    a, guards = make_conv(device, MIXED), Guards()
    state = a["state"].to(dtype)
    a["state"] = guards.around(state) if is_by_channel else guards.around(state.mT).mT
    a |= {"x": guards.around(a["x"]), "weight": a["weight"].to(dtype), "activation": None}
    run_and_check_conv(a | {"bias": torch.randn(64, dtype=dtype, device=device)})
    guards.assert_intact()


@pytest.mark.parametrize("width", [2, 3, 4])
def test_an_infinite_input_reaches_only_its_window(device, width):
    a = make_conv(device, [12], width=width)
    a["x"][0] = torch.inf
    assert causal_conv1d(**a)[width:].isfinite().all()


def test_conv_of_many_requests(device):
    run_and_check_conv(make_conv(device, [1, 5, 0, 7] * 20, channels=8))


def test_conv_reads_no_state_for_new_requests_and_padding(device, ints):
    a = make_conv(device, [5, 1, 40, 9, 1, 20, 6])
    a["state"][:2] = torch.nan
    a |= {"qo_indptr": a["qo_indptr"][1:-1], "state_indices": ints(0, 1, -1, -1, 4)}
    run_and_check_conv(a | {"has_state": ints(0, 0, 1, 1, 1).bool()})


@pytest.mark.parametrize("width", [2, 4])
def test_conv_of_drafts_beside_a_prompt_with_checkpoints(device, ints, width):
    a = make_conv(device, [6, 3, 1, 70], width=width, drafts=6, spare_slots=2)
    a |= {"state_indices": ints(0, 1, 2, 3), "num_accepted": ints(4, 6, 1, 0)}
    a["checkpoint_offsets"] = ints([0, 0], [0, 0], [0, 0], [64, 32])
    a["checkpoint_indices"] = ints([0, 0], [0, 0], [0, 0], [4, 5])
    run_and_check_conv(a)


def test_a_checkpoint_in_the_own_slot_gives_way_to_the_last_inputs(device, ints):
    a = make_conv(device, [70]) | {"state_indices": ints(0)}
    run_and_check_conv(a | {"checkpoint_offsets": ints(32), "checkpoint_indices": ints(0)})
    assert torch.equal(a["state"][0], a["x"][-3:].T)


@pytest.mark.parametrize("width", [2, 3, 4])
def test_conv_of_a_step_of_drafts(device, ints, width):
    a = make_conv(device, [6, 1, 2, 9, 1], width=width, drafts=6)
    run_and_check_conv(a | {"num_accepted": ints(4, 6, 1, 0, 0)})


def test_conv_goes_on_from_an_accepted_draft(device, ints):
    a = make_conv(device, [5], drafts=4)
    x, expected = a["x"], causal_conv1d(**a | {"state": a["state"].clone()})
    drafts = torch.cat([x[:2], 9 + x[2:4]])
    causal_conv1d(**a | {"x": drafts, "qo_indptr": ints(0, 4)}, num_accepted=ints(1))
    out = causal_conv1d(**a | {"x": x[2:], "qo_indptr": ints(0, 3)}, num_accepted=ints(2))
    assert_same_bits(out, expected[2:])


@pytest.mark.parametrize(("name", "values"), [("state_indices", (3, 7)), ("num_accepted", (2, 1))])
def test_a_bad_request_of_a_conv_is_a_fault(device, ints, name, values):
    a = make_conv(device, [1, 20])
    before = a["state"].clone()
    out = causal_conv1d(**a | {name: ints(*values)})
    with pytest.raises(IndexError, match=f"causal_conv1d: {name}"):
        aiter_like.synchronize()
    assert_same_bits(a["state"], before)
    assert not out.any()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weight", lambda a: a["weight"].repeat(1, 2), "weight must be 2 to 4 wide, got 8"),
        ("state", lambda a: a["state"][..., :2], "state must .*width - 1"),
        ("activation", lambda a: "relu", "activation must be .* got 'relu'"),
        ("out", lambda a: a["x"], ".*(out|x) must"),
    ],
)
def test_bad_arguments_of_a_conv_are_refused(device, name, change, message):
    a = make_conv(device, [1, 6])
    with pytest.raises(ValueError, match=f"causal_conv1d: {message}"):
        causal_conv1d(**a | {name: change(a)})


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("shape", [(7, 3, 128), (19, 8), (2, 2, 200)])
def test_gated_norm(device, shape, activation, dtype):
    x, gate = 4 * torch.randn(2, *shape, dtype=dtype, device=device)
    weight = torch.randn(shape[-1], device=device)
    run_and_check_norm(x, gate, weight, activation=activation)
    run_and_check_norm(x, gate, weight.to(dtype), activation=activation, eps=0.5)


def test_gated_norm_in_place_on_strided_rows(device):
    x, gate = torch.randn(2, 5, 3, 64, dtype=torch.bfloat16, device=device)
    weight, guards = torch.randn(64, device=device), Guards()
    expected, x = gated_rmsnorm(x, gate, weight), guards.around(x)
    assert_same_bits(gated_rmsnorm(x, guards.around(gate), weight, out=x), expected)
    guards.assert_intact()


def test_gated_norm_refuses_a_wide_row(device):
    x = torch.zeros(2, 512, dtype=torch.bfloat16, device=device)
    with pytest.raises(ValueError, match=r"gated_rmsnorm: input must have a width .* got 512"):
        gated_rmsnorm(x, x, x[0])
