"""Inputs for the ops that quantise in groups, and comparisons for DeepSeek-V4's."""

from typing import Any

import torch
from torch import Tensor

import aiter_like
from aiter_like.ops.kv_cache.formats import FP4, PACKED, split_kv_cache
from aiter_like.testing import assert_rounded_alike, marked, relative_error, rotary_tables
from aiter_like.testing.cache.cases import Arguments
from aiter_like.testing.paged.cases import BF16, FP8, Device, kv_caches, shuffled_slots
from aiter_like.testing.paged.reference import slot_places
from aiter_like.testing.quantize import reference
from aiter_like.testing.reference import group_dequantize, raw


def uneven(device: Device, dtype: torch.dtype, *shape: int) -> Tensor:
    """Normal values whose size changes every 32 channels, so that neighbouring scales differ."""
    sizes = torch.rand((*shape[:-1], shape[-1] // 32, 1), device=device).mul(12).sub(8).exp2()
    values = torch.randn((*sizes.shape[:-1], 32), dtype=dtype, device=device)
    return values.mul_(sizes).flatten(-2)


def group_arguments(
    device: Device, *, rows: tuple[int, ...] = (5,), width: int = 256, group_size: int = 128,
    dtype: torch.dtype = BF16, out_dtype: torch.dtype = FP8,
    scale_dtype: torch.dtype = torch.float32, shuffle_scale: bool = False,
) -> Arguments:  # fmt: skip
    return {
        "out": marked((*rows, width), out_dtype, device),
        "input": uneven(device, dtype, *rows, width),
        "scales": marked((*rows, width // group_size), scale_dtype, device),
        "group_size": group_size,
        "shuffle_scale": shuffle_scale,
    }


def flashmla_arguments(
    device: Device, layout: str, *, tokens: int = 5, page_size: int = 16, dtype: torch.dtype = BF16,
    cache_dtype: torch.dtype = torch.uint8, **slot_options: Any,
) -> Arguments:  # fmt: skip
    slots, pages = shuffled_slots(device, tokens, page_size, **slot_options)
    latent_dim, entry = PACKED[layout].latent_dim, PACKED[layout].entry
    return {
        "kv_c": uneven(device, dtype, tokens, latent_dim),
        "k_pe": uneven(device, dtype, tokens, 64) if PACKED[layout].rope_dim else None,
        "kv_cache": marked((pages, page_size, 1, entry), cache_dtype, device),
        "slot_mapping": slots,
        "layout": layout,
    }


def kv_arguments(
    device: Device, layout: Any, *, tokens: int = 5, kv_heads: int = 2,
    widths: tuple[int, int] = (128, 128), page_size: int = 16, dtype: torch.dtype = BF16,
    cache_dtype: torch.dtype = FP8, kv_layout: str = "NHD", **slot_options: Any,
) -> Arguments:  # fmt: skip
    """For `quantize_and_cache_kv`, with views of packed caches."""
    slots, pages = shuffled_slots(device, tokens, page_size, **slot_options)
    entries = [d * 9 // 16 if layout == "nvfp4" else d + 4 for d in widths]
    shape = (pages, page_size, kv_heads)
    caches = kv_caches(device, shape, (entries[0], entries[1]), cache_dtype, kv_layout)
    a = {"slot_mapping": slots}
    for name, d, cache in zip(("key", "value"), widths, caches, strict=True):
        a[name] = uneven(device, dtype, tokens, kv_heads, d + d % 32)[..., :d]
        views = split_kv_cache(cache if kv_layout == "NHD" else cache.transpose(1, 2), layout)
        a[f"{name}_cache"], a[f"{name}_scales"] = views
    return a


def indexer_arguments(
    device: Device, *, tokens: int = 5, head_dim: int = 128, group_size: int = 128,
    page_size: int = 16, dtype: torch.dtype = BF16, cache_dtype: torch.dtype = FP8,
    scale_fmt: str | None = "ue8m0", preshuffle: bool = False, **slot_options: Any,
) -> Arguments:  # fmt: skip
    slots, pages = shuffled_slots(device, tokens, page_size, **slot_options)
    entry = head_dim * 17 // 32 if cache_dtype == FP4 else head_dim + 4 * head_dim // group_size
    return {
        "k": uneven(device, dtype, tokens, head_dim),
        "kv_cache": marked((pages, page_size, entry), cache_dtype, device),
        "slot_mapping": slots,
        "quant_block_size": group_size,
        "scale_fmt": scale_fmt,
        "preshuffle": preshuffle,
    }


def gather_arguments(
    device: Device, lengths: tuple[int, ...] = (5, 0, 70), *, head_dim: int = 128, groups: int = 1,
    page_size: int = 16, preshuffle: bool = False, index_dtype: torch.dtype = torch.int32,
) -> Arguments:  # fmt: skip
    """The outputs have three rows to spare."""
    pages = len(lengths) * (max(lengths) // page_size + 1)
    shape, tokens = (pages, page_size, head_dim + 4 * groups), sum(lengths) + 3
    return {
        "kv_cache": torch.randint(256, shape, dtype=torch.uint8, device=device).view(FP8),
        "dst_k": marked((tokens, head_dim), FP8, device),
        "dst_scale": marked((tokens, groups), torch.float32, device),
        "block_table": torch.randperm(pages, device=device).view(len(lengths), -1).to(index_dtype),
        "cu_seq_lens": torch.tensor([0, *lengths], device=device).cumsum(0).to(index_dtype),
        "preshuffle": preshuffle,
    }


def v4_arguments(
    device: Device, *, tokens: int = 5, heads: int | None = 3, dtype: torch.dtype = BF16,
    q_dtype: torch.dtype | None = None, k_dtype: torch.dtype = FP8, has_q_weight: bool = True,
    table_dtype: torch.dtype | None = None, is_neox: bool = False, group_size: int = 64,
    page_size: int = 16, max_positions: int = 4096, head_dim: int = 512, rope_dim: int = 64,
) -> Arguments:  # fmt: skip
    """For `fused_qk_norm_rope_group_quant`, or without `heads` for its paged, keys-only twin."""
    cos, sin = rotary_tables(max_positions, rope_dim, table_dtype or dtype, device)
    slots, pages = shuffled_slots(device, tokens, page_size)
    key_rows = (pages, page_size) if heads is None else (tokens, 1)
    weight = uneven(device, dtype, head_dim)
    common = {
        "kv": torch.randn(tokens, head_dim, dtype=dtype, device=device),
        "positions": torch.randint(max_positions, (tokens,), device=device),
        "cos_cache": cos,
        "sin_cache": sin,
        "eps": 1e-6,
        "k_nope_scale_buff": marked((*key_rows, head_dim), k_dtype, device),
        "k_rope_buff": marked((*key_rows, rope_dim), dtype, device),
        "is_neox": is_neox,
        "quant_group_size": group_size,
    }
    if heads is None:
        return {**common, "kv_weight": weight, "slot_mapping": slots}
    return {
        **common,
        "q": torch.randn(tokens, heads, head_dim, dtype=dtype, device=device),
        "k_weight": weight,
        "q_weight": weight.flip(0).roll(32) if has_q_weight else None,
        "q_nope_scale_buff": marked((tokens, heads, head_dim), q_dtype or dtype, device),
        "q_rope_buff": marked((tokens, heads, rope_dim), dtype, device) if q_dtype else None,
    }


def _assert_v4_matches(out: Tensor, rope: Tensor | None, values: Tensor, group_size: int) -> None:
    """A group within rounding of a power of two may take either scale, but that must be rare."""
    cancelling = 1e-6 * float(values.abs().max()) if values.numel() else 0
    if rope is None:
        return assert_rounded_alike(out, values.to(out.dtype), atol=cancelling)
    nope = values.shape[-1] - rope.shape[-1]
    assert_rounded_alike(rope, values[..., nope:].to(rope.dtype), atol=cancelling)
    expected = reference.v4_rows(values, out.dtype, group_size, rope.shape[-1])
    differs = (raw(out)[..., nope:] != raw(expected)[..., nope:]).any(-1)
    assert differs.sum() <= differs.numel() // 10_000, f"{int(differs.sum())} rows differ in scale"
    assert_rounded_alike(*(raw(t)[~differs].view(t.dtype) for t in (out, expected)))
    rest = raw(out)[differs]
    scales = rest[:, nope : nope + 2 * nope // group_size : 2]
    decoded = group_dequantize(rest[:, :nope].view(out.dtype), scales)
    assert relative_error(decoded, values[differs][:, :nope]) < 0.04


def run_and_check_v4(a: Arguments) -> None:
    """Runs whichever op `v4_arguments` made these for, and compares all that it may write."""

    def values(x: Tensor, weight: Tensor | None, tokens: Tensor | slice) -> Tensor:
        cos, sin = (a[table][a["positions"][tokens]] for table in ("cos_cache", "sin_cache"))
        return reference.v4_values(x[tokens], weight, cos, sin, a["eps"], a["is_neox"])

    keys, group_size = a["kv"][:, None], a["quant_group_size"]
    if "q" in a:
        q, q_rope, k, k_rope = aiter_like.fused_qk_norm_rope_group_quant(**a)
        _assert_v4_matches(q, q_rope, values(a["q"], a["q_weight"], slice(None)), group_size)
        _assert_v4_matches(k, k_rope, values(keys, a["k_weight"], slice(None)), 64)
        return
    before = [raw(a[name]).clone() for name in ("k_nope_scale_buff", "k_rope_buff")]
    caches = aiter_like.fused_kv_norm_rope_group_quant(**a)
    live, places = slot_places(a["slot_mapping"], caches[0].shape[1])
    k, k_rope = (raw(cache)[places].view(cache.dtype) for cache in caches)
    _assert_v4_matches(k, k_rope, values(keys, a["kv_weight"], live)[:, 0], group_size)
    for cache, old in zip(caches, before, strict=True):
        old[places] = raw(cache)[places]
        assert torch.equal(raw(cache), old), "a row that no token owns was changed"
