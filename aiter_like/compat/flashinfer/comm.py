"""`flashinfer.comm`'s MoE all-to-all. Ranks find each other through torch.distributed, not MPI."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.ops.moe import all_to_all as moe
from aiter_like.ops.moe.endpoint import PeerEndpoint

__all__ = [
    "Mapping",
    "MoeAlltoAll",
    "moe_a2a_combine",
    "moe_a2a_dispatch",
    "moe_a2a_get_workspace_size_per_rank",
    "moe_a2a_initialize",
    "moe_a2a_sanitize_expert_ids",
    "moe_a2a_wrap_payload_tensor_in_workspace",
]


_LINEAR_LAYOUT = 2  # equals FlashInfer's SfLayout.layout_linear


class Mapping:
    """A rank's place among tensor-, pipeline- and expert-parallel ranks. -1 means what is left."""

    def __init__(
        self,
        world_size: int = 1,
        rank: int = 0,
        gpus_per_node: int = 8,
        *,
        cp_size: int = 1,
        cp_config: object = None,
        tp_size: int = 1,
        pp_size: int = 1,
        moe_cluster_size: int = -1,
        moe_tp_size: int = -1,
        moe_ep_size: int = -1,
        attn_tp_size: int = -1,
        attn_cp_size: int = -1,
        auto_parallel: bool = False,
        enable_attention_dp: bool = False,
    ) -> None:
        refuse_unless_default(
            "Mapping",
            cp_size=(cp_size, 1),
            cp_config=(cp_config, None),
            moe_cluster_size=(moe_cluster_size, -1),
            attn_tp_size=(attn_tp_size, -1),
            attn_cp_size=(attn_cp_size, -1),
            auto_parallel=(auto_parallel, False),
        )
        if moe_ep_size == -1:
            moe_ep_size = 1 if moe_tp_size == -1 else tp_size // moe_tp_size
        if moe_tp_size == -1:
            moe_tp_size = tp_size // moe_ep_size
        if (tp_size * pp_size, moe_tp_size * moe_ep_size) != (world_size, tp_size):
            raise ValueError(
                f"Mapping: {world_size=} must be {tp_size=} times {pp_size=}, and tp_size must be "
                f"{moe_tp_size=} times {moe_ep_size=}"
            )
        self.world_size, self.rank, self.gpus_per_node = world_size, rank, gpus_per_node
        self.tp_size, self.pp_size, self.enable_attention_dp = tp_size, pp_size, enable_attention_dp
        self.moe_tp_size, self.moe_ep_size = moe_tp_size, moe_ep_size
        self.pp_rank, self.tp_rank = divmod(rank, tp_size)
        self.moe_tp_rank, self.moe_ep_rank = divmod(self.tp_rank, moe_ep_size)
        first = rank - self.moe_ep_rank
        self.moe_ep_group = list(range(first, first + moe_ep_size))


def _refuse_conversion(
    op: str,
    payload: Tensor,
    dtype: torch.dtype | None,
    scales: Tensor | None,
    scalar_scale: float,
    sf_layout: int,
    use_low_precision: bool,
) -> None:
    refuse_unless_default(
        op,
        output_dtype=(None if dtype == payload.dtype else dtype, None),
        output_scales=(scales, None),
        output_scalar_scale=(scalar_scale, 1.0),
        sf_layout=(sf_layout, _LINEAR_LAYOUT),
        use_low_precision=(use_low_precision, False),
    )


def moe_a2a_get_workspace_size_per_rank(
    ep_size: int,
    max_num_tokens: int,
    total_dispatch_payload_size_per_token: int,
    combine_payload_size_per_token: int,
    eplb_stats_num_experts: int = 0,
) -> int:
    refuse_unless_default(
        "moe_a2a_get_workspace_size_per_rank", eplb_stats_num_experts=(eplb_stats_num_experts, 0)
    )
    sizes = total_dispatch_payload_size_per_token, combine_payload_size_per_token
    return moe.moe_a2a_get_workspace_size_per_rank(ep_size, max_num_tokens, *sizes)


def moe_a2a_initialize(
    workspace: Tensor,
    ep_rank: int,
    ep_size: int,
    max_num_tokens: int,
    eplb_stats_num_experts: int = 0,
) -> PeerEndpoint:
    refuse_unless_default("moe_a2a_initialize", eplb_stats_num_experts=(eplb_stats_num_experts, 0))
    return moe.moe_a2a_initialize(workspace, ep_rank, ep_size, max_num_tokens)


def moe_a2a_wrap_payload_tensor_in_workspace(
    workspace: Tensor,
    leading_shape: Sequence[int],
    slice_start: int,
    slice_end: int,
    dtype: torch.dtype,
) -> Tensor:
    """Views a range of bytes, counted from the start of one rank's row or of all the rows."""
    rows = torch.atleast_2d(workspace).view(torch.uint8)
    rank, start = divmod(slice_start, rows.stride(0))
    size = slice_end - slice_start
    if not (0 <= rank < len(rows) and 0 <= size <= rows.shape[1] - start):
        raise ValueError(
            f"moe_a2a_wrap_payload_tensor_in_workspace: bytes {slice_start} to {slice_end} must "
            f"lie in one row of the workspace, whose shape is {list(rows.shape)}"
        )
    return rows[rank].narrow(0, start, size).view(dtype).view(*leading_shape, -1)


