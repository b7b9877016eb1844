"""Checks, then times, benchmark rows."""

import importlib
import importlib.metadata
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import aiter_like
from aiter_like.bench.floor import floor_us
from aiter_like.bench.timing import Work, time_in_graph, time_on_host
from aiter_like.device import best_device, describe

FORMAT_VERSION = 1  # of the JSON report. Add keys freely; never change what one means
_REST_SECONDS = 0.1
_FREED_BYTES_PER_SECOND = 3e10


@dataclass(frozen=True)
class Peer:
    name: str
    package: str  # the peer is skipped unless this can be imported
    prepare: Callable[[], Work]


@dataclass(frozen=True)
class Workload:
    run: Work
    check: Callable[[], object]  # runs the op, and raises unless it matches the reference
    bytes_read: int
    bytes_written: int
    flops: int = 0
    peers: tuple[Peer, ...] = ()
    variants: Mapping[str, Work] = field(default_factory=dict)  # other ways to call our op
    timer: Callable[[Work], float] = time_in_graph


@dataclass(frozen=True)
class Row:
    name: str
    make: Callable[[], Workload]
    h100_target_us: float | None = None
    time_host: bool = False  # also report what an eager call costs the CPU


@dataclass(frozen=True)
class Result:
    """One row of the JSON report."""

    family: str
    name: str
    time_us: float
    floor_us: float
    h100_target_us: float | None
    host_us: float | None
    bytes: int
    flops: int
    peers_us: dict[str, float]
    variants_us: dict[str, float]


def families() -> list[str]:
    return sorted(path.parent.name for path in Path(__file__).parents[1].glob("testing/*/bench.py"))


def rows_of(family: str) -> list[Row]:
    if family not in families():
        raise ValueError(f"no benchmarks for {family!r}; the families are {', '.join(families())}")
    return list(importlib.import_module(f"aiter_like.testing.{family}.bench").ROWS)


def _settle_memory() -> None:
    """Capturing a graph gives torch's spare memory back, and a GPU is slow for a while after that.
    The reference leaves gigabytes, which would count against whatever is timed first."""
    held = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((held - torch.cuda.memory_reserved()) / _FREED_BYTES_PER_SECOND)


def measure(family: str, row: Row, *, with_peers: bool) -> Result:
    torch.manual_seed(0)
    load = row.make()
    try:
        load.check()
    except AssertionError as error:
        raise RuntimeError(f"{row.name} does not match the reference: {error}") from error
    _settle_memory()
    peers = [peer for peer in load.peers if with_peers and find_spec(peer.package)]

    def timed(work: Work) -> float:
        if load.flops:  # matrix products slow the clock of whatever runs just after them
            torch.cuda.synchronize()
            time.sleep(_REST_SECONDS)
        return load.timer(work)

    return Result(
        family=family,
        name=row.name,
        time_us=timed(load.run),
        floor_us=floor_us(load.bytes_read, load.bytes_written, load.flops),
        h100_target_us=row.h100_target_us,
        host_us=time_on_host(load.run) if row.time_host else None,
        bytes=load.bytes_read + load.bytes_written,
        flops=load.flops,
        peers_us={peer.name: timed(peer.prepare()) for peer in peers},
        variants_us={name: timed(work) for name, work in load.variants.items()},
    )


def report(results: list[Result]) -> dict[str, Any]:
    versions = {"aiter_like": aiter_like.__version__, "torch": str(torch.__version__)}
    if any("flashinfer" in result.peers_us for result in results):
        versions["flashinfer"] = importlib.metadata.version("flashinfer-python")
    return {
        "format": FORMAT_VERSION,
        "device": asdict(describe(best_device())),
        "versions": versions,
        "rows": [asdict(result) for result in results],
    }
