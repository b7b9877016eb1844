"""References for aiter_like.ops.kv_cache.quantize."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from aiter_like.testing import formats
from aiter_like.testing.paged.reference import Places, slot_places
from aiter_like.testing.reference import cast, group_quantize, raw, rms_norm, rotate


def quantize(
    x: Tensor, dtype: torch.dtype, group_size: int, least_amax: float, is_power_of_two: bool
) -> tuple[Tensor, Tensor]:
    """Values in int8 or fp8, and fp32 scales."""
    groups = x.float().unflatten(-1, (-1, group_size))
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scales = groups.abs().amax(-1).clamp(min=least_amax) * (1 / largest)
    if is_power_of_two:
        mantissa, exponent = torch.frexp(scales)
        scales = torch.exp2(exponent.double() - (mantissa == 0.5).double()).float()
    scaled = (groups * scales.reciprocal()[..., None]).flatten(-2)
    return scaled.round().to(dtype) if dtype == torch.int8 else cast(scaled, dtype), scales


def as_stored(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The bits of fp32 scales in a tensor of fp32 or e8m0."""
    return raw(scales) if dtype == torch.float32 else (raw(scales) >> 23).to(torch.uint8)


def dynamic_per_group_scaled_quant(
    out: Tensor, input: Tensor, scales: Tensor, group_size: int, shuffle_scale: bool,
    num_rows: Tensor | None = None, num_rows_factor: int = 1,
) -> None:  # fmt: skip
    rows = slice(None if num_rows is None else max(int(num_rows), 0) * num_rows_factor)
    x = input.flatten(0, -2)[rows]
    quantized, factors = quantize(x, out.dtype, group_size, 1e-10, scales.dtype != torch.float32)
    raw(out).view(-1, out.shape[-1])[rows] = raw(quantized)
    groups = scales.shape[-1]
    by_row = raw(scales).view(groups, -1).T if shuffle_scale else raw(scales).view(-1, groups)
    by_row[rows] = as_stored(factors, scales.dtype)


def _page_fields(cache: Tensor, *row_bytes: int) -> list[Tensor]:
    """Views [pages, page_size, bytes] of fields that follow one another within each page."""
    pages, page_size = cache.shape[:2]
    fields = raw(cache).view(pages, -1).split([page_size * n for n in row_bytes], -1)
    return [field.view(pages, page_size, -1) for field in fields]


def _bytes(*fields: Tensor) -> Tensor:
    dense = (field.new_empty(field.shape).copy_(field) for field in map(raw, fields))
    return torch.cat([field.view(torch.uint8) for field in dense], -1)


def _flashmla_fp8(x: Tensor, group_size: int, least_scale: float) -> tuple[Tensor, Tensor]:
    """Values and the scales' exponents, by FlashMLA's own formula."""
    groups = x.double().unflatten(-1, (-1, group_size))
    exponents = (groups.abs().amax(-1) / 448).clamp(min=least_scale).log2().sub(1e-9).ceil()
    scaled = (groups.float() / exponents.exp2().float()[..., None]).flatten(-2)
    return cast(scaled, formats.E4M3), exponents


def _packed_rows(x: Tensor, pe: Tensor, layout: str) -> list[Tensor]:
    """The bytes of each token in each block of its page."""
    if layout == "flashmla_v32":
        values, exponents = _flashmla_fp8(x, 128, 1e-4)
        return [_bytes(values, exponents.exp2().float(), pe.bfloat16())]
    if layout == "flashmla_v4":
        values, exponents = _flashmla_fp8(x, 64, 1e-4)
        return [_bytes(values, pe.bfloat16()), pad((exponents + 127).to(torch.uint8), (0, 1))]
    if layout == "flashmla_v41":
        values, exponents = _flashmla_fp8(x, 32, 1e-4 / 448)
        return [_bytes(values, (exponents + 127).to(torch.uint8))]
    if layout == "flashmla_v32_fp4":
        values, scales = formats.quantize_nvfp4(x, rounds_up=True)
        order = sorted(range(32), key=lambda s: 8 * (s & 3) + (s >> 2))
        return [_bytes(values, cast(pe.float(), formats.E4M3), raw(scales)[:, order])]
    return [_bytes(*(formats.quantize_mxfp4 if layout == "mxfp4" else formats.quantize_nvfp4)(x))]


