"""`flashinfer.sparse`. lse is in base 2."""

from typing import Any

import torch
from torch import Tensor

from aiter_like.compat._requests import even_indptr
from aiter_like.compat._unsupported import refuse_unless_none
from aiter_like.compat.flashinfer._attention import (
    DataType,
    Masks,
    Scoring,
    Shape,
    Wrapper,
    paged_indices,
)

__all__ = ["BlockSparseAttentionWrapper", "convert_bsr_mask_layout"]


def convert_bsr_mask_layout(mask: Tensor, indptr: Tensor) -> Tensor:
    """[blocks, R, C] as each block row's [R, its blocks * C], end to end."""
    rows = mask.tensor_split(indptr.tolist())[1:-1]
    return torch.cat([row.transpose(0, 1).flatten() for row in rows])


# fmt: off
class BlockSparseAttentionWrapper(Wrapper):
    """Each row of blocks is a request, and its blocks of keys are its pages. So, as in FlashInfer,
    `causal` and positions count only the keys that the row keeps."""

    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        super().__init__(float_workspace_buffer, "NHD", False, None, None)

    def plan(
        self, indptr: Tensor, indices: Tensor, M: int, N: int, R: int, C: int, num_qo_heads: int,
        num_kv_heads: int, head_dim: int, mask: Tensor | None = None,
        packed_mask: Tensor | None = None, causal: bool = False, pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False, logits_soft_cap: float | None = None,
        sm_scale: float | None = None, rope_scale: float | None = None,
        rope_theta: float | None = None, q_data_type: DataType = "float16",
        kv_data_type: DataType = None, o_data_type: DataType = "float16", non_blocking: bool = True,
        block_mask: object = None, kv_block_lens: object = None, q2k_indices: object = None,
        q2k_num: object = None, kv_splits: object = None, use_clc: bool | None = None,
        q_scale: object = None, k_scale: object = None, v_scale: object = None,
    ) -> None:
        op = f"{self._name}.plan"
        refuse_unless_none(
            op, block_mask=block_mask, kv_block_lens=kv_block_lens, q2k_indices=q2k_indices,
            q2k_num=q2k_num, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale,
        )
        if min(R, C) < 1 or N % C or len(indptr) != -(-M // R) + 1:
            raise ValueError(
                f"{op}: R and C must be positive, C must divide N, and indptr must have "
                f"ceil(M / R) + 1 entries, got {M=}, {N=}, {R=}, {C=} and {len(indptr)} entries"
            )
        if mask is not None and packed_mask is None:
            if mask.shape != (len(indices), R, C):
                raise ValueError(
                    f"{op}: mask must have shape [blocks={len(indices)}, {R=}, {C=}], "
                    f"got {list(mask.shape)}"
                )
            mask = convert_bsr_mask_layout(mask, indptr)
            mask = mask[: len(mask) - -M % R * C * int(indptr[-1] - indptr[-2])]
        rows = len(indptr) - 1
        qo_indptr = even_indptr(rows, R, indptr.device).clamp(max=M)
        self._plan(
            paged_indices(op, qo_indptr, indptr, indices, indptr.new_full((rows,), C), C), M,
            Shape(num_qo_heads, num_kv_heads, head_dim, head_dim, C),
            Scoring(
                causal, pos_encoding_mode, -1, logits_soft_cap, sm_scale, rope_scale, rope_theta
            ),
            (q_data_type, kv_data_type, o_data_type), non_blocking, False, Masks(mask, packed_mask),
        )
        self._blocks = N // C, C

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, scale_q: Tensor | None = None,
        scale_k: Tensor | None = None, scale_v: Tensor | None = None, out: Tensor | None = None,
        lse: Tensor | None = None, return_lse: bool = False, enable_pdl: bool | None = None,
    ) -> Any:
        op = f"{self._name}.run"
        if self._planned is None:
            raise RuntimeError(f"{op}: call plan first")
        keys = self._blocks[0] * self._blocks[1]
        if len(k) != keys or len(v) != keys:
            raise ValueError(f"{op}: the plan has N={keys}, but k and v {len(k)} and {len(v)}")
        if q.shape[1] != k.shape[1]:
            refuse_unless_none(f"{op} with grouped heads", scale_q=scale_q)
        return self._run_paged(
            q, (k.unflatten(0, self._blocks), v.unflatten(0, self._blocks)), q_scale=scale_q,
            k_scale=scale_k, v_scale=scale_v, out=out, lse=lse, return_lse=return_lse,
        )

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, scale_q: Tensor | None = None,
        scale_k: Tensor | None = None, scale_v: Tensor | None = None,
        pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None, sm_scale: float | None = None,
        rope_scale: float | None = None, rope_theta: float | None = None,
    ) -> Any:
        self._scoring = Scoring(
            bool(self._planned) and self._scoring.causal, pos_encoding_mode, -1, logits_soft_cap,
            sm_scale, rope_scale, rope_theta,
        )
        return self.run(q, k, v, scale_q, scale_k, scale_v)

    begin_forward = plan
# fmt: on
