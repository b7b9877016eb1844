"""Inputs for sparse MLA, and its comparison with the reference."""

from typing import Any

import torch
from torch import Tensor

import aiter_like
from aiter_like.ops.kv_cache.formats import PACKED
from aiter_like.testing.mla.cases import (
    MXFP4,
    NVFP4,
    Arguments,
    assert_attention_matches,
    mla_arguments,
    spoil,
)
from aiter_like.testing.reference import cast, raw
from aiter_like.testing.sparse import reference

CACHE_FIELDS = ("ckv_cache", "kpe_cache", "ckv_scale", "kpe_scale")

# What `mla_arguments` needs in order to make the fields of each packed layout.
PACKED_LAYOUTS: dict[Any, Arguments] = {
    "flashmla_v32": {"cache_scaling": (torch.float8_e4m3fn, "fp32", 128)},
    "flashmla_v4": {
        "cache_scaling": (torch.float8_e4m3fn, "e8m0", 64),
        "latent_dim": 448,
        "value_includes_pe": True,
    },
    "flashmla_v32_fp4": {"cache_scaling": NVFP4},
    "flashmla_v41": {"cache_scaling": (torch.float8_e4m3fn, "e8m0", 32), "rope_dim": 0},
    "flashmla_v41_fp4": {"cache_scaling": NVFP4, "rope_dim": 0},
    "mxfp4": {"cache_scaling": MXFP4},
}


def sparse_arguments(
    device: torch.device | str,
    tokens: int,
    entries: int,
    *,
    keys: int = 200,
    ragged: bool = False,
    **options: Any,
) -> Arguments:
    """Random slots, and NaN in every row that no list holds. `ragged` adds padding and lengths,
    with the rows past a length also NaN. The options are those of `mla_arguments`."""
    a = mla_arguments(device, [keys], [tokens], **options)
    table, page_size = a.pop("page_table")[0], a["ckv_cache"].shape[1]
    for name in ("kv_lens", "qo_indptr", "kv_indptr"):
        del a[name]
    key = torch.randint(keys, (tokens, entries), device=device)
    a["slots"] = slots = (table[key // page_size] * page_size + key % page_size).to(table.dtype)
    counts = torch.ones_like(slots, dtype=torch.bool)
    if ragged:
        a["slot_lens"] = torch.randint(entries + 1, (tokens,)).to(slots)
        slots[torch.rand(slots.shape, device=device) < 0.2] = -1
        counts = (slots >= 0) & (torch.arange(entries, device=device) < a["slot_lens"][:, None])
    unused = counts.new_ones(a["ckv_cache"].shape[:2])
    unused.view(-1)[slots[counts].long()] = False
    for name in CACHE_FIELDS:
        spoil(a[name], unused)
    return a


def as_extra(a: Arguments) -> aiter_like.ExtraKeys:
    return aiter_like.ExtraKeys(*(a.get(name) for name in aiter_like.ExtraKeys._fields))  # type: ignore[arg-type]


def pack(a: Arguments, layout: Any) -> Tensor:
    """Moves the cache into a packed layout, leaving views of it in `a`."""
    entry = PACKED[layout].entry
    packed: Tensor = raw(a["ckv_cache"]).new_empty((*a["ckv_cache"].shape[:2], 1, entry))
    for name, view in aiter_like.split_mla_cache(packed, layout)._asdict().items():
        if view is None:
            continue
        if name == "kpe_cache" and view.itemsize == 1:
            a["kpe_cache"], a["kpe_scale"] = cast(a["kpe_cache"].float(), view.dtype), 1.0
        raw(view).copy_(raw(a[name]).reshape(view.shape))
        a[name] = view
    return packed


def expected_sparse(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    unrelated = ("plan", "batch_invariant", "out")
    return reference.sparse_mla_attention(**{k: v for k, v in a.items() if k not in unrelated})


def run_and_check_sparse(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, top = aiter_like.sparse_mla_attention(**a, return_lse=True, return_max_logits=True)
    aiter_like.synchronize()
    expected = expected_sparse(a)
    assert_attention_matches((out, lse), expected[:2])
    torch.testing.assert_close(top.double(), expected[2], rtol=2e-5, atol=1e-4)
    return out, lse, top
