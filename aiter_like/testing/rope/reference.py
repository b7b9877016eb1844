"""References for aiter_like.ops.rope and aiter_like.ops.kv_cache.rope_quantize."""

import math

import torch
from torch import Tensor

from aiter_like.testing.paged.reference import page_table_places, slot_places, write_rows
from aiter_like.testing.reference import cast, raw, rotate


def ragged_positions(indptr: Tensor, offsets: Tensor, tokens: int) -> Tensor:
    positions = torch.zeros(tokens, dtype=torch.int64, device=indptr.device)
    bounds = indptr.tolist()
    for start, end, offset in zip(bounds, bounds[1:], offsets.tolist(), strict=False):
        positions[start:end] = torch.arange(offset, offset + end - start)
    return positions


def computed_table(
    positions: Tensor,
    rotary_dim: int,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int | None = None,
) -> Tensor:
    """Cosines then sines, one row for each of `positions`, from angles in fp64."""
    channels = torch.arange(0, rotary_dim, 2, dtype=torch.float64, device=positions.device)
    plain = rope_theta ** (-channels / rotary_dim)
    frequencies = plain / rope_scale
    if old_context_len is not None:
        turns = old_context_len * plain / (2 * math.pi)
        share = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0, 1)
        frequencies = (1 - share) * frequencies + share * plain
    angles = torch.outer(positions.double(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], -1).float()


def rotate_first(x: Tensor, table_rows: Tensor, is_neox: bool) -> Tensor:
    """`x` [tokens, (heads,) d] in fp32, with as many channels rotated as a table row has."""
    heads = x if x.dim() == 3 else x[:, None]
    dim = table_rows.shape[-1]
    cos, sin = table_rows.chunk(2, -1)
    turned = rotate(heads[..., :dim], cos, sin, is_neox)
    return torch.cat([turned, heads[..., dim:].float()], -1).view(x.shape)


def rope_quantize_fp8_append_paged_kv_cache(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    v: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    paged_kv_cache: tuple[Tensor, Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    is_neox: bool,
    quant_scale_q: float,
    quant_scale_kv: float,
    page_size: int,
    kv_layout: str,
    q_rope_out: Tensor,
    q_nope_out: Tensor,
) -> None:
    live, places = page_table_places(batch_indices, positions, kv_indices, kv_indptr, page_size)
    angles = cos_sin_cache[pos_ids[live]]
    write_rows(q_rope_out, (live,), rotate_first(q_rope[live], angles, is_neox), quant_scale_q)
    if q_nope is not None:
        write_rows(q_nope_out, (live,), q_nope[live].float(), quant_scale_q)
    rope = rotate_first(k_rope[live], angles, is_neox)
    nope = rope[..., :0] if k_nope is None else k_nope[live].float()
    parts = (nope, rope) if v is None else (torch.cat([rope, nope], -1), v[live].float())
    for cache, rows in zip(paged_kv_cache, parts, strict=True):
        is_hnd = v is not None and kv_layout == "HND"
        write_rows(cache.transpose(1, 2) if is_hnd else cache, places, rows, quant_scale_kv)


def fused_qk_rope_concat_and_cache_mla(
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    q_out: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    q_scale: Tensor,
    positions: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    is_neox: bool,
    is_nope_first: bool,
    compute_all_q_rope: bool = False,
) -> None:
    table = torch.cat([cos_cache, sin_cache], -1)

    def joined(nope: Tensor, pe: Tensor, tokens: Tensor, out: Tensor, scale: Tensor) -> Tensor:
        parts = [nope[tokens].float(), rotate_first(pe[tokens], table[positions[tokens]], is_neox)]
        rows = torch.cat(parts if is_nope_first else parts[::-1], -1)
        return raw(cast(rows * (1 / scale) if out.itemsize == 1 else rows, out.dtype))

    live, places = slot_places(slot_mapping, kv_cache.shape[1])
    raw(kv_cache)[places] = joined(kv_c, k_pe, live, kv_cache, k_scale)
    if compute_all_q_rope:
        live = torch.arange(len(slot_mapping), device=live.device)
    raw(q_out)[live] = joined(q_nope, q_pe, live, q_out, q_scale)
