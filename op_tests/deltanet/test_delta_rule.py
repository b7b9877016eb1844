"""The gated delta rule against a float64 recurrence."""

import pytest
import torch

import aiter_like
from aiter_like.ops.deltanet import gated_delta_rule
from aiter_like.testing import Guards, assert_same_bits, relative_error
from aiter_like.testing.deltanet import reference
from aiter_like.testing.deltanet.cases import (
    TOLERANCE,
    make_rule,
    run_and_check_rule,
    with_raw_gates,
)

PER_TOKEN = "q", "k", "v", "g", "beta"


@pytest.fixture(params=["gdn", "kda"])
def make(request, device):
    """Drawn on the CPU, so that every back end gets the same hard cases."""

    def make(lengths, **shape):
        a = make_rule(torch.device("cpu"), lengths, per_channel=request.param == "kda", **shape)
        return {name: x.to(device) if torch.is_tensor(x) else x for name, x in a.items()}

    return make


def part(a, begin, end, **changes):
    """Some of the tokens of a single request."""
    ends = {"qo_indptr": a["qo_indptr"].new_tensor([0, end - begin])}
    return a | {name: a[name][begin:end] for name in PER_TOKEN} | ends | changes


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lengths", [[1, 1, 1], [1, 70, 0, 3, 5]], ids=["decode", "mixed"])
def test_batches(make, lengths, dtype):
    run_and_check_rule(make(lengths, heads=1, value_heads=2, dtype=dtype))


def test_lengths_around_the_edge_of_a_chunk(make):
    run_and_check_rule(make([4, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 97, 129]))


@pytest.mark.quick
def test_a_head_has_the_same_bits_alone_and_on_a_full_gpu(make, on_gpu):
    """On Hopper the first takes two passes, and the second one."""
    a = make([5, 32, 33, 65, 97, 160], value_heads=128 if on_gpu else 8)
    alone = a | {name: a[name][:, :1].clone() for name in ("v", "g", "beta", "state")}
    assert_same_bits(gated_delta_rule(**alone), run_and_check_rule(a)[:, :1])
    assert_same_bits(alone["state"], a["state"][:, :1])


@pytest.mark.parametrize(("key_dim", "value_dim"), [(128, 128), (40, 24), (64, 72)])
def test_one_pass_touches_only_its_prompts_tokens(make, on_gpu, key_dim, value_dim):
    """Decodes of NaN lie between the prompts, whose last chunks are short."""
    shape = {"heads": 2, "value_heads": 128 if on_gpu else 8}
    a = make([7, 1, 37, 1, 64, 1, 95, 33], key_dim=key_dim, value_dim=value_dim, **shape)
    a["q"] = a["q"][:1, :1].expand_as(a["q"])
    expected, guards = run_and_check_rule(a | {"state": a["state"].clone()}), Guards()
    decodes = [7, 45, 110]
    a["k"][decodes] = a["v"][decodes] = expected[decodes] = torch.nan
    a |= {name: guards.around(a[name]) for name in ("k", "v", "state")}
    out = gated_delta_rule(**a, out=guards.around(torch.empty_like(expected)))
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
    guards.assert_intact()


def test_more_requests_than_one_round_of_the_plan(device):
    lengths = [0] * 250 + [40, 1, 9, 0, 0, 6, 35, 70, 2]
    run_and_check_rule(make_rule(device, lengths, per_channel=False, key_dim=32, value_dim=32))


@pytest.mark.parametrize(("key_dim", "value_dim"), [(40, 24), (64, 72), (96, 192)])
def test_other_head_sizes_and_strided_tensors(make, key_dim, value_dim):
    a, guards = (
        make([1, 37, 38], heads=2, value_heads=2, key_dim=key_dim, value_dim=value_dim),
        Guards(),
    )
    expected = run_and_check_rule(a | {"state": a["state"].clone()})
    a |= {name: guards.around(a[name]) for name in (*PER_TOKEN, "state")}
    a |= {name: a[name].long() for name in ("state_indices", "qo_indptr")}
    out = gated_delta_rule(**a, out=guards.around(torch.empty_like(expected)))
    assert_same_bits(out, expected)
    guards.assert_intact()


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.float16])
def test_16_bit_states(make, state_dtype):
    run_and_check_rule(make([1, 40], state_dtype=state_dtype))


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_raw_gates(make, lower_bound):
    a = with_raw_gates(make([1, 45], value_heads=2), lower_bound)
    run_and_check_rule(a | {"g": a["g"] * 4})
    run_and_check_rule(a | {name: a[name].bfloat16() for name in ("a_log", "dt_bias")})


