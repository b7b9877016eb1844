"""References for aiter_like.ops.kv_cache.fused_mla."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from aiter_like.testing.formats import FP4, dequantize, quantize_mxfp4
from aiter_like.testing.reference import (
    cast,
    group_dequantize,
    group_quantize,
    raw,
    rms_norm,
    rotate,
)


def _parts(rows: Tensor, rope_dim: int, is_nope_first: bool) -> tuple[Tensor, Tensor]:
    """The latent part of each row, and the spare part."""
    if is_nope_first:
        return rows[..., :-rope_dim], rows[..., -rope_dim:]
    return rows[..., rope_dim:], rows[..., :rope_dim]


def fused_qk_norm_rope_group_quant_concat_and_cache_mla(
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c: Tensor,
    k_pe: Tensor,
    k_weight: Tensor,
    q_weight: Tensor | None,
    kv_cache: Tensor,
    q_out: Tensor,
    slot_mapping: Tensor,
    q_scale: Tensor,
    positions: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    eps: float,
    group_size: int,
    is_neox: bool,
    is_nope_first: bool,
    *,
    k_pe_cache: Tensor | None = None,
) -> None:
    live = (slot_mapping >= 0).nonzero().flatten()
    slots, page_size = slot_mapping[live].long(), kv_cache.shape[1]
    entries = (slots // page_size, slots % page_size)
    cos, sin = cos_cache[positions[live]], sin_cache[positions[live]]

    def store_normed(rows: Tensor, where: tuple[Tensor, ...], values: Tensor) -> None:
        if rows.dtype == FP4:
            raw(rows)[where] = torch.cat([raw(field) for field in quantize_mxfp4(values)], -1)
            return
        latent, spare = _parts(rows, q_pe.shape[-1], is_nope_first)
        if rows.itemsize == 2:
            latent[where] = values.to(rows.dtype)
            return
        quantized, scales = group_quantize(values, rows.dtype, group_size)
        scales = pad(scales, (0, -scales.shape[-1] % 8))
        raw(latent)[where] = raw(quantized)
        raw(spare)[..., : scales.shape[-1]][where] = scales

    store_normed(kv_cache, entries, rms_norm(kv_c[live], k_weight, eps).to(kv_c.dtype))
    k_pe[live] = rotate(k_pe[live], cos, sin, is_neox).to(k_pe.dtype)
    if k_pe_cache is not None:
        k_pe_cache[entries] = k_pe[live]

    rotated = rotate(q_pe[live], cos, sin, is_neox)
    if q_weight is not None or q_out.dtype == FP4:
        q = q_nope[live]
        store_normed(q_out, (live,), q if q_weight is None else rms_norm(q, q_weight, eps))
        q_pe[live] = rotated.to(q_pe.dtype)
        return
    parts = [q_nope[live].float(), rotated]
    row = torch.cat(parts if is_nope_first else parts[::-1], -1)
    if q_out.itemsize == 1:
        row = row * (1 / q_scale.reshape(()))
    raw(q_out)[live] = raw(cast(row, q_out.dtype))


def latent_values(rows: Tensor, rope_dim: int, group_size: int, is_nope_first: bool) -> Tensor:
    """What the latent part of normalised rows, in the cache or in q_out, stands for."""
    if rows.dtype == FP4:
        values, scales = raw(rows).split([rows.shape[-1] // 17 * 16, rows.shape[-1] // 17], -1)
        return dequantize(values.view(FP4), scales).float()
    latent, spare = _parts(rows, rope_dim, is_nope_first)
    if rows.itemsize == 2:
        return latent.float()
    return group_dequantize(latent, raw(spare)[..., : latent.shape[-1] // group_size])


def dequantize_mla_cache(
    kv_cache: Tensor,
    slots: Tensor,
    *,
    rope_dim: int = 64,
    group_size: int = 64,
    is_nope_first: bool = True,
    k_pe_cache: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    index, page_size = slots.clamp(min=0).long(), kv_cache.shape[1]
    entries = (index // page_size, index % page_size)
    rows = raw(kv_cache)[entries].view(kv_cache.dtype)
    values = latent_values(rows, rope_dim, group_size, is_nope_first)
    if k_pe_cache is not None:
        values = torch.cat([values, k_pe_cache[entries].float()], -1)
    return torch.where(slots[:, None, None] >= 0, values, 0).to(dtype)
