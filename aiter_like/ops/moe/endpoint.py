"""One rank's end of an MoE all-to-all: what both transports share, and the one over peer memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from aiter_like.jit.decorator import compile_ops

MAX_RANKS, MAX_TOP_K, MAX_PAYLOADS, MAX_TOKENS = 64, 32, 8, 1 << 24
ALIGNMENT, SIGNAL_PAD_BYTES = 128, 2048  # as in bind/moe.cpp


# Peers write a workspace behind torch's back, so a trace must never swap it for a copy, as it may
# with whatever an op mutates. These ops declare `routes` instead, which also keeps them in order.
@compile_ops("moe", mutates=("routes", "copies"))
def _moe_a2a_dispatch(
    token_selected_experts: Tensor,
    input_payloads: list[Tensor],
    workspace: list[Tensor],
    routes: Tensor,
    copies: list[Tensor],
    rows: int,
    ep_rank: int,
    num_experts: int,
    start: int,
    invalid_token_expert_id: int | None,
    expert_id_payload_index: int | None,
    ranks_per_gpu: int,
    timeout: float,
) -> None: ...


@compile_ops("moe", mutates=("routes", "out"))
def _moe_a2a_combine(
    payload: Tensor,
    workspace: list[Tensor],
    routes: Tensor,
    out: Tensor,
    rows: int,
    ep_rank: int,
    top_k: int,
    payload_in_workspace: bool,
    ranks_per_gpu: int,
    timeout: float,
) -> None: ...


@compile_ops("moe", mutates=("routes", "expert_ids"), may_overlap=[("expert_ids", "workspace")])
def _moe_a2a_sanitize_expert_ids(
    expert_ids: Tensor,
    workspace: list[Tensor],
    routes: Tensor,
    rows: int,
    ep_rank: int,
    invalid_expert_id: int,
    ranks_per_gpu: int,
) -> None: ...


def padded(size: int) -> int:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def require_range(op: str, name: str, value: int, least: int, most: float = math.inf) -> None:
    if not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{op}: {name} must be an int, got {type(value).__name__}")
    if value < least or (most < math.inf and value > most):
        allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{op}: {name} must be {allowed}, got {value}")


def require_equal(op: str, name: str, value: object, expected: object, source: str) -> None:
    if value != expected:
        raise ValueError(f"{op}: {name} must be {expected}, as in {source}, got {value}")


def require_axes(op: str, name: str, value: Tensor, *axes: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}")
    if value.dim() != len(axes):
        raise ValueError(
            f"{op}: {name} must have shape [{', '.join(axes)}], got {list(value.shape)}"
        )


class RankConfig(NamedTuple):
    """What a rank's endpoint is set up with."""

    ep_rank: int
    ep_size: int
    max_num_tokens: int
    workspace_bytes: int
    timeout: float

    def check(self, op: str) -> None:
        require_range(op, "ep_size", self.ep_size, 1, MAX_RANKS)
        require_range(op, "ep_rank", self.ep_rank, 0, self.ep_size - 1)
        require_range(op, "max_num_tokens", self.max_num_tokens, 1, MAX_TOKENS)
        require_range(op, "a rank's workspace bytes", self.workspace_bytes, SIGNAL_PAD_BYTES)
        if not 0 < self.timeout <= 1e6:
            raise ValueError(
                f"{op}: timeout must be above 0 and at most 1e6 seconds, got {self.timeout}"
            )


class Round(NamedTuple):
    """A dispatch that waits for its combine."""

    tokens: int
    top_k: int
    rows: int  # runtime_max_tokens_per_rank
    dispatch_bytes: int


