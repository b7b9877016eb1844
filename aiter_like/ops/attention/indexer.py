"""The scores from which sparse attention's keys are picked. docs/ops/sparse.md describes them."""

import torch
from torch import Tensor

from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.checks import require_tensors
from aiter_like.ops.kv_cache.formats import bytes_are_fnuz

_MAX_KEYS = 1 << 24


@compile_ops("indexer", mutates=("out",))
def _indexer_scores(
    q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, kv_lens: Tensor,
    qo_indptr: Tensor | None, max_kv_len: int, preshuffle: bool, bytes_are_fnuz: bool, out: Tensor,
) -> None: ...  # fmt: skip


def indexer_scores(
    q: Tensor,
    weights: Tensor,
    k_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    max_kv_len: int,
    preshuffle: bool,
    qo_indptr: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """For token t and key j, the sum over heads h of `weights[t, h] * relu(q[t, h] . k[j])`.

    Returns fp32 [tokens, max_kv_len], with -inf for each key that the token does not see. A
    request's last token sees all of its keys, and each earlier token one fewer.

    q: [tokens, heads, 128], with up to 128 heads: bf16, fp16, or e4m3 values whose scales the
        caller has multiplied into `weights`. Those in the cache's format are multiplied in fp8,
        whose sums keep about 14 bits on NVIDIA GPUs. On Hopper, so are e4m3fn queries on MXFP4
        keys.
    weights: [tokens, heads], fp32, bf16 or fp16.
    k_cache: [pages, page_size, 132], as `indexer_k_quant_and_cache` writes it with a
        `quant_block_size` of 128 and the same `preshuffle`, which its bytes do not record. Or
        [pages, page_size, 68] in MXFP4.
    page_table, kv_lens, qo_indptr: as in `mla_attention`, with a [batch, max_pages] table.
    max_kv_len: up to 2^24. A longer request is a fault.
    """
    require_tensors("indexer_scores", q=(q, 3))
    if not isinstance(max_kv_len, int | torch.SymInt):
        raise TypeError(
            f"indexer_scores: max_kv_len must be an int, got {type(max_kv_len).__name__}"
        )
    if not 0 <= max_kv_len <= _MAX_KEYS:
        raise ValueError(f"indexer_scores: max_kv_len must be from 0 to 2^24, got {max_kv_len}")
    if out is None:
        out = q.new_empty((q.shape[0], max_kv_len), dtype=torch.float32)
    is_fnuz = bytes_are_fnuz(k_cache)
    _indexer_scores(
        q, weights, k_cache, page_table, kv_lens, qo_indptr, max_kv_len, preshuffle, is_fnuz, out
    )
    return out


@compile_ops("indexer", mutates=("out",))
def _ragged_indexer_scores(
    q: Tensor, weights: Tensor, k: Tensor, k_scale: Tensor, key_begins: Tensor, key_ends: Tensor,
    bytes_are_fnuz: bool, out: Tensor,
) -> None: ...  # fmt: skip


def ragged_indexer_scores(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor,
    key_begins: Tensor,
    key_ends: Tensor,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`indexer_scores` for keys without pages, of which each token sees a range.

    Returns fp32 [tokens, keys]. Token t has scores from `key_begins[t]` up to `key_ends[t]`, and
    -inf elsewhere. It is fastest where neighbouring tokens see nearly the same keys.

    q, weights: as in `indexer_scores`.
    k: [keys, 128], up to 2^24 rows of e4m3 values, as `cp_gather_indexer_k_quant_cache` gives them.
        Or MXFP4: [keys, 64] in float4_e2m1fn_x2 or uint8.
    k_scale: fp32 [keys] or [keys, 1], or the same memory as bytes, [keys, 4]. For MXFP4, e8m0 or
        uint8 [keys, 4].
    key_begins, key_ends: [tokens], int32 or int64. Unless 0 <= begin <= end <= keys, it is a fault.
    """
    require_tensors("ragged_indexer_scores", q=(q, 3), k=(k, 2))
    if out is None:
        out = q.new_empty((q.shape[0], k.shape[0]), dtype=torch.float32)
    _ragged_indexer_scores(q, weights, k, k_scale, key_begins, key_ends, bytes_are_fnuz(k), out)
    return out
