"""Inputs for the fused MLA cache op, and its comparison with the reference."""

from typing import Any

import torch

import aiter_like
from aiter_like.testing import assert_rounded_alike, marked, relative_error, rotary_tables
from aiter_like.testing.cache import reference
from aiter_like.testing.formats import FP4
from aiter_like.testing.reference import copy_of, raw

Arguments = dict[str, Any]

WRITTEN = ("q_pe", "k_pe", "kv_cache", "q_out", "k_pe_cache")


def fused_arguments(
    device: torch.device | str,
    *,
    tokens: int = 5,
    heads: int = 3,
    kv_heads: int = 1,
    latent_dim: int = 512,
    rope_dim: int = 64,
    page_size: int = 16,
    dtype: torch.dtype = torch.bfloat16,
    cache_dtype: torch.dtype | None = torch.float8_e4m3fn,
    q_dtype: torch.dtype | None = None,
    table_dtype: torch.dtype | None = None,
    index_dtype: torch.dtype = torch.int64,
    has_q_weight: bool = True,
    has_k_pe_cache: bool = False,
    group_size: int = 64,
    is_neox: bool = True,
    is_nope_first: bool = True,
    max_positions: int = 4096,
) -> Arguments:
    """The op's arguments by name, with shuffled slots. A dtype left as None is `dtype`."""

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    def entry(stored: torch.dtype | None) -> int:
        return latent_dim * 17 // 32 if stored == FP4 else latent_dim + rope_dim

    pages = tokens // page_size + 2
    paged = (pages, page_size, kv_heads)
    cos, sin = rotary_tables(max_positions, rope_dim, table_dtype or dtype, device)
    return {
        "q_nope": normal(tokens, heads, latent_dim),
        "q_pe": normal(tokens, heads, rope_dim),
        "kv_c": normal(tokens, kv_heads, latent_dim),
        "k_pe": normal(tokens, kv_heads, rope_dim),
        "k_weight": normal(latent_dim),
        "q_weight": normal(latent_dim) if has_q_weight else None,
        "kv_cache": marked((*paged, entry(cache_dtype)), cache_dtype or dtype, device),
        "q_out": marked((tokens, heads, entry(q_dtype)), q_dtype or dtype, device),
        "slot_mapping": torch.randperm(pages * page_size, device=device)[:tokens].to(index_dtype),
        "q_scale": torch.full((1,), 0.037, device=device),
        "positions": torch.randint(max_positions, (tokens,), dtype=index_dtype, device=device),
        "cos_cache": cos,
        "sin_cache": sin,
        "eps": 1e-6,
        "group_size": group_size,
        "is_neox": is_neox,
        "is_nope_first": is_nope_first,
        "k_pe_cache": marked((*paged, rope_dim), dtype, device) if has_k_pe_cache else None,
    }


def format_of(arguments: Arguments) -> Arguments:
    """What a reader must be told about the cache that these arguments write."""
    return {
        "rope_dim": arguments["k_pe"].shape[-1],
        "group_size": arguments["group_size"],
        "is_nope_first": arguments["is_nope_first"],
    }


def cloned(arguments: Arguments) -> Arguments:
    return {k: copy_of(v) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}


def fused_expected(arguments: Arguments) -> Arguments:
    """A copy of the arguments as the reference leaves them."""
    expected = cloned(arguments)
    reference.fused_qk_norm_rope_group_quant_concat_and_cache_mla(**expected)
    return expected


def assert_fused_matches(actual: Arguments, expected: Arguments) -> None:
    """Compares every byte that the op may write, and holds the other tensors unchanged."""
    for name, tensor in actual.items():
        if name in WRITTEN and tensor is not None and tensor.dtype == FP4:
            _assert_mxfp4_alike(tensor, expected[name])
        elif name in WRITTEN and tensor is not None:
            ours = tensor
            if tensor.itemsize == 1 and (name == "kv_cache" or actual["q_weight"] is not None):
                ours = _with_equivalent_groups_aligned(tensor, expected[name], actual)
            assert_rounded_alike(ours, expected[name])
        elif isinstance(tensor, torch.Tensor):
            assert torch.equal(raw(tensor), raw(expected[name])), f"{name} was changed"


def _assert_mxfp4_alike(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    """A normed value within rounding of a tie may take either code, but that must be rare."""
    rows = (raw(ours) != raw(theirs)).any(-1)
    assert rows.sum() <= 1 + rows.numel() // 200, f"{int(rows.sum())} rows differ"
    values = [reference.latent_values(raw(t)[rows].view(FP4), 0, 32, True) for t in (ours, theirs)]
    assert ((values[0] != values[1]).sum(-1) <= 32).all(), "more than a group of a row differs"
    assert relative_error(*values) < 0.1


def _with_equivalent_groups_aligned(
    ours: torch.Tensor, theirs: torch.Tensor, arguments: Arguments
) -> torch.Tensor:
    """Replaces our row by theirs where only a scale's rounding sets the two apart.

    A group whose largest value lies within rounding of a power-of-two boundary may take either
    scale, and then all of its bytes differ. That must be rare, and the values must still agree.
    """
    rope_dim, group_size = arguments["k_pe"].shape[-1], arguments["group_size"]
    start = ours.shape[-1] - rope_dim if arguments["is_nope_first"] else 0
    steps = raw(ours).narrow(-1, start, rope_dim).int() - raw(theirs).narrow(-1, start, rope_dim)
    rows = steps.abs().sum(-1) == 1
    assert rows.sum() <= 1 + rows.numel() // 10_000, f"{int(rows.sum())} rows differ in a scale"
    layout = (rope_dim, group_size, arguments["is_nope_first"])
    values = [reference.latent_values(raw(t)[rows].view(t.dtype), *layout) for t in (ours, theirs)]
    assert relative_error(*values) < 1e-2
    return torch.where(rows[..., None], raw(theirs), raw(ours)).view(ours.dtype)


def run_and_check_fused(arguments: Arguments) -> Arguments:
    """Runs the op, asserts that it matches the reference, and returns the reference's results."""
    expected = fused_expected(arguments)
    aiter_like.fused_qk_norm_rope_group_quant_concat_and_cache_mla(**arguments)
    aiter_like.synchronize()
    assert_fused_matches(arguments, expected)
    return expected
