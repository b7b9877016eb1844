"""`flashinfer.page`."""

from torch import Tensor

from aiter_like.ops.kv_cache.paged import (
    append_paged_kv_cache,
    append_paged_mla_kv_cache,
    get_batch_indices_positions,
)

__all__ = [
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "get_batch_indices_positions",
    "get_seq_lens",
]


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """Each request's length: its full pages, and what its last page holds."""
    full_pages = (kv_indptr.diff() - 1).clamp(min=0)
    return full_pages * page_size + kv_last_page_len
