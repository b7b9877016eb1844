"""Exact top-k. docs/ops/topk.md has the limits."""

from typing import cast

import torch
from torch import Tensor

from aiter_like.jit.decorator import compile_ops


@compile_ops("topk", mutates=("out_values", "out_indices", "out_positions"))
def _top_k(
    input: Tensor, k: int, sorted: bool, tie_break: int, lengths: Tensor | None,
    starts: Tensor | None, ends: Tensor | None, offsets: Tensor | None, page_table: Tensor | None,
    page_size: int, page_table_rows: Tensor | None, page_table_starts: Tensor | None,
    out_values: Tensor | None, out_indices: Tensor, out_positions: Tensor | None,
) -> None: ...  # fmt: skip


def shape_of_rows(op: str, name: str, rows: Tensor, *axes: str) -> torch.Size:
    """The shape of an op's main input, which must be known good before anything is allocated."""
    if not isinstance(rows, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(rows).__name__}")
    shape = rows.shape
    if len(shape) != len(axes):
        raise ValueError(f"{op}: {name} must have shape [{', '.join(axes)}], got {list(shape)}")
    return shape


def top_k(
    input: Tensor,
    k: int,
    sorted: bool = False,
    deterministic: bool = False,
    tie_break: int = 0,
    dsa_graph_safe: bool = False,
    *,
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    offsets: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int = 1,
    page_table_rows: Tensor | None = None,
    page_table_starts: Tensor | None = None,
    index_dtype: torch.dtype = torch.int64,
    out: tuple[Tensor | None, Tensor] | None = None,
    out_positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The `k` largest entries of each row, as (values, indices), both [rows, k].

    The result is exact, and the same on every run. As in `torch.topk`, NaN is the largest value.

    input: [rows, width], fp32, bf16 or fp16; rows may be strided. width is at most 2^24.
    k: at most width, unless `lengths` or `ends` is given.
    sorted: descending order of value. Otherwise the order is that of position.
    deterministic, dsa_graph_safe: accepted for FlashInfer's sake; both always hold.
    tie_break: among equal values, 0 and 1 prefer the lower position and 2 the higher.
    lengths: [rows], int32 or int64. Only that much of each row counts, and a row shorter than `k`
        ends in values of -inf and indices of -1.
    starts, ends: [rows]. Only the entries from a row's start count, and positions count from there.
        `ends` may replace `lengths`, and is `starts + lengths`.
    offsets: [rows], added to each position.
    page_table: [rows, max_pages], int32 or int64. Position i is then returned as the cache slot
        `page_table[row, i // page_size] * page_size + i % page_size`, or -1 on a negative page.
    page_table_rows, page_table_starts: [rows]. The row of `page_table` that each row uses, and the
        entry there of its position 0.
    index_dtype: int64 or int32, for new indices.
    out: (values, indices), whose rows may be strided. Values that are None are skipped, and
        returned as None.
    out_positions: like the indices. It gets the positions, with no offset or page table.
    """
    rows, width = shape_of_rows("top_k", "input", input, "rows", "width")
    if not isinstance(k, (int, torch.SymInt)):
        raise TypeError(f"top_k: k must be an int, got {type(k).__name__}")
    most = width if lengths is None and ends is None else 1 << 24
    if not 0 <= k <= most:
        raise ValueError(f"top_k: k must be from 0 to {most}, got {k}")
    if index_dtype not in (torch.int64, torch.int32):
        raise TypeError(f"top_k: index_dtype must be int32 or int64, got {index_dtype}")
    if out is None:
        out = input.new_empty(rows, k), input.new_empty(rows, k, dtype=index_dtype)
    elif not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(f"top_k: out must be a pair (values, indices), got {type(out).__name__}")
    _top_k(
        input, k, sorted, tie_break, lengths, starts, ends, offsets, page_table, page_size,
        page_table_rows, page_table_starts, *out, out_positions,
    )  # fmt: skip
    return cast(Tensor, out[0]), out[1]
