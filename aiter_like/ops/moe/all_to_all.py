"""Sends tokens to the ranks of their experts, and sums what returns. See docs/ops/moe.md."""

from collections.abc import Sequence
from typing import Literal, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from aiter_like.device import best_device
from aiter_like.ops.moe.collective import CollectiveEndpoint
from aiter_like.ops.moe.endpoint import (
    MAX_RANKS,
    MAX_TOKENS,
    MAX_TOP_K,
    SIGNAL_PAD_BYTES,
    Endpoint,
    PeerEndpoint,
    RankConfig,
    load_kernels,
    padded,
    require_axes,
    require_equal,
    require_range,
)
from aiter_like.ops.moe.peers import (
    Place,
    can_share_memory,
    on_every_rank,
    place_of,
    shared_workspaces,
)

DEFAULT_TIMEOUT = 300.0  # seconds: ranks may be minutes apart while a server warms up
_BOOKKEEPING_BYTES = 2 * SIGNAL_PAD_BYTES  # the second half covers the padding of each payload


class _Mapping(Protocol):
    @property
    def moe_ep_size(self) -> int: ...
    @property
    def moe_ep_rank(self) -> int: ...


def moe_a2a_get_workspace_size_per_rank(
    ep_size: int,
    max_num_tokens: int,
    total_dispatch_payload_size_per_token: int,
    combine_payload_size_per_token: int,
) -> int:
    """The bytes of workspace that each rank needs. Payload sizes are in bytes."""
    op = "moe_a2a_get_workspace_size_per_rank"
    sizes = total_dispatch_payload_size_per_token, combine_payload_size_per_token
    require_range(op, "ep_size", ep_size, 1, MAX_RANKS)
    require_range(op, "max_num_tokens", max_num_tokens, 1, MAX_TOKENS)
    require_range(op, "total_dispatch_payload_size_per_token", sizes[0], 0)
    require_range(op, "combine_payload_size_per_token", sizes[1], 0)
    return _BOOKKEEPING_BYTES + sum(padded(ep_size * max_num_tokens * size) for size in sizes)


def moe_a2a_initialize(
    workspace: Tensor,
    ep_rank: int,
    ep_size: int,
    max_num_tokens: int,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    ranks_per_gpu: int | None = None,
) -> PeerEndpoint:
    """Resets one rank's row of `workspace`, and returns the opaque `metainfo` for its calls.

    Every rank must have returned from this before any of them dispatches.

    workspace: [ep_size, bytes], uint8. Row r is rank r's memory, which all ranks can reach.
        Between AMD GPUs it must be uncached memory.
    timeout: the seconds that a kernel waits for a peer.
    ranks_per_gpu: how many ranks may wait on one GPU at once. Each takes that share of it. The
        default, `ep_size`, is always safe.
    """
    op = "moe_a2a_initialize"
    require_axes(op, "workspace", workspace, "ep_size", "bytes")
    if workspace.dtype != torch.uint8:
        raise TypeError(f"{op}: workspace must have dtype uint8, got {workspace.dtype}")
    config = RankConfig(ep_rank, ep_size, max_num_tokens, workspace.shape[1], timeout)
    config.check(op)
    require_equal(op, "ep_size", ep_size, len(workspace), "workspace")
    rows = list(workspace.unbind())
    if workspace.stride(1) != 1 or any(row.data_ptr() % 16 for row in rows):
        raise ValueError(f"{op}: workspace must have dense rows that are aligned to 16 bytes")
    if ep_size > 1 and workspace.stride(0) < workspace.shape[1]:
        raise ValueError(f"{op}: workspace must not overlap itself")
    ranks_per_gpu = ep_size if ranks_per_gpu is None else ranks_per_gpu
    require_range(op, "ranks_per_gpu", ranks_per_gpu, 1, ep_size)
    metainfo = PeerEndpoint(config, rows, ranks_per_gpu)
    load_kernels(workspace.device)
    return metainfo


