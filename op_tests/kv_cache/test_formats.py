"""The four-bit formats and the GQA caches that hold their own scales, against a torch encoder."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiter_like
from aiter_like.ops.kv_cache.formats import FP4, PACKED, split_kv_cache
from aiter_like.ops.kv_cache.gather import dequantize_kv_cache, gather_mla_cache
from aiter_like.ops.kv_cache.quantize_kv import (
    nvfp4_quantize_append_paged_kv_cache,
    nvfp4_quantize_append_paged_kv_cache_with_slot_mapping,
    quantize_and_cache_kv,
)
from aiter_like.testing import MARKER, assert_rounded_alike, assert_same_bits, formats, marked
from aiter_like.testing.cache.cases import fused_arguments, run_and_check_fused
from aiter_like.testing.paged.cases import page_table, run_and_check, slot_arguments
from aiter_like.testing.paged.reference import page_table_places, slot_places
from aiter_like.testing.quantize import accuracy, reference
from aiter_like.testing.quantize.cases import flashmla_arguments, indexer_arguments, kv_arguments
from aiter_like.testing.reference import raw
from op_tests.awkward import (
    BF16,
    FNUZ,
    FP16,
    INDEX_TYPES,
    OCP,
    assert_refused,
    assert_skipped_with_fault,
    between_guards,
    cloned,
    picker,
)

FP4_LAYOUTS = [name for name, packed in PACKED.items() if packed.dtype == FP4]
PER_TOKEN = "fp8_per_token_head"


def check_mla(a):
    """Writes, then reads back."""
    run_and_check(
        aiter_like.quantize_and_cache_mla, reference.quantize_and_cache_mla, a, exact=True
    )
    cache, slots, layout = a["kv_cache"], a["slot_mapping"], a["layout"]
    _, places = slot_places(slots, cache.shape[1])
    values, pe, scales = (
        view if view is None else raw(view)[places].view(view.dtype)
        for view in aiter_like.split_mla_cache(cache, layout)
    )
    fields = [formats.dequantize(values, scales), *([] if pe is None else [formats.decode(pe)])]
    rows = aiter_like.dequantize_mla_cache(cache, slots, layout)[slots >= 0, 0]
    expected = torch.cat(fields, -1).float().to(BF16)
    assert torch.equal(rows.isnan(), expected.isnan())
    assert_same_bits(rows.nan_to_num(), expected.nan_to_num())
    return rows


def check_kv(a):
    run_and_check(quantize_and_cache_kv, reference.quantize_and_cache_kv, a, exact=True)


def with_rows(device, layout, rows):
    """Arguments for these values, filled up with zeros to whole tokens."""
    rows = torch.nn.functional.pad(rows.flatten(), (0, -rows.numel() % 512)).view(-1, 512)
    return flashmla_arguments(device, layout, tokens=len(rows), dtype=rows.dtype) | {"kv_c": rows}


def around(x):
    """Each 16-bit value between its two neighbours, on a new last axis."""
    steps = torch.tensor([-1, 0, 1], dtype=torch.int16, device=x.device)
    return (raw(x)[..., None] + steps * (x != 0)[..., None]).view(x.dtype)


def test_the_encoder_itself_on_known_values():
    x = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.1, -0.5, 0.26, 5.1] + [0] * 20)
    values, scales = formats.quantize_mxfp4(x * 8)
    assert raw(values)[:6].tolist() == [0x07, 0x22, 0x44, 0x66, 0x98, 0x71]
    assert raw(scales).tolist() == [130]
    values, scales = formats.quantize_nvfp4(x * 1.5)
    assert raw(scales).tolist() == [0x3C, 0x01]
    decoded = formats.dequantize(values, scales)[:12] / 1.5
    assert decoded.tolist() == [6, 0, 1, 1, 2, 2, 4, 4, 0, -0.5, 0.5, 6]


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("layout", FP4_LAYOUTS)
def test_every_code_and_tie_under_every_scale(device, layout, dtype):
    """Each group has 6 times its scale, and the 15 codes and ties, or their neighbours."""
    grid = torch.tensor(formats.MAGNITUDES, device=device)
    points = torch.cat([grid, (grid[1:] + grid[:-1]) / 2])
    if layout == "mxfp4":
        scales = torch.arange(*((-126, 126) if dtype == BF16 else (-20, 14)), device=device).exp2()
    else:
        scales = torch.arange(1, 127, dtype=torch.uint8, device=device).view(OCP).float()
    near = around((scales[:, None] * points).to(dtype)).mT
    top = (6 * scales).to(dtype)[:, None, None].expand(-1, 3, 1)
    groups = torch.cat([near.minimum(top), top], -1)
    a = with_rows(device, layout, torch.cat([groups, -groups.flip(-1)], -1))
    check_mla(a)
    codes = raw(aiter_like.split_mla_cache(a["kv_cache"], layout).ckv_cache)
    written = codes[slot_places(a["slot_mapping"], 16)[1]]
    assert len(torch.cat([written & 15, written >> 4]).unique()) == 16


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("layout", FP4_LAYOUTS)
def test_the_scale_at_every_boundary(device, layout, dtype):
    """Each amax lies at or beside 6 times a scale or a tie of two, or past the last scale."""
    grid = torch.arange(127, dtype=torch.uint8, device=device).view(OCP).float()
    powers = torch.arange(-133, 126, device=device).double().exp2().float()
    amax = 6 * torch.cat([grid, (grid[1:] + grid[:-1]) / 2, powers])
    amax = around(amax.clamp(max=torch.finfo(dtype).max).to(dtype)).flatten()
    fractions = torch.rand(len(amax), 32, device=device) * 2 - 1
    fractions[:, 5::16] = 1
    check_mla(with_rows(device, layout, (fractions * amax[:, None].float()).to(dtype)))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("layout", "of_zeros", "nan"), [("mxfp4", 127, 255), ("flashmla_v41_fp4", 1, 0x7F)]
)
def test_groups_of_zeros_and_with_an_infinity_or_nan(device, layout, of_zeros, nan):
    size = PACKED[layout].group_size
    x = torch.ones(512 // size, size, dtype=BF16, device=device)
    x[0], x[1, 3], x[2, -1], x[3, 9] = 0, torch.inf, -torch.inf, torch.nan
    a = with_rows(device, layout, x)
    row = check_mla(a).view_as(x)
    entry = a["kv_cache"].flatten(0, 2)[a["slot_mapping"][0]]
    assert entry[256:260].tolist() == [of_zeros, nan, nan, nan]
    assert not entry[: 2 * size].any()
    assert not row[0].any()
    assert row[1:4].isnan().all()
    assert row[4:].isfinite().all()


@pytest.mark.quick
@pytest.mark.parametrize("layout", PACKED)
def test_each_mla_layout_holds_its_tokens(device, on_gpu, layout):
    for dtype, cache_dtype in ((BF16, torch.uint8), (FP16, PACKED[layout].dtype)):
        a = flashmla_arguments(
            device, layout, tokens=3000 if on_gpu else 21, page_size=6, dtype=dtype,
            cache_dtype=cache_dtype,
        )  # fmt: skip
        a["slot_mapping"][1::5] = -1
        rows, x = check_mla(a)[:, : a["kv_c"].shape[1]].float(), a["kv_c"][a["slot_mapping"] >= 0]
        assert (rows - x).norm() < (0.15 if layout in FP4_LAYOUTS else 0.04) * x.float().norm()


@pytest.mark.quick
@pytest.mark.parametrize("cache_dtype", [FP4, torch.uint8])
def test_the_indexers_keys_in_mxfp4(device, cache_dtype):
    a = indexer_arguments(device, tokens=37, group_size=32, page_size=5, cache_dtype=FP4)
    a["kv_cache"] = a["kv_cache"].view(cache_dtype)
    a["k"][3, :32], a["slot_mapping"][5] = 0, -1
    op = aiter_like.indexer_k_quant_and_cache
    run_and_check(op, reference.indexer_k_quant_and_cache, a, exact=True)
    assert_refused(op, a, "quant_block_size", lambda _: 128, ValueError, "quant_block_size=32")
    assert_refused(op, a, "preshuffle", lambda _: True, ValueError, "be fp8 with preshuffle")


@pytest.mark.quick
@settings(max_examples=20)
@given(data=st.data())
def test_the_fused_op_writes_mxfp4(device, data):
    pick = picker(data)
    a = fused_arguments(
        device, tokens=pick(1, 7), heads=pick(1, 5), kv_heads=pick(1, 2), group_size=32,
        latent_dim=pick(512, 128, 1024), dtype=pick(BF16, FP16), cache_dtype=FP4,
        q_dtype=pick(FP4, FP4, OCP, None), has_q_weight=pick(False, True), has_k_pe_cache=True,
        is_nope_first=pick(True, False),
    )  # fmt: skip
    a["slot_mapping"][1::3] = -1
    a, guards = between_guards(a, 16)
    run_and_check_fused(a)
    guards.assert_intact()


def test_the_fused_ops_mxfp4_cache_is_the_packed_layout(device):
    a = fused_arguments(device, group_size=32, cache_dtype=FP4, has_k_pe_cache=True)
    plain = cloned(a) | {"kv_cache": marked((2, 16, 1, 576), BF16, device)}
    for arguments in (a, plain):
        aiter_like.fused_qk_norm_rope_group_quant_concat_and_cache_mla(**arguments)
    slots, packed = a["slot_mapping"], marked((2, 16, 1, 272), FP4, device)
    normed = plain["kv_cache"].flatten(0, 2)[slots, :512]
    aiter_like.quantize_and_cache_mla(normed, None, packed, slots, "mxfp4")
    assert_same_bits(a["kv_cache"], packed)
    rows = aiter_like.dequantize_mla_cache(a["kv_cache"], slots, k_pe_cache=a["k_pe_cache"])
    latent = formats.dequantize(*formats.quantize_mxfp4(normed)).to(BF16)
    assert_same_bits(rows[:, 0], torch.cat([latent, a["k_pe"][:, 0]], -1))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("group_size", lambda _: 64, "group_size must be 32 for MXFP4, got 64"),
        ("kv_cache", lambda x: x[..., :256], r"kv_cache must have shape .*17\*latent_dim/32=272"),
        ("kv_cache", lambda x: x.new_empty(2, 16, 1, 576, dtype=OCP), "q_out must not be float4"),
    ],
)
def test_the_fused_op_refuses_a_wrong_mxfp4_cache(device, name, spoil, message):
    a = fused_arguments(device, group_size=32, cache_dtype=FP4, q_dtype=FP4)
    op = aiter_like.fused_qk_norm_rope_group_quant_concat_and_cache_mla
    assert_refused(op, a, name, spoil, ValueError, message)


@pytest.mark.parametrize("layout", FP4_LAYOUTS)
def test_a_cache_of_the_wrong_entry_size_is_refused(device, layout):
    a, entry = flashmla_arguments(device, layout), PACKED[layout].entry
    wrong = marked((2, 16, 1, entry + 16), torch.uint8, device)
    op = aiter_like.quantize_and_cache_mla
    assert_refused(op, a, "kv_cache", lambda _: wrong, ValueError, f"kv_cache .*entry={entry}")
    flipped = None if a["k_pe"] is not None else a["kv_c"][:, :64]
    assert_refused(op, a, "k_pe", lambda _: flipped, ValueError, "k_pe must be")
    with pytest.raises(ValueError, match=f"^split_mla_cache: a '{layout}' cache .* {entry}"):
        aiter_like.split_mla_cache(wrong, layout)


@pytest.mark.quick
@settings(max_examples=30)
@given(data=st.data())
def test_gqa_caches_are_written_and_read_back(device, data):
    pick = picker(data)
    layout, heads = pick("nvfp4", PER_TOKEN), pick(1, 3)
    widths = pick((128, 128), (64, 256), (192, 128), (512, 64), *[(80, 16)] * (layout != "nvfp4"))
    a = kv_arguments(
        device, layout, tokens=pick(1, 9, 40), kv_heads=heads, widths=widths,
        page_size=pick(1, 5, 16), dtype=pick(BF16, FP16), cache_dtype=pick(OCP, FNUZ, torch.int8),
        kv_layout=pick("NHD", "HND"),
    )  # fmt: skip
    a["slot_mapping"] = a["slot_mapping"][: pick(None, 7)].to(pick(*INDEX_TYPES))
    a["slot_mapping"][1::4] = -1
    a["key"][0, 0] = 0
    scale = None
    if layout == "nvfp4":
        scale = torch.tensor([0.75, 2**-6, 5], device=device)[: pick(1, heads)]
        a |= {"k_scale": pick(1.0, 0.375), "v_scale": scale}
    check_kv(a)
    cache, scales, slots = a["value_cache"], a["value_scales"], a["slot_mapping"]
    rows = dequantize_kv_cache(cache, scales, slots, scale=scale)
    live, places = slot_places(slots, cache.shape[1])
    expected = formats.dequantize(*(raw(x)[places].view(x.dtype) for x in (cache, scales)))
    assert_rounded_alike(rows[live], (expected * (1 if scale is None else scale[:, None])).to(BF16))
    assert not rows[slots < 0].any()


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
def test_a_packed_nvfp4_page_holds_its_values_and_then_its_scales(device, kv_layout):
    page = torch.arange(2 * 3 * 36, device=device).to(torch.uint8)
    order = (1, 2) if kv_layout == "HND" else (1, 1)
    cache = torch.stack([page, page]).view(2, 2, 3, 36).transpose(*order)
    values, scales = (raw(x).transpose(*order) for x in split_kv_cache(cache, "nvfp4"))
    assert (values.shape, scales.shape) == ((2, 2, 3, 32), (2, 2, 3, 4))
    assert torch.equal(torch.cat([values[1].flatten(), scales[1].flatten()]), page)
    for layout in ("nvfp4", PER_TOKEN):
        with pytest.raises(ValueError, match=f"^split_kv_cache: a '{layout}' cache must have"):
            split_kv_cache(cache[..., :32], layout)


@pytest.mark.parametrize("asm_layout", [False, True])
@pytest.mark.parametrize("dtype", [OCP, torch.int8])
def test_a_scale_for_each_token_and_head_of_transposed_caches(device, dtype, asm_layout):
    a = kv_arguments(device, PER_TOKEN, tokens=21, widths=(48, 48), page_size=32, cache_dtype=dtype)
    b = slot_arguments(
        device, "reshape_and_cache", tokens=21, widths=(48, 48), page_size=32, cache_dtype=dtype,
        asm_layout=asm_layout,
    )  # fmt: skip
    keys, values = b["key_cache"], b["value_cache"]
    quantize_and_cache_kv(**a | {"key_cache": keys, "value_cache": values})
    check_kv(a)
    assert_same_bits(raw(keys).permute(0, 3, 1, 2, 4).flatten(3), raw(a["key_cache"]))
    values = raw(values if asm_layout else values[:, :, None])
    assert_same_bits(values.permute(0, 2, 4, 1, 3).flatten(1, 2), raw(a["value_cache"]))


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
def test_flashinfers_nvfp4_appends(device, kv_layout):
    table, pages = page_table(device, 11, 4, 3)
    table["batch_indices"][2] = -1
    live, (page, row) = page_table_places(**table, page_size=4)
    a = kv_arguments(device, "nvfp4", tokens=11)
    a["slot_mapping"].fill_(-1)[live] = page * 4 + row

    def caches():
        outer = (pages, 2, 4, 2) if kv_layout == "NHD" else (pages, 2, 2, 4)
        return marked((*outer, 64), torch.uint8, device), marked((*outer, 8), OCP, device)

    expected, by_table, by_slot = caches(), caches(), caches()
    views = [x.transpose(2, 2 if kv_layout == "NHD" else 3)[:, i] for x in expected for i in (0, 1)]
    reference.quantize_and_cache_kv(a["key"], a["value"], *views, a["slot_mapping"], 0.5, 3.0)
    nvfp4_quantize_append_paged_kv_cache(
        a["key"], a["value"], paged_kv_cache=by_table[0], kv_cache_sf=by_table[1], **table,
        kv_last_page_len=None, k_scale=0.5, v_scale=3.0, kv_layout=kv_layout,
    )  # fmt: skip
    nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
        a["key"], a["value"], a["slot_mapping"], by_slot[0].unbind(1), by_slot[1].unbind(1),
        torch.tensor(0.5, device=device), 3.0, kv_layout,
    )  # fmt: skip
    for ours, theirs in zip(by_table + by_slot, expected * 2, strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("layout", ["nvfp4", PER_TOKEN])
def test_a_slot_past_a_gqa_cache_skips_its_token(device, layout):
    a = kv_arguments(device, layout)
    as_padding = cloned(a)
    a["slot_mapping"][2], as_padding["slot_mapping"][2] = 32, -1
    assert_skipped_with_fault(quantize_and_cache_kv, a, as_padding, "slot_mapping")


def test_a_bad_nvfp4_scale_writes_nothing(device):
    a = kv_arguments(device, "nvfp4")
    quantize_and_cache_kv(**a, v_scale=torch.zeros(1, device=device))
    with pytest.raises(IndexError, match=r"^quantize_and_cache_kv: v_scale is not positive"):
        aiter_like.synchronize()
    assert (raw(a["value_cache"]) == MARKER).all()
    assert (raw(a["value_scales"]) == MARKER).all()


@pytest.mark.parametrize(
    ("layout", "name", "spoil", "error", "message"),
    [
        ("nvfp4", "key_cache", lambda x: x[..., :32], ValueError, "key_cache .*head_dim/2=64"),
        ("nvfp4", "value_scales", lambda x: x[..., :4], ValueError, "value_scales .*/16=8"),
        ("nvfp4", "key_cache", lambda x: x.view(OCP), TypeError, "key_cache must have dtype"),
        ("nvfp4", "key", lambda x: x[..., :72], ValueError, "key .*multiple of 16"),
        ("nvfp4", "k_scale", lambda _: -1.0, ValueError, "k_scale must be positive"),
        (PER_TOKEN, "v_scale", lambda _: 2.0, ValueError, "v_scale must be None"),
    ],
)
def test_a_bad_argument_for_a_gqa_cache_is_refused(device, layout, name, spoil, error, message):
    assert_refused(quantize_and_cache_kv, kv_arguments(device, layout), name, spoil, error, message)


def test_the_manual_gives_the_measured_accuracy():
    assert accuracy.table() in (Path(__file__).parents[2] / "docs/ops/cache-formats.md").read_text()


def context(device, cache):
    """Runs of three requests in a cache of 8 pages of 4, and the slots of their rows."""
    table = torch.tensor([[3, 0, 6], [-1, -1, -1], [7, -1, 2]], dtype=torch.int32, device=device)
    indices = {"cu_seq_lens": [0, 6, 6, 13], "seq_starts": [5, 0, 2]}
    a = {name: torch.tensor(values, device=device) for name, values in indices.items()}
    slots = torch.tensor([1, 2, 3, 24, 25, 26, 30, 31, -1, -1, -1, -1, 8, -1], device=device)
    return a | {"kv_cache": cache, "block_table": table}, slots


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [FP16, OCP, FNUZ, torch.float8_e5m2, torch.uint8])
def test_gathering_a_context_by_page_table_and_start(device, dtype):
    stored = torch.float8_e5m2 if dtype == torch.uint8 else dtype
    cache = torch.randn(8, 4, 576, device=device).to(stored)
    a, slots = context(device, cache.view(dtype))
    out, scale = marked((14, 576), FP16, device), torch.tensor([0.3], device=device)
    gather_mla_cache(**a, out=out, scale=scale, kv_cache_dtype="fp8_e5m2")
    expected = cache.float().flatten(0, 1)[slots] * (1 if dtype == FP16 else scale)
    assert_same_bits(out, expected.masked_fill(slots[:, None] < 0, 0).half())


@pytest.mark.parametrize("layout", ["flashmla_v32", "flashmla_v32_fp4"])
def test_gathering_a_context_from_a_packed_cache(device, layout):
    written = flashmla_arguments(device, layout, tokens=24, page_size=4)
    aiter_like.quantize_and_cache_mla(**written)
    a, slots = context(device, written["kv_cache"])
    out = marked((14, 1, 576), BF16, device)
    gather_mla_cache(**a, out=out, layout=layout)
    assert_same_bits(out, aiter_like.dequantize_mla_cache(a["kv_cache"], slots, layout))


@pytest.mark.parametrize(
    ("name", "value"),
    [("seq_starts", -1), ("seq_starts", 9), ("seq_starts", 2**32), ("cu_seq_lens", 7)],
)
def test_a_context_outside_its_table_is_a_fault(device, name, value):
    a, _ = context(device, torch.ones(8, 4, 64, dtype=BF16, device=device))
    a[name][0] = value
    gather_mla_cache(**a, out=marked((14, 64), BF16, device))
    with pytest.raises(IndexError, match=f"^gather_mla_cache: {name} "):
        aiter_like.synchronize()
