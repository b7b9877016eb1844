"""`flashinfer.mla`. lse is in base 2 unless asked for in base e."""

import math
from typing import Any

import torch
from torch import Tensor

from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.compat.flashinfer._attention import require_planned_tokens, scaled
from aiter_like.ops.attention.mla import mla_attention

__all__ = ["BatchMLAPagedAttentionWrapper"]

_NAME = "BatchMLAPagedAttentionWrapper"
_INDICES = ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")


class BatchMLAPagedAttentionWrapper:
    """`plan` only keeps the indices: each `run` schedules itself on the device, so a captured
    `run` follows a later `plan`. The workspace is used for its device alone."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        self.device = float_workspace_buffer.device
        self._is_for_graphs = use_cuda_graph
        self._indices: list[Any] = [qo_indptr, kv_indptr, kv_indices, kv_len_arr]
        self._planned: dict[str, object] | None = None
        if use_cuda_graph and any(buffer is None for buffer in self._indices):
            raise ValueError(f"{_NAME}: use_cuda_graph needs buffers for {', '.join(_INDICES)}")

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: torch.dtype,
        kv_data_type: torch.dtype,
        use_profiler: bool = False,
    ) -> None:
        refuse_unless_default(f"{_NAME}.plan", use_profiler=(use_profiler, False))
        given = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        if self._is_for_graphs:
            for name, buffer, new in zip(_INDICES, self._indices, given, strict=True):
                if len(new) > len(buffer) or (len(new) < len(buffer) and name != "kv_indices"):
                    raise ValueError(
                        f"{_NAME}.plan: {name} must fit its buffer of {len(buffer)} entries, "
                        f"got {len(new)}"
                    )
            for buffer, new in zip(self._indices, given, strict=True):
                buffer[: len(new)].copy_(new, non_blocking=True)
        else:
            self._indices = [new.to(self.device, non_blocking=True, copy=True) for new in given]
        self._causal, self._sm_scale, self._tokens = causal, sm_scale, int(qo_indptr[-1])
        self._planned = {
            "num_heads": num_heads,
            "head_dim_ckv": head_dim_ckv,
            "head_dim_kpe": head_dim_kpe,
            "page_size": page_size,
            "q_data_type": q_data_type,
            "kv_data_type": kv_data_type,
        }

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
    ) -> Any:
        op = f"{_NAME}.run"
        refuse_unless_default(
            op,
            profiler_buffer=(profiler_buffer, None),
            kv_len=(kv_len, None),
            page_table=(page_table, None),
            o_scale=(o_scale, None),
        )
        if self._planned is None:
            raise RuntimeError(f"{op}: call plan first")
        found = (
            *q_nope.shape[-2:],
            q_pe.shape[-1],
            ckv_cache.shape[-2],
            q_nope.dtype,
            ckv_cache.dtype,
        )
        for (name, planned), value in zip(self._planned.items(), found, strict=True):
            if value != planned:
                raise ValueError(f"{op}: the plan has {name}={planned}, but the tensors {value}")
        require_planned_tokens(op, self._tokens, q_nope)
        if ckv_scale is not None and ckv_scale_arr is not None:
            raise ValueError(f"{op}: give ckv_scale or ckv_scale_arr, not both")
        if lse is not None and (lse.shape, lse.dtype) != (q_nope.shape[:2], torch.float32):
            raise ValueError(
                f"{op}: lse must be float32 {list(q_nope.shape[:2])}, "
                f"got {lse.dtype} {list(lse.shape)}"
            )
        qo_indptr, kv_indptr, kv_indices, kv_lens = self._indices
        needs_lse = return_lse or lse is not None
        result = mla_attention(
            q_nope, q_pe, ckv_cache, kpe_cache, kv_indices, kv_lens, sm_scale=self._sm_scale,
            qo_indptr=qo_indptr, kv_indptr=kv_indptr, causal=self._causal,
            ckv_scale=ckv_scale if ckv_scale_arr is None else ckv_scale_arr, kpe_scale=kpe_scale,
            out=out, return_lse=needs_lse,
        )  # fmt: skip
        if not needs_lse:
            return result
        lse = scaled(result[1], 1 if return_lse_base_on_e else 1 / math.log(2), lse)
        return (result[0], lse) if return_lse else result[0]
