"""What `sparse_mla_attention` computes, against float64. Every slot that is not listed is NaN."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aiter_like
from aiter_like.testing import Guards, assert_same_bits, marked
from aiter_like.testing.mla.cases import MXFP4, NVFP4, assert_attention_matches, mla_arguments
from aiter_like.testing.sparse.cases import (
    CACHE_FIELDS,
    PACKED_LAYOUTS,
    as_extra,
    expected_sparse,
    pack,
    run_and_check_sparse,
    sparse_arguments,
)

OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
SCALINGS = [None, None, (OCP, "static", 0), (OCP, "e8m0", 32), (FNUZ, "fp32", 64), MXFP4, NVFP4]


@pytest.mark.quick
@pytest.mark.parametrize("layout", [name for name in PACKED_LAYOUTS if name != "flashmla_v41_fp4"])
@pytest.mark.parametrize("heads", [8, 24, 72])
def test_packed_layouts_with_a_second_cache_and_sinks(device, layout, heads):
    other = "flashmla_v41_fp4" if layout == "flashmla_v41" else layout
    a, second = (
        sparse_arguments(device, 2, entries, heads=heads, ragged=True, **PACKED_LAYOUTS[name])
        for entries, name in ((70, layout), (200, other))
    )
    pack(a, layout)
    pack(second, other)
    run_and_check_sparse({**a, "extra": as_extra(second), "sinks": torch.randn(heads).to(device)})


@given(data=st.data())
def test_any_shape_and_format_matches_and_stays_inside_its_output(device, on_gpu, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    def keys():
        return sparse_arguments(
            device,
            tokens,
            data.draw(st.integers(0, 3000 if on_gpu else 130)),
            ragged=draw(True, False),
            page_size=draw(1, 5, 64),
            index_dtype=draw(torch.int32, torch.int64),
            cache_scaling=draw(*SCALINGS),
            q_scaling=draw(None, draw(*SCALINGS)),
            **shared,
        )

    tokens, heads = draw(1, 2, 3), draw(1, 8, 16, 20, 64, 128)
    latent_dim, rope_dim = draw((512, 64), (448, 64), (512, 0), (256, 32))
    dtype = draw(torch.bfloat16, torch.float16)
    shared = {"heads": heads, "latent_dim": latent_dim, "rope_dim": rope_dim, "dtype": dtype}
    torch.manual_seed(heads)
    a, guards = keys(), Guards()
    a["extra"] = as_extra(keys()) if draw(False, True) else None
    a["value_includes_pe"] = latent_dim < 512 and draw(False, True)
    a["batch_invariant"] = draw(False, True)
    width = latent_dim + rope_dim * a["value_includes_pe"]
    a["out"] = guards.around(marked((tokens, heads, width), dtype, device))
    a["slots"] = guards.around(a["slots"])
    run_and_check_sparse(a)
    guards.assert_intact()


@pytest.mark.parametrize("scaling", SCALINGS[1:4])
def test_selecting_every_key_gives_the_bits_of_dense_attention(device, scaling):
    options = {"heads": 40, "page_size": 4, "cache_scaling": scaling, "batch_invariant": True}
    dense = mla_arguments(device, [150, 150], **options)
    key = torch.arange(150, device=device)
    names = ("q_nope", "q_pe", "sm_scale", "batch_invariant", *CACHE_FIELDS)
    sparse = {name: dense[name] for name in names}
    sparse["slots"] = dense["page_table"][:, key // 4] * 4 + key % 4
    expected = aiter_like.mla_attention(**dense, return_lse=True)
    for ours, theirs in zip(run_and_check_sparse(sparse), expected, strict=False):
        assert_same_bits(ours, theirs)


def test_an_invariant_result_ignores_how_far_its_list_is_padded(device):
    a = sparse_arguments(device, 1, 4000, heads=2, latent_dim=64, batch_invariant=True)
    padded = {**a, "slots": torch.nn.functional.pad(a["slots"], (0, 200), value=-1)}
    lens = torch.tensor([4200], device=device)
    padded["plan"] = aiter_like.plan_attention(
        lens, num_tokens=1, num_heads=2, batch_invariant=True
    )
    assert_same_bits(*(aiter_like.sparse_mla_attention(**each) for each in (padded, a)))


def test_a_list_of_padding_gives_zero_and_minus_infinity(device):
    a = sparse_arguments(device, 3, 100, sinks=torch.zeros(16, device=device))
    a["slots"][1] = -1
    out, lse, top = run_and_check_sparse(a)
    assert (out[1] == 0).all()
    assert (lse[1] == -math.inf).all()
    assert (top[1] == -math.inf).all()


@pytest.mark.parametrize("heads", [16, 24, 40])
def test_soft_cap(device, heads):
    top = run_and_check_sparse(sparse_arguments(device, 1, 100, heads=heads, logits_soft_cap=1.5))[
        2
    ]
    assert (top < 1.5).all()


def test_a_repeated_slot_counts_twice(device):
    cache = torch.tensor([3.0, 6.0]).to(device, torch.bfloat16)[None, :, None].repeat(1, 1, 512)
    slots = torch.tensor([[0, 1, 1]], device=device)
    out = aiter_like.sparse_mla_attention(cache[:, :1] * 0, None, cache, None, slots, sm_scale=1.0)
    assert (out == 5).all()


def test_negative_logits_of_many_splits_give_their_largest(device):
    a = sparse_arguments(device, 1, 600)
    a["q_nope"].abs_().neg_()
    a["ckv_cache"].abs_()
    assert (run_and_check_sparse(a)[2] < 0).all()


def test_a_prefill_of_many_tokens(device, on_gpu):
    tokens, entries = (700, 512) if on_gpu else (20, 40)
    run_and_check_sparse(sparse_arguments(device, tokens, entries, heads=128, ragged=True))


def test_a_plan_is_shared_and_checked(device):
    a = sparse_arguments(device, 2, 300, ragged=True)
    a["plan"] = aiter_like.plan_attention(a["slot_lens"], num_tokens=2, num_heads=16)
    run_and_check_sparse(a)
    with pytest.raises(ValueError, match="plan cannot be combined with extra"):
        aiter_like.sparse_mla_attention(**a, extra=as_extra(a))
    with pytest.raises(IndexError, match="plan was made for other lengths"):
        run_and_check_sparse({**a, "slot_lens": a["slot_lens"] // 2})


@pytest.mark.parametrize("slot", [None, 1 << 40])
def test_a_slot_past_the_cache_is_a_fault_and_is_skipped(device, slot):
    a = sparse_arguments(device, 2, 70, index_dtype=torch.int64)
    a["slots"][1, 5] = -1
    expected = expected_sparse(a)[:2]
    a["slots"][1, 5] = slot or a["ckv_cache"].shape[:2].numel()
    result = aiter_like.sparse_mla_attention(**a, return_lse=True)
    with pytest.raises(IndexError, match="sparse_mla_attention: slots holds a slot past"):
        aiter_like.synchronize()
    assert_attention_matches(result, expected)


@pytest.mark.parametrize("length", [-1, -100, 71])
@pytest.mark.parametrize("in_extra", [False, True])
def test_a_length_outside_its_list_is_a_fault(device, length, in_extra):
    a = sparse_arguments(device, 1, 70)
    bad = {**a, "slot_lens": torch.tensor([length], device=device)}
    aiter_like.sparse_mla_attention(**({**a, "extra": as_extra(bad)} if in_extra else bad))
    with pytest.raises(IndexError, match=f": {'extra_' * in_extra}slot_lens holds a length"):
        aiter_like.synchronize()


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("slots", lambda t: t[:1], ValueError, r"slots must have shape \[tokens=2"),
        ("slots", lambda t: t.float(), TypeError, "slots must .*int32"),
        ("slot_lens", lambda t: t[:, None], ValueError, "slot_lens must have shape"),
        ("kpe_cache", lambda t: None, ValueError, "ckv_cache must come with a rope part"),
        ("extra", tuple, TypeError, "extra must be an ExtraKeys"),
        ("extra", lambda e: e._replace(slots=None), TypeError, "extra_slots must be a tensor"),
        (
            "extra",
            lambda e: e._replace(ckv_cache=e.ckv_cache[..., :448]),
            ValueError,
            "extra_ckv_cache must have shape",
        ),
    ],
)
def test_bad_arguments_are_refused_by_name(device, name, change, error, message):
    a = sparse_arguments(device, 2, 9, ragged=True)
    a["extra"] = as_extra(a)
    with pytest.raises(error, match=f"sparse_mla_attention: {message}"):
        aiter_like.sparse_mla_attention(**{**a, name: change(a[name])})
