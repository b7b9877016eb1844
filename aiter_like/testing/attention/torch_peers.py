"""torch's SDPA and FlexAttention, given the arguments of `ragged_attention` for requests that all
have one size. A call that is causal has as many queries as keys, or one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aiter_like.bench.timing import Work
from aiter_like.testing.mla.cases import Arguments

# Of the tiles that fit in shared memory with heads of 512. FlexAttention's own choice does not.
_WIDE_TILES: Any = {"BLOCK_M": 64, "BLOCK_N": 32, "num_stages": 2, "num_warps": 8}


def _operands(a: Arguments) -> list[Tensor]:
    """Each as [batch, heads, length, width]."""
    batch, keys = len(a["kv_indptr"]) - 1, int(a["kv_indptr"][-1])
    return [
        x.unflatten(0, (batch, -1)).transpose(1, 2) for x in (a["q"], a["k"][:keys], a["v"][:keys])
    ]


def _as_rows(attend: Callable[[], Any]) -> Work:
    return lambda: attend().transpose(1, 2)


def sdpa(a: Arguments) -> Work:
    """Its kernels for a mask or wide heads have no groups. So one query's heads go as a KV head's
    queries, and otherwise the keys are repeated beforehand."""
    q, k, v = _operands(a)
    attend = torch.nn.functional.scaled_dot_product_attention
    if q.shape[2] == 1:
        return partial(attend, q.reshape(*k.shape[:2], -1, q.shape[3]), k, v)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    mask = a.get("mask", a.get("bias"))
    return _as_rows(partial(attend, q, k, v, mask, is_causal=a["causal"]))


def flex(a: Arguments) -> Work:
    """With its block mask made beforehand."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, k, v = _operands(a)
    (batch, heads, queries, width), keys = q.shape, k.shape[2]
    mask, bias, slopes, blocks = map(a.get, ("mask", "bias", "alibi_slopes", "block_indices"))
    causal, size = a["causal"] and queries > 1, a.get("block_size", 128)
    if blocks is not None:
        listed = blocks.new_zeros(*blocks.shape[:3], keys // size + 1, dtype=torch.bool)
        listed.scatter_(3, blocks.long() % listed.shape[3], True)

    def row(table: Tensor, b: Tensor, h: Tensor) -> tuple[Any, Any]:
        return b if len(table) > 1 else 0, h // (heads // table.shape[1])

    def is_visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        visible = j <= i if causal else j >= 0
        if mask is not None:
            visible = visible & mask[(*row(mask, b, h), i, j)]
        if blocks is not None:
            visible = visible & listed[(*row(listed, b, h), i // size, j // size)]
        return visible

    def biased(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if slopes is not None:
            score = score + slopes[h] * (j - i)
        return score if bias is None else score + bias[(*row(bias, b, h), i, j)]

    shape = batch if mask is not None else None, heads if blocks is not None else None
    is_masked = causal or mask is not None or blocks is not None
    # Eagerly, a mask for each head takes tens of GiB.
    create = create_block_mask if blocks is None else torch.compile(create_block_mask)
    block_mask = create(is_visible, *shape, queries, keys, q.device) if is_masked else None
    torch.compiler.reset()  # each row is a graph of its own, and Dynamo keeps only a few
    return _as_rows(
        partial(
            torch.compile(flex_attention, dynamic=False), q, k, v, biased, block_mask,
            enable_gqa=True, kernel_options=_WIDE_TILES if width > 256 else None,
        )
    )  # fmt: skip
