"""FlashInfer's custom masks, held to the lengths that they are for."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def as_bool(op: str, name: str, mask: Tensor) -> Tensor:
    """A signed or floating mask may be additive, where 0 means the opposite."""
    if mask.dtype not in (torch.bool, torch.uint8):
        raise TypeError(f"{op}: {name} must have dtype bool or uint8, got {mask.dtype}")
    return mask.bool()


def require_bytes(op: str, name: str, mask: Tensor) -> None:
    if mask.dtype != torch.uint8:
        raise TypeError(f"{op}: {name} holds bits and must have dtype uint8, got {mask.dtype}")


def checked_mask(
    op: str, custom_mask: Tensor | None, packed_custom_mask: Tensor | None,
    shapes: list[tuple[int, int]],
) -> Tensor | None:  # fmt: skip
    """The mask as our ops take it. `shapes` has each request's numbers of queries and keys."""
    if packed_custom_mask is not None:
        require_bytes(op, "packed_custom_mask", packed_custom_mask)
        size = sum(-(-queries * keys // 8) for queries, keys in shapes)
        if packed_custom_mask.shape != (size,):
            raise ValueError(
                f"{op}: packed_custom_mask must have shape [{size}], with a bit for each query and "
                f"key of each request, got {list(packed_custom_mask.shape)}"
            )
        return packed_custom_mask
    if custom_mask is None:
        return None
    size = sum(queries * keys for queries, keys in shapes)
    rows_fit = custom_mask.dim() < 2 or all(k == custom_mask.shape[-1] for q, k in shapes if q * k)
    if custom_mask.numel() != size or not rows_fit:
        raise ValueError(
            f"{op}: custom_mask must have {size} entries, each request's [queries, keys] in turn, "
            f"got shape {list(custom_mask.shape)}"
        )
    return as_bool(op, "custom_mask", custom_mask).flatten().contiguous()


def multi_item_mask(
    op: str, prefix_lens: Tensor | None, token_pos_in_items: Tensor | None, pitch: int,
    shapes: list[tuple[int, int]],
) -> Tensor:  # fmt: skip
    """Causal, but after the prefix a query sees only the prefix and its own item, whose tokens are
    counted from 1. A delimiter has 0, and sees the prefix alone."""
    if prefix_lens is None or token_pos_in_items is None or len(prefix_lens) != len(shapes):
        raise ValueError(
            f"{op}: multi-item scoring needs token_pos_in_items_ptr, and a prefix_len_ptr with an "
            f"entry for each of {len(shapes)} requests"
        )
    counts, parts = token_pos_in_items.flatten().long(), []
    for request, ((queries, keys), prefix) in enumerate(
        zip(shapes, prefix_lens.tolist(), strict=True)
    ):
        after = max(keys - prefix, 0)
        own = counts[request * pitch :][:after]
        if len(own) < after:
            raise ValueError(
                f"{op}: token_pos_in_items_ptr must have {after} entries for request {request}, "
                f"got {len(own)}"
            )
        key = torch.arange(keys, device=counts.device)
        query = torch.arange(keys - queries, keys, device=counts.device)[:, None]
        reach = pad(own, (max(queries - after, 0), 0))[max(after - queries, 0) :, None]
        parts.append(((key <= query) & ((key < prefix) | (key > query - reach))).flatten())
    return torch.cat(parts)


def packed(mask: Tensor, sizes: list[int]) -> Tensor:
    """Each request's part starts on a new byte."""
    parts = [pad(part, (0, -len(part) % 8)) for part in mask.split(sizes)]
    bits = torch.cat(parts).view(-1, 8) << torch.arange(8, device=mask.device)
    return bits.sum(1).to(torch.uint8)
