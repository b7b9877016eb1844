"""The tensor conventions of flash-attention, which aiter's attention shares."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aiter_like.compat._requests import even_indptr
from aiter_like.ops.attention.gqa import paged_attention, ragged_attention


class Keys(NamedTuple):
    """Where each request's keys lie: [keys, heads, d] with `cu_seqlens`, [pages, page_size, heads,
    d] with `page_table`, and else [batch, length, heads, d]."""

    cu_seqlens: Tensor | None = None
    seqused: Tensor | None = None
    page_table: Tensor | None = None


def require_layouts(op: str, q: Tensor, cu_seqlens_q: Tensor | None, v: Tensor, keys: Keys) -> None:
    if keys.cu_seqlens is not None and keys.page_table is not None:
        raise ValueError(f"{op}: give cu_seqlens_k or page_table, not both")
    for name, tensor, indptr in (("q", q, cu_seqlens_q), ("k", v, keys.cu_seqlens)):
        if tensor.dim() != (4 if indptr is None else 3):
            raise ValueError(
                f"{op}: tensors have 3 axes with cu_seqlens_{name} and 4 without, "
                f"got shape {list(tensor.shape)}"
            )


def query_indptr(q: Tensor, cu_seqlens_q: Tensor | None) -> Tensor:
    return even_indptr(len(q), q.shape[1], q.device) if cu_seqlens_q is None else cu_seqlens_q


def as_pages(k: Tensor | None, v: Tensor, keys: Keys) -> tuple[Any, Tensor, dict[str, Any]]:
    """Any keys as a paged cache: a page for each ragged key, or for each request of a batch."""
    indptr, lens, table = keys
    if indptr is not None:
        k, v = None if k is None else k[:, None], v[:, None]
        table = torch.arange(len(v), dtype=torch.int32, device=v.device)
        lens = indptr.diff() if lens is None else lens
    elif table is None and v.shape[1] == 0:
        # A page cannot be empty, so each request gets a negative one, whose keys are skipped.
        table = v.new_full((len(v), 1), -1, dtype=torch.int32)
        k = None if k is None else k.new_empty(len(k), 1, *k.shape[2:])
        v = v.new_empty(len(v), 1, *v.shape[2:])
    elif table is None:
        table = torch.arange(len(v), dtype=torch.int32, device=v.device)[:, None]
    if lens is None:
        lens = table.new_full((len(table),), table.shape[1] * v.shape[1])
    return k, v, {"page_table": table, "kv_lens": lens, "kv_indptr": indptr}


def window_options(left: int | None, right: int | None) -> dict[str, Any]:
    """None or a negative size is no bound."""
    return {
        "causal": right == 0,
        "window_left": -1 if left is None else max(left, -1),
        "window_right": -1 if not right else max(right, -1),
    }


def attend(
    op: str, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, keys: Keys, *,
    sm_scale: float | None, causal: bool, window_size: tuple[int, ...], return_lse: bool,
    out: Tensor | None = None, sinks: Tensor | None = None, **options: Any,
) -> tuple[Tensor, Any]:  # fmt: skip
    """Version 2's reading of windows and of ALiBi. lse has tokens last, and counts the sinks."""
    require_layouts(op, q, cu_seqlens_q, v, keys)
    left, right = window_size
    tokens, value_dim = q.shape[:-2], v.shape[-1]
    options |= window_options(left, 0 if causal else right) | {
        "sm_scale": q.shape[-1] ** -0.5 if sm_scale is None else sm_scale, "sinks": sinks,
        "qo_indptr": query_indptr(q, cu_seqlens_q), "return_lse": return_lse, "out": out,
    }  # fmt: skip
    if options.get("alibi_slopes") is not None and not options["causal"]:
        options["symmetric_alibi"] = True
    if keys.page_table is None and out is None and (q.shape[-1] % 8 or value_dim % 8):
        q, k, v = (pad(x, (0, -x.shape[-1] % 8)) for x in (q, k, v))  # as the peers do
    if keys.cu_seqlens is not None and keys.seqused is None:
        result = ragged_attention(q.flatten(0, -3), k, v, kv_indptr=keys.cu_seqlens, **options)
    else:
        k, v, pages = as_pages(k, v, keys)
        result = paged_attention(q.flatten(0, -3), k, v, **pages, **options)
    rows, lse = result if return_lse else (result, None)
    if out is None:
        out = (rows if rows.shape[-1] == value_dim else rows[..., :value_dim]).unflatten(0, tokens)
    return out, None if lse is None else with_sinks(lse, sinks).unflatten(0, tokens).mT.contiguous()


def with_sinks(lse: Tensor, sinks: Tensor | None) -> Tensor:
    return lse if sinks is None else torch.logaddexp(lse, sinks)
