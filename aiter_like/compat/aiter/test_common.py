"""`aiter.test_common`: the comparison and the timers that aiter's own tests are written with."""

import copy
import functools
import inspect
import logging
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from aiter_like.compat._unsupported import refuse_unless_default

__all__ = ["benchmark", "checkAllclose", "perftest", "run_perftest"]

P = ParamSpec("P")
R = TypeVar("R")
_logger = logging.getLogger("aiter")


def checkAllclose(
    a: Tensor,
    b: Tensor,
    rtol: float = 1e-2,
    atol: float = 1e-2,
    tol_err_ratio: float = 0.05,
    msg: str = "",
    printNum: int = 8,
    printLog: bool = True,
    max_abs_delta: float | None = None,
    catastrophic_check: bool = False,
) -> float:
    """The share of elements that fail `torch.isclose`. As in aiter, a mismatch is only logged.

    It raises `AssertionError` if a mismatch exceeds `max_abs_delta`, or with `catastrophic_check`
    if one is not finite or exceeds half the largest magnitude in `b`.
    """
    a, b = torch.broadcast_tensors(a.double(), b.double())
    differs = ~torch.isclose(a, b, rtol=rtol, atol=atol)
    title = f"{msg}[checkAllclose {atol=} {rtol=}]"
    if not differs.any():
        if printLog:
            _logger.info("%s passed", title)
        return 0.0
    ours, theirs = a[differs], b[differs]
    share, largest = len(ours) / a.numel(), float((ours - theirs).abs().max())
    report = (
        f"{len(ours)} of {a.numel()} elements differ, by up to {largest:g}; the first are "
        f"{ours[:printNum].tolist()} against {theirs[:printNum].tolist()}"
    )
    limits = [] if max_abs_delta is None else [max_abs_delta]
    if catastrophic_check:
        limits.append(float(b.nan_to_num(0, 0, 0).abs().max()) / 2)
    if limits and not largest <= min(limits):
        raise AssertionError(f"{title} failed: {report}")
    if printLog:
        _logger.warning(
            "%s %s: %s", title, "failed" if share > tol_err_ratio else "warning", report
        )
    return share


def _busy_us(work: Callable[[], object]) -> float:
    """How long the GPU had something running. Kernels that overlap count once."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        work()
        torch.cuda.synchronize()
    spans = (e.time_range for e in profiler.events() or () if e.device_type == DeviceType.CUDA)
    total = reached = 0.0
    for span in sorted(spans, key=lambda span: span.start):
        total += max(span.end - max(span.start, reached), 0)
        reached = max(reached, span.end)
    return total


def _elapsed_us(work: Callable[[], object]) -> float:
    if not torch.cuda.is_available():
        began = time.perf_counter()
        work()
        return (time.perf_counter() - began) * 1e6
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def _sets_to_outgrow_caches(arguments: list[object]) -> int:
    """As in aiter, 8,192 times L2, which is well past AMD's Infinity Cache, as far as it fits."""
    tensors = [x for x in arguments if isinstance(x, Tensor) and x.is_cuda and x.numel()]
    if not tensors:
        return 1
    device = tensors[0].device
    wanted = 8192 * torch.cuda.get_device_properties(device).L2_cache_size
    room = torch.cuda.mem_get_info(device)[0] // 2  # the rest is for what the calls allocate
    return 1 + min(wanted, room) // sum(x.untyped_storage().nbytes() for x in tensors)


def run_perftest(
    func: Callable[..., R],
    *args: Any,
    num_iters: int = 101,
    num_warmup: int = 2,
    testGraph: bool = False,
    num_rotate_args: int = 0,
    needTrace: bool = False,
    use_cuda_event: bool = False,
    **kwargs: Any,
) -> tuple[R, float]:
    """Calls `func` repeatedly, and returns its last result and its mean time in microseconds.

    The time is the GPU's busy time; with `use_cuda_event` it includes the gaps between launches,
    and without a GPU it is the wall clock's. Calls cycle through `num_rotate_args` sets of
    arguments (by default one for each call, within 8,192 times L2 and half the free memory). The
    last set is the caller's own, so an op that works in place changes those.
    """
    refuse_unless_default("run_perftest", needTrace=(needTrace, False))
    if num_iters < 1:
        raise ValueError(f"run_perftest: num_iters must be at least 1, got {num_iters}")
    count = min(num_rotate_args or _sets_to_outgrow_caches([*args, *kwargs.values()]), num_iters)
    sets = [(args, kwargs), *(copy.deepcopy((args, kwargs)) for _ in range(count - 1))]
    last: list[R] = []

    def calls() -> None:
        for remaining in reversed(range(num_iters)):
            positional, named = sets[remaining % len(sets)]
            last[:] = [func(*positional, **named)]

    for _ in range(num_warmup):
        func(*args, **kwargs)
    work: Callable[[], object] = calls
    if testGraph and torch.cuda.is_available():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            calls()
        work = graph.replay
    timer = _busy_us if torch.cuda.is_available() and not use_cuda_event else _elapsed_us
    total = timer(work)
    return last[0], total / num_iters


def perftest(
    num_iters: int = 101,
    num_warmup: int = 2,
    testGraph: bool = False,
    num_rotate_args: int = 0,
    needTrace: bool = False,
    use_cuda_event: bool = False,
) -> Callable[[Callable[P, R]], Callable[P, tuple[R, float]]]:
    """`run_perftest` as a decorator."""

    def decorate(func: Callable[P, R]) -> Callable[P, tuple[R, float]]:
        @functools.wraps(func)
        def timed(*args: Any, **kwargs: Any) -> tuple[R, float]:
            return run_perftest(
                func, *args, num_iters=num_iters, num_warmup=num_warmup, testGraph=testGraph,
                num_rotate_args=num_rotate_args, needTrace=needTrace,
                use_cuda_event=use_cuda_event, **kwargs,
            )  # fmt: skip

        return timed

    return decorate


def benchmark() -> Callable[[Callable[P, dict[str, Any] | None]], Callable[P, dict[str, Any]]]:
    """Makes a function return its arguments by name, updated with the dict that it returns."""

    def decorate(func: Callable[P, dict[str, Any] | None]) -> Callable[P, dict[str, Any]]:
        @functools.wraps(func)
        def row(*args: P.args, **kwargs: P.kwargs) -> dict[str, Any]:
            bound = inspect.signature(func).bind(*args, **kwargs)
            bound.apply_defaults()
            return {**bound.arguments, **(func(*args, **kwargs) or {})}

        return row

    return decorate
