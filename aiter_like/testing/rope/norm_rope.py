"""Inputs for the ops that normalise, rotate and cache, and their comparison with plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aiter_like import synchronize
from aiter_like.ops.kv_cache.norm_rope import (
    fused_mla_norm_rope_and_cache,
    fused_qk_norm_rope_and_cache,
)
from aiter_like.testing import assert_rounded_alike, assert_same_bits, marked, rotary_tables
from aiter_like.testing.cache.cases import Arguments, cloned
from aiter_like.testing.paged import reference as writers
from aiter_like.testing.paged.cases import BF16, Device, shuffled_slots
from aiter_like.testing.reference import cast, rms_norm
from aiter_like.testing.rope.reference import rotate_first


def mrope_angles(
    table: Tensor, positions: Tensor, sections: Sequence[int], interleaved: bool
) -> Tensor:
    """Each token's row of cosines and sines, put together as Qwen's vision models do."""
    by_axis = table[positions].unflatten(-1, (2, -1))
    if not interleaved:
        pieces = [piece[axis] for axis, piece in enumerate(by_axis.split(list(sections), -1))]
        return torch.cat(pieces, -1).flatten(-2)
    angles = by_axis[0].clone()
    for axis in (1, 2):
        pairs = slice(axis, 3 * sections[axis], 3)
        angles[..., pairs] = by_axis[axis, ..., pairs]
    return angles.flatten(-2)


def _common(
    device: Device, tokens: int, rotary_dim: int, table_dtype: torch.dtype, is_fp8: bool
) -> tuple[Arguments, int]:
    slots, pages = shuffled_slots(device, tokens, 16)
    return {
        "slot_mapping": slots,
        "positions": torch.randint(512, (tokens,), device=device),
        "cos_sin_cache": torch.cat(rotary_tables(512, rotary_dim, table_dtype, device), 1),
        "eps": 1e-5,
        "is_neox": True,
        "kv_cache_dtype": "fp8" if is_fp8 else "auto",
    }, pages


def gqa_arguments(
    device: Device, *, tokens: int = 5, heads: int = 4, kv_heads: int = 2, head_dim: int = 128,
    rotary_dim: int | None = None, v_dim: int | None = None, dtype: torch.dtype = BF16,
    cache_dtype: torch.dtype | None = None, table_dtype: torch.dtype | None = None,
) -> Arguments:  # fmt: skip
    """Views of a packed QKV, and of a cache with K and V side by side."""
    v_dim = v_dim or head_dim
    a, pages = _common(
        device, tokens, rotary_dim or head_dim, table_dtype or dtype, bool(cache_dtype)
    )
    widths = [heads * head_dim, kv_heads * head_dim, kv_heads * v_dim]
    packed = torch.randn(tokens, sum(widths), dtype=dtype, device=device).split(widths, 1)
    for name, x, d in zip("qkv", packed, (head_dim, head_dim, v_dim), strict=True):
        a[name] = x.unflatten(1, (-1, d))
    cache = marked((pages, kv_heads, 16, head_dim + v_dim), cache_dtype or dtype, device)
    a["key_cache"], a["value_cache"] = cache.transpose(1, 2).split([head_dim, v_dim], -1)
    a["q_weight"], a["k_weight"] = torch.randn(2, head_dim, dtype=dtype, device=device)
    a["k_scale"], a["v_scale"] = torch.rand(2, 1, device=device) / 10 + 0.01
    return a | {f"{name}_out": marked(a[name].shape, dtype, device) for name in "qk"}


def mla_arguments(
    device: Device, *, tokens: int = 5, heads: int = 3, dtype: torch.dtype = BF16,
    cache_dtype: torch.dtype | None = None,
) -> Arguments:  # fmt: skip
    a, pages = _common(device, tokens, 64, dtype, bool(cache_dtype))
    keys = torch.randn(tokens, 576, dtype=dtype, device=device)
    return a | {
        "q_pe": torch.randn(tokens, heads, 192, dtype=dtype, device=device)[..., 128:],
        "kv_c": keys[:, :512],
        "k_pe": keys[:, 512:],
        "kv_cache": marked((pages, 16, 576), cache_dtype or dtype, device),
        "kv_weight": torch.randn(512, dtype=dtype, device=device),
        "scale": torch.full((1,), 0.037, device=device),
    }


def _assert_transformed(
    ours: Tensor, x: Tensor, weight: Tensor | None, a: Arguments, *, rotates: bool = True
) -> None:
    y = x if weight is None else rms_norm(x, weight, a["eps"])
    if rotates:
        table, positions = a["cos_sin_cache"], a["positions"]
        angles = table[positions]
        if positions.dim() == 2:
            angles = mrope_angles(table, positions, a["mrope_section"], a["mrope_interleaved"])
        y = rotate_first(y, angles, a["is_neox"])
    assert_rounded_alike(ours, y.to(x.dtype), atol=1e-5)


def run_and_check_gqa(a: Arguments) -> None:
    """With both `q_out` and `k_out`. All else must follow from those, bit for bit."""
    before = cloned(a)
    fused_qk_norm_rope_and_cache(**a)
    synchronize()
    for name in "qk":
        _assert_transformed(a[f"{name}_out"], before[name], a[f"{name}_weight"], a)
    if (q_fp8 := a.get("q_out_fp8")) is not None:
        factors = (1 / a["q_scale"]).repeat_interleave(q_fp8.shape[1] // len(a["q_scale"]))
        assert_same_bits(q_fp8, cast(a["q_out"].float() * factors[:, None], q_fp8.dtype))
    if a["key_cache"] is not None:
        v = before["v"]
        v = rms_norm(v, v.new_ones(1), a["eps"]).to(v.dtype) if a.get("v_norm") else v
        names = "key_cache", "value_cache", "slot_mapping", "kv_cache_dtype", "k_scale", "v_scale"
        writers.reshape_and_cache_flash(a["k_out"], v, *map(before.__getitem__, names))
        assert_same_bits(a["key_cache"], before["key_cache"])
        compare = assert_rounded_alike if a.get("v_norm") else assert_same_bits
        compare(a["value_cache"], before["value_cache"])


def run_and_check_mla(a: Arguments) -> None:
    before = cloned(a)
    fused_mla_norm_rope_and_cache(**a)
    synchronize()
    _assert_transformed(a["q_pe"], before["q_pe"], None, a)
    _assert_transformed(a["k_pe"][:, None], before["k_pe"][:, None], None, a)
    _assert_transformed(a["kv_c"], before["kv_c"], a["kv_weight"], a, rotates=False)
    if a["kv_cache"] is not None:
        names = "kv_cache", "slot_mapping", "kv_cache_dtype", "scale"
        writers.concat_and_cache_mla(a["kv_c"], a["k_pe"], *map(before.__getitem__, names))
        assert_same_bits(a["kv_cache"], before["kv_cache"])
