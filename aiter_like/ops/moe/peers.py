"""Finds out where a process group's ranks run, and maps their workspaces into each other."""

import inspect
import socket
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from aiter_like.jit.loader import load
from aiter_like.jit.recipe import Recipe
from aiter_like.jit.target import target_for

T = TypeVar("T")

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Place(NamedTuple):
    machine: str
    device: str  # a GPU's UUID, or "cpu"
    reaches: frozenset[str]  # the devices whose memory it can map


def place_of(device: torch.device) -> Place:
    # Containers on two machines may have one name.
    machine = socket.gethostname() + (_BOOT_ID.read_text() if _BOOT_ID.exists() else "")
    if device.type == "cpu":
        return Place(machine, "cpu", frozenset(["cpu"]))
    uuids = {
        other: str(torch.cuda.get_device_properties(other).uuid)
        for other in range(torch.cuda.device_count())
        if other == device.index or torch.cuda.can_device_access_peer(device.index, other)
    }
    return Place(machine, uuids[device.index], frozenset(uuids.values()))


def can_share_memory(places: Sequence[Place]) -> bool:
    return all(a.machine == b.machine and b.device in a.reaches for a in places for b in places)


def on_every_rank(group: "dist.ProcessGroup | None", step: Callable[[], T]) -> list[T]:
    """Every rank's result. If the step raises on one rank it raises on all, and none is left."""
    if group is None:
        return [step()]
    outcomes: list[Any] = [None] * group.size()
    try:
        result = step()
    except Exception as error:
        dist.all_gather_object(outcomes, (None, f"{type(error).__name__}: {error}"), group)
        raise
    dist.all_gather_object(outcomes, (result, None), group)
    for rank, (_, failure) in enumerate(outcomes):
        if failure:
            raise RuntimeError(f"MoeAlltoAll: rank {rank} could not be set up: {failure}")
    return [result for result, _ in outcomes]


@cache  # torch aborts if a pool is destroyed while another is in use, as an engine's may be
def _peer_pool(device: torch.device) -> "torch.cuda.MemPool":
    module = str(load(Recipe("moe", target_for(device))).__file__)
    names = "allocate_peer_memory", "free_peer_memory"
    return torch.cuda.MemPool(torch.cuda.CUDAPluggableAllocator(module, *names).allocator())


def peer_memory(size: int, device: torch.device) -> Tensor:
    """Bytes on the current GPU through which it can signal others while a kernel runs.

    On AMD that takes uncached memory, so it comes from the vendor's `moe/memory` source.
    """
    with torch.cuda.use_mem_pool(_peer_pool(device), device):
        return torch.empty(size, dtype=torch.uint8, device=device)


def shared_workspaces(
    group: "dist.ProcessGroup | None", size: int, device: torch.device
) -> list[Tensor]:
    """Allocates `size` bytes on each rank, and returns them all as tensors on `device`."""
    if group is None:
        return [torch.empty(size, dtype=torch.uint8, device=device)]
    rank, ranks = group.rank(), range(group.size())
    mapped: dict[int, Tensor] = {}

    if device.type == "cpu":
        with tempfile.NamedTemporaryFile(prefix="aiter_like_moe_") as file:
            file.truncate(size)
            paths = on_every_rank(group, lambda: file.name)
            on_every_rank(group, lambda: mapped.update({r: _map(paths[r], size) for r in ranks}))
        return [mapped[r] for r in ranks]

    def export() -> dict[int, Any]:  # torch counts a reference for each handle
        mapped[rank] = peer_memory(size, device)
        return {r: reduce_tensor(mapped[rank]) for r in ranks if r != rank}

    handles = [theirs.get(rank) for theirs in on_every_rank(group, export)]
    on_every_rank(
        group, lambda: mapped.update({r: _open(handles[r], device) for r in ranks if r != rank})
    )
    return [mapped[r] for r in ranks]


def _map(path: str, size: int) -> Tensor:
    Path(path).stat()  # torch would make a missing file, as if the peer could see it
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8)


def _open(handle: Any, device: torch.device) -> Tensor:
    """Opening a handle on our own GPU, not its owner's, is what lets our kernels reach it."""
    rebuild, arguments = handle
    bound = inspect.signature(rebuild).bind(*arguments)
    bound.arguments.update(storage_device=device.index, event_sync_required=False)
    return rebuild(*bound.args)
