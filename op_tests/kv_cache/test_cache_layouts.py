"""The packed fp8 layouts, against caches that are put together byte by byte."""

from pathlib import Path

import pytest
import torch

import aiter_like
from aiter_like.compat import flash_mla
from aiter_like.ops.kv_cache.formats import PACKED, TYPE_NAMES, Field, PackedFormat
from aiter_like.testing import assert_same_bits, relative_error
from aiter_like.testing.quantize.cases import flashmla_arguments
from aiter_like.testing.reference import group_dequantize, raw

OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
PAGES, PAGE_SIZE = 3, 6
OPTIONS = {"flashmla_v32": {}, "flashmla_v4": {}, "aiter_v4": {"group_size": 64}}


def packed(device, layout, fp8_format=OCP):
    """A cache as bytes, and its fp8 values, rotary keys and scales."""
    rows = (PAGES, PAGE_SIZE)
    quantized = torch.randn(*rows, 512 if layout == "flashmla_v32" else 448, device=device)
    quantized = quantized.to(fp8_format)
    pe = torch.randn(*rows, 64, device=device).bfloat16()
    scales = torch.randint(120, 130, (*rows, 7), dtype=torch.uint8, device=device)
    if layout == "flashmla_v32":
        scales = torch.rand(*rows, 4, device=device)
        cache = torch.cat([x.view(torch.uint8) for x in (quantized, scales, pe)], -1)
    elif layout == "flashmla_v4":
        values = torch.cat([raw(quantized), pe.view(torch.uint8)], -1).flatten(1)
        padded = torch.nn.functional.pad(scales, (0, 1)).flatten(1)
        gap = values[:, : -PAGE_SIZE * 584 % 576]  # FlashMLA's pages are a multiple of 576 apart
        cache = torch.cat([values, padded, gap], 1)[:, : PAGE_SIZE * 584].view(*rows, 584)
    else:
        cache = torch.cat(
            [raw(quantized), scales.repeat_interleave(2, -1), raw(quantized)[..., :50]], -1
        )
    return cache[:, :, None], quantized, pe, scales


CASES = [
    ("flashmla_v32", torch.uint8, OCP),
    ("flashmla_v32", OCP, OCP),
    ("flashmla_v4", torch.int8, OCP),
    ("flashmla_v4", OCP, OCP),
    ("aiter_v4", OCP, OCP),
    ("aiter_v4", FNUZ, FNUZ),
]


@pytest.mark.parametrize(("layout", "dtype", "fp8_format"), CASES)
def test_the_views_are_the_fields_and_dequantise(device, layout, dtype, fp8_format):
    cache, quantized, pe, scales = packed(device, layout, fp8_format)
    views = aiter_like.split_mla_cache(cache.view(dtype), layout, **OPTIONS[layout])
    assert_same_bits(views.ckv_cache, quantized)
    assert torch.equal(raw(views.ckv_scale), raw(scales))
    if layout == "aiter_v4":
        assert views.kpe_cache is None
    else:
        assert_same_bits(views.kpe_cache, pe)
    storage = cache.untyped_storage().data_ptr()
    assert all(v is None or v.untyped_storage().data_ptr() == storage for v in views)

    slots = torch.randperm(PAGES * PAGE_SIZE, device=device)
    apart = pe if layout == "aiter_v4" else None
    rows = aiter_like.dequantize_mla_cache(
        cache.view(dtype), slots, layout, k_pe_cache=apart, **OPTIONS[layout]
    )
    expected = torch.cat([group_dequantize(quantized, scales).bfloat16(), pe], -1)
    assert_same_bits(rows[:, 0], expected.flatten(0, 1)[slots])


@pytest.mark.parametrize("layout", ["flashmla_v32", "flashmla_v4", "aiter_v4"])
def test_torch_compile_traces_the_views(device, compile_backend, layout):
    cache, slots = packed(device, layout)[0].view(OCP), torch.arange(9, device=device)
    torch.compiler.reset()
    compiled = torch.compile(
        aiter_like.dequantize_mla_cache, fullgraph=True, backend=compile_backend
    )
    assert_same_bits(
        compiled(cache, slots, layout, **OPTIONS[layout]),
        aiter_like.dequantize_mla_cache(cache, slots, layout, **OPTIONS[layout]),
    )


