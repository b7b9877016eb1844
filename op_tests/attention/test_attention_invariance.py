"""With `batch_invariant`, a token's bits follow from its own query and keys alone."""

from itertools import pairwise

import pytest
import torch
from invariance import assert_same_bits_alone

from aiter_like.testing import assert_same_bits
from aiter_like.testing.attention.cases import (
    attention_arguments,
    attention_plan,
    run_and_check_attention,
    run_attention,
)

OCP = torch.float8_e4m3fn


def assert_same_bits_in_chunks(a, whole, cuts):
    """`a` has one request, whose queries are cut at these places."""
    tokens = len(a["q"])
    for first, end in pairwise(cuts):
        chunk = {"q": a["q"][first:end], "kv_lens": a["kv_lens"] - (tokens - end)}
        chunk["qo_indptr"] = a["qo_indptr"].clamp(max=end - first) if end - first > 1 else None
        if "block_indices" in a:
            chunk["block_indices"] = a["block_indices"][first:end]
        if "out" in a:
            chunk["out"] = torch.empty_like(a["out"][first:end])
        for mine, all_rows in zip(run_attention(a | chunk), whole, strict=True):
            assert_same_bits(mine, all_rows[first:end])


@pytest.mark.quick
@pytest.mark.parametrize("cache_dtype", [None, OCP])
def test_a_result_ignores_the_rest_of_the_batch(device, on_gpu, cache_dtype):
    tokens, others = (2048, 63) if on_gpu else (70, 3)
    kv_lens, q_lens = [tokens, 300, 90] + [400] * others, [tokens, 8, 9] + [1] * others
    options = {"heads": 4, "cache_dtype": cache_dtype, "batch_invariant": True}
    a = attention_arguments(device, kv_lens, q_lens, **options)
    together = run_and_check_attention(a | {"plan": attention_plan(a)})
    for request in range(4):
        assert_same_bits_alone(run_attention, a, together, request)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.quick),
        {"window_left": 150, "logits_soft_cap": 3.0},
        {"chunk_size": 200, "cache_dtype": OCP},
        {"cache_dtype": OCP, "has_fp8_queries": True, "head_dim": 96},
        {"head_dim": 64, "dtype": torch.float16, "page_size": 1},
        {"head_dim": 256},
        {"head_dim": 512},
        {"block_size": 32},
    ],
    ids=str,
)
def test_a_result_ignores_how_its_prompt_is_cut(device, on_gpu, options):
    keys, tokens = (4200, 2500) if on_gpu else (290, 70)
    a = attention_arguments(device, [keys], [tokens], heads=3, kv_heads=1, **options)
    a |= {"batch_invariant": True, "sm_scale": 0.5}  # so that `row_max` moves
    if "block_size" in a:
        a["block_indices"] = torch.randint(keys // 32, (tokens, 1, 3), device=device)
    whole = run_and_check_attention(a)
    assert_same_bits_in_chunks(a, whole, [0, 1, 35, 37, tokens - 1, tokens])


def test_the_sign_of_a_zero_ignores_how_its_prompt_is_cut(device):
    """The first token's keys are one segment, and those of its tile are two."""
    a = attention_arguments(device, [2049], [2], heads=1, kv_heads=1, batch_invariant=True)
    a["v_cache"].fill_(-0.0)
    assert_same_bits_in_chunks(a, run_attention(a), [0, 1, 2])


@pytest.mark.parametrize(
    "options",
    [pytest.param({}, marks=pytest.mark.quick), {"window_left": 2300, "cache_dtype": OCP}],
    ids=str,
)
def test_a_long_request_has_the_same_bits_however_it_is_split(device, on_gpu, options):
    """Alone, its segments go to several CTAs. Among many like it, one CTA folds them."""
    keys, copies = (69_635, 264) if on_gpu else (4099, 8)
    a = attention_arguments(device, [keys], [6], heads=2, kv_heads=1, **options)
    a |= {"batch_invariant": True, "sinks": torch.randn(2, device=device) + 8}
    whole = run_and_check_attention(a)
    if "cache_dtype" in options:
        a |= {"out": torch.empty_like(a["q"], dtype=OCP), "out_scale": 2.0**-10}
        whole = run_attention(a)
    assert_same_bits_in_chunks(a, whole, [0, 1, 5, 6] if on_gpu else [0, 1])
    many = {name: torch.cat([a[name][-1:]] * copies) for name in a.keys() & {"q", "out"}}
    many |= {name: torch.cat([a[name]] * copies) for name in ("page_table", "kv_lens")}
    for mine, alone in zip(run_attention(a | many | {"qo_indptr": None}), whole, strict=True):
        assert_same_bits(mine[-1], alone[-1])