def _check_rank(op: str, workspace: Tensor, metainfo: PeerEndpoint, ep_rank: int) -> None:
    if not isinstance(metainfo, PeerEndpoint):
        found = type(metainfo).__name__
        raise TypeError(f"{op}: metainfo must come from moe_a2a_initialize, got {found}")
    require_axes(op, "workspace", workspace, "ep_size", "bytes")
    if not is_compiling() and workspace.data_ptr() != metainfo.workspaces[0].data_ptr():
        raise ValueError(f"{op}: workspace must be the one that metainfo was made for")
    require_equal(op, "ep_rank", ep_rank, metainfo.config.ep_rank, "metainfo")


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
) -> tuple[list[Tensor], int]:
    """`MoeAlltoAll.dispatch` on the caller's workspace.

    Also returns the combine payload's offset, in bytes from the start of a workspace row.
    """
    op = "moe_a2a_dispatch"
    _check_rank(op, workspace, metainfo, ep_rank)
    require_equal(op, "ep_size", ep_size, metainfo.config.ep_size, "metainfo")
    received = metainfo.dispatch(
        token_selected_experts, input_payloads, runtime_max_tokens_per_rank, top_k, num_experts
    )
    return received, SIGNAL_PAD_BYTES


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
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`MoeAlltoAll.combine` on the caller's workspace. The numbers are those of the dispatch."""
    op = "moe_a2a_combine"
    _check_rank(op, workspace, metainfo, ep_rank)
    opened = metainfo.open_round(op)
    require_equal(op, "ep_size", ep_size, metainfo.config.ep_size, "metainfo")
    require_equal(op, "local_num_tokens", local_num_tokens, opened.tokens, "the dispatch")
    require_equal(op, "top_k", top_k, opened.top_k, "the dispatch")
    require_equal(
        op, "combine_payload_offset", combine_payload_offset, SIGNAL_PAD_BYTES, "the dispatch"
    )
    return metainfo.combine(payload, runtime_max_tokens_per_rank, payload_in_workspace, out)


def moe_a2a_sanitize_expert_ids(
    expert_ids: Tensor,
    workspace: Tensor,
    metainfo: PeerEndpoint,
    ep_rank: int,
    invalid_expert_id: int,
) -> None:
    """Sets the ids of the rows that the last dispatch did not fill, in place.

    expert_ids: [ep_size, runtime_max_tokens_per_rank, top_k], int32 or int64.
    """
    _check_rank("moe_a2a_sanitize_expert_ids", workspace, metainfo, ep_rank)
    metainfo.sanitize(expert_ids, invalid_expert_id)


