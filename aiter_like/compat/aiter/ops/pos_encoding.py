"""`aiter.ops.pos_encoding`. Both work in place, on [..., heads * head_size]."""

from torch import Tensor

from aiter_like.ops.rope import apply_rope_with_tables

__all__ = ["batched_rotary_embedding", "rotary_embedding_fwd"]


def rotary_embedding_fwd(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_cache: Tensor,
    sin_cache: Tensor, is_neox: bool, is_nope_first: bool,
) -> None:  # fmt: skip
    if tokens := positions.numel():
        q, k = (x.view(tokens, -1, head_size) for x in (query, key))
        apply_rope_with_tables(
            positions.flatten(), q, k, cos_cache.flatten(1), sin_cache.flatten(1), is_neox,
            rotate_last=is_nope_first, out=(q, k),
        )  # fmt: skip


def batched_rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_cache: Tensor,
    sin_cache: Tensor, is_neox: bool, is_nope_first: bool, rot_dim: int,
    cos_sin_cache_offsets: Tensor,
) -> None:  # fmt: skip
    if rot_dim != 2 * cos_cache.shape[-1]:
        raise ValueError(
            f"batched_rotary_embedding: rot_dim must be twice the tables' width of "
            f"{cos_cache.shape[-1]}, got {rot_dim}"
        )
    rows = positions.flatten() + cos_sin_cache_offsets.flatten()
    rotary_embedding_fwd(rows, query, key, head_size, cos_cache, sin_cache, is_neox, is_nope_first)
