"""Writers of GQA caches that hold their own scales. docs/ops/cache-formats.md has the formats.

Keys and values are bf16 or fp16 [tokens, kv_heads, d], with rows aligned to 16 bytes. d is a
multiple of 16 up to 512, and may differ between the two. Indices are int32 or int64, and a negative
one is padding.
"""

from functools import partial

from torch import Tensor

from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.kv_cache.formats import bytes_are_fnuz
from aiter_like.ops.kv_cache.paged import KVPair, one_or_both
from aiter_like.ops.norm import tensor_or_value


@compile_ops("quantize", mutates=("key_cache", "value_cache", "key_scales", "value_scales"))
def _quantize_and_cache_kv(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, key_scales: Tensor,
    value_scales: Tensor, slot_mapping: Tensor, k_scale: Tensor | None, k_scale_value: float,
    v_scale: Tensor | None, v_scale_value: float, bytes_are_fnuz: bool,
) -> None: ...  # fmt: skip


def quantize_and_cache_kv(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    key_scales: Tensor,
    value_scales: Tensor,
    slot_mapping: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    """Quantises the keys and values of the tokens that have a slot, and stores their scales too.

    The scales' dtype chooses the format. `split_kv_cache` makes these views of a packed cache.

    key_scales, value_scales: for NVFP4, e4m3fn [pages, page_size, kv_heads, d / 16]. For a scale
        for each token and head, fp32 [pages, page_size, kv_heads, 1].
    key_cache, value_cache: for NVFP4, float4_e2m1fn_x2 or uint8 [pages, page_size, kv_heads, d /
        2]. Otherwise [pages, page_size, kv_heads, d], or the layouts of `reshape_and_cache` with x
        = 16, in int8, either e4m3 format, or uint8 for the GPU's own.
    k_scale, v_scale: NVFP4's further scale: a float, or fp32 with one element or one for each head.
    """
    _quantize_and_cache_kv(
        key, value, key_cache, value_cache, key_scales, value_scales, slot_mapping,
        *tensor_or_value(k_scale), *tensor_or_value(v_scale), bytes_are_fnuz(key_cache),
    )  # fmt: skip


def _nvfp4_append(
    append_key: Tensor, append_value: Tensor, paged_kv_cache: Tensor, v_cache: Tensor | None,
    kv_cache_sf: Tensor, v_cache_sf: Tensor | None, slot_mapping: Tensor | None,
    batch_indices: Tensor | None, positions: Tensor | None, kv_indices: Tensor | None,
    kv_indptr: Tensor | None, k_scale: Tensor | None, k_scale_value: float, v_scale: Tensor | None,
    v_scale_value: float, kv_layout: str,
) -> None: ...  # fmt: skip


_named = partial(
    compile_ops, "quantize", mutates=("paged_kv_cache", "v_cache", "kv_cache_sf", "v_cache_sf")
)
_by_table = _named(name="nvfp4_quantize_append_paged_kv_cache")(_nvfp4_append)
_by_slot = _named(name="nvfp4_quantize_append_paged_kv_cache_with_slot_mapping")(_nvfp4_append)


def nvfp4_quantize_append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: KVPair,
    kv_cache_sf: KVPair,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor | None,
    k_scale: float | Tensor,
    v_scale: float | Tensor,
    kv_layout: str = "NHD",
) -> None:
    """`append_paged_kv_cache` for NVFP4, whose rows and scales are as in `quantize_and_cache_kv`.

    kv_cache_sf: the e4m3fn scales, laid out like `paged_kv_cache`. None are swizzled.
    """
    _by_table(
        append_key, append_value, *one_or_both(paged_kv_cache), *one_or_both(kv_cache_sf), None,
        batch_indices, positions, kv_indices, kv_indptr, *tensor_or_value(k_scale),
        *tensor_or_value(v_scale), kv_layout,
    )  # fmt: skip


def nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
    append_key: Tensor,
    append_value: Tensor,
    slot_mapping: Tensor,
    paged_kv_cache: KVPair,
    kv_cache_sf: KVPair,
    k_scale: float | Tensor,
    v_scale: float | Tensor,
    kv_layout: str = "NHD",
) -> None:
    """`nvfp4_quantize_append_paged_kv_cache` with a slot for each of the first tokens."""
    _by_slot(
        append_key, append_value, *one_or_both(paged_kv_cache), *one_or_both(kv_cache_sf),
        slot_mapping, None, None, None, None, *tensor_or_value(k_scale), *tensor_or_value(v_scale),
        kv_layout,
    )  # fmt: skip
