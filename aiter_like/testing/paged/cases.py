"""Inputs for the cache writers, and a comparison of everything that they may write."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import aiter_like
from aiter_like.testing import assert_rounded_alike, assert_same_bits, marked, rotary_tables
from aiter_like.testing.cache.cases import Arguments, fused_arguments
from aiter_like.testing.reference import copy_of

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
Device = torch.device | str


def map_tensors(arguments: Arguments, change: Callable[[Tensor], Tensor]) -> Arguments:
    def changed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(changed, value))
        return change(value) if isinstance(value, Tensor) else value

    return {name: changed(value) for name, value in arguments.items()}


def tensors_of(arguments: Arguments) -> list[Tensor]:
    groups = (value if isinstance(value, tuple) else (value,) for value in arguments.values())
    return [value for group in groups for value in group if isinstance(value, Tensor)]


def run_and_check(
    op: Callable[..., object], reference: Callable[..., object], arguments: Arguments, *,
    exact: bool = False,
) -> None:  # fmt: skip
    """Runs both on the same arguments, and compares every byte of every tensor afterwards."""
    expected = map_tensors(arguments, copy_of)
    reference(**expected)
    op(**arguments)
    aiter_like.synchronize()
    for ours, theirs in zip(tensors_of(arguments), tensors_of(expected), strict=True):
        is_exact = exact or not ours.is_floating_point()
        (assert_same_bits if is_exact else assert_rounded_alike)(ours, theirs)


def shuffled_slots(
    device: Device, tokens: int, page_size: int, dtype: torch.dtype = torch.int64, *,
    whole_pages: bool = False,
) -> tuple[Tensor, int]:  # fmt: skip
    """Slots, and the number of pages that they lie in."""
    pages = tokens // page_size + 2
    if whole_pages:
        starts = torch.randperm(pages, device=device)[:, None] * page_size
        slots = (starts + torch.arange(page_size, device=device)).flatten()
    else:
        slots = torch.randperm(pages * page_size, device=device)
    return slots[:tokens].to(dtype), pages


def page_table(
    device: Device, tokens: int, page_size: int, per_request: int = 1,
    dtype: torch.dtype = torch.int32,
) -> tuple[Arguments, int]:  # fmt: skip
    """Requests that each append `per_request` tokens, on shuffled pages; and the page count."""
    batch = -(-tokens // per_request)
    starts = torch.randint(2 * page_size, (batch,), device=device)
    counts = (starts + per_request + page_size - 1) // page_size
    pages = int(counts.sum()) + 1
    index = torch.arange(tokens, device=device)
    table = {
        "batch_indices": index // per_request,
        "positions": starts[index // per_request] + index % per_request,
        "kv_indices": torch.randperm(pages, device=device)[1:],
        "kv_indptr": torch.cat([counts.new_zeros(1), counts.cumsum(0)]),
    }
    return {name: tensor.to(dtype) for name, tensor in table.items()}, pages


def kv_caches(
    device: Device, shape: tuple[int, int, int], widths: tuple[int, int], dtype: torch.dtype,
    kv_layout: str,
) -> tuple[Tensor, ...]:  # fmt: skip
    """K and V for (pages, page_size, kv_heads)."""
    pages, rows, heads = shape
    outer = (pages, rows, heads) if kv_layout == "NHD" else (pages, heads, rows)
    return tuple(marked((*outer, width), dtype, device) for width in widths)


def rope_append_arguments(
    device: Device,
    *,
    tokens: int = 5,
    heads: int = 3,
    kv_heads: int | None = None,
    rope_dim: int = 64,
    nope_dim: int = 512,
    page_size: int = 16,
    per_request: int = 2,
    kv_layout: str = "NHD",
    dtype: torch.dtype = BF16,
    cache_dtype: torch.dtype = FP8,
    index_dtype: torch.dtype = torch.int32,
    is_neox: bool = True,
    max_positions: int = 4096,
) -> Arguments:
    """For `rope_quantize_fp8_append_paged_kv_cache`; MLA's form without `kv_heads`."""

    def normal(*shape: int) -> Tensor | None:
        return torch.randn((tokens, *shape), dtype=dtype, device=device) if shape[-1] else None

    table, pages = page_table(device, tokens, page_size, per_request, index_dtype)
    key_heads, head_dim = () if kv_heads is None else (kv_heads,), rope_dim + nope_dim
    if kv_heads is None:
        caches = tuple(
            marked((pages, page_size, width), cache_dtype, device) for width in (nope_dim, rope_dim)
        )
    else:
        shape = (pages, page_size, kv_heads)
        caches = kv_caches(device, shape, (head_dim, head_dim), cache_dtype, kv_layout)
    return {
        "q_rope": normal(heads, rope_dim),
        "k_rope": normal(*key_heads, rope_dim),
        "q_nope": normal(heads, nope_dim),
        "k_nope": normal(*key_heads, nope_dim),
        "v": None if kv_heads is None else normal(kv_heads, head_dim),
        "cos_sin_cache": torch.cat(
            rotary_tables(max_positions, rope_dim, torch.float32, device), 1
        ),
        "pos_ids": torch.randint(max_positions, (tokens,), dtype=index_dtype, device=device),
        "paged_kv_cache": caches,
        **table,
        "is_neox": is_neox,
        "quant_scale_q": 3.0,
        "quant_scale_kv": 0.7,
        "page_size": page_size,
        "kv_layout": kv_layout,
        "q_rope_out": marked((tokens, heads, rope_dim), cache_dtype, device),
        "q_nope_out": marked((tokens, heads, nope_dim), cache_dtype, device),
    }


