"""RoPE, alone and fused with a cast and a cache write."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiter_like
from aiter_like import fused_qk_rope_concat_and_cache_mla as concat
from aiter_like import rope_quantize_fp8_append_paged_kv_cache as append
from aiter_like.testing import MARKER, assert_rounded_alike, assert_same_bits
from aiter_like.testing.paged.cases import (
    rope_append_arguments,
    rope_concat_arguments,
    run_and_check,
)
from aiter_like.testing.reference import cast, raw
from aiter_like.testing.rope import reference
from op_tests.awkward import (
    BF16,
    FNUZ,
    FP8_TYPES,
    FP16,
    FP32,
    INDEX_TYPES,
    OCP,
    assert_refused,
    assert_skipped_with_fault,
    between_guards,
    cloned,
    every_other,
    expanded,
    picker,
)

check_append = partial(run_and_check, append, reference.rope_quantize_fp8_append_paged_kv_cache)
check_concat = partial(run_and_check, concat, reference.fused_qk_rope_concat_and_cache_mla)

LLAMA31 = {"rope_scale": 8, "rope_theta": 5e5, "old_context_len": 8192}
HEAD_SHAPES = [(2, 2), (16, 16), (64, 24), (80, 20), (96, 96), (128, 64), (128, 128), (1032, 1024)]


def heads_of(device, tokens, *counts, head_dim=128, dtype=BF16):
    return [torch.randn(tokens, n, head_dim, dtype=dtype, device=device) for n in counts]


def assert_rotated(results, inputs, table_rows, is_neox):
    for ours, x in zip(results, inputs, strict=True):
        expected = reference.rotate_first(x, table_rows, is_neox).to(x.dtype)
        assert_rounded_alike(ours.reshape(x.shape), expected, atol=2e-6)


@pytest.mark.quick
@settings(max_examples=100)
@given(data=st.data())
def test_computed_angles_in_every_form_between_guards(device, data):
    pick = picker(data)
    (head_dim, rotary_dim), index_dtype = pick(*HEAD_SHAPES), pick(*INDEX_TYPES)
    lengths = data.draw(st.lists(st.integers(0, 30), min_size=1, max_size=5))
    indptr = torch.tensor([0, *lengths], device=device).cumsum(0).to(index_dtype)
    offsets = torch.randint(pick(1, 9000, 2**20), (len(lengths),), device=device).to(index_dtype)
    tokens = sum(lengths) + pick(0, 2)
    positions = reference.ragged_positions(indptr, offsets, tokens).to(index_dtype)
    q, k = heads_of(
        device, tokens, pick(1, 5), pick(0, 2), head_dim=head_dim, dtype=pick(BF16, FP16)
    )
    options = {"rope_scale": pick(1, 2.5), "rope_theta": pick(1e4, 1e6)}
    name = pick("apply_rope", "apply_llama31_rope") + pick("", "_pos_ids") + pick("", "_inplace")
    if "llama" in name:
        options |= {"low_freq_factor": 2, "high_freq_factor": 32, "old_context_len": 4096}
    where = {"pos_ids": positions} if "pos_ids" in name else {"indptr": indptr, "offsets": offsets}
    a, guards = between_guards({"q": q, "k": k, **where}, pick(1, 16))
    interleave = pick(False, True)

    out = getattr(aiter_like, name)(**a, rotary_dim=rotary_dim, interleave=interleave, **options)

    assert (out is None) == ("inplace" in name)
    table = reference.computed_table(positions, rotary_dim, **options)
    assert_rotated(out or (a["q"], a["k"]), (q, k), table, not interleave)
    if out:
        assert_same_bits(a["q"], q)
    guards.assert_intact()


@pytest.mark.parametrize(("name", "options"), [("rope", {}), ("llama31_rope", LLAMA31)])
def test_default_options_stay_accurate_at_far_positions(device, name, options):
    positions = torch.tensor([0, 2**20 - 1, 2**20, 2**24 + 1, -77], device=device)
    inputs = heads_of(device, 5, 8, 2, dtype=FP16)
    out = getattr(aiter_like, f"apply_{name}_pos_ids")(*inputs, positions)
    assert_rotated(out, inputs, reference.computed_table(positions, 128, **options), True)
    assert_same_bits(out[0][0], inputs[0][0])


@pytest.mark.parametrize(("head_dim", "rotary_dim"), HEAD_SHAPES)
def test_many_tokens_of_one_head_fill_a_block(device, head_dim, rotary_dim):
    positions, (q, k) = (
        torch.arange(700, device=device),
        heads_of(device, 700, 1, 0, head_dim=head_dim),
    )
    before = q.clone()
    aiter_like.apply_rope_pos_ids_inplace(q, k, positions, rotary_dim)
    assert_rotated([q], [before], reference.computed_table(positions, rotary_dim), True)


@pytest.mark.quick
@given(data=st.data())
def test_angles_from_a_table_between_guards(device, data):
    pick = picker(data)
    (head_dim, rotary_dim), dtype, tokens = pick(*HEAD_SHAPES), pick(BF16, FP16), pick(0, 1, 37)
    inputs = heads_of(device, tokens, pick(1, 6), 2, head_dim=head_dim, dtype=dtype)
    table = reference.computed_table(torch.arange(50, device=device), rotary_dim)
    shaped = pick(lambda x: x, lambda x: x.flatten(1))
    a = {
        "positions": torch.randint(50, (tokens,), device=device).to(pick(*INDEX_TYPES)),
        "query": shaped(inputs[0]),
        "key": shaped(inputs[1]),
        "head_size": head_dim,
        "cos_sin_cache": table.to(pick(FP32, dtype)),
        "is_neox": pick(True, False),
    }
    a, guards = between_guards(a, pick(1, 16))

    out = getattr(aiter_like, "apply_rope_with_cos_sin_cache" + pick("", "_inplace"))(**a)

    angles = a["cos_sin_cache"][a["positions"]]
    assert_rotated(out or (a["query"], a["key"]), inputs, angles, a["is_neox"])
    guards.assert_intact()


def drawn_append_arguments(device, pick):
    return rope_append_arguments(
        device,
        tokens=pick(1, 7, 20),
        heads=pick(1, 4),
        kv_heads=pick(None, 1, 3),
        rope_dim=pick(20, 64, 128),
        nope_dim=pick(0, 24, 37, 512),
        page_size=pick(1, 5, 16),
        per_request=pick(1, 9),
        kv_layout=pick("NHD", "HND"),
        dtype=pick(BF16, FP16),
        cache_dtype=pick(*FP8_TYPES),
        index_dtype=pick(*INDEX_TYPES),
        is_neox=pick(True, False),
        max_positions=50,
    )


@pytest.mark.quick
@given(data=st.data())
def test_appending_with_padding_between_guards(device, data):
    pick = picker(data)
    a = drawn_append_arguments(device, pick)
    padding = slice(1, None, pick(3, 99))
    a["batch_indices"][padding] = -1
    a["positions"][padding] = a["pos_ids"][padding] = pick(-1, 2**31 - 1)
    a, guards = between_guards(a, pick(1, 16))
    check_append(a)
    guards.assert_intact()


@given(data=st.data())
def test_quantising_without_a_cache(device, data):
    pick = picker(data)
    a, _ = between_guards(drawn_append_arguments(device, pick), pick(1, 16))
    parts = [a[name] for name in ("q_rope", "k_rope", "q_nope", "k_nope")]
    dtype = a["q_rope_out"].dtype
    choice = pick({"quantize_dtype": dtype}, {"q_nope_out": a["q_nope_out"]})

    out = aiter_like.rope_quantize_fp8(
        *parts,
        a["cos_sin_cache"],
        a["pos_ids"],
        a["is_neox"],
        quant_scale_q=200,
        quant_scale_kv=0.7,
        **choice,
    )

    angles = a["cos_sin_cache"][a["pos_ids"]]
    expected = [reference.rotate_first(x, angles, a["is_neox"]) for x in parts[:2]]
    expected += [
        rope[..., :0] if x is None else x for rope, x in zip(parts, parts[2:], strict=False)
    ]
    for ours, theirs, scale in zip(out, expected, [200, 0.7] * 2, strict=True):
        assert_rounded_alike(ours, cast(theirs.float() * scale, dtype))


def test_appending_slices_of_packed_projections_allocates_the_queries(device):
    a = rope_append_arguments(device, heads=16)
    for side in "qk":
        packed = torch.cat([a[f"{side}_nope"], a[f"{side}_rope"]], -1)
        a[f"{side}_nope"], a[f"{side}_rope"] = packed.split([512, 64], -1)
    a["paged_kv_cache"] = torch.cat(a["paged_kv_cache"], -1).split([512, 64], -1)
    check_append(a)
    rope, nope = append(**{**a, "q_rope_out": None, "q_nope_out": None})
    assert_same_bits(rope, a["q_rope_out"])
    assert_same_bits(nope, a["q_nope_out"])


@pytest.mark.quick
@given(data=st.data())
def test_concatenating_with_padding_between_guards(device, data):
    pick = picker(data)
    cache_dtype, q_dtype = pick((None, None), (OCP, None), (OCP, OCP), (FNUZ, FNUZ))
    a = rope_concat_arguments(
        device,
        tokens=7,
        heads=pick(1, 16),
        kv_heads=pick(1, 2),
        latent_dim=pick(24, 512),
        rope_dim=pick(8, 64),
        page_size=pick(1, 48),
        dtype=pick(BF16, FP16),
        cache_dtype=cache_dtype,
        q_dtype=q_dtype,
        table_dtype=pick(None, FP32),
        index_dtype=pick(*INDEX_TYPES),
        is_neox=pick(True, False),
        is_nope_first=pick(True, False),
        max_positions=50,
    )
    a["compute_all_q_rope"] = pick(False, True)
    a["slot_mapping"][1::3] = -1
    a["slot_mapping"] = a["slot_mapping"][: pick(7, 5)]
    if a["kv_c"].shape[1] == 1 and pick(True, False):
        a |= {name: a[name].squeeze(-2) for name in ("kv_c", "k_pe", "kv_cache")}
    a, guards = between_guards(a, pick(1, 16))
    check_concat(a)
    guards.assert_intact()


@pytest.mark.quick
@settings(max_examples=12)
@given(data=st.data())
def test_a_batch_large_enough_for_several_heads_a_thread(device, on_gpu, data):
    pick = picker(data)
    a = rope_append_arguments(
        device,
        tokens=5000 if on_gpu else 300,
        heads=pick(5, 6, 8),
        kv_heads=pick(None, 1, 3),
        nope_dim=pick(24, 128),
        kv_layout=pick("NHD", "HND"),
        is_neox=pick(True, False),
    )
    a["batch_indices"][1::7] = -1
    a, guards = between_guards(a, 16)
    check_append(a)
    guards.assert_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [17, 22])
def test_a_batch_large_enough_for_the_most_heads_a_thread(device, heads):
    a = rope_append_arguments(device, tokens=5000, heads=heads)
    a["batch_indices"][1::7] = -1
    check_append(a)


@pytest.mark.parametrize("interleave", [False, True])
def test_a_token_has_the_same_bits_alone_and_in_a_large_batch(device, on_gpu, interleave):
    tokens = 5000 if on_gpu else 300
    q, k = heads_of(device, tokens, 7, 1)
    positions = torch.randint(2**20, (tokens,), device=device)
    together = aiter_like.apply_rope_pos_ids(q, k, positions, 96, interleave)
    alone = aiter_like.apply_rope_pos_ids(q[-9:], k[-9:], positions[-9:], 96, interleave)
    for whole, part in zip(together, alone, strict=True):
        assert_same_bits(whole[-9:], part)


@pytest.mark.parametrize("position", [4096, -1, 2**32])
def test_a_position_outside_the_table_skips_its_token(device, position):
    a = rope_append_arguments(device, index_dtype=torch.int64)
    as_padding = cloned(a)
    a["pos_ids"][2], as_padding["batch_indices"][2] = position, -1
    assert_skipped_with_fault(append, a, as_padding, "pos_ids")


def test_kept_queries_still_need_a_position(device):
    a = rope_concat_arguments(device) | {"compute_all_q_rope": True}
    a["slot_mapping"][2], a["positions"][2] = -1, 4096
    concat(**a)
    with pytest.raises(IndexError, match="positions holds a position outside"):
        aiter_like.synchronize()
    assert (raw(a["q_out"][2]).view(torch.uint8) == MARKER).all()


def refusable(device, op):
    q, k = heads_of(device, 5, 3, 1, head_dim=1024)
    ids = torch.arange(5, device=device)
    if op == "apply_llama31_rope_inplace":
        return {"q": q, "k": k, "indptr": ids[::4], "offsets": ids[:1], "rotary_dim": 64}
    if op == "apply_rope_with_cos_sin_cache_inplace":
        flat = {"query": q.flatten(1), "key": k.flatten(1), "head_size": 1024}
        return {"positions": ids, **flat, "cos_sin_cache": reference.computed_table(ids, 64)}
    if op == concat.__name__:
        return rope_concat_arguments(device)
    return rope_append_arguments(device, kv_heads=2, nope_dim=64)


REFUSALS = {
    "apply_llama31_rope_inplace": [
        ("q", torch.Tensor.float, TypeError, "q must have dtype bfloat16 or float16"),
        (
            "k",
            lambda x: x[:4],
            ValueError,
            r"k must have shape \[tokens=5, kv_heads, head_dim=1024",
        ),
        ("k", expanded, ValueError, "k must not overlap itself"),
        ("offsets", lambda x: x.repeat(2), ValueError, r"offsets must have shape \[batch=1\]"),
        ("rotary_dim", lambda x: 33, ValueError, "rotary_dim must be even"),
        ("rope_theta", lambda x: 0, ValueError, "rope_theta must be positive"),
        ("high_freq_factor", lambda x: 1, ValueError, "must exceed low_freq_factor=1"),
    ],
    "apply_rope_with_cos_sin_cache_inplace": [
        ("head_size", lambda x: 1000, ValueError, "query must .* a multiple of head_size=1000"),
        ("head_size", lambda x: 0, ValueError, "cos_sin_cache must have an even, positive width"),
        ("key", every_other, ValueError, "key must have stride 1"),
        ("cos_sin_cache", torch.Tensor.half, TypeError, "bfloat16 or float32, got float16"),
        ("positions", torch.Tensor.float, TypeError, "positions must have dtype int32 or int64"),
    ],
    append.__name__: [
        ("v", lambda x: None, ValueError, "v must be None exactly if"),
        ("page_size", lambda x: 8, ValueError, r"page_size=8, kv_heads=2, .*got \[\d+, 16, 2, 128"),
        ("kv_layout", lambda x: "nhd", ValueError, "kv_layout must be 'NHD' or 'HND'"),
        ("paged_kv_cache", lambda x: x[0], TypeError, "must be a pair of tensors"),
        ("quantize_dtype", lambda x: FNUZ, TypeError, "every output must have dtype"),
        ("q_nope_out", lambda x: x[..., :8], ValueError, "must have the shape of q_nope"),
        (
            "q_rope_out",
            lambda x: x.view(FNUZ),
            TypeError,
            "q_rope_out must have dtype float8_e4m3fn,",
        ),
        ("cos_sin_cache", lambda x: x[:, :32], ValueError, r"rope_dim=64\], got \[4096, 32\]"),
    ],
    concat.__name__: [
        ("slot_mapping", lambda x: x.repeat(2), ValueError, "at most tokens=5 slots, got 10"),
        ("kv_cache", raw, TypeError, "kv_cache must have dtype .*got uint8"),
        ("q_out", lambda x: x[..., :512], ValueError, r"latent_dim\+rope_dim=576"),
        ("k_scale", lambda x: x.repeat(2), ValueError, "k_scale must have one element"),
    ],
}


@pytest.mark.parametrize(("op", "case"), [(op, c) for op, all in REFUSALS.items() for c in all])
def test_a_bad_argument_is_refused_by_name(device, op, case):
    assert_refused(getattr(aiter_like, op), refusable(device, op), *case)