def moe_a2a_dispatch(
    token_selected_experts: Tensor,
    input_payloads: Sequence[Tensor],
    workspace: Tensor,
    metainfo: PeerEndpoint,
    runtime_max_tokens_per_rank: int,
    ep_rank: int,
    ep_size: int,
    top_k: int,
    num_experts: int,
    enable_pdl: bool | None = None,
    eplb_local_stats: Tensor | None = None,
    enable_rank_mask: bool = False,
    active_rank_mask: Tensor | None = None,
) -> tuple[list[Tensor], int, None]:
    """The last result stands for the load balancer's statistics, which are not gathered."""
    refuse_unless_default(
        "moe_a2a_dispatch",
        eplb_local_stats=(eplb_local_stats, None),
        enable_rank_mask=(enable_rank_mask, False),
        active_rank_mask=(active_rank_mask, None),
    )
    received, offset = moe.moe_a2a_dispatch(
        token_selected_experts, input_payloads, workspace, metainfo, runtime_max_tokens_per_rank,
        ep_rank, ep_size, top_k, num_experts,
    )  # fmt: skip
    return received, offset, None


def moe_a2a_combine(
    payload: Tensor,
    local_num_tokens: int,
    workspace: Tensor,
    metainfo: PeerEndpoint,
    runtime_max_tokens_per_rank: int,
    ep_rank: int,
    ep_size: int,
    top_k: int,
    combine_payload_offset: int,
    payload_in_workspace: bool = False,
    output_dtype: torch.dtype | None = None,
    output_scales: Tensor | None = None,
    output_scalar_scale: float = 1.0,
    sf_layout: int = _LINEAR_LAYOUT,
    output: Tensor | None = None,
    *,
    use_low_precision: bool = False,
    enable_pdl: bool | None = None,
    enable_rank_mask: bool = False,
    active_rank_mask: Tensor | None = None,
) -> Tensor:
    op = "moe_a2a_combine"
    _refuse_conversion(
        op, payload, output_dtype, output_scales, output_scalar_scale, sf_layout, use_low_precision
    )
    refuse_unless_default(
        op, enable_rank_mask=(enable_rank_mask, False), active_rank_mask=(active_rank_mask, None)
    )
    return moe.moe_a2a_combine(
        payload, local_num_tokens, workspace, metainfo, runtime_max_tokens_per_rank, ep_rank,
        ep_size, top_k, combine_payload_offset, payload_in_workspace, out=output,
    )  # fmt: skip


def moe_a2a_sanitize_expert_ids(
    expert_ids: Tensor,
    workspace: Tensor,
    metainfo: PeerEndpoint,
    ep_rank: int,
    invalid_expert_id: int,
    enable_pdl: bool | None = None,
) -> None:
    moe.moe_a2a_sanitize_expert_ids(expert_ids, workspace, metainfo, ep_rank, invalid_expert_id)


class MoeAlltoAll(moe.MoeAlltoAll):
    """`options` are the keywords that `aiter_like.MoeAlltoAll` adds: group, transport, timeout."""

    def __init__(
        self,
        mapping: Mapping,
        max_num_tokens: int,
        top_k: int,
        num_experts: int,
        workspace_size_per_rank: int | None = None,
        hidden_size: int | None = None,
        mnnvl_config: None = None,
        eplb_stats_num_experts: int = 0,
        enable_rank_mask: bool = False,
        **options: Any,
    ) -> None:
        refuse_unless_default(
            "MoeAlltoAll",
            eplb_stats_num_experts=(eplb_stats_num_experts, 0),
            enable_rank_mask=(enable_rank_mask, False),
        )
        super().__init__(
            mapping, max_num_tokens, top_k, num_experts, workspace_size_per_rank, hidden_size,
            mnnvl_config, **options,
        )  # fmt: skip

    @staticmethod
    def get_moe_workspace_size_per_rank(
        ep_size: int,
        top_k: int,
        max_num_tokens: int,
        hidden_size: int,
        extra_payload_bytes_per_token: int = 0,
        eplb_stats_num_experts: int = 0,
    ) -> int:
        refuse_unless_default(
            "get_moe_workspace_size_per_rank", eplb_stats_num_experts=(eplb_stats_num_experts, 0)
        )
        return moe.default_workspace_size(
            ep_size, max_num_tokens, top_k, hidden_size, extra_payload_bytes_per_token
        )

    def dispatch(
        self,
        token_selected_experts: Tensor,
        input_payloads: Sequence[Tensor],
        runtime_max_tokens_per_rank: int,
        invalid_token_expert_id: int | None = None,
        expert_id_payload_index: int | None = None,
        eplb_local_stats: Tensor | None = None,
        active_rank_mask: Tensor | None = None,
    ) -> list[Tensor]:
        refuse_unless_default(
            "MoeAlltoAll.dispatch",
            eplb_local_stats=(eplb_local_stats, None),
            active_rank_mask=(active_rank_mask, None),
        )
        return super().dispatch(
            token_selected_experts, input_payloads, runtime_max_tokens_per_rank,
            invalid_token_expert_id, expert_id_payload_index,
        )  # fmt: skip

    def combine(  # type: ignore[override]
        self,
        payload: Tensor,
        runtime_max_tokens_per_rank: int,
        payload_in_workspace: bool = False,
        output_dtype: torch.dtype | None = None,
        output_scales: Tensor | None = None,
        output_scalar_scale: float = 1.0,
        sf_layout: int = _LINEAR_LAYOUT,
        output: Tensor | None = None,
        *,
        use_low_precision: bool = False,
        active_rank_mask: Tensor | None = None,
    ) -> Tensor:
        op = "MoeAlltoAll.combine"
        conversion = output_dtype, output_scales, output_scalar_scale, sf_layout, use_low_precision
        _refuse_conversion(op, payload, *conversion)
        refuse_unless_default(op, active_rank_mask=(active_rank_mask, None))
        return super().combine(
            payload, runtime_max_tokens_per_rank, payload_in_workspace, out=output
        )
