"""Whether kernels go to torch's current stream, which each call asks torch for."""

from collections.abc import Callable

import torch
from torch import Tensor

Copy = Callable[[Tensor], Tensor]  # launches a kernel, and returns where it copies values to

_DELAY_CYCLES = 100_000_000  # far longer than a launch takes


def _require_seven(found: Tensor, problem: str) -> None:
    torch.cuda.synchronize()
    if not (found.cpu() == 7).all():
        raise AssertionError(f"a kernel was not launched on torch's current stream: {problem}")


def _loaded(copy: Copy, source: Tensor) -> None:
    """A kernel's first launch may wait for every stream, which would hide a wrong one."""
    copy(source.fill_(1))
    torch.cuda._sleep(1)
    torch.cuda.synchronize()


def on_a_side_stream(copy: Copy, source: Tensor) -> None:
    _loaded(copy, source)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(_DELAY_CYCLES)
        found = copy(source.fill_(7))
    _require_seven(found, "it ran before the work that was queued ahead of it")


def in_a_graph(copy: Copy, source: Tensor) -> None:
    _loaded(copy, source)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = copy(source.fill_(7))
    graph.replay()
    _require_seven(found, "a captured graph did not replay it")