def quantize_and_cache_mla(
    kv_c: Tensor, k_pe: Tensor | None, kv_cache: Tensor, slot_mapping: Tensor, layout: str
) -> None:
    live, places = slot_places(slot_mapping, kv_cache.shape[1])
    blocks = _packed_rows(kv_c[live], (kv_c[:, :0] if k_pe is None else k_pe)[live], layout)
    fields = _page_fields(kv_cache, *(rows.shape[1] for rows in blocks))
    for field, rows in zip(fields, blocks, strict=True):
        field[places] = rows


def quantize_and_cache_kv(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, key_scales: Tensor,
    value_scales: Tensor, slot_mapping: Tensor, k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
) -> None:  # fmt: skip
    """For caches that are not transposed."""
    live, places = slot_places(slot_mapping[: len(key)], key_scales.shape[1])
    sides = (key, key_cache, key_scales, k_scale), (value, value_cache, value_scales, v_scale)
    for x, cache, scales, scale in sides:
        if scales.dtype == torch.float32:
            largest = 127 if cache.dtype == torch.int8 else torch.finfo(cache.dtype).max
            rows, factors = quantize(x[live], cache.dtype, x.shape[2], 1e-6 * largest, False)
        else:
            by_head = scale.reshape(-1, 1) if isinstance(scale, Tensor) else scale
            rows, factors = formats.quantize_nvfp4(x[live], by_head)
        raw(cache)[places], raw(scales)[places] = raw(rows), raw(factors)


def _indexer_fields(
    cache: Tensor, width: int, places: Places, preshuffle: bool
) -> tuple[Tensor, Places, Tensor]:
    """The fp8 values with the index of `places` in them, and the scales as bytes."""
    quantized, scales = _page_fields(cache, width, cache.shape[-1] - width)
    pages, r, j = places[0][:, None], places[1][:, None], torch.arange(width, device=cache.device)
    at = (
        r // 16 * 16 * width + j // 16 * 256 + r % 16 * 16 + j % 16 if preshuffle else r * width + j
    )
    return quantized.flatten(1), (pages, at), scales


def indexer_k_quant_and_cache(
    k: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quant_block_size: int,
    scale_fmt: str | None, preshuffle: bool = False,
) -> None:  # fmt: skip
    live, places = slot_places(slot_mapping[: len(k)], kv_cache.shape[1])
    if kv_cache.shape[-1] < k.shape[1]:
        quantized, scales = formats.quantize_mxfp4(k[live], 2.0**-126)
    else:
        quantized, scales = quantize(
            k[live], kv_cache.dtype, quant_block_size, 1e-4, scale_fmt == "ue8m0"
        )
    width = quantized.shape[1]
    all_quantized, where, all_scales = _indexer_fields(kv_cache, width, places, preshuffle)
    all_quantized[where] = raw(quantized)
    all_scales[places] = _bytes(scales)


def cp_gather_indexer_k_quant_cache(
    kv_cache: Tensor, dst_k: Tensor, dst_scale: Tensor, block_table: Tensor, cu_seq_lens: Tensor,
    preshuffle: bool = False,
) -> None:  # fmt: skip
    page_size = kv_cache.shape[1]
    requests = torch.repeat_interleave(cu_seq_lens.diff())[: len(dst_k)]
    positions = torch.arange(len(requests), device=requests.device) - cu_seq_lens[requests]
    slots = block_table[requests, positions // page_size] * page_size + positions % page_size
    live, places = slot_places(slots, page_size)
    quantized, where, scales = _indexer_fields(kv_cache, dst_k.shape[1], places, preshuffle)
    raw(dst_k)[live] = quantized[where]
    dst_scale.view(torch.uint8)[live] = scales[places]


def v4_values(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, is_neox: bool
) -> Tensor:
    """[tokens, heads, head_dim] normalised and rotated, in fp32."""
    normed = rms_norm(x, x.new_ones(1) if weight is None else weight, eps)
    nope_dim = x.shape[-1] - 2 * cos.shape[-1]
    return torch.cat(
        [normed[..., :nope_dim], rotate(normed[..., nope_dim:], cos, sin, is_neox)], -1
    )


def v4_rows(values: Tensor, dtype: torch.dtype, group_size: int, rope_dim: int = 64) -> Tensor:
    """The values that do not rotate, as rows in the layout "aiter_v4"."""
    quantized, scales = group_quantize(values[..., :-rope_dim], dtype, group_size)
    tail = pad(scales.repeat_interleave(2, -1), (0, rope_dim - 2 * scales.shape[-1]))
    return torch.cat([raw(quantized), tail], -1).view(dtype)
