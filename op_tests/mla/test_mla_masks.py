"""MLA's windows and soft cap."""

import pytest
import torch

import aiter_like
from aiter_like.testing.mla.cases import (
    MXFP4,
    expected_mla,
    mla_arguments,
    plan_for,
    run_and_check_mla,
)

SINGLE = (torch.float8_e4m3fn, "static", 0)
each_tile = pytest.mark.parametrize("heads", [1, 3, pytest.param(10, marks=pytest.mark.quick)])


@each_tile
@pytest.mark.parametrize(
    ("causal", "left", "right"),
    [(True, 0, -1), (True, 130, -1), (False, 70, 2), (False, 9, -1), (False, -1, 3)],
)
def test_windows(device, heads, causal, left, right):
    window = {"causal": causal, "window_left": left, "window_right": right}
    a = mla_arguments(device, [290, 3, 64], [20, 5, 1], heads=heads, latent_dim=64, **window)
    run_and_check_mla(a | {"plan": plan_for(a)})


def test_a_window_counts_the_keys_before_the_query(device):
    a = mla_arguments(device, [100], [2], heads=1, window_left=3)
    a["q_nope"].zero_(), a["q_pe"].zero_()
    lse = run_and_check_mla(a)[1]
    torch.testing.assert_close(lse.exp(), torch.full_like(lse, 4))


@pytest.mark.parametrize("scaling", [None, SINGLE, MXFP4])
def test_pages_before_the_window_may_have_been_freed(device, scaling):
    a = mla_arguments(device, [200], cache_scaling=scaling, q_scaling=scaling, window_left=39)
    expected = run_and_check_mla(a)[0]
    a["page_table"][0, :10] = 1 << 30
    assert torch.equal(aiter_like.mla_attention(**a), expected)
    aiter_like.synchronize()


@pytest.mark.parametrize("heads", [16, 24, pytest.param(40, marks=pytest.mark.quick)])
@pytest.mark.parametrize(("cap", "scaling"), [(1.5, None), (1.5, SINGLE), (5000.0, None)])
def test_soft_cap(device, heads, cap, scaling):
    a = mla_arguments(device, [100], heads=heads, cache_scaling=scaling, logits_soft_cap=cap)
    a["ckv_scale"] = scaling and 0.037
    lse = run_and_check_mla(a)[1]
    assert cap > 100 or (expected_mla(a | {"logits_soft_cap": None})[1] > lse + 0.1).all()
