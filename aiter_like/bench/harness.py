"""Checks, then times, benchmark rows."""

import importlib
import importlib.metadata
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import aiter_like
from aiter_like.bench.floor import floor_us
from aiter_like.bench.timing import Work, fastest, time_in_graph, time_on_host
from aiter_like.device import best_device, describe

FORMAT_VERSION = 1  # of the JSON report. Add keys freely; never change what one means
_REST_SECONDS = 0.1
_FREED_BYTES_PER_SECOND = 3e10
_DISTRIBUTIONS = {  # whose versions a report gives, and the peers in each
    "flashinfer": ("flashinfer-python", {"flashinfer"}),
    "vllm": ("vllm", {"FA3", "FlashMLA", "DeepGEMM", "FLA", "FlashKDA", "vLLM"}),
}


@dataclass(frozen=True)
class Peer:
    name: str
    package: str  # the peer is skipped unless this can be imported
    prepare: Callable[[], Work | Mapping[str, Work]]  # of several settings, the fastest is timed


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
    work: str = ""  # the shape, in words
    in_fp8: bool = False  # both sides of its products are fp8
    error_of: Callable[[Any], float] | None = None  # of a result, ours or a peer's, against float64
    peer_error_limit: float = math.inf  # above this, a peer was given other work than ours


@dataclass(frozen=True)
class Row:
    name: str
    make: Callable[[], Workload]
    h100_target_us: float | None = None
    time_host: bool = False  # also report what an eager call costs the CPU
    alias: str | None = None  # a second name, for `--rows`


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
    alias: str | None
    work: str
    peer_settings: dict[str, str]
    error: float | None
    peer_errors: dict[str, float | None]  # None for a result that is not finite


def families() -> list[str]:
    return sorted(path.parent.name for path in Path(__file__).parents[1].glob("testing/*/bench.py"))


def rows_of(family: str) -> list[Row]:
    if family not in families():
        raise ValueError(f"no benchmarks for {family!r}; the families are {', '.join(families())}")
    return list(importlib.import_module(f"aiter_like.testing.{family}.bench").ROWS)


def _leave_room() -> None:
    """A graph cannot use torch's spare memory, so that is freed once it is half of the GPU's.
    The GPU is slow for a while afterwards."""
    held = torch.cuda.memory_reserved()
    if held > torch.cuda.mem_get_info()[1] / 2:
        torch.cuda.empty_cache()
        time.sleep((held - torch.cuda.memory_reserved()) / _FREED_BYTES_PER_SECOND)


def _checked_error(row: Row, load: Workload, peer: Peer, work: Work) -> float | None:
    assert load.error_of is not None
    error = load.error_of(work())
    error = error if math.isfinite(error) else math.inf
    if error > load.peer_error_limit:
        raise RuntimeError(
            f"{row.name}: {peer.name} does not match the reference: its error is {error:.3g}, "
            f"and the limit {load.peer_error_limit:g}"
        )
    return error if error < math.inf else None


def measure(family: str, row: Row, *, with_peers: bool) -> Result:
    torch.manual_seed(0)
    load = row.make()
    try:
        load.check()
    except AssertionError as error:
        raise RuntimeError(f"{row.name} does not match the reference: {error}") from error
    own_error = load.error_of(load.run()) if load.error_of else None
    peers, settings, errors = {}, {}, {}
    for peer in load.peers:
        if with_peers and find_spec(peer.package):
            work = peer.prepare()
            if isinstance(work, Mapping):
                settings[peer.name] = fastest(work)
                work = work[settings[peer.name]]
            if load.error_of:
                errors[peer.name] = _checked_error(row, load, peer, work)
            peers[peer.name] = work
    _leave_room()

    def timed(work: Work) -> float:
        if load.flops:  # matrix products slow the clock of whatever runs just after them
            torch.cuda.synchronize()
            time.sleep(_REST_SECONDS)
        return load.timer(work)

    return Result(
        family=family,
        name=row.name,
        time_us=timed(load.run),
        floor_us=floor_us(load.bytes_read, load.bytes_written, load.flops, load.in_fp8),
        h100_target_us=row.h100_target_us,
        host_us=time_on_host(load.run) if row.time_host else None,
        bytes=load.bytes_read + load.bytes_written,
        flops=load.flops,
        peers_us={name: timed(work) for name, work in peers.items()},
        variants_us={name: timed(work) for name, work in load.variants.items()},
        alias=row.alias,
        work=load.work,
        peer_settings=settings,
        error=own_error,
        peer_errors=errors,
    )


def empty_report() -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "device": asdict(describe(best_device())),
        "versions": {"aiter_like": aiter_like.__version__, "torch": str(torch.__version__)},
        "rows": [],
    }


def with_rows(report: dict[str, Any], results: list[Result]) -> dict[str, Any]:
    """Does not touch the GPU, which a failed row may have left unusable."""
    timed = {name.split()[0] for result in results for name in result.peers_us}
    versions = {
        shown: importlib.metadata.version(distribution)
        for shown, (distribution, peers) in _DISTRIBUTIONS.items()
        if timed & peers
    }
    return report | {"versions": report["versions"] | versions, "rows": list(map(asdict, results))}
