"""`flashinfer.mla`. lse is in base 2 unless asked for in base e."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aiter_like.compat._requests import even_indptr
from aiter_like.compat._unsupported import refuse_unless_default, refuse_unless_none
from aiter_like.compat.flashinfer._attention import finish_lse, require_planned_tokens
from aiter_like.compat.flashinfer._buffers import fill
from aiter_like.ops.attention.mla import mla_attention
from aiter_like.ops.attention.plan import AttentionPlan, plan_attention

__all__ = ["BatchMLAPagedAttentionWrapper", "MLAPlanMetadata"]

_NAME = "BatchMLAPagedAttentionWrapper"
_INDICES = ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")
_Parts = Tensor | tuple[Tensor, Tensor] | None


# fmt: off
@dataclass(frozen=True)
class MLAPlanMetadata:
    """A batch's pages, as a flat list, as a table, or as both."""

    qo_indptr: Tensor | None = None
    kv_indptr: Tensor | None = None
    kv_indices: Tensor | None = None
    kv_len_arr: Tensor | None = None
    cum_seq_lens_q: Tensor | None = None
    block_tables: Tensor | None = None
    seq_lens: Tensor | None = None
    max_q_len: int | None = None

    @classmethod
    def csr(
        cls, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor
    ) -> "MLAPlanMetadata":
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    @classmethod
    def dense(
        cls, cum_seq_lens_q: Tensor, block_tables: Tensor, seq_lens: Tensor,
        max_q_len: int | None = None,
    ) -> "MLAPlanMetadata":
        return cls(None, None, None, None, cum_seq_lens_q, block_tables, seq_lens, max_q_len)

    @classmethod
    def dual(
        cls, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor, *,
        cum_seq_lens_q: Tensor, block_tables: Tensor, seq_lens: Tensor,
        max_q_len: int | None = None,
    ) -> "MLAPlanMetadata":
        flat = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        return cls(*flat, cum_seq_lens_q, block_tables, seq_lens, max_q_len)


def _flat_indices(op: str, given: MLAPlanMetadata) -> dict[str, Tensor]:
    """`qo_indptr` gives the batch: the others may go on after it."""
    indices = [getattr(given, name) for name in _INDICES]
    if given.kv_indices is None and (table := given.block_tables) is not None:
        rows = even_indptr(len(table), table.shape[1], table.device)
        indices = [given.cum_seq_lens_q, rows, table.flatten(), given.seq_lens]
    if any(tensor is None for tensor in indices):
        raise ValueError(
            f"{op}: give {', '.join(_INDICES)}; or cum_seq_lens_q, block_tables and seq_lens"
        )
    qo_indptr, kv_indptr, pages, lens = indices
    ends = qo_indptr, kv_indptr[: len(qo_indptr)], pages, lens[: len(qo_indptr) - 1]
    return dict(zip(_INDICES, ends, strict=True))


def _split(op: str, name: str, whole: _Parts, parts: tuple[Any, Any], latent_dim: int) -> Any:
    if any((part is None) == (whole is None) for part in parts):
        raise ValueError(f"{op}: give either {name} or both of its parts")
    if isinstance(whole, Tensor):
        return whole[..., :latent_dim], whole[..., latent_dim:]
    return whole or parts


