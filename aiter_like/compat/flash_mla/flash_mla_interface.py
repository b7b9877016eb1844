"""FlashMLA's functions, in the module where it defines them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from aiter_like.compat._requests import even_indptr
from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.ops.attention.mla import mla_attention, new_output
from aiter_like.ops.attention.plan import AttentionPlan, plan_attention
from aiter_like.ops.attention.sparse import ExtraKeys, sparse_mla_attention
from aiter_like.ops.checks import require_tensors
from aiter_like.ops.kv_cache.formats import PACKED, require_readable_pages, split_mla_cache

_VALUE_DIM = 512

# FlashMLA's packed layouts, by the width of the queries and the bytes of an entry.
_LAYOUTS: dict[tuple[int, int], Any] = {
    (packed.latent_dim + packed.rope_dim, packed.entry): name
    for name, packed in PACKED.items()
    if name.startswith("flashmla")
}


class FlashMLASchedMeta:
    """Holds the plans of calls that have no lengths. It may be reused with any shapes and lengths,
    and must outlive a graph that captured a call with it."""

    def __init__(self) -> None:
        self._plans: dict[tuple[object, ...], AttentionPlan] = {}

    def _plan_for(self, slots: Tensor, heads: int) -> AttentionPlan | None:
        """None is made during a capture, since that graph might never run."""
        key = slots.device, *slots.shape, heads
        if key not in self._plans:
            if slots.is_cuda and torch.cuda.is_current_stream_capturing():
                return None
            lens = slots.new_full(slots.shape[:1], slots.shape[1], dtype=torch.int32)
            self._plans[key] = plan_attention(lens, num_tokens=len(slots), num_heads=heads)
        return self._plans[key]


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """Tensors that nothing reads, since each dense call schedules itself."""
    return cache_seqlens.new_empty(1, 8), cache_seqlens.new_empty(len(cache_seqlens) + 1)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns out [batch, queries, heads, 512] and lse [batch, heads, queries]."""
    op = "flash_mla_with_kvcache"
    out, options = _prepared(op, q, k_cache, head_dim_v, softmax_scale, out)
    options["batch_invariant"] = enable_batch_invariant
    if extra_k_cache is None:
        refuse_unless_default(
            f"{op} without extra_k_cache",
            extra_indices_in_kvcache=(extra_indices_in_kvcache, None),
            extra_topk_length=(extra_topk_length, None),
        )
    if indices is None:
        refuse_unless_default(
            f"{op} without indices",
            attn_sink=(attn_sink, None),
            extra_k_cache=(extra_k_cache, None),
            topk_length=(topk_length, None),
        )
        require_tensors(op, block_table=(block_table, 2), cache_seqlens=(cache_seqlens, 1))
        heads = [_fields(op, "k_cache", q, head, is_fp8_kvcache) for head in k_cache.split(1, 2)]
        return _dense(op, q, heads, block_table, cache_seqlens, out, causal=causal, **options)

    refuse_unless_default(f"{op} with indices", causal=(causal, False))

    def keys(cache_name: str, cache: Tensor, name: str, slots: Any, lens: Any) -> ExtraKeys:
        require_tensors(op, **{cache_name: (cache, 4), name: (slots, 3)})
        if slots.shape[:2] != q.shape[:2]:
            raise ValueError(
                f"{op}: {name} must have shape [batch={len(q)}, queries={q.shape[1]}, topk], "
                f"got {list(slots.shape)}"
            )
        if lens is not None and q.shape[1] > 1:
            lens = lens[:, None].expand(-1, q.shape[1]).flatten()
        fields = _fields(op, cache_name, q, cache, is_fp8_kvcache)
        return ExtraKeys(slots=slots.flatten(0, 1), slot_lens=lens, **fields)

    first = keys("k_cache", k_cache, "indices", indices, topk_length)
    if extra_k_cache is not None:
        second = "extra_indices_in_kvcache", extra_indices_in_kvcache, extra_topk_length
        options["extra"] = keys("extra_k_cache", extra_k_cache, *second)
    elif isinstance(tile_scheduler_metadata, FlashMLASchedMeta) and not (
        topk_length is not None or enable_batch_invariant or is_compiling()
    ):
        options["plan"] = tile_scheduler_metadata._plan_for(first.slots, q.shape[2])
    _, lse = sparse_mla_attention(
        **_queries(q.flatten(0, 1), first.kpe_cache), **first._asdict(), **options,
        sinks=attn_sink, out=_by_token(out),
    )  # fmt: skip
    return out, _by_head(lse, q)


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The dense call for e4m3 queries and keys, with one scale each. Its output is bf16."""
    op = "flash_mla_with_kvcache_fp8"
    out, options = _prepared(op, q, k_cache, head_dim_v, softmax_scale, None)
    require_tensors(op, block_table=(block_table, 2), cache_seqlens=(cache_seqlens, 1))
    if q.itemsize == 1 or descale_q is not None:
        options["q_scale"] = 1.0 if descale_q is None else descale_q
    scale = 1.0 if descale_k is None else descale_k
    scales = {"ckv_scale": scale, "kpe_scale": scale if q.shape[-1] > _VALUE_DIM else None}
    heads = [_fields(op, "k_cache", q, head, False) | scales for head in k_cache.split(1, 2)]
    return _dense(op, q, heads, block_table, cache_seqlens, out, causal=causal, **options)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns out [queries, heads, 512], then max_logits and lse, both [queries, heads]."""
    op = "flash_mla_sparse_fwd"
    require_tensors(op, q=(q, 3), kv=(kv, 3), indices=(indices, 3))
    _require_widths(op, q, d_v)
    fields = _fields(op, "kv", q, kv[None], False)
    result, lse, max_logits = sparse_mla_attention(
        **_queries(q, fields["kpe_cache"]),
        **fields,
        slots=_one_head(op, indices),
        slot_lens=topk_length,
        sm_scale=sm_scale,
        sinks=attn_sink,
        out=out,
        return_lse=True,
        empty_lse=math.inf,
        return_max_logits=True,
        skip_bad_slots=True,
    )
    return result, max_logits, lse