@pytest.mark.parametrize(
    ("layout", "spoil", "options", "error", "message"),
    [
        ("flashmla_v32", lambda x: x.view(FNUZ), {}, TypeError, "int8 or uint8, got"),
        ("flashmla_v32", lambda x: x[..., :584], {}, ValueError, r"\(1,\) 656\]"),
        ("flashmla_v4", lambda x: x[:, ::2], {}, ValueError, "each page contiguous"),
        ("flashmla_v4", lambda x: x, {"group_size": 32}, ValueError, "fixes rope_dim"),
        ("aiter_v4", lambda x: x, {"group_size": 64}, TypeError, "must be e4m3, got torch.uint8"),
    ],
)
def test_a_cache_of_another_kind_is_refused(device, layout, spoil, options, error, message):
    with pytest.raises(error, match=f"^split_mla_cache: .*{message}"):
        aiter_like.split_mla_cache(spoil(packed(device, layout)[0]), layout, **options)


@pytest.mark.parametrize(
    ("layout", "options", "missing"),
    [
        ("fused", {}, "rope_dim, group_size, is_nope_first"),
        ("fused", {"rope_dim": 64, "is_nope_first": True}, "group_size"),
        ("fused", {"group_size": 32, "is_nope_first": True}, "rope_dim"),
        ("fused", {"rope_dim": 64, "group_size": 32}, "is_nope_first"),
        ("concat", {}, "rope_dim, is_nope_first"),
        ("aiter_v4", {}, "group_size"),
    ],
)
@pytest.mark.parametrize("dtype", [OCP, FNUZ])
def test_a_quantised_caches_format_is_never_guessed(device, dtype, layout, options, missing):
    cache = torch.zeros(1, 2, 512, dtype=dtype, device=device)
    slots = torch.zeros(1, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=f"^split_mla_cache: .* give the {missing} that"):
        aiter_like.split_mla_cache(cache, layout, **options)
    if layout != "concat":
        with pytest.raises(ValueError, match=f"^dequantize_mla_cache: .* give the {missing} that"):
            aiter_like.dequantize_mla_cache(cache, slots, layout, **options)


@pytest.mark.parametrize("layout", PACKED)
def test_the_manual_gives_each_packed_format_as_it_is_described(layout):
    names = {"ckv_cache": "latent", "kpe_cache": "rotary", "ckv_scale": "scales"}

    def text(field):
        if not field.name:
            return f"{field.width} zero"
        return f"{field.values} {TYPE_NAMES[field.dtype]} {names[field.name]}"

    blocks = " | ".join(", ".join(map(text, row)) for row in PACKED[layout].blocks)
    manual = (Path(__file__).parents[2] / "docs/ops/cache-formats.md").read_text()
    assert f'| `"{layout}"` | {PACKED[layout].entry} | {blocks} |' in manual


def test_a_description_alone_is_enough_to_write_and_read_a_format(device, monkeypatch):
    rope, latent = Field("kpe_cache", 128, torch.bfloat16), Field("ckv_cache", 256, OCP)
    described = PackedFormat(
        [Field("ckv_scale", 32, torch.float32)], [rope, latent], least_amax=1e-4
    )
    monkeypatch.setitem(PACKED, "flashmla_v4", described)
    a = flashmla_arguments(device, "flashmla_v4")
    a["kv_c"], a["k_pe"] = torch.randn(5, 320, device=device).bfloat16().split([256, 64], -1)
    aiter_like.quantize_and_cache_mla(**a)
    rows = aiter_like.dequantize_mla_cache(a["kv_cache"], a["slot_mapping"], "flashmla_v4")[:, 0]
    assert relative_error(rows[:, :256], a["kv_c"]) < 0.04
    assert_same_bits(rows[:, 256:], a["k_pe"])
    page, row = divmod(int(a["slot_mapping"][0]), 16)
    stored = a["kv_cache"][page].flatten()[16 * 32 + row * 384 :][:128]
    assert_same_bits(stored.view(torch.bfloat16), a["k_pe"][0])


def test_unaligned_flashmla_v4_pages_are_refused_by_name(device):
    cache = torch.zeros(2, 3, 1, 584, dtype=torch.uint8, device=device)
    slots = torch.zeros(1, dtype=torch.int32, device=device)
    message = "must have 'flashmla_v4' pages a multiple of 16 bytes apart .* got page_size=3"
    with pytest.raises(ValueError, match=f"kv_cache {message}"):
        aiter_like.dequantize_mla_cache(cache, slots, "flashmla_v4")
    q = torch.zeros(1, 1, 4, 512, dtype=torch.bfloat16, device=device)
    with pytest.raises(ValueError, match=f"k_cache {message}"):
        flash_mla.flash_mla_with_kvcache(
            q, cache, None, None, 512, flash_mla.get_mla_metadata()[0], is_fp8_kvcache=True,
            indices=slots.view(1, 1, 1),
        )  # fmt: skip