class BatchMLAPagedAttentionWrapper:
    """`plan` schedules the batch, so `run` launches attention alone. For graphs it writes indices
    and schedules in place. The workspace is used for its device alone."""

    def __init__(
        self, float_workspace_buffer: Tensor, use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None, kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None, kv_len_arr: Tensor | None = None, backend: str = "auto",
        fp8q_backend: str = "auto",
    ) -> None:
        self.device = float_workspace_buffer.device
        self._is_for_graphs = use_cuda_graph
        buffers = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        self._indices: dict[str, Any] = dict(zip(_INDICES, buffers, strict=True))
        self._schedules: dict[tuple[int, int, bool], AttentionPlan | None] = {}
        self._planned: dict[str, Any] | None = None
        if use_cuda_graph and any(buffer is None for buffer in buffers):
            raise ValueError(f"{_NAME}: use_cuda_graph needs buffers for {', '.join(_INDICES)}")

    def plan(
        self, qo_indptr: Tensor | None = None, kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None, kv_len_arr: Tensor | None = None, num_heads: Any = None,
        head_dim_ckv: int | None = None, head_dim_kpe: int | None = None,
        page_size: int | None = None, causal: bool | None = None, sm_scale: Any = None,
        q_data_type: torch.dtype | None = None, kv_data_type: torch.dtype | None = None,
        use_profiler: bool = False, *, metadata: MLAPlanMetadata | None = None,
        cum_seq_lens_q: Tensor | None = None, block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None, max_q_len: int | None = None,
        query_layout: str | None = None, kv_cache_layout: str | None = None, lse_mode: str = "none",
        output_dtype: torch.dtype | None = None, output_scale: str = "none",
        scale_mode: str = "default", skip_softmax: bool = False, enable_pdl: bool | None = None,
        use_sinks: bool = False,
    ) -> None:
        """The layouts, the modes and `use_sinks` only announce what `run` will be given."""
        op = f"{_NAME}.plan"
        refuse_unless_default(
            op, use_profiler=(use_profiler, False), output_scale=(output_scale, "none"),
            skip_softmax=(skip_softmax, False),
        )
        planned = {
            "num_heads": num_heads, "head_dim_ckv": head_dim_ckv, "head_dim_kpe": head_dim_kpe,
            "page_size": page_size, "q_data_type": q_data_type, "kv_data_type": kv_data_type,
        }
        for name, value in (planned | {"causal": causal, "sm_scale": sm_scale}).items():
            if value is None:
                raise TypeError(f"{op}: {name} is required")
        flat = qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens
        if metadata is not None and any(tensor is not None for tensor in flat):
            raise ValueError(f"{op}: give either metadata or its tensors")
        given = _flat_indices(op, metadata or MLAPlanMetadata(*flat))
        tokens = int(given["qo_indptr"][-1])
        if self._is_for_graphs:
            fill(op, self._indices, given, True)
        else:
            self._indices = {
                name: new.to(self.device, non_blocking=True, copy=True)
                for name, new in given.items()
            }
            self._schedules = {}
        self._planned, self._sm_scale, self._out_dtype = planned, sm_scale, output_dtype
        self._settings = tokens, num_heads, bool(causal)
        self._schedules.setdefault(self._settings, None)
        # A graph that was captured with more tokens may be replayed for this batch.
        for settings, schedule in self._schedules.items():
            if settings[0] >= tokens:
                self._schedules[settings] = plan_attention(
                    self._indices["kv_len_arr"], qo_indptr=self._indices["qo_indptr"],
                    num_tokens=settings[0], num_heads=settings[1], causal=settings[2], out=schedule,
                )

    def run(
        self, q_nope: Tensor | None = None, q_pe: Tensor | None = None,
        ckv_cache: Tensor | None = None, kpe_cache: Tensor | None = None, out: Tensor | None = None,
        lse: Tensor | None = None, return_lse: bool = False, profiler_buffer: object = None,
        kv_len: object = None, page_table: object = None, return_lse_base_on_e: bool = False,
        o_scale: object = None, *, query: _Parts = None, kv_cache: _Parts = None,
        ckv_scale: float | None = None, ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None, q_scale: Tensor | float | None = None,
        sinks: Tensor | None = None, skip_softmax_threshold_scale_factor: object = None,
        bmm1_scale: object = None, bmm2_scale: object = None,
    ) -> Any:
        op = f"{_NAME}.run"
        refuse_unless_none(
            op, profiler_buffer=profiler_buffer, kv_len=kv_len, page_table=page_table,
            o_scale=o_scale, bmm1_scale=bmm1_scale, bmm2_scale=bmm2_scale,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
        )
        if self._planned is None:
            raise RuntimeError(f"{op}: call plan first")
        latent_dim = self._planned["head_dim_ckv"]
        q, q_rope = _split(op, "query", query, (q_nope, q_pe), latent_dim)
        ckv, kpe = _split(op, "kv_cache", kv_cache, (ckv_cache, kpe_cache), latent_dim)
        found = *q.shape[-2:], q_rope.shape[-1], ckv.shape[-2], q.dtype, ckv.dtype
        for (name, planned), value in zip(self._planned.items(), found, strict=True):
            if value != planned:
                raise ValueError(f"{op}: the plan has {name}={planned}, but the tensors {value}")
        tokens, _, causal = self._settings
        require_planned_tokens(op, tokens, q)
        if ckv_scale is not None and ckv_scale_arr is not None:
            raise ValueError(f"{op}: give ckv_scale or ckv_scale_arr, not both")
        if out is None and self._out_dtype is not None:
            out = q.new_empty(q.shape, dtype=self._out_dtype)
        if isinstance(q_scale, Tensor) and q_scale.device != q.device:
            q_scale = float(q_scale)
        qo_indptr, kv_indptr, kv_indices, kv_lens = self._indices.values()
        needs_lse = return_lse or lse is not None
        result = mla_attention(
            q, q_rope, ckv, kpe, kv_indices, kv_lens, sm_scale=self._sm_scale, qo_indptr=qo_indptr,
            kv_indptr=kv_indptr, causal=causal, q_scale=q_scale, kpe_scale=kpe_scale, sinks=sinks,
            ckv_scale=ckv_scale if ckv_scale_arr is None else ckv_scale_arr,
            plan=self._schedules[self._settings], out=out, lse=lse, return_lse=needs_lse,
        )
        if not needs_lse:
            return result
        lse = finish_lse(result[1], sinks, return_lse_base_on_e)
        return (result[0], lse) if return_lse else result[0]
# fmt: on
