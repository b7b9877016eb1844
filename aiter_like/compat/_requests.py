"""Index tensors that the adapters make on the device, with no sync."""

import torch
from torch import Tensor
from torch.nn.functional import pad

PAST_ANY_CACHE = 2**31 - 1  # as a page or a slot, it makes the op that is given it report a fault


def even_indptr(batch: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(batch + 1, dtype=torch.int32, device=device) * length


def request_of_each_token(qo_indptr: Tensor, tokens: int) -> Tensor:
    """A token outside every request gets the nearest."""
    each = torch.arange(tokens, dtype=qo_indptr.dtype, device=qo_indptr.device)
    return torch.searchsorted(qo_indptr[1:-1].contiguous(), each, right=True)


def entries(table: Tensor, *indices: Tensor) -> Tensor:
    """`table[indices]` in int64, but `PAST_ANY_CACHE` where an index is outside the table."""
    padded = pad(table.long(), (0, 1) * table.dim(), value=PAST_ANY_CACHE)
    bounded = (i.clamp(-1, size) for i, size in zip(indices, table.shape, strict=True))
    return padded[tuple(bounded)]


def lengths_in_keys(kv_indptr: Tensor, last_page_lens: Tensor | None, page_size: int) -> Tensor:
    """A request without pages is padding, whatever `last_page_lens` says. None means full pages."""
    pages = kv_indptr.diff()
    if last_page_lens is None:
        return pages if page_size == 1 else pages * page_size
    return (last_page_lens[: len(pages)] - page_size).add(pages, alpha=page_size).clamp_(min=0)


def first_entries(lists: Tensor, counts: Tensor | None) -> Tensor:
    """Each list, along the last axis, with -1 after as many entries as `counts` says."""
    if counts is None:
        return lists
    return lists.where(torch.arange(lists.shape[-1], device=lists.device) < counts[..., None], -1)
