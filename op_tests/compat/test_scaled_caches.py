"""FlashInfer's caches that hold their own scales: its appends, and `kv_cache_sf`."""

import exact
import pytest
import torch

from aiter_like.compat import flashinfer
from aiter_like.testing import assert_same_bits, relative_error

FP8, KEYS = torch.float8_e4m3fn, 21
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@pytest.fixture
def batch(device):
    """A request's queries, keys and values, its indptr, pages and last_page_len, and its slots."""
    q, (k, v) = (
        torch.randn(shape, device=device).bfloat16() for shape in [(3, 4, 128), (2, KEYS, 2, 128)]
    )
    pages = [torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 2], [2, 0], [5])]
    return q, k, v, pages, (torch.arange(KEYS, device=device) + 32) % 48


def from_nvfp4(codes, scales):
    table = torch.tensor(E2M1 + [-x for x in E2M1], dtype=torch.float64, device=codes.device)
    values = table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    return values * scales.double().repeat_interleave(16, -1)


def by_slot(cache, slots):
    """From HND."""
    return cache.transpose(1, 2).flatten(0, 1)[slots]


def assert_each_reader_matches(batch, cache, scales, values, planned, **options):
    """`cache` and `scales` are pairs in HND, and `values` what they stand for."""
    q, k, v, pages, slots = batch
    assert max(map(relative_error, values, (k, v))) < 0.12
    expected = [x[0] for x in exact.attention(q[None], *(x[None] for x in values), right=0)]
    planned |= {"q_data_type": q.dtype, "kv_data_type": cache[0].dtype}
    prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(q, "HND")
    prefill.plan(pages[0] // 2 * 3, *pages, 4, 2, 128, 16, causal=True, **planned)
    exact.assert_output_matches(prefill.run(q, cache, kv_cache_sf=scales, **options), expected)
    decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(q, "HND")
    decode.plan(*pages, 4, 2, 128, 16, q_len_per_req=3, **planned)
    exact.assert_output_matches(decode.run(q, cache, kv_cache_sf=scales, **options), expected)
    rows = [by_slot(x.view(torch.uint8), slots).view(x.dtype) for x in cache]
    options["kv_cache_sf"] = [by_slot(x.float(), slots).to(x.dtype) for x in scales]
    single = flashinfer.single_prefill_with_kv_cache(q, *rows, causal=True, **options)
    exact.assert_output_matches(single, expected)
    ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(q)
    ragged.plan(pages[0] // 2 * 3, pages[0] // 2 * KEYS, 4, 2, 128, causal=True, **planned)
    exact.assert_output_matches(ragged.run(q, *rows, **options), expected)
    return decode


def test_nvfp4(device, batch):
    q, k, v, (indptr, pages, last_page_len), slots = batch
    cache, again = torch.zeros(2, 3, 2, 2, 16, 64, dtype=torch.uint8, device=device)
    scales = cache.new_zeros(3, 2, 2, 16, 8).view(FP8)
    positions = torch.arange(KEYS, device=device)
    flashinfer.nvfp4_quantize_append_paged_kv_cache(
        k,
        v,
        positions * 0,
        positions,
        cache,
        scales,
        pages,
        indptr,
        last_page_len,
        0.5,
        0.25,
        "HND",
    )
    flashinfer.nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
        k, v, slots, again, scales.clone(), 0.5, 0.25, "HND"
    )
    assert_same_bits(again, cache)
    both = from_nvfp4(cache, scales).unbind(1)
    values = [by_slot(x, slots) * scale for x, scale in zip(both, (0.5, 0.25), strict=True)]
    pairs, options = (cache.unbind(1), scales.unbind(1)), {"k_scale": 0.5, "v_scale": 0.25}
    decode = assert_each_reader_matches(batch, *pairs, values, {}, **options)
    assert_same_bits(
        decode.run(q, cache, kv_cache_sf=scales), decode.run(q, pairs[0], kv_cache_sf=pairs[1])
    )
    swizzled = flashinfer.BatchDecodeWithPagedKVCacheWrapper(q, "HND", backend="trtllm-gen")
    swizzled.plan(
        indptr, pages, last_page_len, 4, 2, 128, 16, q_data_type=q.dtype, kv_data_type=torch.uint8
    )
    with pytest.raises(NotImplementedError, match="trtllm-gen': kv_cache_sf is not supported"):
        swizzled.run(q[:1], cache, kv_cache_sf=scales)


def test_nvfp4_for_mla(device, batch):
    *_, pages, slots = batch
    ckv, kpe = torch.randn(KEYS, 576, device=device).bfloat16().split([512, 64], 1)
    codes, scales, rope = (
        torch.zeros(3, 16, width, dtype=torch.uint8, device=device) for width in (256, 32, 64)
    )
    positions, scales, rope = torch.arange(KEYS, device=device), scales.view(FP8), rope.view(FP8)
    requests = -(positions == 3).int()  # one token is padding
    flashinfer.nvfp4_quantize_append_paged_mla_kv_cache(
        ckv, kpe, requests, positions, codes, scales, rope, pages[1], pages[0], pages[2], 0.5, 0.25
    )
    latents, ropes = torch.zeros(48, 576, dtype=torch.float64, device=device).split([512, 64], 1)
    kept = requests == 0
    latents[slots[kept]], ropes[slots[kept]] = ckv[kept].double(), kpe[kept].double()
    assert relative_error(from_nvfp4(codes, scales).flatten(0, 1) * 0.5, latents) < 0.12
    assert_same_bits(rope.flatten(0, 1), (ropes * 4).float().to(FP8))


def test_fp8_with_a_scale_for_each_token_and_head(device, batch):
    q, k, v, _, slots = batch
    rows = torch.zeros(2, 3, 2, 16, 144, dtype=torch.uint8, device=device)
    cache, scales = rows[..., :128].view(FP8), rows.view(torch.float32)[..., 32]
    flashinfer.fp8_token_head_quantize_append_paged_kv_cache_with_slot_mapping(
        k, v, slots, rows.unbind(0), scales.unbind(0), "HND"
    )
    values = [by_slot(x, slots) for x in cache.double() * scales[..., None]]
    pairs = cache.unbind(0), scales.unbind(0)
    decode = assert_each_reader_matches(batch, *pairs, values, {"use_token_head_sf": True})
    with pytest.raises(ValueError, match="kv_cache_sf must be given"):
        decode.run(q, pairs[0])
