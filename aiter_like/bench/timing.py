"""Times GPU work. Every function returns microseconds."""

import inspect
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache, partial

import torch

from aiter_like.device import best_device, last_level_cache_bytes

Work = Callable[[], object]

_CALLS, _REPLAYS = 8, 7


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


def _capture(work: Work) -> torch.cuda.CUDAGraph:
    _flush_caches()
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_CALLS):
            _flush_caches()
            work()
    graph.replay()
    return graph


def time_in_graph(work: Work) -> float:
    """With cold caches: a graph of 8 x (flush, work), less the same graph without the work."""
    full, empty = _capture(work), _capture(lambda: None)
    times = [(_elapsed(full.replay), _elapsed(empty.replay)) for _ in range(_REPLAYS)]
    with_work, without = map(statistics.median, zip(*times, strict=True))
    return (with_work - without) / _CALLS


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
