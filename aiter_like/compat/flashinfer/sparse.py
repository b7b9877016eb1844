"""`flashinfer.sparse`. lse is in base 2."""

from typing import Any

import torch
from torch import Tensor

from aiter_like.compat._requests import even_indptr, first_entries
from aiter_like.compat._unsupported import refuse_unless_none
from aiter_like.compat.flashinfer._attention import (
    DataType,
    Masks,
    Scoring,
    Shape,
    Wrapper,
    paged_indices,
)
from aiter_like.ops.attention.gqa import ragged_attention

__all__ = ["BlockSparseAttentionWrapper", "convert_bsr_mask_layout"]


def convert_bsr_mask_layout(mask: Tensor, indptr: Tensor) -> Tensor:
    """[blocks, R, C] as each block row's [R, its blocks * C], end to end."""
    rows = mask.tensor_split(indptr.tolist())[1:-1]
    return torch.cat([row.transpose(0, 1).flatten() for row in rows])


def _lists(
    op: str, block_mask: Tensor | None, q2k_indices: Any, q2k_num: Tensor | None, rows: int,
    columns: int,
) -> Tensor:  # fmt: skip
    if block_mask is None:
        return first_entries(q2k_indices, q2k_num)[None]
    if block_mask.dtype != torch.bool or block_mask.shape[1:] != (rows, columns):
        raise ValueError(
            f"{op}: block_mask must be bool [heads, {rows}, {columns}], "
            f"got {block_mask.dtype} {list(block_mask.shape)}"
        )
    each = torch.arange(columns, dtype=torch.int32, device=block_mask.device)
    return each.where(block_mask, -1)[None]


# fmt: off
class BlockSparseAttentionWrapper(Wrapper):
    """Each row of blocks is a request, and its blocks of keys are its pages. So, as in FlashInfer,
    `causal` and positions count only the keys that the row keeps. Blocks that are given for each
    head are the `block_indices` of one request."""

    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        super().__init__(float_workspace_buffer, "NHD", False, None, None)

    def plan(
        self, indptr: Tensor | None, indices: Tensor | None, M: int, N: int, R: int, C: int,
        num_qo_heads: int, num_kv_heads: int, head_dim: int, mask: Tensor | None = None,
        packed_mask: Tensor | None = None, causal: bool = False, pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False, logits_soft_cap: float | None = None,
        sm_scale: float | None = None, rope_scale: float | None = None,
        rope_theta: float | None = None, q_data_type: DataType = "float16",
        kv_data_type: DataType = None, o_data_type: DataType = "float16", non_blocking: bool = True,
        block_mask: Tensor | None = None, kv_block_lens: object = None,
        q2k_indices: Tensor | None = None, q2k_num: Tensor | None = None, kv_splits: object = None,
        use_clc: bool | None = None, q_scale: object = None, k_scale: object = None,
        v_scale: object = None,
    ) -> None:
        op = f"{self._name}.plan"
        refuse_unless_none(
            op, kv_block_lens=kv_block_lens, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale
        )
        if min(R, C) < 1:
            raise ValueError(f"{op}: R and C must be positive, got {R} and {C}")
        page_size, rows, columns = None, -(-M // R), -(-N // C)
        if block_mask is not None or q2k_indices is not None:
            refuse_unless_none(
                f"{op} with blocks for each head", mask=mask, packed_mask=packed_mask,
                causal=causal or None, q2k_indices=None if block_mask is None else q2k_indices,
            )
            whole = {"qo_indptr": M, "kv_indptr": N}
            lists = {name: even_indptr(1, size, self.device) for name, size in whole.items()}
            lists["block_indices"] = _lists(op, block_mask, q2k_indices, q2k_num, rows, columns)
        elif indptr is None or indices is None or N % C or len(indptr) != rows + 1:
            raise ValueError(
                f"{op}: C must divide N, and indptr must have ceil(M / R) + 1 entries, got {M=}, "
                f"{N=}, {R=}, {C=} and {'no' if indptr is None else len(indptr)} entries"
            )
        else:
            if mask is not None and packed_mask is None:
                if mask.shape != (len(indices), R, C):
                    raise ValueError(
                        f"{op}: mask must have shape [blocks={len(indices)}, {R=}, {C=}], "
                        f"got {list(mask.shape)}"
                    )
                past_the_end = (rows * R - M) * C * int(indptr[-1] - indptr[-2])
                mask = convert_bsr_mask_layout(mask, indptr)[: mask.numel() - past_the_end]
            page_size, qo_indptr = C, even_indptr(rows, R, indptr.device).clamp(max=M)
            lists = paged_indices(op, qo_indptr, indptr, indices, indptr.new_full((rows,), C), C)
        self._plan(
            lists, M, Shape(num_qo_heads, num_kv_heads, head_dim, head_dim, page_size),
            Scoring(
                causal, pos_encoding_mode, -1, logits_soft_cap, sm_scale, rope_scale, rope_theta
            ),
            (q_data_type, kv_data_type, o_data_type), non_blocking, False, Masks(mask, packed_mask),
        )
        self._keys, self._block_size = N, (R, C)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, scale_q: Tensor | None = None,
        scale_k: Tensor | None = None, scale_v: Tensor | None = None, out: Tensor | None = None,
        lse: Tensor | None = None, return_lse: bool = False, enable_pdl: bool | None = None,
    ) -> Any:
        op = f"{self._name}.run"
        if self._planned is None:
            raise RuntimeError(f"{op}: call plan first")
        if len(k) != self._keys or len(v) != self._keys:
            raise ValueError(
                f"{op}: the plan has N={self._keys}, but k and v {len(k)} and {len(v)}"
            )
        if q.shape[1] != k.shape[1]:
            refuse_unless_none(f"{op} with grouped heads", scale_q=scale_q)
        options: dict[str, Any] = {
            "q_scale": scale_q, "k_scale": scale_k, "v_scale": scale_v, "out": out, "lse": lse,
            "return_lse": return_lse,
        }
        if self._planned["page_size"] is None:
            refuse_unless_none(
                f"{op} with blocks for each head", lse=lse, return_lse=return_lse or None
            )
            return self._run(
                ragged_attention, q, {"k": k, "v": v}, block_size=self._block_size, **options
            )
        pages = self._keys // self._block_size[1], self._block_size[1]
        return self._run_paged(q, (k.unflatten(0, pages), v.unflatten(0, pages)), **options)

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
