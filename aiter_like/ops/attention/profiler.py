"""The in-kernel attention profiler."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

_KINDS = ("load", "compute", "merge")  # Profiler::Kind in csrc/include/params/schedule.h


class Recorder:
    """The record buffers of the `profile_attention` block in progress, if there is one."""

    current: "Recorder | None" = None

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._buffers: dict[torch.device, Tensor] = {}

    def buffer(self, device: torch.device) -> Tensor:
        if device not in self._buffers:
            shape = (1 + self._capacity, 4)
            self._buffers[device] = torch.zeros(shape, dtype=torch.int64, device=device)
        return self._buffers[device]

    def trace(self) -> dict[str, object]:
        """In the Trace Event format: a process for each block, and a thread for each phase."""
        events: list[dict[str, object]] = []
        dropped = 0
        for buffer in self._buffers.values():
            if buffer.is_cuda:
                torch.cuda.synchronize(buffer.device)
            count = int(buffer[0, 0])
            dropped += max(count - self._capacity, 0)
            records = buffer[1 : 1 + count].tolist()
            origin = min((begin for _, _, begin, _ in records), default=0)
            first_pid = len(events)
            for block in sorted({block for _, block, _, _ in records}):
                name = {"name": f"{buffer.device} block {block}"}
                events.append(
                    {"ph": "M", "name": "process_name", "pid": first_pid + block, "args": name}
                )
            events += [
                {
                    "ph": "X",
                    "name": _KINDS[kind],
                    "pid": first_pid + block,
                    "tid": (first_pid + block) * len(_KINDS) + kind + 1,
                    "ts": (begin - origin) / 1e3,
                    "dur": (end - begin) / 1e3,
                }
                for kind, block, begin, end in records
            ]
        return {"traceEvents": events, "displayTimeUnit": "ns", "droppedSpans": dropped}


@contextmanager
def profile_attention(path: str | os.PathLike[str], *, max_spans: int = 1 << 20) -> Iterator[None]:
    """Records each block's load, compute and merge spans, and writes a trace that Perfetto opens.

    Inside the block, `mla_attention` runs a separate build of its kernels that reads the clock;
    outside, that code does not exist. Spans past `max_spans` are counted in the file's
    "droppedSpans".
    """
    if max_spans < 1:
        raise ValueError(f"profile_attention: max_spans must be at least 1, got {max_spans}")
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(f"profile_attention: there is no folder {Path(path).parent}")
    outer, recorder = Recorder.current, Recorder(max_spans)
    Recorder.current = recorder
    try:
        yield
    finally:
        Recorder.current = outer
    Path(path).write_text(json.dumps(recorder.trace()))
