"""Cache writers that copy or cast. docs/ops/cache-writers.md has the layouts and limits.

Indices are int32 or int64. A token with a negative slot, batch index or page is padding, and is
skipped. Tensors may have any strides but 1 on the last axis.
"""

from typing import cast

import torch
from torch import Tensor

from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.kv_cache.formats import bytes_are_fnuz

KVPair = Tensor | tuple[Tensor, Tensor]


def one_or_both(caches: KVPair) -> tuple[Tensor, Tensor | None]:
    """A pair of caches, or one that holds K and V, as a stub's two parameters."""
    is_pair = isinstance(caches, (tuple, list)) and len(caches) == 2
    return (caches[0], caches[1]) if is_pair else (cast(Tensor, caches), None)


@compile_ops("paged", mutates=("batch_indices", "positions"))
def _get_batch_indices_positions(
    append_indptr: Tensor, seq_lens: Tensor, nnz: int, batch_indices: Tensor, positions: Tensor
) -> None: ...


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The request and the position of each of `nnz` appended tokens, as int32.

    Request b appends the rows from `append_indptr[b]` to `append_indptr[b + 1]`, and `seq_lens[b]`
    **includes** them. A row outside every request gets (-1, 0), which the appends skip.
    """
    if batch_indices is None:
        batch_indices = seq_lens.new_empty(max(nnz, 0), dtype=torch.int32)
    if positions is None:
        positions = seq_lens.new_empty(max(nnz, 0), dtype=torch.int32)
    _get_batch_indices_positions(append_indptr, seq_lens, nnz, batch_indices, positions)
    return batch_indices, positions


@compile_ops("paged", mutates=("paged_kv_cache", "v_cache"))
def _append_paged_kv_cache(
    append_key: Tensor, append_value: Tensor, batch_indices: Tensor, positions: Tensor,
    paged_kv_cache: Tensor, v_cache: Tensor | None, kv_indices: Tensor, kv_indptr: Tensor,
    kv_layout: str,
) -> None: ...  # fmt: skip


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: KVPair,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor | None,
    kv_layout: str = "NHD",
) -> None:
    """Copies each token's keys and values, bit for bit, into its request's pages.

    A token of request b at position p goes to row `p % page_size` of page
    `kv_indices[kv_indptr[b] + p // page_size]`.

    append_key, append_value: [tokens, kv_heads, d], of the cache's dtype; the two d may differ.
    batch_indices, positions: [tokens], as from `get_batch_indices_positions`.
    paged_kv_cache: (K, V), each [pages, page_size, kv_heads, d] for "NHD" or [pages, kv_heads,
        page_size, d] for "HND"; or one tensor with K and V on axis 1.
    kv_last_page_len: not needed, since `positions` says the same.
    """
    _append_paged_kv_cache(
        append_key, append_value, batch_indices, positions, *one_or_both(paged_kv_cache),
        kv_indices, kv_indptr, kv_layout,
    )  # fmt: skip


@compile_ops("paged", mutates=("ckv_cache", "kpe_cache"))
def _append_paged_mla_kv_cache(
    append_ckv: Tensor, append_kpe: Tensor, batch_indices: Tensor, positions: Tensor,
    ckv_cache: Tensor, kpe_cache: Tensor, kv_indices: Tensor, kv_indptr: Tensor,
) -> None: ...  # fmt: skip


def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor | None,
) -> None:
    """`append_paged_kv_cache` for MLA: inputs are [tokens, d], caches [pages, page_size, d]."""
    _append_paged_mla_kv_cache(
        append_ckv, append_kpe, batch_indices, positions, ckv_cache, kpe_cache, kv_indices,
        kv_indptr,
    )  # fmt: skip


@compile_ops("paged", mutates=("kv_cache",))
def _concat_and_cache_mla(
    kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: str,
    scale: Tensor | None, bytes_are_fnuz: bool,
) -> None: ...  # fmt: skip


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor | None,
) -> None:
    """Writes `kv_c` [tokens, D], then `k_pe` [tokens, R], to each token's slot.

    kv_cache: [pages, page_size, D + R].
    slot_mapping: [at most tokens]; further tokens are skipped.
    kv_cache_dtype: "auto" copies. "fp8", "fp8_e4m3" or "fp8_e5m2" **divides** 16-bit inputs by
        `scale` and casts them to the cache's fp8 format. A uint8 cache holds the GPU's own e4m3, or
        e5m2 if that is named.
    scale: one fp32 element; None is 1.
    """
    _concat_and_cache_mla(
        kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale, bytes_are_fnuz(kv_cache)
    )


@compile_ops("paged", mutates=("k",))
def concat_mla_k(k: Tensor, k_nope: Tensor, k_pe: Tensor) -> None:
    """Makes the keys of MLA's prefill: each head of `k` gets its `k_nope`, then the one `k_pe`.

    k, k_nope, k_pe: [tokens, heads, D + R], [tokens, heads, D] and [tokens, (1,) R], of one dtype.
    """


@compile_ops("paged", mutates=("key_cache", "value_cache"))
def _reshape_and_cache_flash(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor,
    kv_cache_dtype: str, k_scale: Tensor | None, v_scale: Tensor | None, bytes_are_fnuz: bool,
) -> None: ...  # fmt: skip


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    """Writes `key` and `value` [tokens, kv_heads, d] to caches [pages, page_size, kv_heads, d].

    slot_mapping: [n]. The tokens that have both a key and a slot are written.
    kv_cache_dtype: as in `concat_and_cache_mla`.
    k_scale, v_scale: fp32, one element or one for each head; None is 1.
    """
    _reshape_and_cache_flash(
        key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale,
        bytes_are_fnuz(key_cache),
    )  # fmt: skip


@compile_ops("paged", mutates=("key_cache", "value_cache"))
def _reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor,
    kv_cache_dtype: str, k_scale: Tensor | None, v_scale: Tensor | None, asm_layout: bool,
    bytes_are_fnuz: bool,
) -> None: ...  # fmt: skip


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    asm_layout: bool = False,
) -> None:
    """`reshape_and_cache_flash` for 16-bit inputs and transposed caches.

    key_cache: [pages, kv_heads, d / x, page_size, x], where x is a multiple of 8.
    value_cache: [pages, kv_heads, d, page_size], or with `asm_layout` [pages, kv_heads,
        page_size / x, d, x].
    """
    _reshape_and_cache(
        key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale,
        asm_layout, bytes_are_fnuz(key_cache),
    )  # fmt: skip
