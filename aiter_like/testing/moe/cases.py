"""Rounds of the MoE all-to-all, their comparison with the reference, and ranks on one GPU."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import aiter_like
from aiter_like.testing import assert_same_bits
from aiter_like.testing.moe import reference

T = TypeVar("T")


class Case:
    """Every rank's inputs for one round. A seed gives the same ones in every process.

    The payloads are the hidden rows, the expert ids, then one for each (width, dtype) of `extra`.
    """

    def __init__(
        self,
        device: torch.device | str,
        tokens: Sequence[int],
        *,
        top_k: int = 4,
        num_experts: int = 16,
        hidden: int = 64,
        dtype: torch.dtype = torch.bfloat16,
        index_dtype: torch.dtype = torch.int32,
        extra: Sequence[tuple[int, torch.dtype]] = (),
        padding: float = 0.1,
        spare_rows: int = 0,
        seed: int = 0,
    ) -> None:
        self.ranks, self.tokens, self.rows = len(tokens), tokens, max(*tokens, 1) + spare_rows
        self.top_k, self.num_experts, self.hidden, self.dtype = top_k, num_experts, hidden, dtype
        made: dict[str, Any] = {"device": device}
        made["generator"] = torch.Generator(device).manual_seed(seed)
        self.experts, self.payloads = [], []
        for count in tokens:
            chosen = torch.rand(count, max(num_experts, top_k), **made).topk(top_k).indices
            is_padding = torch.rand(count, top_k, **made) < padding
            experts = (chosen % num_experts).masked_fill(is_padding, -1).to(index_dtype)
            others = [
                torch.randint(256, (count * width * kind.itemsize,), dtype=torch.uint8, **made)
                .view(kind)
                .view(count, width)
                for width, kind in extra
            ]
            self.experts.append(experts)
            self.payloads.append(
                [torch.randn(count, hidden, dtype=dtype, **made), experts, *others]
            )
        shape = self.ranks, self.rows, hidden
        self.results = [torch.randn(shape, dtype=dtype, **made) for _ in tokens]  # of the experts

    @property
    def dispatch_row_bytes(self) -> int:
        return sum(payload.shape[1] * payload.itemsize for payload in self.payloads[0])

    @property
    def workspace_size(self) -> int:
        return aiter_like.moe_a2a_get_workspace_size_per_rank(
            self.ranks, self.rows, self.dispatch_row_bytes, 2 * self.hidden
        )

    def goes_to(self, source: int) -> Tensor:
        return reference.targets(self.experts[source], self.ranks, self.num_experts)

    def assert_received(
        self, rank: int, received: Sequence[Tensor], invalid_id: int | None = None
    ) -> None:
        for source in range(self.ranks):
            goes_to = self.goes_to(source)
            count = int(goes_to[:, rank].sum())
            for ours, payload in zip(received, self.payloads[source], strict=True):
                assert ours.shape == (self.ranks, self.rows, payload.shape[1])
                assert_same_bits(ours[source, :count], reference.dispatch(goes_to, payload, rank))
            if invalid_id is not None:
                assert (received[1][source, count:] == invalid_id).all()

    def assert_combined(self, rank: int, out: Tensor) -> None:
        assert_same_bits(out, reference.combine(self.goes_to(rank), self.results, rank))


class RanksOnStreams:
    """All ranks in this process, a stream each, through the five functions of `api`."""

    def __init__(self, case: Case, api: Any = aiter_like, **options: Any) -> None:
        self.case, self.api, ranks = case, api, case.ranks
        size = api.moe_a2a_get_workspace_size_per_rank(
            ranks, case.rows, case.dispatch_row_bytes, 2 * case.hidden
        )
        self.workspace = torch.empty(ranks, size, dtype=torch.uint8, device="cuda")
        self.metainfo = [
            api.moe_a2a_initialize(self.workspace, rank, ranks, case.rows, **options)
            for rank in range(ranks)
        ]
        self.streams = [torch.cuda.Stream() for _ in range(ranks)]
        self.offset = 0

    def each(self, *steps: Callable[[int], T]) -> list[T]:
        """Forks from the current stream, queues each step on all ranks in turn, and joins."""
        origin = torch.cuda.current_stream()
        forked = origin.record_event()
        for stream in self.streams:
            stream.wait_event(forked)
        for step in steps:
            results = []
            for rank, stream in enumerate(self.streams):
                with torch.cuda.stream(stream):
                    results.append(step(rank))
        for stream in self.streams:
            origin.wait_stream(stream)
        return results

    def dispatch(self, rank: int) -> list[Tensor]:
        case = self.case
        received, self.offset = self.api.moe_a2a_dispatch(
            case.experts[rank], case.payloads[rank], self.workspace, self.metainfo[rank],
            case.rows, rank, case.ranks, case.top_k, case.num_experts,
        )[:2]  # fmt: skip
        return received

    def payload_area(self, rank: int) -> Tensor:
        result = self.case.results[rank]
        area = self.workspace[rank, self.offset : self.offset + result.nbytes]
        return area.view(result.dtype).view_as(result)

    def combine(self, rank: int, in_workspace: bool = False) -> Tensor:
        case = self.case
        return self.api.moe_a2a_combine(
            self.payload_area(rank) if in_workspace else case.results[rank], case.tokens[rank],
            self.workspace, self.metainfo[rank], case.rows, rank, case.ranks, case.top_k,
            self.offset, in_workspace,
        )  # fmt: skip

    def run_and_check(self, in_workspace: bool = False) -> None:
        for rank, received in enumerate(self.each(self.dispatch)):
            self.case.assert_received(rank, received)
            if in_workspace:
                self.payload_area(rank).copy_(self.case.results[rank])
        for rank, out in enumerate(self.each(lambda rank: self.combine(rank, in_workspace))):
            self.case.assert_combined(rank, out)
        aiter_like.synchronize()
