"""The cache writers that copy or cast."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiter_like
from aiter_like.compat.flashinfer.page import get_seq_lens
from aiter_like.device import native_e4m3
from aiter_like.ops.kv_cache.paged import concat_mla_k
from aiter_like.testing import MARKER, Guards, assert_same_bits, marked
from aiter_like.testing.paged import reference
from aiter_like.testing.paged.cases import append_arguments, run_and_check, slot_arguments
from aiter_like.testing.reference import raw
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
    misaligned,
    picker,
)

APPEND, APPEND_MLA = "append_paged_kv_cache", "append_paged_mla_kv_cache"
CONCAT, FLASH, TRANSPOSED = "concat_and_cache_mla", "reshape_and_cache_flash", "reshape_and_cache"


def check(name, arguments):
    run_and_check(getattr(aiter_like, name), getattr(reference, name), arguments, exact=True)


def arguments_for(device, name, **options):
    if name.startswith("append"):
        return append_arguments(device, kv_heads=None if name == APPEND_MLA else 2, **options)
    return slot_arguments(device, name, **options)


@pytest.mark.quick
@settings(max_examples=60)
@given(data=st.data())
def test_appends_copy_any_dtype_between_guards(device, data):
    pick = picker(data)
    name, dtype = pick(APPEND, APPEND_MLA), pick(BF16, FP16, FP32, OCP, torch.uint8)
    a = arguments_for(
        device,
        name,
        tokens=pick(1, 9, 70),
        widths=pick((128, 128), (192, 128), (512, 64), (6, 2)),
        page_size=pick(1, 5, 16),
        per_request=pick(1, 20),
        kv_layout=pick("NHD", "HND"),
        dtype=dtype,
        index_dtype=pick(*INDEX_TYPES),
    )
    a["batch_indices"][1::4], a["positions"][1::4] = pick(-1, -9), pick(-1, 2**31 - 1)
    a["kv_indices"][pick(slice(0), 0)] = -1
    a, guards = between_guards(a, pick(2, 16))
    check(name, a)
    guards.assert_intact()


@pytest.mark.parametrize("cache_dtype", [None, OCP])
@pytest.mark.parametrize(("name", "widths"), [(CONCAT, (512, 64)), (FLASH, (128, 72))])
def test_a_batch_large_enough_for_several_heads_a_thread(device, on_gpu, name, widths, cache_dtype):
    tokens = 5000 if on_gpu else 300
    a = slot_arguments(
        device, name, tokens=tokens, kv_heads=5, widths=widths, cache_dtype=cache_dtype
    )
    a["slot_mapping"][1::7] = -1
    if name == FLASH:
        a["k_scale"] = torch.rand(5, device=device) + 0.01
    a, guards = between_guards(a, 16)
    check(name, a)
    guards.assert_intact()


@pytest.mark.quick
@settings(max_examples=90)
@given(data=st.data())
def test_slot_writers_between_guards(device, data):
    pick = picker(data)
    name, asm_layout = pick(CONCAT, FLASH, TRANSPOSED), pick(False, True)
    widths = (
        (pick(16, 80, 128),) * 2 if name == TRANSPOSED else pick((512, 64), (128, 128), (7, 21))
    )
    a = slot_arguments(
        device,
        name,
        tokens=pick(1, 7, 40),
        kv_heads=pick(1, 3),
        widths=widths,
        page_size=pick(16, 48) if asm_layout else pick(1, 5, 16),
        dtype=pick(BF16, FP16),
        cache_dtype=pick(None, None, *FP8_TYPES),
        index_dtype=pick(*INDEX_TYPES),
        asm_layout=asm_layout,
        whole_pages=pick(False, True),
    )
    a["slot_mapping"][1::5] = -1
    if pick(False, True):
        a["scale" if name == CONCAT else "k_scale"] = None
    if name != CONCAT and pick(False, True):
        a["v_scale"] = torch.rand(a["key"].shape[1], 2, device=device)[:, 0] + 0.01
    a, guards = between_guards(a, 16 if name == TRANSPOSED else pick(1, 16))
    check(name, a)
    guards.assert_intact()


@pytest.mark.quick
@pytest.mark.parametrize("cache_dtype", [None, OCP])
@pytest.mark.parametrize(("asm_layout", "page_size"), [(False, 8), (False, 20), (True, 32)])
def test_consecutive_slots_in_a_transposed_cache(device, asm_layout, page_size, cache_dtype):
    """Whole runs; then one with a hole, one out of order, one off by a row and one cut short."""
    a = slot_arguments(
        device, TRANSPOSED, tokens=93, kv_heads=3, widths=(48, 48), page_size=page_size,
        cache_dtype=cache_dtype, asm_layout=asm_layout, whole_pages=True,
    )  # fmt: skip
    slots = a["slot_mapping"]
    slots[35], slots[50:52], slots[64:79] = -1, slots[50:52].flip(0), slots[65:80].clone()
    slots[79] = -1
    a, guards = between_guards(a, 16)
    check(TRANSPOSED, a)
    guards.assert_intact()


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
@pytest.mark.parametrize("page_size", [1, 16])
def test_keys_and_values_as_halves_of_one_buffer(device, kv_layout, page_size):
    a = append_arguments(device, kv_layout=kv_layout, page_size=page_size)
    forms = [torch.stack(a["paged_kv_cache"], 1) for _ in range(3)]
    check(APPEND, a)
    without_rows = forms[2].squeeze(2 if kv_layout == "NHD" else 3) if page_size == 1 else forms[2]
    for cache in (forms[0], forms[1].unbind(1), without_rows):
        aiter_like.append_paged_kv_cache(**{**a, "paged_kv_cache": cache})
    for both in forms:
        assert_same_bits(both, torch.stack(a["paged_kv_cache"], 1))


def test_padding_leaves_every_other_byte_alone(device):
    a, guards = slot_arguments(device, CONCAT, tokens=3, page_size=4), Guards()
    a["kv_cache"] = guards.around(a["kv_cache"], [1, 0, 0])
    a["slot_mapping"] = torch.tensor([5, -1, 6], device=device)
    check(CONCAT, a)
    changed = (a["kv_cache"].view(torch.uint8) != MARKER).any(-1).flatten()
    assert changed.nonzero().flatten().tolist() == [5, 6]
    guards.assert_intact()


@pytest.mark.parametrize("name", [CONCAT, FLASH, TRANSPOSED])
def test_fewer_slots_than_keys(device, name):
    a = slot_arguments(device, name, tokens=8)
    check(name, {**a, "slot_mapping": a["slot_mapping"][:5]})


@pytest.mark.parametrize("spelling", ["fp8", "fp8_e4m3", "fp8_e5m2"])
@pytest.mark.parametrize("name", [CONCAT, FLASH, TRANSPOSED])
def test_a_uint8_cache_holds_the_format_that_is_named(device, name, spelling):
    dtype = torch.float8_e5m2 if spelling == "fp8_e5m2" else native_e4m3(device)
    a = slot_arguments(device, name, cache_dtype=dtype) | {"kv_cache_dtype": spelling}
    caches = {key: raw(x).clone() for key, x in a.items() if key.endswith("_cache")}
    getattr(aiter_like, name)(**a | caches)
    check(name, a)
    for key, cache in caches.items():
        assert_same_bits(cache, raw(a[key]))


@pytest.mark.parametrize("name", [FLASH, TRANSPOSED])
def test_a_bad_scale_of_one_head_skips_that_head(device, name):
    a = slot_arguments(device, name, kv_heads=3, cache_dtype=OCP)
    a["k_scale"] = torch.tensor([1, 0, 2.0], device=device)
    getattr(aiter_like, name)(**a)
    with pytest.raises(IndexError, match=f"^{name}: k_scale is not positive"):
        aiter_like.synchronize()
    heads = raw(a["key_cache"]).unbind(2 if name == FLASH else 1)
    assert [bool((head != MARKER).any()) for head in heads] == [True, False, True]


@pytest.mark.parametrize(("tokens", "heads", "dtype"), [(3, 5, BF16), (300, 16, OCP)])
def test_each_head_of_mlas_keys_gets_the_rotary_key(device, tokens, heads, dtype):
    k_nope = raw(torch.randn(tokens, heads, 256, device=device).to(dtype))[..., :128]
    k_pe = raw(torch.randn(tokens, 1, 64, device=device).to(dtype))
    k = marked((tokens, heads, 192), dtype, device)
    concat_mla_k(k, k_nope.view(dtype), k_pe.view(dtype))
    assert_same_bits(raw(k), torch.cat([k_nope, k_pe.expand(-1, heads, -1)], -1))


def test_pages_past_32_bit_offsets(device):
    a = slot_arguments(device, CONCAT, tokens=1)
    memory = torch.empty(2**31 + 4096, dtype=BF16, device=device)
    cache = memory.as_strided((3, 16, 256), (2**30, 256, 1)).zero_()
    aiter_like.concat_and_cache_mla(
        **{**a, "kv_cache": cache, "slot_mapping": a["slot_mapping"].fill_(33)}
    )
    assert_same_bits(cache[2, 1], torch.cat([a["kv_c"], a["k_pe"]], 1)[0])
    assert not cache[:2].any()


@pytest.mark.parametrize(("dtype", "bits"), [(OCP, [0x80, 0x38, 0x7E]), (FNUZ, [0, 0x40, 0x7F])])
def test_the_fp8_format_follows_the_cache(device, dtype, bits):
    a = slot_arguments(device, CONCAT, tokens=1, cache_dtype=dtype)
    a["kv_c"][0, :3] = torch.tensor([-1e-6, 1, 1e4])
    aiter_like.concat_and_cache_mla(**{**a, "scale": None})
    assert raw(a["kv_cache"]).flatten(0, 1)[a["slot_mapping"]][0, :3].tolist() == bits


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_every_value_in_an_e5m2_cache(device, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(256, 256)
    expected = raw(values.float().clamp(-57344, 57344).to(torch.float8_e5m2))
    expected[values.isnan()] = 0x7F
    a = slot_arguments(device, CONCAT, tokens=256, dtype=dtype, cache_dtype=torch.float8_e5m2)
    a["kv_c"], a["k_pe"] = values.to(device).tensor_split([a["kv_c"].shape[1]], 1)
    aiter_like.concat_and_cache_mla(**{**a, "scale": None})
    assert_same_bits(raw(a["kv_cache"]).flatten(0, 1)[a["slot_mapping"]].cpu(), expected)


@pytest.mark.parametrize("name", [APPEND, APPEND_MLA, CONCAT, FLASH, TRANSPOSED])
def test_no_tokens(device, name):
    check(name, arguments_for(device, name, tokens=0))


@pytest.mark.parametrize("slot", [32, 2**32 + 1])
@pytest.mark.parametrize("name", [CONCAT, FLASH, TRANSPOSED])
def test_a_slot_past_the_cache_skips_its_token(device, name, slot):
    a = slot_arguments(device, name)
    as_padding = cloned(a)
    a["slot_mapping"][2], as_padding["slot_mapping"][2] = slot, -1
    assert_skipped_with_fault(getattr(aiter_like, name), a, as_padding, "slot_mapping")


@pytest.mark.parametrize(
    ("name", "entry", "value"),
    [
        ("batch_indices", 0, 5),
        ("batch_indices", 0, 2**32),
        ("positions", 0, 32),  # it would land on a page of the next request
        ("positions", 0, -1),
        ("positions", 0, 2**32),
        ("kv_indptr", 0, -5),
        ("kv_indices", slice(0, 2), 2**32),
        ("kv_indices", slice(0, 2), 11),
    ],
)
def test_a_bad_page_table_skips_its_token(device, name, entry, value):
    a = append_arguments(device, per_request=1, index_dtype=torch.int64)
    a["kv_indptr"], a["kv_indices"] = (torch.arange(n, device=device) for n in (6, 10))
    a["kv_indptr"] *= 2
    a["paged_kv_cache"] = marked((11, 2, 16, 2, 128), BF16, device)
    as_padding = cloned(a)
    a[name][entry], as_padding["batch_indices"][0] = value, -1
    assert_skipped_with_fault(aiter_like.append_paged_kv_cache, a, as_padding, name)


@pytest.mark.quick
@given(counts=st.lists(st.integers(0, 90), max_size=9), dtype=st.sampled_from(INDEX_TYPES))
def test_batch_indices_and_positions(device, counts, dtype):
    indptr = torch.tensor([0, *counts], device=device).cumsum(0).to(dtype)
    lengths = [count + 7 * b for b, count in enumerate(counts)]
    seq_lens = torch.tensor(lengths, dtype=dtype, device=device)
    results = aiter_like.get_batch_indices_positions(indptr, seq_lens, sum(counts) + 2)
    expected = [(b, 7 * b + i) for b, count in enumerate(counts) for i in range(count)]
    assert [x.dtype for x in results] == [torch.int32] * 2
    assert list(zip(*(x.tolist() for x in results), strict=True)) == expected + [(-1, 0)] * 2


def test_flashinfers_sequence_lengths(device):
    indptr, last = (torch.tensor(x, device=device) for x in ([0, 3, 3, 4], [5, 0, 16]))
    assert get_seq_lens(indptr, last, 16).tolist() == [37, 0, 16]


@pytest.mark.parametrize(
    ("op", "name", "spoil", "error", "message"),
    [
        (APPEND, "append_value", torch.Tensor.half, TypeError, "append_value must have dtype"),
        (APPEND, "append_key", every_other, ValueError, "append_key must have stride 1"),
        (APPEND, "kv_layout", lambda x: "HND", ValueError, r"\[pages, kv_heads=2, page_size, "),
        (APPEND, "paged_kv_cache", lambda x: x[0], ValueError, "K and V on an axis 1 of size 2"),
        (
            APPEND,
            "paged_kv_cache",
            lambda x: (x[0], x[1][1:]),
            ValueError,
            "v_cache must have shape",
        ),
        (APPEND, "positions", lambda x: x[:4], ValueError, r"positions must have shape \[tokens=5"),
        (APPEND_MLA, "kpe_cache", lambda x: x.view(OCP)[..., :128], TypeError, "dtype bfloat16"),
        (APPEND_MLA, "kv_indptr", lambda x: x[:0], ValueError, "kv_indptr must have at least 1"),
        (CONCAT, "kv_cache_dtype", lambda x: "fp8", TypeError, "kv_cache must have dtype float8"),
        (CONCAT, "kv_cache_dtype", lambda x: "int8", ValueError, "'fp8_e4m3' or 'fp8_e5m2'"),
        (CONCAT, "kv_cache", expanded, ValueError, "kv_cache must not overlap itself"),
        (FLASH, "value_cache", lambda x: x[:, :8], ValueError, "page_size=16, kv_heads=2"),
        (TRANSPOSED, "value", misaligned, ValueError, "value must have every row aligned to 16"),
        (TRANSPOSED, "key_cache", lambda x: x[:, :, :8], ValueError, "got 8 runs of x=8"),
        (TRANSPOSED, "asm_layout", lambda x: True, ValueError, "page_size/x=2, head_dim=128, x=8"),
    ],
)
def test_a_bad_argument_is_refused_by_name(device, op, name, spoil, error, message):
    assert_refused(getattr(aiter_like, op), arguments_for(device, op), name, spoil, error, message)
