"""RoPE fused with norms and a cache write, M-RoPE, and the other forms that take tables."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiter_like
from aiter_like.ops.kv_cache.norm_rope import fused_qk_norm_rope_and_cache
from aiter_like.ops.rope import apply_rope_with_tables
from aiter_like.testing import MARKER, assert_rounded_alike, assert_same_bits, marked
from aiter_like.testing.reference import raw
from aiter_like.testing.rope.norm_rope import (
    gqa_arguments,
    mla_arguments,
    mrope_angles,
    run_and_check_gqa,
    run_and_check_mla,
)
from aiter_like.testing.rope.reference import rotate_first
from op_tests.awkward import (
    BF16,
    FP8_TYPES,
    FP16,
    FP32,
    INDEX_TYPES,
    OCP,
    assert_refused,
    assert_skipped_with_fault,
    between_guards,
    cloned,
    misaligned,
    picker,
)

WRITTEN = ("q_out", "k_out", "key_cache", "value_cache")


def with_mrope(a, interleaved):
    """The first token is text, whose three positions are the same."""
    tokens, pairs = len(a["q"]), a["cos_sin_cache"].shape[1] // 2
    positions = torch.randint(512, (3, tokens + 2), device=a["q"].device)[:, :tokens]
    positions[:, 0] = 7
    sections = (pairs - 2 * (pairs // 3) + 1, pairs // 3, pairs // 3 - 1)
    return a | {"positions": positions, "mrope_section": sections, "mrope_interleaved": interleaved}


@pytest.mark.quick
@settings(max_examples=60)
@given(data=st.data())
def test_gqa_in_any_form_between_guards(device, data):
    pick = picker(data)
    head_dim, rotary_dim = pick(
        (128, 128), (64, 64), (256, 64), (96, 96), (72, 48), (512, 128), (16, 16)
    )
    kv_heads = pick(1, 3)
    a = gqa_arguments(
        device, tokens=pick(1, 6, 33), heads=kv_heads * pick(1, 5), kv_heads=kv_heads,
        head_dim=head_dim, rotary_dim=rotary_dim, v_dim=pick(None, 40), dtype=pick(BF16, FP16),
        cache_dtype=pick(None, None, *FP8_TYPES), table_dtype=pick(None, FP32),
    )  # fmt: skip
    a |= {"is_neox": pick(True, False), "v_norm": pick(False, True)}
    a["q_weight"] = pick(a["q_weight"], None, a["q_weight"].float() + 1)
    a["k_weight"] = pick(a["k_weight"], None)
    a["k_scale"] = pick(a["k_scale"], None, torch.rand(kv_heads, device=device) + 0.01)
    a["slot_mapping"] = a["slot_mapping"][: pick(None, 4)].to(pick(*INDEX_TYPES))
    a["slot_mapping"][1::3] = -1
    if pick(False, True):
        a = with_mrope(a, pick(False, True))
    a["positions"] = a["positions"].to(pick(*INDEX_TYPES))
    if pick(False, True):
        a["q_out_fp8"] = marked(a["q"].shape, OCP, device)
        a["q_scale"] = torch.rand(pick(1, kv_heads), device=device) / 10 + 0.01
    sections = {"mrope_section": a.pop("mrope_section", None)}
    a, guards = between_guards(a, 16)
    if pick(False, True):
        a["q_out"], a["k_out"] = a["q"], a["k"]
    run_and_check_gqa(a | sections)
    guards.assert_intact()


@pytest.mark.parametrize("cache_dtype", [None, OCP])
def test_a_token_has_the_same_bits_in_a_batch_of_several_heads_a_subwarp(
    device, on_gpu, cache_dtype
):
    tokens = 5000 if on_gpu else 150
    a = gqa_arguments(device, tokens=tokens, heads=10, kv_heads=5, cache_dtype=cache_dtype)
    a["v_scale"], a["q_scale"] = torch.rand(2, 5, device=device) + 0.01
    a["q_out_fp8"] = marked(a["q"].shape, OCP, device)
    run_and_check_gqa(a)
    q, k, positions = (a[name][-1:] for name in ("q", "k", "positions"))
    alone = fused_qk_norm_rope_and_cache(
        q, k, None, None, None, None, positions, a["cos_sin_cache"], q_weight=a["q_weight"],
        eps=a["eps"],
    )  # fmt: skip
    assert_same_bits(alone, a["q_out"][-1:])


def test_outputs_that_are_not_given_are_not_needed(device):
    a = gqa_arguments(device)
    b = cloned(a) | {"q_out": None, "k_out": None, "q_out_fp8": marked((5, 4, 128), OCP, device)}
    run_and_check_gqa(a)
    assert fused_qk_norm_rope_and_cache(**b) is b["q_out_fp8"]
    assert_same_bits(b["q_out_fp8"], a["q_out"].to(OCP))
    for name in ("q", "k", "v", "key_cache", "value_cache"):
        assert_same_bits(b[name], a[name])
    run_and_check_gqa(gqa_arguments(device, tokens=0))


@pytest.mark.quick
@pytest.mark.parametrize("cache_dtype", [None, OCP])
@pytest.mark.parametrize(
    "change", [{}, {"kv_weight": None, "is_neox": False}, {"kv_cache": None, "slot_mapping": None}]
)
def test_mla_in_place(device, change, cache_dtype):
    a = mla_arguments(device, tokens=9, cache_dtype=cache_dtype)
    a["slot_mapping"] = a["slot_mapping"][:7]
    a["slot_mapping"][2] = -1
    a, guards = between_guards(a | change, 16)
    run_and_check_mla(a)
    guards.assert_intact()


def test_a_slot_past_the_cache_is_not_cached(device):
    a = gqa_arguments(device)
    as_padding = cloned(a)
    a["slot_mapping"][2], as_padding["slot_mapping"][2] = 2**32, -1
    assert_skipped_with_fault(fused_qk_norm_rope_and_cache, a, as_padding, "slot_mapping")


@pytest.mark.parametrize(("axis", "position"), [(0, -1), (1, 512), (2, 2**32)])
def test_a_position_outside_the_table_skips_its_token(device, axis, position):
    a = with_mrope(gqa_arguments(device, tokens=1), False)
    a["positions"][axis] = position
    fused_qk_norm_rope_and_cache(**a)
    with pytest.raises(IndexError, match=r"^fused_qk_norm_rope_and_cache: positions "):
        aiter_like.synchronize()
    assert all((a[name].view(torch.uint8) == MARKER).all() for name in WRITTEN)


def test_a_bad_scale_leaves_its_cache_alone(device):
    a = gqa_arguments(device, cache_dtype=OCP)
    fused_qk_norm_rope_and_cache(**a | {"v_scale": torch.full((1,), torch.nan, device=device)})
    with pytest.raises(IndexError, match=r"^fused_qk_norm_rope_and_cache: v_scale "):
        aiter_like.synchronize()
    assert (raw(a["value_cache"]) == MARKER).all()


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("k", misaligned, ValueError, "k must have every row aligned"),
        ("v", torch.Tensor.half, TypeError, "v must have dtype bfloat16"),
        ("v", lambda _: None, ValueError, "must come together, and with v"),
        ("cos_sin_cache", lambda x: x[:, :24], ValueError, "multiple of 16, got 24"),
        ("cos_sin_cache", lambda x: x.repeat(1, 2), ValueError, "q must .* from 256 to 512"),
        ("mrope_section", lambda _: (1, 2, 3), ValueError, r"rotary_dim/2=64, got \(1, 2, 3\)"),
        ("mrope_section", lambda _: (32, 32), ValueError, "mrope_section must be three"),
        (
            "positions",
            lambda x: x.expand(3, -1),
            ValueError,
            r"positions must have shape \[tokens=5",
        ),
        ("kv_cache_dtype", lambda _: "fp8", TypeError, "key_cache must have dtype float8"),
        ("k_weight", lambda x: x[:64], ValueError, r"k_weight must have shape \[width=128"),
    ],
)
def test_a_bad_argument_is_refused_by_name(device, name, spoil, error, message):
    assert_refused(fused_qk_norm_rope_and_cache, gqa_arguments(device), name, spoil, error, message)


def test_an_output_that_overlaps_another_input_is_refused(device):
    a = gqa_arguments(device)
    assert_refused(
        fused_qk_norm_rope_and_cache, a, "k_out", lambda _: a["v"], ValueError, "overlap"
    )


def test_a_compiled_step_writes_views_of_qkv_and_of_the_cache(device, compile_backend):
    a = gqa_arguments(device)

    def step(qkv, cache):
        q, k, v = qkv.split([4, 2, 2], 1)
        keys, values = cache.transpose(1, 2).split(128, -1)
        indices = a["slot_mapping"], a["positions"], a["cos_sin_cache"]
        return fused_qk_norm_rope_and_cache(q, k, v, keys, values, *indices, k_out=k) * 2

    results = []
    for run in (step, torch.compile(step, fullgraph=True, backend=compile_backend)):
        tensors = torch.cat([a[name] for name in "qkv"], 1), marked((2, 2, 16, 256), BF16, device)
        results.append((run(*tensors), *tensors))
    for eager, compiled in zip(*results, strict=True):
        assert_same_bits(compiled, eager)


@pytest.mark.quick
@pytest.mark.parametrize("has_key", [True, False])
@pytest.mark.parametrize("interleaved", [None, False, True])
def test_rope_alone_with_no_key_or_with_three_axes(device, interleaved, has_key):
    a = gqa_arguments(device, rotary_dim=64)
    table, options = a["cos_sin_cache"], {}
    angles = table[a["positions"]]
    if interleaved is not None:
        a = with_mrope(a, interleaved)
        options = {name: a[name] for name in ("mrope_section", "mrope_interleaved")}
        angles = mrope_angles(table, a["positions"], *options.values())
    inputs = a["q"].flatten(1), a["k"] if has_key else None
    q, k = aiter_like.apply_rope_with_cos_sin_cache(a["positions"], *inputs, 128, table, **options)
    assert_rounded_alike(q, rotate_first(a["q"], angles, True).to(BF16).flatten(1))
    if has_key:
        assert_rounded_alike(k, rotate_first(a["k"], angles, True).to(BF16))
    aiter_like.apply_rope_with_cos_sin_cache_inplace(a["positions"], *inputs, 128, table, **options)
    assert_same_bits(inputs[0], q)
    assert (k is None) != has_key
    if has_key:
        assert_same_bits(a["k"], k)


@pytest.mark.parametrize("rotate_last", [False, True])
def test_two_tables_and_the_last_channels(device, rotate_last):
    a = gqa_arguments(device, rotary_dim=48)
    positions, q, k, table = (a[name] for name in ("positions", "q", "k", "cos_sin_cache"))
    options, shift = (*table.chunk(2, 1), False), 48 * rotate_last
    results = apply_rope_with_tables(positions, q, k, *options, rotate_last=rotate_last)
    for ours, x in zip(results, (q, k), strict=True):
        expected = rotate_first(x.roll(shift, -1), table[positions], False).roll(-shift, -1)
        assert_rounded_alike(ours, expected.to(BF16))
    apply_rope_with_tables(positions, q, None, *options, rotate_last=rotate_last, out=(q, None))
    assert_same_bits(q, results[0])