def _prepared(
    op: str, q: Tensor, k_cache: Tensor, value_dim: int, scale: float | None, out: Tensor | None
) -> tuple[Tensor, dict[str, Any]]:
    """The output of a call with a cache, and the keywords that all such calls have."""
    require_tensors(op, q=(q, 4), k_cache=(k_cache, 4))
    _require_widths(op, q, value_dim)
    shape = *q.shape[:3], _VALUE_DIM
    if out is None:
        out = new_output(q, None, shape[0] * shape[1], shape[2], _VALUE_DIM, False).view(shape)
    require_tensors(op, out=(out, 4))
    if out.shape != shape or not (out.is_contiguous() or shape[1] == 1):
        raise ValueError(
            f"{op}: out must be contiguous and have shape {list(shape)}, got {list(out.shape)} "
            f"with strides {list(out.stride())}"
        )
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return out, {"sm_scale": scale, "return_lse": True, "empty_lse": math.inf}


def _fields(op: str, name: str, q: Tensor, cache: Tensor, is_packed: bool) -> dict[str, Any]:
    """The keywords that describe a cache with one KV head."""
    rows, width = _one_head(op, cache), q.shape[-1]
    if not is_packed:
        rope = rows[..., _VALUE_DIM:] if rows.shape[-1] > _VALUE_DIM else None
        return {"ckv_cache": rows[..., :_VALUE_DIM], "kpe_cache": rope}
    if (layout := _LAYOUTS.get((width, cache.shape[-1]))) is None:
        sizes = " or ".join(str(entry) for of, entry in _LAYOUTS if of == width)
        raise ValueError(
            f"{op}: with is_fp8_kvcache and queries of {width}, {name} must have entries of "
            f"{sizes} bytes, got {cache.shape[-1]}"
        )
    views = split_mla_cache(cache.view(torch.uint8) if cache.itemsize == 1 else cache, layout)
    require_readable_pages(op, name, cache, layout)
    is_rope_fp8 = views.kpe_cache is not None and views.kpe_cache.itemsize == 1
    return views._asdict() | {"kpe_scale": 1.0 if is_rope_fp8 else None}


def _queries(q: Tensor, kpe_cache: Tensor | None) -> dict[str, Any]:
    """The keywords that cut q as the cache is cut."""
    if kpe_cache is None:
        return {"q_nope": q, "q_pe": None}
    latent_dim = q.shape[-1] - kpe_cache.shape[-1]
    parts = {"q_nope": q[..., :latent_dim], "q_pe": q[..., latent_dim:]}
    return parts | {"value_includes_pe": latent_dim < _VALUE_DIM}


def _dense(
    op: str, q: Tensor, kv_heads: list[dict[str, Any]], table: Any, lens: Any, out: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """One call for each KV head."""
    (batch, queries, heads, _), count = q.shape, len(kv_heads)
    if heads % count:
        raise ValueError(f"{op}: k_cache's {count} heads must divide q's {heads}")
    options["qo_indptr"] = None if queries == 1 else even_indptr(batch, queries, q.device)
    lse = q.new_empty(batch * queries, heads, dtype=torch.float32)
    groups = (x.chunk(count, 1) for x in (q.flatten(0, 1), _by_token(out), lse))
    for fields, group, group_out, group_lse in zip(kv_heads, *groups, strict=True):
        mla_attention(
            **_queries(group, fields["kpe_cache"]), **fields, page_table=table, kv_lens=lens,
            out=group_out, lse=group_lse, **options,
        )  # fmt: skip
    return out, _by_head(lse, q)


def _by_token(out: Tensor) -> Tensor:
    return out.view(out.shape[0] * out.shape[1], *out.shape[2:])


def _by_head(lse: Tensor, q: Tensor) -> Tensor:
    return lse.view(q.shape[:3]).transpose(1, 2).contiguous()


def _require_widths(op: str, q: Tensor, value_dim: int) -> None:
    if q.shape[-1] not in (512, 576) or value_dim != _VALUE_DIM:
        raise ValueError(
            f"{op}: q must be 512 or 576 wide and the value 512, got {q.shape[-1]} and {value_dim}"
        )


def _one_head(op: str, tensor: Tensor) -> Tensor:
    if tensor.shape[-2] != 1:
        raise ValueError(f"{op}: expected one KV head, got shape {list(tensor.shape)}")
    return tensor.squeeze(-2)
