"""Masks and biases: what each one means, what it never reads, and its bad input."""

import pytest
import torch

import aiter_like
from aiter_like.testing import assert_same_bits
from aiter_like.testing.attention.cases import (
    attention_arguments,
    attention_plan,
    expected_attention,
    run_and_check_attention,
    run_attention,
)
from aiter_like.testing.mla.cases import assert_attention_matches


def on(device, options):
    return {n: torch.tensor(x, device=device) if type(x) is list else x for n, x in options.items()}


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"causal": [False]}, "111111 111111 111111 111111"),
        ({"causal": [1], "window_right": 1}, "111000 111100 111110 111111"),
        ({"causal": [0], "window_right": 1}, "111100 111110 111111 111111"),
        ({"chunk_size": 4}, "111000 111100 000010 000011"),
        ({"chunk_size": 4, "causal": False}, "111100 111100 000011 000011"),
        ({"bidirectional_ranges": [[[0, 0], [3, 5]]]}, "111000 111110 111110 111111"),
        ({"bidirectional_ranges": [[[1, 5]]], "window_left": 1}, "011110 001110 000110 000011"),
        (
            {"tree_mask": [[c == "1" for c in row] for row in ("1000", "1100", "1010", "1101")]},
            "111000 111100 111010 111101",
        ),
        ({"tree_mask": [[False] * 3] * 4}, "111000 111100 111110 111111"),
        ({"mask": [[[[False] + [True] * 5]]]}, "011111 011111 011111 011111"),
        ({"mask": [[[[False] + [True] * 5]]], "causal": True}, "011000 011100 011110 011111"),
        ({"bias": [[[[0, -torch.inf, 0, 0, 0, 0]]]]}, "101000 101100 101110 101111"),
        (
            {"block_indices": [[[[1, -1], [2, 0]]]], "block_size": 2},
            "001000 001100 110010 110011",
        ),
        (
            {"block_indices": [[[0]], [[1]], [[-1]], [[9]]], "block_size": 3, "causal": False},
            "111000 000111 000000 000000",
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("heads", [1, 32])
def test_which_keys_each_query_sees(device, options, seen, heads):
    a = attention_arguments(device, [6], [4], heads=heads, kv_heads=1, page_size=None)
    a["v"][:6, 0] = torch.eye(6, 128)
    out, _ = run_and_check_attention(a | on(device, options))
    assert " ".join("".join(str(int(x > 0)) for x in row[-1, :6]) for row in out) == seen


@pytest.mark.parametrize("kind", ["mask", "block_indices", "chunk_size"])
@pytest.mark.parametrize("queries", [2, 40])
def test_hidden_pages_are_never_read(device, kind, queries):
    a = attention_arguments(device, [3200], [queries], heads=4, page_size=32)
    blocks = torch.tensor([99, 3, 31, 32, 4] if kind != "chunk_size" else [96, 97, 98, 99])
    shown = torch.zeros(100, dtype=torch.bool).index_fill(0, blocks, True).to(device)
    a |= {
        "mask": {"mask": shown.repeat_interleave(32).view(1, 1, 1, -1)},
        "block_indices": {"block_indices": blocks.to(device).expand(queries, 1, -1)},
        "chunk_size": {"chunk_size": 128},
    }[kind]
    expected = expected_attention(a | {"block_size": 32})
    a["page_table"][0, :100][~shown] = 1 << 30  # looking at one would be a fault
    assert_attention_matches(run_attention(a | {"block_size": 32}), expected)
    aiter_like.synchronize()


def test_blocks_that_lie_far_apart(device):
    a = attention_arguments(device, [128], [3], heads=2, kv_heads=1, page_size=128)
    a["block_indices"] = torch.tensor([[[0, 0]], [[2047, -1]], [[4999, 2048]]], device=device)
    expected = expected_attention(a | {"block_indices": None, "causal": False})[0]
    a |= {"page_table": a["page_table"][:, :1].expand(1, 5000), "kv_lens": a["kv_lens"] * 5000}
    out, lse = run_attention(a | {"causal": False})
    torch.testing.assert_close(out.double(), expected, rtol=2**-6, atol=2**-8)
    alone = run_attention(a | {"causal": False, "block_indices": a["block_indices"][..., :1]})[1]
    assert (lse - alone)[:, 0].tolist() == pytest.approx([0, 0, 0.693147], abs=1e-4)


@pytest.mark.parametrize("offset", [0, 1, 6])
def test_a_mask_and_a_bias_may_start_anywhere(device, offset):
    a = attention_arguments(device, [256, 131], [70, 2], heads=4)
    a["mask"] = (torch.rand(2, 4, 70, 272, device=device) < 0.5)[..., offset:]
    a["bias"] = torch.randn(1, 2, 70, 272, device=device).bfloat16()[..., offset:]
    run_and_check_attention(a)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("offset", [0, pytest.param(3, marks=pytest.mark.quick)])
def test_a_bias_over_many_tiles(device, on_gpu, dtype, offset):
    """Later tiles' copies start early. The last row ends where the bias does."""
    queries = 640 if on_gpu else 20
    a = attention_arguments(device, [648 - offset] * 8, [queries] * 8, heads=2, kv_heads=1)
    a["bias"] = torch.randn(1, 2, queries, 648, device=device, dtype=dtype)[..., offset:]
    run_and_check_attention(a | {"batch_invariant": True})  # which splits no request


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("sm_scale", [0.1, 1.0])
def test_the_least_number_as_a_bias_hides_a_key(device, dtype, sm_scale):
    a = attention_arguments(device, [300, 300], [40, 1], heads=2, kv_heads=1, sm_scale=sm_scale)
    shown = torch.arange(300, device=device).view(1, 1, 1, -1) % 260 >= 140
    bias = torch.where(shown, 0, torch.finfo(dtype).min).to(dtype)
    expected = expected_attention(a | {"mask": shown, "causal": True})
    assert_attention_matches(run_attention(a | {"bias": bias}), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"causal": [True]}, ValueError, r"causal must have shape \[batch=2\]"),
        ({"causal": [1.0, 0.0]}, TypeError, "causal must have dtype bool"),
        ({"chunk_size": -1}, ValueError, "chunk_size must be at least 0, got -1"),
        ({"max_query_len": -1}, ValueError, "max_query_len must be at least 0"),
        (
            {"bidirectional_ranges": [[0, 1]] * 2},
            ValueError,
            "bidirectional_ranges must have shape",
        ),
        ({"tree_mask": [[1]] * 2}, TypeError, "tree_mask must have dtype bool"),
        ({"mask": [[True] * 9] * 2}, ValueError, "mask must be flat, or have the 4 axes"),
        ({"mask": [[[[1.0] * 9]]]}, TypeError, "mask must have dtype bool, got float32"),
        ({"mask": [[[[True] * 9]]] * 3}, ValueError, "mask must have 1 or batch=2 entries"),
        ({"bias": [[[[0.0] * 9]] * 3]}, ValueError, "bias must have 1, kv_heads=2 or heads=8"),
        ({"bias": [[[[0] * 9]]]}, TypeError, "bias must have dtype bfloat16 or float32"),
        ({"block_indices": [[[0]]]}, ValueError, r"block_indices must have shape \[tokens=2"),
        ({"block_indices": [[[[0]]]], "block_size": 0}, ValueError, "block_size must be positive"),
        ({"block_indices": [[[[0]]]], "block_size": "8"}, TypeError, "block_size must be an int"),
        ({"block_indices": [[[[0]]]], "mask": [True]}, ValueError, "mask and block_indices must"),
        ({"cache_dtype": torch.float8_e5m2}, TypeError, "cache_dtype must be fp8 or float4, for"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused_by_name(device, options, error, message):
    with pytest.raises(error, match=f"paged_attention: {message}"):
        aiter_like.paged_attention(**attention_arguments(device, [5, 9]), **on(device, options))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("mask", (1, 1, 20, 39), torch.bool),
        ("mask", (1, 1, 19, 40), torch.bool),
        ("bias", (1, 1, 20, 39), torch.float32),
        ("bias", (1, 1, 19, 40), torch.bfloat16),
        ("block_indices", (1, 1, 2, 1), torch.int32),
    ],
)
def test_a_table_that_is_too_small_is_a_fault(device, name, shape, dtype):
    a = attention_arguments(device, [40], [20], block_size=8)
    run_attention(a | {name: torch.ones(shape, dtype=dtype, device=device)})
    with pytest.raises(IndexError, match=f"{name} has fewer queries or keys than a request"):
        aiter_like.synchronize()


