"""Inputs for `shared_prefix_attention`, and the same requests as `paged_attention` has them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from aiter_like.ops.attention.shared_prefix import SharedPrefixes
from aiter_like.testing.attention.cases import attention_arguments
from aiter_like.testing.mla.cases import Arguments

Level = Sequence[tuple[int, int]]  # each prefix's number of requests, and of whole pages


def prefix_arguments(
    device: torch.device | str,
    levels: Sequence[Level],
    own_lens: Sequence[int],
    q_lens: Sequence[int] | None = None,
    *,
    page_size: int = 16,
    **options: Any,
) -> tuple[Arguments, Arguments]:
    """Returns the arguments of both ops. Keywords are those of `attention_arguments`."""
    batch = len(own_lens)
    lens = [*own_lens, *(pages * page_size for level in levels for _, pages in level)]
    counts = [*(q_lens or [1] * batch), *[0] * (len(lens) - batch)]
    a = attention_arguments(device, lens, counts, page_size=page_size, **options)
    table, kv_lens, starts = a["page_table"], a["kv_lens"], a["qo_indptr"]
    a |= {"qo_indptr": starts[: batch + 1] if q_lens else None}

    rows, prefixes, tables, whole_lens = slice(batch), [], [], kv_lens[:batch].clone()
    for level in levels:
        rows = slice(rows.stop, rows.stop + len(level))
        bounds = [0, *accumulate(requests for requests, _ in level)]
        prefixes.append(SharedPrefixes(table[rows], kv_lens[rows], starts[bounds]))
        sharers = torch.tensor(bounds, device=device).diff()
        tables.append(table[rows].repeat_interleave(sharers, 0))
        whole_lens += kv_lens[rows].repeat_interleave(sharers)
    whole_table = torch.cat([*tables, table[:batch]], 1)
    whole_table = whole_table.gather(1, (whole_table < 0).byte().argsort(stable=True))
    return (
        a | {"page_table": table[:batch], "kv_lens": kv_lens[:batch], "prefixes": prefixes},
        a | {"page_table": whole_table, "kv_lens": whole_lens},
    )
