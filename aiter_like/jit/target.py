"""What a module is built for: a GPU architecture, real or simulated."""

import os
import re
from dataclasses import dataclass, replace
from typing import Literal

import torch

from aiter_like import _env

Vendor = Literal["cuda", "hip"]


@dataclass(frozen=True)
class Architecture:
    name: str  # which is also what the compiler is asked for: sm90a is sm_90a
    vendor: Vendor
    least_compiler: tuple[int, ...]  # the version of nvcc, or of ROCm's clang
    shared_kib: int  # the most that a block can have
    wave_size: int
    fp8: torch.dtype | None  # the e4m3 format that the hardware converts
    folders: tuple[str, ...] = ()  # in the vendor's tree, with kernels that only it gets
    simulated: bool = False  # whether the simulator can run it
    infinity_cache_mib: int = 0  # behind L2. The runtime does not report it
    memory_transfers: int = 2  # in a cycle of the memory clock that the runtime reports

    @property
    def number(self) -> int:
        """90 for sm90a, 942 for gfx942."""
        return int(re.sub(r"\D", "", self.name))

    @property
    def flag(self) -> str:
        if self.vendor == "hip":
            return f"--offload-arch={self.name}"
        code = self.name.removeprefix("sm")
        return f"-gencode=arch=compute_{code},code=sm_{code}"

    @property
    def has_portable_build(self) -> bool:
        """Whether it can also be built without its own kernels."""
        return self.vendor == "cuda" and bool(self.folders)


_OCP, _FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz

# One row for each kind of GPU. A name that ends in "a" may use instructions that no other has.
ARCHITECTURES = {
    row.name: row
    for row in (
        Architecture("sm80", "cuda", (12, 4), 163, 32, None, simulated=True),
        Architecture("sm86", "cuda", (12, 4), 99, 32, None),
        Architecture("sm87", "cuda", (12, 4), 163, 32, None),
        Architecture("sm89", "cuda", (12, 4), 99, 32, _OCP),
        Architecture("sm90a", "cuda", (12, 4), 227, 32, _OCP, ("sm90",), simulated=True),
        Architecture("sm100a", "cuda", (12, 8), 227, 32, _OCP),
        Architecture("sm103", "cuda", (12, 9), 227, 32, _OCP),
        Architecture("sm110", "cuda", (13, 0), 227, 32, _OCP),
        Architecture("sm120", "cuda", (12, 8), 99, 32, _OCP),
        Architecture("sm121", "cuda", (12, 9), 99, 32, _OCP),
        Architecture("gfx942", "hip", (18,), 64, 64, _FNUZ, ("gfx942",), simulated=True,
                     infinity_cache_mib=256, memory_transfers=4),
        Architecture("gfx950", "hip", (20,), 160, 64, _OCP, ("gfx950",), simulated=True,
                     infinity_cache_mib=256, memory_transfers=4),
    )
}  # fmt: skip
AMD_ARCHS = tuple(name for name, row in ARCHITECTURES.items() if row.vendor == "hip")
SIMULATED_ARCHS = tuple(sorted(name for name, row in ARCHITECTURES.items() if row.simulated))
_TRAITS = ("portable", "simulated", "sanitized")


def parse_arch(text: str) -> str:
    """The table's name for a kind of GPU: "SM90", "9.0a" and "sm_90" are all "sm90a"."""
    names = [text.strip().lower().partition(":")[0]]
    if nvidia := re.fullmatch(r"(?:sm|compute)?[_-]?(\d+)\.?(\d)[af]?", names[0]):
        names = [f"sm{nvidia[1]}{nvidia[2]}{suffix}" for suffix in ("", "a", "f")]
    for name in names:
        if name in ARCHITECTURES:
            return name
    known = ", ".join(ARCHITECTURES)
    raise ValueError(f"unsupported GPU architecture {text!r}; aiter_like supports {known}")


def architecture(device: torch.device) -> str:
    """The GPU's architecture as its vendor spells it: "9.0", or "gfx942:sramecc+:xnack-"."""
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName)
    return f"{properties.major}.{properties.minor}"


@dataclass(frozen=True)
class Target:
    arch: str
    simulated: bool = False
    sanitized: bool = False  # with AddressSanitizer and UBSan; simulated targets only
    portable: bool = False  # leave out the architecture's own kernels

    @property
    def hardware(self) -> Architecture:
        return ARCHITECTURES[self.arch]

    @property
    def vendor(self) -> Vendor:
        return self.hardware.vendor

    @property
    def folders(self) -> tuple[str, ...]:
        return () if self.portable else self.hardware.folders

    def __str__(self) -> str:
        return "-".join([self.arch, *(name for name in _TRAITS if getattr(self, name))])


def parse_targets(text: str) -> list[Target]:
    """Targets as they print themselves, such as "sm90a,gfx942-simulated"."""
    return list(dict.fromkeys(map(_parse_target, re.split(r"[,;\s]+", text.strip(",; ")))))


def _parse_target(text: str) -> Target:
    arch, *traits = re.split(rf"-({'|'.join(_TRAITS)})", text.lower())
    target = Target(parse_arch(arch), **{name: name in traits for name in _TRAITS})
    if any(traits[1::2]) or (target.sanitized and not target.simulated):
        raise ValueError(f"{text!r} is not ARCH[-portable][-simulated[-sanitized]]")
    if target.portable and not target.hardware.has_portable_build:
        raise ValueError(f"{text!r}: {target.arch} has no separate portable build")
    if target.simulated and not target.hardware.simulated:
        raise ValueError(f"{text!r}: the simulator runs {', '.join(SIMULATED_ARCHS)}")
    return target


def target_for(device: torch.device) -> Target:
    """The target that runs tensors on `device`."""
    if device.type == "cuda":
        target = Target(parse_arch(architecture(device)))
    elif device.type == "cpu":
        name = os.environ.get("AITER_LIKE_SIM_ARCH") or "gfx942"
        try:
            arch = parse_arch(name)
        except ValueError:
            arch = name
        if arch not in SIMULATED_ARCHS:
            raise ValueError(
                f"AITER_LIKE_SIM_ARCH must be one of {', '.join(SIMULATED_ARCHS)}, got {name!r}"
            )
        target = Target(arch, simulated=True, sanitized=_env.flag("AITER_LIKE_SIM_SANITIZE"))
    else:
        raise ValueError(f"aiter_like runs on cuda and cpu tensors, got {device}")
    portable = target.hardware.has_portable_build and _env.flag("AITER_LIKE_PORTABLE")
    return replace(target, portable=portable)
