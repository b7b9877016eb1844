"""transformers' masks, and the cheaper arguments of our op that say the same."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils as masks


class Pattern(NamedTuple):
    """What a query sees: of the first `keys`, those in its window that are not padding."""

    keys: int | Tensor
    causal: bool = False
    window_left: int = -1
    window_right: int = -1
    mask: Tensor | None = None


def _is_same(a: Any, b: Any) -> bool:
    """Whether two closures were made by the same code from the same numbers."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if hasattr(a, "__code__") and a.__code__ is getattr(b, "__code__", None):
        return _is_same(*(tuple(c.cell_contents for c in f.__closure__ or ()) for f in (a, b)))
    return isinstance(a, int) and isinstance(b, int) and a == b


def _pattern(
    q_length: int, kv_length: int, q_offset: int | Tensor = 0, kv_offset: int = 0,
    mask_function: Callable[..., Any] = masks.causal_mask_function, local_size: int | None = None,
    **others: Any,
) -> Pattern | None:  # fmt: skip
    keys = int(q_offset) + q_length - int(kv_offset)  # further ones are a static cache's free rows
    known = {masks.bidirectional_mask_function: Pattern(kv_length)}
    if 0 <= keys <= kv_length:
        known[masks.causal_mask_function] = Pattern(keys, True)
        if local_size and local_size > 0:
            one_way = masks.sliding_window_causal_mask_function(local_size)
            known[one_way] = Pattern(keys, True, local_size - 1)
            if keys == kv_length:
                both_ways = masks.sliding_window_bidirectional_mask_function(local_size)
                known[both_ways] = Pattern(keys, False, local_size, local_size)
    return next((known[each] for each in known if _is_same(each, mask_function)), None)


def sdpa_mask_with_pattern(**arguments: Any) -> Any:
    """Models slice and join their masks, so each must be a real tensor. One that has a `Pattern`
    carries it, which a tensor that is made from it does not."""
    padding = arguments.get("attention_mask")
    if masks.is_tracing(padding) or (pattern := _pattern(**arguments)) is None:
        return masks.sdpa_mask(**arguments)
    with torch.inference_mode(False):  # so that it counts any writes to it
        mask = masks.sdpa_mask(**arguments)
    if mask is not None:
        start, keys = int(arguments.get("kv_offset", 0)), mask.shape[-1]
        if padding is not None:
            padding = masks.prepare_padding_mask(padding, keys, start)[:, start : start + keys]
            if not padding[:, : pattern.keys].all():
                pattern = pattern._replace(mask=padding.bool()[:, None, None].clone())
        mask._aiter_like_pattern = mask._version, pattern
    return mask


def pattern_of(mask: Tensor) -> Pattern:
    """Of a bool mask [batch, heads, queries, keys], any of whose first three axes may be 1."""
    if not torch.compiler.is_compiling() and hasattr(mask, "_aiter_like_pattern"):
        version, pattern = mask._aiter_like_pattern
        if version == mask._version:
            return Pattern(*pattern)
    return Pattern(mask.shape[-1], mask=mask)


def pattern_of_counts(counts: Tensor, keys: int) -> Pattern:
    """The mask of a layer with an indexer, [batch, length + 1]: the running count of the tokens
    that are not padding, after negative numbers for a static cache's free rows."""
    first, length = counts[:, :1], counts.shape[1] - 1
    at = (torch.arange(keys, device=counts.device) - first).clamp(0, length - 1)
    return Pattern(first[:, 0] + length, True, mask=counts.diff().gather(1, at)[:, None, None] > 0)