def test_a_scale_and_keys_that_come_normalised(make):
    a = make([1, 45])
    run_and_check_rule(a | {"k": a["k"] / 12, "normalize_qk": False, "scale": 0.7})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("strongest", [0, 1e-6, 30, 1e4, torch.inf])
def test_gates_of_any_strength_beside_weak_ones(make, strongest, dtype):
    a = make([2, 70], dtype=dtype)
    a["g"] = (a["g"] * min(strongest, 1)).masked_fill(torch.rand_like(a["g"]) < 0.2, -strongest)
    run_and_check_rule(a)


def test_a_closed_gate_forgets_a_huge_state(make):
    a = make([1, 40])
    a["state"] *= 1e20
    a["g"][:2] = -torch.inf
    run_and_check_rule(a)


@pytest.mark.parametrize("beta", [0.9, 0.999, 1.0])
@pytest.mark.parametrize("period", [1, 3])
def test_repeated_keys_with_beta_near_one(make, period, beta):
    """The matrix that a chunk inverts is then nearly all ones."""
    a = make([96])
    a["k"] = a["k"][:period].repeat(96 // period, 1, 1)
    a["beta"].fill_(beta)
    a["g"] *= 1e-3
    run_and_check_rule(a)


def test_zero_queries_and_keys(make):
    a = make([2, 40], dtype=torch.float16)
    a["q"][::4], a["k"][::3] = 0, 0
    run_and_check_rule(a | {"v": a["v"] * 100})


@pytest.mark.parametrize("strength", [1, 1e-4], ids=["usual", "weak"])
def test_no_drift_over_100000_tokens(make, on_gpu, strength):
    """The tokens repeat, so the reference iterates the affine map of one period."""
    period, repeats = 125, 800 if on_gpu else 12
    a = make([period], spare_slots=0)
    a["g"] *= strength
    a["beta"] *= strength**0.5

    def after_a_period(state, v):
        state = state.double().clone()
        return reference.gated_delta_rule(**a | {"state": state, "v": v}), state

    _, gain = after_a_period(torch.eye(128).to(a["state"])[None, None], 0 * a["v"])
    _, offset = after_a_period(0 * a["state"], a["v"])
    state = a["state"].double()
    for _ in range(repeats - 1):
        state = state @ gain + offset
    expected, state = after_a_period(state, a["v"])

    whole = {name: torch.cat([a[name]] * repeats) for name in PER_TOKEN}
    out = gated_delta_rule(**a | whole | {"qo_indptr": a["qo_indptr"] * repeats})
    assert relative_error(out[-period:], expected) < TOLERANCE[out.dtype]
    assert relative_error(a["state"], state) < TOLERANCE[out.dtype]


@pytest.mark.parametrize(
    ("lengths", "shape"),
    [
        pytest.param([1, 1530, 7], {"value_dim": 24}, marks=pytest.mark.quick),
        ([1900], {"dtype": torch.float16}),
        ([600, 2900], {"key_dim": 40, "value_dim": 8, "state_dtype": torch.bfloat16}),
    ],
    ids=str,
)
def test_long_prompts_in_segments(make, ints, lengths, shape):
    """Gates and betas are so weak that every segment counts to the end."""
    a = make(lengths, spare_slots=47, **shape)
    a |= {"g": a["g"] * 1e-3, "beta": a["beta"] * 0.05, "state_indices": ints(*range(len(lengths)))}
    longest = lengths.index(max(lengths))
    offsets = a["qo_indptr"].new_zeros(len(lengths), 47)
    offsets[longest] = 32 * torch.arange(1, 48)
    slots = ints(*range(len(lengths), len(lengths) + 47)).expand_as(offsets)
    run_and_check_rule(a | {"checkpoint_offsets": offsets, "checkpoint_indices": slots})


def test_a_checkpoint_in_the_own_slot_gives_way_to_the_last_state(make, ints):
    a = make([1530], value_dim=8) | {"state_indices": ints(0)}
    plain = a | {"state": a["state"].clone()}
    gated_delta_rule(**plain)
    gated_delta_rule(**a, checkpoint_offsets=ints(1120), checkpoint_indices=ints(0))
    assert_same_bits(a["state"], plain["state"])


def test_prefill_then_decode_agrees_with_one_prefill(make):
    a = make([48])
    state = a["state"].clone()
    pieces = [gated_delta_rule(**part(a, 0, 45, state=state))]
    pieces += [
        gated_delta_rule(**part(a, t, t + 1, state=state, qo_indptr=None)) for t in (45, 46, 47)
    ]
    assert relative_error(torch.cat(pieces), run_and_check_rule(a)) < TOLERANCE[torch.bfloat16]
    assert relative_error(state, a["state"]) < TOLERANCE[torch.bfloat16]


@pytest.mark.quick
def test_new_requests_and_padding_read_no_state(make, ints):
    a = make([2, 1, 40, 9, 1, 20, 3], spare_slots=0)
    a["state"][:2] = torch.nan
    a |= {"qo_indptr": a["qo_indptr"][1:-1], "state_indices": ints(0, 1, -1, -1, 4)}
    run_and_check_rule(a | {"has_state": ints(0, 0, 1, 1, 1).bool()})


def test_a_decode_with_padding_a_new_request_and_a_bad_slot(make, ints):
    a = make([1, 1, 1], key_dim=72, value_dim=40)
    a["state"][0] = torch.nan
    a |= {"state_indices": ints(0, -1, 2), "has_state": ints(0, 1, 1).bool()}
    run_and_check_rule(a)
    assert not gated_delta_rule(**a | {"state_indices": ints(4, -1, -1)}).any()
    with pytest.raises(IndexError, match="state_indices holds a slot past the pool"):
        aiter_like.synchronize()


def test_a_request_is_not_harmed_by_nan_in_its_neighbours(make):
    a = make([9, 37, 9])
    expected = gated_delta_rule(**a | {"state": a["state"].clone()})
    for name in PER_TOKEN:
        a[name][:9], a[name][-9:] = torch.nan, torch.nan
    assert_same_bits(gated_delta_rule(**a)[9:-9], expected[9:-9])


@pytest.mark.quick
@pytest.mark.parametrize("last", [2, 40], ids=["drafts", "beside a prompt"])
def test_drafts(make, ints, last):
    a = make([6, 3, 1, last], spare_slots=20)
    a["state_indices"] = torch.randperm(24).view(4, 6).to(a["state_indices"])
    a["state_indices"][0, 2] = -1
    run_and_check_rule(a | {"num_accepted": ints(4, 6, 1, 0)})


def test_going_on_from_an_accepted_draft(make, ints):
    a = make([5], spare_slots=3)
    expected = reference.gated_delta_rule(
        **a | {"state": a["state"].clone(), "state_indices": ints(0)}
    )
    a["state_indices"] = ints([0, 1, 2, 3])
    first = part(a, 0, 4, num_accepted=ints(1))
    first["v"] = torch.cat([first["v"][:2], 9 + first["v"][2:]])  # two drafts to be rejected
    gated_delta_rule(**first)
    out = gated_delta_rule(**part(a, 2, 5, num_accepted=ints(2)))
    assert relative_error(out, expected[2:]) < TOLERANCE[out.dtype]


@pytest.mark.quick
@pytest.mark.parametrize("value_heads", [1, 8])
def test_checkpoints(make, ints, value_heads):
    a = make([100, 1, 64], value_heads=value_heads, value_dim=16, spare_slots=6)
    a["state_indices"] = ints(0, 1, 2)
    a["checkpoint_offsets"] = ints([96, 32, 64], [0, 0, 0], [64, 32, 32])
    a["checkpoint_indices"] = ints([3, 4, -1], [8, 8, -1], [5, 6, 7])
    run_and_check_rule(a)


def test_going_on_from_a_checkpoint_gives_the_same_bits(make, ints):
    a = make([110]) | {"state_indices": ints(0)}
    whole = gated_delta_rule(**a, checkpoint_offsets=ints(64), checkpoint_indices=ints(1))
    assert_same_bits(gated_delta_rule(**part(a, 64, 110, state_indices=ints(1))), whole[64:])
    assert_same_bits(a["state"][1], a["state"][0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state_indices": (3, 9)}, "state_indices holds a slot past the pool"),
        ({"qo_indptr": (0, 42, 99)}, "qo_indptr falls, or points outside"),
        (
            {"state_indices": ([0, 1], [0, 1]), "num_accepted": (3, 1)},
            "num_accepted is negative, or",
        ),
    ],
)
def test_a_bad_request_is_a_fault_and_changes_no_state(device, ints, changes, message):
    a = make_rule(device, [1, 40], per_channel=False)
    before = a["state"].clone()
    gated_delta_rule(**a | {name: ints(*values) for name, values in changes.items()})
    with pytest.raises(IndexError, match=f"gated_delta_rule: {message}"):
        aiter_like.synchronize()
    assert_same_bits(a["state"], before)


def test_requests_that_overlap_do_not_overrun_the_plan(device, ints):
    a = make_rule(device, [200, 0, 0, 0, 0], per_channel=False)
    gated_delta_rule(**a | {"qo_indptr": ints(0, 200, 0, 200, 0, 200)})
    with pytest.raises(IndexError, match="qo_indptr falls"):
        aiter_like.synchronize()


@pytest.mark.parametrize(
    ("offsets", "slots", "name"),
    [((0, 33), (2, 2), "offsets"), ((0, 64), (2, 2), "offsets"), ((32, 0), (2, 2), "offsets"),
     ((0, 32), (2, 3), "indices")],
)  # fmt: skip
def test_a_bad_checkpoint_is_a_fault(device, ints, offsets, slots, name):
    a = make_rule(device, [1, 40], per_channel=False) | {"state_indices": ints(0, 1)}
    before = a["state"][2].clone()
    gated_delta_rule(**a, checkpoint_offsets=ints(*offsets), checkpoint_indices=ints(*slots))
    with pytest.raises(IndexError, match=f"checkpoint_{name} holds"):
        aiter_like.synchronize()
    assert_same_bits(a["state"][2], before)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda a: a["q"].float(), "q must have dtype"),
        ("q", lambda a: a["q"].repeat(1, 1, 2), "q must have a key_dim .* got 256"),
        ("v", lambda a: a["v"][:, :3], "v must have a multiple of q's 2 heads, got 3"),
        ("g", lambda a: a["g"][:, :2], r"g must have shape \[tokens=7, value_heads=4\]"),
        ("state", lambda a: a["state"].mT, "state must have stride 1"),
        ("qo_indptr", lambda a: None, "state_indices must have a row for each of the 7 tokens"),
        ("state_indices", lambda a: a["state_indices"][:, None], "state_indices must have shape"),
        ("has_state", lambda a: a["state_indices"], "has_state must have dtype"),
        ("dt_bias", lambda a: a["g"][0], "dt_bias and lower_bound need a_log"),
        ("checkpoint_offsets", lambda a: a["state_indices"], "checkpoint_offsets and .* together"),
        ("scale", lambda a: torch.nan, "scale must be positive"),
        ("out", lambda a: a["v"], ".*(out|v) must"),
    ],
)
def test_bad_arguments_are_refused(device, name, change, message):
    a = make_rule(device, [1, 6], per_channel=False, heads=2, value_heads=4)
    with pytest.raises((ValueError, TypeError), match=f"gated_delta_rule: {message}"):
        gated_delta_rule(**a | {name: change(a)})


def test_no_tokens(make):
    assert gated_delta_rule(**make([0, 0])).shape == (0, 1, 128)


@pytest.mark.gpu
def test_one_graph_serves_any_mix(make):
    a = make([600, 1, 1, 198], heads=2, value_heads=32)
    start = a["state"].clone()
    out, graph = gated_delta_rule(**a), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gated_delta_rule(**a, out=out)
    for ends in [0, 200, 400, 600, 800], [0, 1, 2, 3, 4], [0, 797, 798, 799, 800]:
        a["qo_indptr"].copy_(torch.tensor(ends))
        a["state"].copy_(start)
        graph.replay()
        assert_same_bits(out, run_and_check_rule(a | {"state": start.clone()}))
