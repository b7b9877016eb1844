"""The GQA caches that hold scales of their own: their shape in vLLM's pool, and views of them.

nvfp4               [pages, 1, page_size, bytes]. A page is K's packed page and then V's, each with
                    its heads outermost. Its single head slot keeps it contiguous in every layout.
fp8_per_token_head  [pages, kv_heads, page_size, bytes]. A row is K's entry and then V's.
"""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode

import aiter_like
from aiter_like.ops.kv_cache.formats import KVCacheLayout

# By vLLM's name for each, which is also ours.
LAYOUTS: dict[str, KVCacheLayout] = {"nvfp4": "nvfp4", "fp8_per_token_head": "fp8_per_token_head"}


class Views(NamedTuple):
    """Each is [pages, page_size, kv_heads, ...]."""

    keys: Tensor
    values: Tensor
    key_scales: Tensor
    value_scales: Tensor


def _entry_bytes(layout: KVCacheLayout, width: int) -> int:
    return width * 9 // 16 if layout == "nvfp4" else width + 4


def with_scales(spec: AttentionSpec) -> AttentionSpec:
    """Sizes a layer's pages for these formats. Any other layer's stay as they are."""
    widths = spec.head_size, spec.head_size_v
    if spec.kv_quant_mode == KVQuantMode.FP8_PER_TOKEN_HEAD:
        row = sum(_entry_bytes("fp8_per_token_head", width) for width in widths)
        return replace(spec, state_content_bytes=row)
    if spec.kv_quant_mode == KVQuantMode.NVFP4:
        if spec.head_size_v % 64:  # vLLM asks about this width without naming the cache's dtype
            raise ValueError(
                "an nvfp4 cache needs a head size that is a multiple of 64, "
                f"got {spec.head_size_v} for the values"
            )
        row = spec.num_kv_heads * sum(_entry_bytes("nvfp4", width) for width in widths)
        return replace(spec, num_head_slots=1, state_content_bytes=row)
    return spec


def split(cache: Tensor, layout: KVCacheLayout, kv_heads: int, head_size: int) -> Views:
    pages, _, page_size, _ = cache.shape
    key_bytes = _entry_bytes(layout, head_size)
    if layout == "nvfp4":
        halves = cache.view(pages, -1).tensor_split([kv_heads * page_size * key_bytes], 1)
        sides = tuple(half.view(pages, kv_heads, page_size, -1) for half in halves)
    else:
        sides = cache.tensor_split([key_bytes], -1)
    (keys, key_scales), (values, value_scales) = (
        aiter_like.split_kv_cache(side.transpose(1, 2), layout) for side in sides
    )
    return Views(keys, values, key_scales, value_scales)