@pytest.mark.parametrize("name", ["causal", "bidirectional_ranges"])
def test_a_plan_for_another_mask_is_a_fault_until_it_is_rewritten(device, name):
    a = attention_arguments(device, [200, 90], [150, 3], heads=2)
    a |= on(device, {"causal": [1, 1], "bidirectional_ranges": [[[60, 61]], [[0, 0]]]})
    a["plan"] = plan = attention_plan(a)
    a["causal"][0], a["bidirectional_ranges"][0, 0, 1] = (0, 61) if name == "causal" else (1, 199)
    run_attention(a)
    with pytest.raises(IndexError, match="plan was made for other"):
        aiter_like.synchronize()
    assert attention_plan(a, out=plan) is plan
    run_and_check_attention(a)
    with pytest.raises(ValueError, match="out must have window_left=3, got -1"):
        attention_plan(a | {"window_left": 3}, out=plan)


def test_bytes_may_stand_for_an_fp8_cache(device):
    a = attention_arguments(device, [40, 9], cache_dtype=torch.float8_e5m2)
    out, expected_lse = run_and_check_attention(a)
    a |= {name: a[name].view(torch.uint8) for name in ("k_cache", "v_cache")}
    lse = torch.empty_like(expected_lse)
    assert_same_bits(aiter_like.paged_attention(**a, cache_dtype=torch.float8_e5m2, lse=lse), out)
    assert_same_bits(lse, expected_lse)
