"""With `batch_invariant`, a token's bits follow from its own query and keys alone."""

import pytest
import torch
from invariance import assert_same_bits_alone

import aiter_like
from aiter_like.testing import assert_same_bits
from aiter_like.testing.mla.cases import MXFP4, mla_arguments, plan_for, run_and_check_mla

SINGLE, GROUPS = (torch.float8_e4m3fn, "static", 0), (torch.float8_e4m3fn, "e8m0", 64)
KINDS = {
    "16-bit": {},
    "heads that TMA takes only in a decode": {"heads": 12},
    "small pages": {"page_size": 3, "dtype": torch.float16},
    "window and cap": {"window_left": 50, "logits_soft_cap": 3.0},
    "single scales": {"cache_scaling": SINGLE, "q_scaling": SINGLE},
    "groups": {"cache_scaling": GROUPS},
    "groups, fp8 queries": {"cache_scaling": GROUPS, "q_scaling": SINGLE},
    "mxfp4": {"cache_scaling": MXFP4},
}


def attend(a):
    return aiter_like.mla_attention(**a, return_lse=True)


def assert_same_bits_in_chunks(a, whole, chunks):
    """`a` has one request. A chunk is (begin, end) among its queries."""
    for begin, end in chunks:
        chunk = {name: a[name][begin:end] for name in ("q_nope", "q_pe")}
        chunk["kv_lens"] = a["kv_lens"] - (len(a["q_nope"]) - end)
        chunk["qo_indptr"] = a["qo_indptr"].clamp(max=end - begin) if end > begin + 1 else None
        for mine, all_rows in zip(attend(a | chunk), whole, strict=True):
            assert_same_bits(mine, all_rows[begin:end])


@pytest.mark.parametrize("kind", KINDS)
def test_the_rest_of_the_batch_changes_no_bit(device, kind):
    a = mla_arguments(device, [30, 130, 7], [5, 1, 1], batch_invariant=True, **KINDS[kind])
    together = run_and_check_mla({**a, "plan": plan_for(a)})
    for request in (0, 1):
        assert_same_bits_alone(attend, a, together, request)


@pytest.mark.parametrize(
    "kind", [pytest.param("16-bit", marks=pytest.mark.quick), *list(KINDS)[1:]]
)
def test_chunks_change_no_bit(device, kind):
    """Scores are large, so that the rows' maxima move at different tiles."""
    a = mla_arguments(device, [132], [7], batch_invariant=True, sm_scale=0.5, **KINDS[kind])
    assert_same_bits_in_chunks(a, run_and_check_mla(a), [(0, 1), (1, 6), (6, 7)])


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_prompt_is_cut_at_the_same_keys_as_its_decodes(device, on_gpu, kind):
    """A decode's segments go to several blocks, and a long chunk's stay in one."""
    if not on_gpu and kind not in ("16-bit", "mxfp4"):
        pytest.skip("too slow to simulate")
    keys, queries = (37_000, 1200) if on_gpu else (1026, 4)
    options = KINDS[kind] | ({"window_left": 5000} if "window_left" in KINDS[kind] else {})
    a = mla_arguments(device, [keys], [queries], batch_invariant=True, **options)
    a["sinks"] = torch.randn(a["q_nope"].shape[1], device=device) + 8
    last = {name: a[name][-2:] for name in ("q_nope", "q_pe")}
    checked = run_and_check_mla(a | last | {"qo_indptr": a["qo_indptr"].clamp(max=2)})
    whole = attend(a)
    assert_same_bits(whole[0][-2:], checked[0])
    chunks = [(0, 1), (queries - 1, queries)] + [(1, 1063), (1063, 1064), (1064, 1065)] * on_gpu
    assert_same_bits_in_chunks(a, whole, chunks)


def test_a_block_folds_more_segments_than_it_can_stage(device, on_gpu):
    """Most pages are padding, which is quick to simulate."""
    batch, options = 132 if on_gpu else 8, {"heads": 2, "latent_dim": 64, "page_size": 64}
    a = mla_arguments(device, [4200] * batch, [1] * batch, batch_invariant=True, **options)
    a["page_table"][:, torch.arange(a["page_table"].shape[1]) % 5 > 0] = -1
    assert_same_bits_alone(attend, a, run_and_check_mla(a), 3)


def test_segments_that_one_block_folds_give_the_bits_of_those_that_are_merged(device, on_gpu):
    """A window across a segment's end makes two short ones. Many requests are not split."""
    batch = 264 if on_gpu else 8
    options = {"heads": 4, "latent_dim": 64, "page_size": 64, "window_left": 600}
    a = mla_arguments(device, [1400] * batch, [1] * batch, batch_invariant=True, **options)
    a["sinks"] = torch.randn(4, device=device) + 8
    assert_same_bits_alone(attend, a, run_and_check_mla(a), 3)
