"""The MoE all-to-all over torch.distributed: our kernels on either side of one collective."""

import contextlib
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.moe.endpoint import ALIGNMENT, Endpoint, RankConfig, Round, padded


@compile_ops("moe", mutates=("messages", "routes"))
def _moe_a2a_pack(
    token_selected_experts: Tensor,
    input_payloads: list[Tensor],
    messages: Tensor,
    routes: Tensor,
    rows: int,
    ep_rank: int,
    num_experts: int,
    invalid_token_expert_id: int | None,
    expert_id_payload_index: int | None,
) -> None: ...


@compile_ops("moe", mutates=("received",))
def _moe_a2a_unpack(
    token_selected_experts: Tensor,
    input_payloads: list[Tensor],
    messages: Tensor,
    received: list[Tensor],
    rows: int,
    ep_rank: int,
    invalid_token_expert_id: int | None,
    expert_id_payload_index: int | None,
) -> None: ...


@compile_ops("moe", mutates=("out",))
def _moe_a2a_check_combine(
    payload: Tensor, routes: Tensor, out: Tensor, ep_size: int, rows: int
) -> None: ...


@compile_ops("moe", mutates=("out",))
def _moe_a2a_reduce(payload: Tensor, routes: Tensor, out: Tensor, top_k: int) -> None: ...


class CollectiveEndpoint(Endpoint):
    """Every message has room for `rows` rows, so that no count has to reach the host."""

    def __init__(
        self, config: RankConfig, device: torch.device, group: "dist.ProcessGroup"
    ) -> None:
        super().__init__(config, device)
        self.group = group

    def _send(
        self,
        opened: Round,
        experts: Tensor,
        payloads: list[Tensor],
        num_experts: int,
        invalid_id: int | None,
        id_payload: int | None,
    ) -> list[Tensor]:
        rows, rank = opened.rows, self.config.ep_rank
        size = ALIGNMENT + sum([padded(rows * p.shape[1] * p.dtype.itemsize) for p in payloads])
        messages = self.routes.new_empty((self.config.ep_size, size), dtype=torch.uint8)
        _moe_a2a_pack(
            experts, payloads, messages, self.routes, rows, rank, num_experts, invalid_id,
            id_payload,
        )  # fmt: skip
        messages = self._all_to_all("moe_a2a_dispatch", messages)
        received = [self._area(0, rows, p.shape[1], p.dtype) for p in payloads]
        _moe_a2a_unpack(experts, payloads, messages, received, rows, rank, invalid_id, id_payload)
        return received

    def _gather(self, opened: Round, payload: Tensor, in_workspace: bool, out: Tensor) -> None:
        _moe_a2a_check_combine(payload, self.routes, out, self.config.ep_size, opened.rows)
        returned = self._all_to_all("moe_a2a_combine", payload.contiguous())
        self.round = None  # whatever is raised from here on, the peers have moved on
        _moe_a2a_reduce(returned, self.routes, out, opened.top_k)

    def _all_to_all(self, op: str, sent: Tensor) -> Tensor:
        received = torch.empty_like(sent)
        if is_compiling():
            dist.all_to_all_single(received, sent, group=self.group)
            return received
        options = dist.AllToAllOptions()
        options.timeout = timedelta(seconds=self.config.timeout)
        work = self.group.alltoall_base(received, sent, [], [], options)
        try:
            work.wait()
        except RuntimeError as error:
            if missing := self._call_the_roll(options.timeout):
                ranks = ", ".join(f"rank {rank}" for rank in missing)
                raise TimeoutError(f"{op}: timed out waiting for {ranks}") from error
            raise
        return received

    def _call_the_roll(self, timeout: timedelta) -> list[int]:
        """The ranks that do not report the failure too. A back end's own error names none."""
        store = self.group.get_group_store()
        keys = [f"aiter_like/moe/failed/{rank}" for rank in range(self.config.ep_size)]
        store.set(keys[self.config.ep_rank], "")
        with contextlib.suppress(RuntimeError):
            store.wait(keys, timeout)
        return [rank for rank, key in enumerate(keys) if not store.check([key])]
