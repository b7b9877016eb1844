"""`merge_attention`."""

import math

import pytest
import torch

import aiter_like
from aiter_like.testing import Guards, marked
from aiter_like.testing.mla import reference
from aiter_like.testing.mla.cases import assert_attention_matches, expected_mla, mla_arguments


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ((0, -math.inf), (0, -math.inf), (0, -math.inf)),
        ((math.nan, -math.inf), (3, 1.5), (3, 1.5)),
        ((10, math.log(2)), (20, math.log(8)), (18, math.log(10))),
        ((10, -3e4), (20, 3e4), (20, 3e4)),
    ],
)
def test_known_results(device, a, b, expected):
    def state(value, lse):
        out = torch.full((2, 3, 8), value, dtype=torch.bfloat16, device=device)
        return out, torch.full((2, 3), lse, device=device)

    for first, second in ((a, b), (b, a)):
        merged = aiter_like.merge_attention(*state(*first), *state(*second))
        torch.testing.assert_close(merged, state(*expected), rtol=1e-6, atol=0)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("in_place", [False, True])
def test_strided_inputs_and_sinks(device, dtype, in_place):
    outs = torch.randn(2, 5, 3, 200, device=device).to(dtype)
    lses, sinks = torch.randn(2, 5, 3, device=device) * 4, torch.randn(3, device=device)
    guards = Guards()
    first, second = ([guards.around(t[i]) for t in (outs, lses)] for i in range(2))
    out = first[0] if in_place else guards.around(marked(outs.shape[1:], dtype, device))
    merged = aiter_like.merge_attention(*first, *second, sinks=sinks, out=out)
    assert_attention_matches((out, merged[1]), reference.merge_attention(outs, lses, sinks))
    guards.assert_intact()


def test_two_halves_of_a_context_merge_into_the_whole(device):
    a = mla_arguments(device, [96, 96], sinks=torch.randn(16, device=device))
    halves = [
        aiter_like.mla_attention(
            **a | {"page_table": pages, "kv_lens": a["kv_lens"] // 2, "sinks": None},
            return_lse=True,
        )
        for pages in (a["page_table"][:, :3], a["page_table"][:, 3:])
    ]
    merged = aiter_like.merge_attention(*halves[0], *halves[1], sinks=a["sinks"])
    assert_attention_matches(merged, expected_mla(a))


def test_mismatched_halves_are_refused(device):
    out, lse = torch.zeros(2, 3, 8, device=device), torch.zeros(2, 3, device=device)
    with pytest.raises(ValueError, match="merge_attention: lse_b must have shape"):
        aiter_like.merge_attention(out, lse, out, lse[:1])