class MoeAlltoAll:
    """One rank of an expert-parallel all-to-all, on the current GPU (or the CPU if there is none).

    Making it, `dispatch` and `combine` are collective, and the last two alternate. A rank with no
    tokens still calls both.

    mapping: anything with `moe_ep_size` and `moe_ep_rank`, or None to take them from `group`.
    max_num_tokens: the most tokens that a rank sends in one dispatch.
    num_experts: spread over the ranks in order; the first ranks take any that are left over.
    workspace_size_per_rank: in bytes, from `moe_a2a_get_workspace_size_per_rank`.
    hidden_size: sizes the workspace instead, for 16-bit rows of this width in both directions and
        8 bytes for each of a token's experts.
    mnnvl_config: must be None.
    group: the process group of exactly these ranks; by default all. One rank needs none.
    transport: "peer" (memory mapped within one machine) or "collective" (the group's all-to-all).
        By default "peer" wherever it can work. The attribute of this name holds the choice.
    timeout: the seconds to wait for a peer, after which a `TimeoutError` names it.
    """

    def __init__(
        self,
        mapping: _Mapping | None,
        max_num_tokens: int,
        top_k: int,
        num_experts: int,
        workspace_size_per_rank: int | None = None,
        hidden_size: int | None = None,
        mnnvl_config: None = None,
        *,
        group: "dist.ProcessGroup | None" = None,
        transport: Literal["peer", "collective"] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        op, device = "MoeAlltoAll", best_device()
        if group is None and (mapping is None or mapping.moe_ep_size != 1):
            group = dist.group.WORLD
        self.ep_rank, self.ep_size = _rank_and_size(mapping, group)
        self.max_num_tokens, self.top_k, self.num_experts = max_num_tokens, top_k, num_experts

        def prepare() -> tuple[RankConfig, dict[str, object], Place]:
            if mnnvl_config is not None:
                raise NotImplementedError(f"{op}: mnnvl_config must be None; pass group instead")
            if transport not in (None, "peer", "collective"):
                raise ValueError(f"{op}: transport must be peer or collective, got {transport!r}")
            if mapping is not None:
                require_equal(op, "moe_ep_size", mapping.moe_ep_size, self.ep_size, "group")
                require_equal(op, "moe_ep_rank", mapping.moe_ep_rank, self.ep_rank, "group")
            require_range(op, "top_k", top_k, 1, MAX_TOP_K)
            require_range(op, "num_experts", num_experts, 1)
            size = workspace_size_per_rank
            if size is None:
                if hidden_size is None:
                    raise ValueError(f"{op}: needs workspace_size_per_rank or hidden_size")
                size = default_workspace_size(self.ep_size, max_num_tokens, top_k, hidden_size)
            config = RankConfig(self.ep_rank, self.ep_size, max_num_tokens, size, timeout)
            config.check(op)
            load_kernels(device)
            agreed: dict[str, object] = {
                "max_num_tokens": max_num_tokens,
                "num_experts": num_experts,
                "workspace_size_per_rank": size,
                "transport": transport,
                "the device type": device.type,
            }
            return config, agreed, place_of(device)

        configs, all_agreed, places = zip(*on_every_rank(group, prepare), strict=True)
        for rank, agreed in enumerate(all_agreed):
            for name, value in agreed.items():
                require_equal(op, f"{name} on rank {rank}", value, all_agreed[0][name], "rank 0")
        config = configs[self.ep_rank]
        self.workspace_size_per_rank: int = config.workspace_bytes
        self.transport = transport or ("peer" if can_share_memory(places) else "collective")
        self._endpoint = _connect(config, device, group, self.transport, places)

    def dispatch(
        self,
        token_selected_experts: Tensor,
        input_payloads: Sequence[Tensor],
        runtime_max_tokens_per_rank: int,
        invalid_token_expert_id: int | None = None,
        expert_id_payload_index: int | None = None,
    ) -> list[Tensor]:
        """Sends each token once to every rank that holds one of its experts.

        Returns what arrived of each payload: [ep_size, runtime_max_tokens_per_rank, width], by
        source rank. A source's tokens come first, in their order; the other rows are stale. These
        may be views of the workspace, and are valid only until `combine`.

        token_selected_experts: [tokens, top_k], int32 or int64. A negative id goes nowhere.
        input_payloads: 1 to 8 tensors, [tokens, width], of any dtypes. Rows may be strided.
        runtime_max_tokens_per_rank: at least any rank's tokens, and the same on all ranks.
        invalid_token_expert_id: written over the stale rows of the payload at
            `expert_id_payload_index`, so that experts can tell them.
        """
        return self._endpoint.dispatch(
            token_selected_experts, input_payloads, runtime_max_tokens_per_rank, self.top_k,
            self.num_experts, invalid_token_expert_id, expert_id_payload_index,
        )  # fmt: skip

    def combine(
        self,
        payload: Tensor,
        runtime_max_tokens_per_rank: int,
        payload_in_workspace: bool = False,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """Returns [tokens, hidden]: each token's rows from all its ranks, summed in fp32.

        payload: [ep_size, runtime_max_tokens_per_rank, hidden], bf16 or fp16, in the row order of
            the dispatch. `hidden` is a multiple of 8.
        payload_in_workspace: `payload` is from `get_combine_payload_tensor_in_workspace`.
        """
        return self._endpoint.combine(
            payload, runtime_max_tokens_per_rank, payload_in_workspace, out
        )

    def get_combine_payload_tensor_in_workspace(
        self, runtime_max_tokens_per_rank: int, hidden_size: int, dtype: torch.dtype
    ) -> Tensor:
        """A tensor for this round's `combine` payload, which then needs no copy."""
        return self._endpoint.combine_payload(runtime_max_tokens_per_rank, hidden_size, dtype)


def default_workspace_size(
    ep_size: int, max_num_tokens: int, top_k: int, hidden_size: int, extra_bytes: int = 0
) -> int:
    require_range("MoeAlltoAll", "hidden_size", hidden_size, 1)
    row = 2 * hidden_size
    return moe_a2a_get_workspace_size_per_rank(
        ep_size, max_num_tokens, row + 8 * top_k + extra_bytes, row
    )


def _rank_and_size(mapping: _Mapping | None, group: "dist.ProcessGroup | None") -> tuple[int, int]:
    if group is not None:
        return group.rank(), group.size()
    if mapping is not None and mapping.moe_ep_size != 1:
        raise RuntimeError(
            f"MoeAlltoAll: {mapping.moe_ep_size} ranks need a process group: call "
            "torch.distributed.init_process_group first"
        )
    return 0, 1


def _connect(
    config: RankConfig,
    device: torch.device,
    group: "dist.ProcessGroup | None",
    transport: str,
    places: Sequence[Place],
) -> Endpoint:
    if transport == "collective":
        if group is None:
            raise ValueError("MoeAlltoAll: the collective transport needs a group")
        return CollectiveEndpoint(config, device, group)
    if any(place.machine != places[0].machine for place in places):
        raise ValueError("MoeAlltoAll: the peer transport needs all ranks on one machine")
    sharing = sum(place.device == places[config.ep_rank].device for place in places)
    endpoint = PeerEndpoint(
        config, shared_workspaces(group, config.workspace_bytes, device), sharing
    )
    # No peer may signal before this rank's signal pad has been cleared.
    on_every_rank(group, lambda: torch.cuda.synchronize(device) if device.type == "cuda" else None)
    return endpoint
