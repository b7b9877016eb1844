"""A tensor that an op writes must not share memory with another argument."""

import random

import pytest
import torch

import aiter_like
from aiter_like.compat.aiter.ops.rmsnorm import add_rmsnorm
from aiter_like.testing import assert_same_bits
from aiter_like.testing.cache.cases import fused_arguments


def refused(first, second):
    return pytest.raises(ValueError, match=f": {first} must not overlap {second}.* share memory")


@pytest.mark.quick
def test_overlapping_arguments_are_refused_before_anything_is_written(randn, device):
    x, weight = randn(4, 64), randn(64)
    before = x.clone()
    with refused("residual", "input"):
        aiter_like.fused_add_rmsnorm(x, x, weight)
    with refused("out", "input unless it is the very same view"):
        aiter_like.rmsnorm(x[:3], weight, out=x[1:])
    with refused("out", "weight"):
        aiter_like.rmsnorm(x, x[3], out=x)
    with refused("out", "input"):
        aiter_like.rmsnorm_quant(x.view(torch.float8_e4m3fn)[:, 64:], x, weight, 1.0)
    q, indptr = randn(4, 1, 64), torch.tensor([0, 4], device=device)
    with refused("out", "v"):
        aiter_like.ragged_attention(q, q, x[:, None], indptr, indptr, out=x[:, None])
    assert_same_bits(x, before)


def test_exactly_the_views_that_share_an_element_are_refused(randn):
    memory, weight, choose = randn(400), randn(4), random.Random(0)
    places = torch.arange(len(memory))

    def layout():
        inner = choose.randrange(4, 20)
        outer = choose.choice([40, 48, 2 * inner + choose.randrange(4, 20)])
        return (3, 3, 4), (outer + inner, inner, 1), choose.randrange(100)

    refusals = 0
    for _ in range(400):
        a = layout()
        b = (*a[:2], choose.randrange(100)) if choose.random() < 0.5 else layout()
        views = memory.as_strided(*a), memory.as_strided(*b)
        if torch.isin(places.as_strided(*a), places.as_strided(*b)).any():
            refusals += 1
            with refused("residual", "input"):
                aiter_like.fused_add_rmsnorm(*views, weight)
        else:
            apart = [view.clone() for view in views]
            for pair in (views, apart):
                aiter_like.fused_add_rmsnorm(*pair, weight)
            assert_same_bits(torch.stack(views), torch.stack(apart))
    assert 50 < refusals < 350


@pytest.mark.parametrize("width", [64, 61])
@pytest.mark.parametrize("order", [1, -1])
def test_either_input_of_add_rmsnorm_may_receive_either_output(randn, width, order):
    inputs, expected, weight = randn(2, 3, width), randn(2, 3, width), randn(width)
    add_rmsnorm(expected[0], *inputs, expected[1], weight, 1e-6)
    out, residual_out = list(inputs)[::order]
    add_rmsnorm(out, *inputs, residual_out, weight, 1e-6)
    assert_same_bits(torch.stack([out, residual_out]), expected)


@pytest.mark.parametrize("op", ["gemma_rmsnorm", "layernorm"])
def test_a_norm_may_write_its_input(randn, op):
    x, weights = randn(3, 64), randn(2 if op == "layernorm" else 1, 64)
    expected = getattr(aiter_like, op)(x, *weights)
    assert_same_bits(getattr(aiter_like, op)(x, *weights, out=x), expected)


def test_the_rotary_key_may_take_only_the_spare_part_of_a_cache(device):
    a = fused_arguments(device, cache_dtype=None)
    a["k_pe_cache"] = a["kv_cache"][..., :64]
    fused = aiter_like.fused_qk_norm_rope_group_quant_concat_and_cache_mla
    with refused("k_pe_cache", "kv_cache"):
        fused(**a)
    fused(**{**a, "is_nope_first": False})
    assert_same_bits(a["k_pe_cache"].flatten(0, 1)[a["slot_mapping"]], a["k_pe"])


def test_a_stub_that_names_no_parameter_is_refused():
    def stub(x: torch.Tensor, out: torch.Tensor) -> None: ...

    with pytest.raises(ValueError, match="stub has no parameter 'input'"):
        aiter_like.compile_ops("norm", mutates=("out",), in_place=[("out", "input")])(stub)
