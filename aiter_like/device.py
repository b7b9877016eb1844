"""Questions about GPUs. This is the only user of cuda-python and hip-python.

What an op needs in order to run comes from torch, so ops work without either extra.
"""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from aiter_like.jit.target import ARCHITECTURES, architecture, target_for


@dataclass(frozen=True)
class GPUInfo:
    name: str
    arch: str
    compute_units: int
    l2_bytes: int
    peak_bandwidth: float  # bytes per second, from the memory clock and bus width
    driver_version: int


def best_device() -> torch.device:
    """The current GPU, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def native_e4m3(device: torch.device) -> torch.dtype:
    """The e4m3 format that the GPU converts. aiter's ops use it where no tensor names one."""
    is_amd = torch.version.hip and device.type == "cuda"
    row = ARCHITECTURES.get(architecture(device).partition(":")[0]) if is_amd else None
    return row.fp8 if row and row.fp8 else torch.float8_e4m3fn


def last_level_cache_bytes(device: torch.device) -> int:
    """L2, or on AMD the Infinity Cache behind it."""
    l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    return max(int(l2_bytes), target_for(device).hardware.infinity_cache_mib << 20)


def describe(device: torch.device) -> GPUInfo:
    """Asks the vendor's runtime about a GPU. Needs the `cuda` or `hip` extra."""
    extra = "hip" if torch.version.hip else "cuda"
    if find_spec(extra) is None:
        raise RuntimeError(f"describing the GPU needs {extra}-python: `pip install {extra}-python`")
    ask = _ask_hip if torch.version.hip else _ask_cuda
    units, l2_bytes, memory_khz, bus_bits, driver = map(_value, ask(device.index or 0))
    transfers = target_for(device).hardware.memory_transfers
    return GPUInfo(
        name=torch.cuda.get_device_name(device),
        arch=architecture(device),
        compute_units=units,
        l2_bytes=l2_bytes,
        peak_bandwidth=transfers * memory_khz * 1e3 * bus_bits / 8,
        driver_version=driver,
    )


def _value(reply: tuple[Any, int]) -> int:
    status, value = reply
    if int(status) != 0:
        raise RuntimeError(f"the GPU runtime refused a query: {status.name}")
    return int(value)


def _ask_cuda(index: int) -> list[tuple[Any, int]]:
    from cuda.bindings import runtime

    names = ("MultiProcessorCount", "L2CacheSize", "MemoryClockRate", "GlobalMemoryBusWidth")
    attributes = [getattr(runtime.cudaDeviceAttr, f"cudaDevAttr{name}") for name in names]
    return [
        *(runtime.cudaDeviceGetAttribute(attribute, index) for attribute in attributes),
        runtime.cudaDriverGetVersion(),
    ]


def _ask_hip(index: int) -> list[tuple[Any, int]]:
    from hip import hip

    names = ("MultiprocessorCount", "L2CacheSize", "MemoryClockRate", "MemoryBusWidth")
    attributes = [getattr(hip.hipDeviceAttribute_t, f"hipDeviceAttribute{name}") for name in names]
    return [
        *(hip.hipDeviceGetAttribute(attribute, index) for attribute in attributes),
        hip.hipDriverGetVersion(),
    ]