class Endpoint(ABC):
    """Keeps one rank's calls in order and within its workspace. A subclass moves the rows."""

    def __init__(self, config: RankConfig, device: torch.device) -> None:
        self.config = config
        self.capacity = config.workspace_bytes // ALIGNMENT * ALIGNMENT
        shape = config.max_num_tokens, min(config.ep_size, MAX_TOP_K)
        self.routes = torch.empty(shape, dtype=torch.int32, device=device)
        self.round: Round | None = None

    def dispatch(
        self,
        experts: Tensor,
        payloads: Sequence[Tensor],
        rows: int,
        top_k: int,
        num_experts: int,
        invalid_id: int | None = None,
        id_payload: int | None = None,
    ) -> list[Tensor]:
        op = "moe_a2a_dispatch"
        if self.round is not None:
            raise RuntimeError(f"{op}: the last dispatch has not been followed by a combine")
        require_range(op, "runtime_max_tokens_per_rank", rows, 1, self.config.max_num_tokens)
        require_axes(op, "token_selected_experts", experts, "tokens", "top_k")
        require_equal(op, "top_k", top_k, experts.shape[1], "token_selected_experts")
        if not isinstance(payloads, list | tuple):
            raise TypeError(f"{op}: input_payloads must be a list, got {type(payloads).__name__}")
        size = 0
        for payload in payloads:
            require_axes(op, "input_payloads", payload, "tokens", "width")
            size += padded(self.config.ep_size * rows * payload.shape[1] * payload.dtype.itemsize)
        self._require_room(op, size)
        opened = Round(experts.shape[0], top_k, rows, size)
        received = self._send(opened, experts, list(payloads), num_experts, invalid_id, id_payload)
        self.round = opened
        return received

    def combine(self, payload: Tensor, rows: int, in_workspace: bool, out: Tensor | None) -> Tensor:
        op = "moe_a2a_combine"
        require_axes(op, "payload", payload, "ep_size", "runtime_max_tokens_per_rank", "hidden")
        opened = self._round_with_room(op, rows, payload.shape[2], payload.dtype)
        if out is None:
            out = payload.new_empty((opened.tokens, payload.shape[2]))
        require_axes(op, "out", out, "tokens", "hidden")
        require_equal(op, "out's tokens", out.shape[0], opened.tokens, "the dispatch")
        self._gather(opened, payload, in_workspace, out)
        self.round = None
        return out

    def combine_payload(self, rows: int, hidden: int, dtype: torch.dtype) -> Tensor:
        op = "get_combine_payload_tensor_in_workspace"
        require_range(op, "hidden_size", hidden, 1)
        self._round_with_room(op, rows, hidden, dtype)
        return self._area(SIGNAL_PAD_BYTES, rows, hidden, dtype)

    def open_round(self, op: str) -> Round:
        if self.round is None:
            raise RuntimeError(f"{op}: must come after a dispatch, and before its combine is done")
        return self.round

    def _round_with_room(self, op: str, rows: int, hidden: int, dtype: torch.dtype) -> Round:
        opened = self.open_round(op)
        require_equal(op, "runtime_max_tokens_per_rank", rows, opened.rows, "the dispatch")
        size = padded(self.config.ep_size * rows * hidden * dtype.itemsize)
        self._require_room(op, opened.dispatch_bytes + size)
        return opened

    def _require_room(self, op: str, size: int) -> None:
        if (needed := SIGNAL_PAD_BYTES + size) > self.capacity:
            raise ValueError(
                f"{op}: the workspace must have at least {needed} bytes per rank for "
                f"these payloads, got {self.config.workspace_bytes}"
            )

    def _area(self, offset: int, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """[ep_size, rows, width], for what belongs at `offset` in the workspace."""
        return self.routes.new_empty((self.config.ep_size, rows, width), dtype=dtype)

    @abstractmethod
    def _send(
        self,
        opened: Round,
        experts: Tensor,
        payloads: list[Tensor],
        num_experts: int,
        invalid_id: int | None,
        id_payload: int | None,
    ) -> list[Tensor]: ...

    @abstractmethod
    def _gather(self, opened: Round, payload: Tensor, in_workspace: bool, out: Tensor) -> None: ...


class PeerEndpoint(Endpoint):
    """Kernels write and read the peers' workspaces.

    A workspace holds the signal pad, then the combine payload, and at its far end the dispatched
    payloads. Neither area moves when the other grows.
    """

    def __init__(self, config: RankConfig, workspaces: list[Tensor], ranks_per_gpu: int) -> None:
        super().__init__(config, workspaces[0].device)
        self.workspaces = workspaces
        self.ranks_per_gpu = ranks_per_gpu
        workspaces[config.ep_rank][:SIGNAL_PAD_BYTES].zero_()

    def sanitize(self, expert_ids: Tensor, invalid_id: int) -> None:
        rows = self.open_round("moe_a2a_sanitize_expert_ids").rows
        _moe_a2a_sanitize_expert_ids(
            expert_ids, self.workspaces, self.routes, rows, self.config.ep_rank, invalid_id,
            self.ranks_per_gpu,
        )  # fmt: skip

    def _area(self, offset: int, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        if is_compiling():  # a compiled graph would take a view for its own, and reuse the memory
            return super()._area(offset, rows, width, dtype)
        ranks = self.config.ep_size
        area = self.workspaces[self.config.ep_rank][
            offset : offset + ranks * rows * width * dtype.itemsize
        ]
        return area.view(dtype).view(ranks, rows, width)

    def _send(
        self,
        opened: Round,
        experts: Tensor,
        payloads: list[Tensor],
        num_experts: int,
        invalid_id: int | None,
        id_payload: int | None,
    ) -> list[Tensor]:
        start = offset = self.capacity - opened.dispatch_bytes
        received = []
        for payload in payloads:
            received.append(self._area(offset, opened.rows, payload.shape[1], payload.dtype))
            offset += padded(received[-1].numel() * payload.dtype.itemsize)
        _moe_a2a_dispatch(
            experts, payloads, self.workspaces, self.routes, received if is_compiling() else [],
            opened.rows, self.config.ep_rank, num_experts, start, invalid_id, id_payload,
            self.ranks_per_gpu, self.config.timeout,
        )  # fmt: skip
        return received

    def _gather(self, opened: Round, payload: Tensor, in_workspace: bool, out: Tensor) -> None:
        _moe_a2a_combine(
            payload, self.workspaces, self.routes, out, opened.rows, self.config.ep_rank,
            opened.top_k, in_workspace and not is_compiling(), self.ranks_per_gpu,
            self.config.timeout,
        )  # fmt: skip


def load_kernels(device: torch.device) -> None:
    """Runs every kernel once, on a rank of its own, and waits for the current stream.

    Otherwise peers would wait for this rank's compiler. And a GPU runtime loads each kernel at its
    first launch, which may wait for a running one that in turn waits for this launch.
    """
    workspace = torch.empty(2 * SIGNAL_PAD_BYTES, dtype=torch.uint8, device=device)
    alone = PeerEndpoint(RankConfig(0, 1, 1, len(workspace), 60.0), [workspace], 1)
    experts = torch.zeros(1, 1, dtype=torch.int32, device=device)
    for dtype in (torch.bfloat16, torch.float16):
        alone.dispatch(experts, [experts], 1, 1, 1, -1, 0)
        alone.combine(experts.new_empty((1, 1, 8), dtype=dtype), 1, False, None)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
