"""Times GPU work. Every function returns microseconds."""

import inspect
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch

from aiter_like.device import best_device, last_level_cache_bytes

Work = Callable[[], object]

_CALLS, _REPLAYS = 8, 7
_SHORT_US, _CAPTURES = 40, 9


def by_position(op: Callable[..., object], arguments: Mapping[str, object]) -> Work:
    """A call for `time_on_host`, which would otherwise count `partial`'s copying of keywords."""
    signature = inspect.signature(op)
    bound = signature.bind(**arguments)
    bound.apply_defaults()
    keywords = {k: v for k, v in bound.kwargs.items() if v is not signature.parameters[k].default}
    return partial(op, *bound.args, **keywords)


def flush_bytes(device: torch.device) -> int:
    """Reading this much leaves nothing older in any of the GPU's caches."""
    return max(128 << 20, 2 * last_level_cache_bytes(device))


@cache
def _flush_buffer() -> torch.Tensor:
    return torch.rand(flush_bytes(best_device()) // 4, device="cuda")


def _flush_caches() -> None:
    _flush_buffer().sum()


def _elapsed(work: Work) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _capture(work: Work, pool: Any = None) -> torch.cuda.CUDAGraph:
    """`torch.cuda.graph` would first free torch's spare memory, which slows a GPU for a while."""
    _flush_caches()
    work()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin(pool)
        try:
            for _ in range(_CALLS):
                _flush_caches()
                work()
        finally:
            graph.capture_end()
    graph.replay()
    return graph


@cache
def _flushes_alone() -> torch.cuda.CUDAGraph:
    return _capture(lambda: None)


def time_in_graph(work: Work) -> float:
    """With cold caches: a graph of 8 x (flush, work), less the same graph without the work."""
    pool = _flushes_alone().pool()

    def once() -> float:
        full, empty = _capture(work, pool), _capture(lambda: None, pool)
        times = [(_elapsed(full.replay), _elapsed(empty.replay)) for _ in range(_REPLAYS)]
        with_work, without = map(statistics.median, zip(*times, strict=True))
        return (with_work - without) / _CALLS

    # Two captures of the same work can differ by about 0.5 µs.
    first = once()
    more = [once() for _ in range(_CAPTURES - 1) if first < _SHORT_US]
    return statistics.median([first, *more])


def fastest(settings: Mapping[str, Work]) -> str:
    """By the best of three eager calls. Flushes are queued first, to hide the host's work."""

    def once(work: Work) -> float:
        _flushes_alone().replay()
        return _elapsed(work)

    rounds = [{name: once(work) for name, work in settings.items()} for _ in range(3)]
    return min(settings, key=lambda name: min(times[name] for times in rounds))


def time_with_events(work: Work) -> float:
    """With cold caches, around one eager call. The flush hides the first 45 µs of the host's work.

    Making an event and looking up the stream would use up half of that, so both are done before.
    """
    stream = torch.cuda.current_stream()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    times = []
    for _ in range(_CALLS * _REPLAYS):
        _flush_caches()
        start.record(stream)
        work()
        end.record(stream)
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times[1:])


def time_on_host(work: Work, calls: int = 200) -> float:
    """What an eager call costs the CPU: the best of 5 loops, each too short to fill the queue."""
    loops = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        loops.append(time.perf_counter() - start)
    return min(loops) / calls * 1e6