def rope_concat_arguments(device: Device, **options: Any) -> Arguments:
    """For `fused_qk_rope_concat_and_cache_mla`, from the options of `fused_arguments`."""
    arguments = fused_arguments(device, **options)
    for name in ("k_weight", "q_weight", "eps", "group_size", "k_pe_cache"):
        del arguments[name]
    return {**arguments, "k_scale": torch.full((1,), 0.021, device=device)}


def _random(device: Device, dtype: torch.dtype, *shape: int) -> Tensor:
    """Normal values, or for a type that is only copied, random bits."""
    if dtype.itemsize == 2:
        return torch.randn(shape, dtype=dtype, device=device)
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(256, size, dtype=torch.uint8, device=device).view(dtype)


def append_arguments(
    device: Device, *, tokens: int = 5, kv_heads: int | None = 2,
    widths: tuple[int, int] = (128, 128), page_size: int = 16, per_request: int = 2,
    kv_layout: str = "NHD", dtype: torch.dtype = BF16, index_dtype: torch.dtype = torch.int32,
) -> Arguments:  # fmt: skip
    """For `append_paged_kv_cache`, or without `kv_heads` for `append_paged_mla_kv_cache`."""
    table, pages = page_table(device, tokens, page_size, per_request, index_dtype)
    last_positions = table["positions"][::per_request] + per_request - 1
    table["kv_last_page_len"] = last_positions % page_size + 1
    if kv_heads is None:
        ckv, kpe = (_random(device, dtype, tokens, width) for width in widths)
        caches = [marked((pages, page_size, width), dtype, device) for width in widths]
        named = {"ckv_cache": caches[0], "kpe_cache": caches[1]}
        return {"append_ckv": ckv, "append_kpe": kpe, **named, **table}
    key, value = (_random(device, dtype, tokens, kv_heads, width) for width in widths)
    pair = kv_caches(device, (pages, page_size, kv_heads), widths, dtype, kv_layout)
    named = {"append_key": key, "append_value": value}
    return {**named, "paged_kv_cache": pair, **table, "kv_layout": kv_layout}


def slot_arguments(
    device: Device, op: str, *, tokens: int = 5, kv_heads: int = 2,
    widths: tuple[int, int] = (128, 128), page_size: int = 16, dtype: torch.dtype = BF16,
    cache_dtype: torch.dtype | None = None, index_dtype: torch.dtype = torch.int64,
    asm_layout: bool = False, whole_pages: bool = False,
) -> Arguments:  # fmt: skip
    """For `concat_and_cache_mla`, `reshape_and_cache` or `reshape_and_cache_flash`."""
    slots, pages = shuffled_slots(device, tokens, page_size, index_dtype, whole_pages=whole_pages)
    common: Arguments = {"slot_mapping": slots, "kv_cache_dtype": "fp8" if cache_dtype else "auto"}
    scales = [torch.full((1,), value, device=device) for value in (0.037, 0.004)]
    stored = cache_dtype or dtype
    if op == "concat_and_cache_mla":
        kv_c, k_pe = (_random(device, dtype, tokens, width) for width in widths)
        cache = marked((pages, page_size, sum(widths)), stored, device)
        return {"kv_c": kv_c, "k_pe": k_pe, "kv_cache": cache, **common, "scale": scales[0]}
    key, value = (_random(device, dtype, tokens, kv_heads, width) for width in widths)
    common |= {"k_scale": scales[0], "v_scale": scales[1]}
    if op == "reshape_and_cache_flash":
        keys, values = kv_caches(device, (pages, page_size, kv_heads), widths, stored, "NHD")
    else:
        x, d = 16 // stored.itemsize, widths[0]
        keys = marked((pages, kv_heads, d // x, page_size, x), stored, device)
        inner = (page_size // x, d, x) if asm_layout else (d, page_size)
        values = marked((pages, kv_heads, *inner), stored, device)
        common["asm_layout"] = asm_layout
    return {"key": key, "value": value, "key_cache": keys, "value_cache": values, **common}
