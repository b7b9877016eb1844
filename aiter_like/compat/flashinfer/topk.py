"""`flashinfer.topk`."""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from aiter_like.ops.topk import top_k

topk = top_k


class TopKTieBreak(IntEnum):
    NONE = 0
    SMALL = 1
    LARGE = 2


def radix_topk(
    input: Tensor, output_indices: Tensor, output_values: Tensor,
    maybe_row_states_buffer: Tensor | None, top_k: int,
) -> None:  # fmt: skip
    """The binding beneath FlashInfer 0.6.0's `top_k`. The buffer is not used."""
    topk(input, top_k, index_dtype=torch.int32, out=(output_values, output_indices))


def _indices(input: Tensor, k: int, out: Tensor | None, **options: Any) -> Tensor:
    if out is None:
        out = input.new_empty(len(input), max(k, 0), dtype=torch.int32)
    top_k(input, k, index_dtype=torch.int32, out=(None, out), **options)
    return out


def top_k_page_table_transform(
    input: Tensor, src_page_table: Tensor, lengths: Tensor, k: int,
    row_to_batch: Tensor | None = None, deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE, dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None, page_table_row_starts: Tensor | None = None, *,
    page_size: int = 1, out: Tensor | None = None, out_raw_indices: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The cache slots of each row's `k` largest entries, then -1."""
    if page_table_row_starts is None and row_starts is not None:
        if page_size != 1:
            raise ValueError(
                f"top_k_page_table_transform: with row_starts and {page_size=}, "
                "page_table_row_starts must be a tensor, got None"
            )
        page_table_row_starts = row_starts
    return _indices(
        input, k, out, tie_break=int(tie_break), lengths=lengths, starts=row_starts,
        page_table=src_page_table, page_size=page_size, page_table_rows=row_to_batch,
        page_table_starts=page_table_row_starts, out_positions=out_raw_indices,
    )  # fmt: skip


def top_k_ragged_transform(
    input: Tensor, offsets: Tensor, lengths: Tensor, k: int, deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE, dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The positions of each row's `k` largest entries, each plus its row's offset, then -1."""
    return _indices(
        input, k, None, tie_break=int(tie_break), lengths=lengths, starts=row_starts,
        offsets=offsets,
    )  # fmt: skip


# FlashInfer does not export its binding.
__all__ = ["TopKTieBreak", "top_k", "top_k_page_table_transform", "top_k_ragged_transform", "topk"]
