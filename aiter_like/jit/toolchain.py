"""Finds the compilers and the HIP runtime, and spells the command lines."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

import torch

from aiter_like.jit.recipe import Compiler, Unit
from aiter_like.jit.target import Target

_GET_NVCC = (
    "with a torch for CUDA 13, `pip install '.[cuda]'` in aiter_like's folder brings one. "
    "Or install the CUDA toolkit, then put nvcc on PATH or set CUDA_HOME"
)
_GET_ROCM = (
    "install ROCm 7, which has clang 20 or later, then put amdclang++ or hipcc on PATH or set "
    "ROCM_PATH"
)


class BuildError(RuntimeError):
    """A native module could not be built."""


def _programs(candidates: Iterable[str | Path]) -> list[str]:
    return [os.path.abspath(found) for found in map(shutil.which, candidates) if found]


def _first_program(candidates: Iterable[str | Path]) -> str | None:
    return next(iter(_programs(candidates)), None)


def _in_package(package: str, pattern: str) -> list[str]:
    """Files that pip installed in a package, which is not imported."""
    spec = find_spec(package)
    folders = (spec and spec.submodule_search_locations) or ()
    return [str(path) for folder in folders for path in Path(folder).glob(pattern)]


def _in_root(variable: str, places: Iterable[str]) -> str | None:
    """The compiler in the folder that `variable` names, if it is set. A wrong one is an error."""
    if not (root := os.environ.get(variable)):
        return None
    if found := _first_program(Path(root, place).expanduser() for place in places):
        return found
    raise BuildError(f"{variable} is {root!r}, which has no {' or '.join(places)}")


def host_compiler() -> tuple[str, ...]:
    """CXX, which may have arguments, else g++ or clang++."""
    if chosen := os.environ.get("CXX", "").strip():
        program, *arguments = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        if found := _first_program([program]):
            return (found, *arguments)
        raise BuildError(f"CXX is {chosen!r}, which is not a program")
    if found := _first_program(["g++", "clang++", "c++"]):
        return (found,)
    raise BuildError(
        "aiter_like needs a C++20 compiler and found none: install g++ "
        "(on Debian and Ubuntu, `apt install g++`), or set CXX"
    )


def nvcc(least: tuple[int, ...] = ()) -> str:
    """CUDA_HOME's; else the system's, or pip's if the system has none of version `least`."""
    # pip's must be of torch's major version, or the driver may be too old for what it builds.
    major = (torch.version.cuda or "*").partition(".")[0]
    wheels = _in_package("nvidia", f"cu{major}/bin/nvcc")
    chosen = _in_root("CUDA_HOME", ["bin/nvcc"])
    candidates = [chosen] if chosen else _programs(["nvcc", "/usr/local/cuda/bin/nvcc", *wheels])
    if not candidates:
        raise BuildError(f"aiter_like needs nvcc for NVIDIA GPUs and found none: {_GET_NVCC}")
    found = next((c for c in candidates if not least or _release(c) >= least), candidates[0])
    real = Path(found).resolve()  # nvcc looks for its toolkit beside the path that it was run by
    return str(real) if real.name == "nvcc" else found


def rocm_clang() -> str:
    """ROCM_PATH's; else that of AMD's wheels, since torch then runs on those; else the system's."""
    places = ["llvm/bin/clang++", "lib/llvm/bin/clang++", "bin/amdclang++", "bin/hipcc"]
    wheels = _in_package("_rocm_sdk_core", "lib/llvm/bin/clang++")
    usual = [*wheels, "amdclang++", "hipcc", *(f"/opt/rocm/{place}" for place in places)]
    if found := _in_root("ROCM_PATH", places) or _first_program(usual):
        return found
    raise BuildError(f"aiter_like needs ROCm's compiler for AMD GPUs and found none: {_GET_ROCM}")


def _device_compiler(target: Target) -> str:
    least = target.hardware.least_compiler
    is_cuda = target.vendor == "cuda"
    found, name, advice = (
        (nvcc(least), "nvcc", _GET_NVCC) if is_cuda else (rocm_clang(), "clang", _GET_ROCM)
    )
    if _release(found) < least:
        needed, has = (".".join(map(str, numbers)) for numbers in (least, _release(found)))
        raise BuildError(
            f"{target.arch} needs {name} {needed} or later, but {found} is {has}: {advice}"
        )
    return found


@cache
def _version_text(command: tuple[str, ...]) -> str:
    reply = subprocess.run([*command, "--version"], capture_output=True, text=True, check=False)
    if reply.returncode != 0 or not re.search(r"\d+\.\d+", reply.stdout):
        raise BuildError(f"`{shlex.join(command)} --version` failed: {reply.stderr.strip()}")
    return reply.stdout


def version(command: tuple[str, ...]) -> str:
    """The compiler's version line, less its first word, which is whatever name it was run by."""
    lines = _version_text(command).splitlines()
    return next(line for line in lines if re.search(r"\d+\.\d+", line)).partition(" ")[2]


def _release(compiler: str) -> tuple[int, ...]:
    """The major and minor version of nvcc, or of the clang behind any of ROCm's drivers."""
    found = re.search(r"(?:release|clang version) (\d+)\.(\d+)", _version_text((compiler,)))
    if not found:
        raise BuildError(f"{compiler} is neither nvcc nor clang: {version((compiler,))}")
    return int(found[1]), int(found[2])


def loaded_hip_runtime() -> Path | None:
    """The libamdhip64 in this process. A ROCm build of torch loads one when it is imported."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    found = re.search(r" (/.*/libamdhip64\.so[\w.-]*)$", maps, re.MULTILINE)
    return Path(found[1]) if found else None


def hip_major(runtime: Path) -> str:
    """The copy that torch's own wheels carry has no version in its name."""
    numbers = runtime.resolve().name.partition(".so.")[2] or torch.version.hip or ""
    return numbers.partition(".")[0]


@dataclass(frozen=True)
class Toolchain:
    target: Target
    host: tuple[str, ...]
    device: str | None

    @classmethod
    def find(cls, target: Target) -> "Toolchain":
        device = None if target.simulated else _device_compiler(target)
        return cls(target, host_compiler(), device)

    def identity(self, compiler: Compiler) -> str:
        """Changes when the compiler does, and not with its path."""
        parts = [version(self.host), *self.host[1:]]
        if compiler == "python":
            import pybind11

            parts.append(pybind11.__version__)
        elif compiler == "device" and self.device:
            parts.append(version((self.device,)))
        return " ".join(parts)

    def module_identity(self) -> list[str]:
        """All that a module depends on besides its recipe."""
        parts = [self.identity("python"), self.identity("device")]
        if self.device and self.target.vendor == "hip":
            parts.append(hip_major(self.hip_runtime()))
        return parts

    def hip_runtime(self) -> Path:
        """torch's, or its streams would mean nothing to us. With no such torch, the compiler's."""
        # AMD's wheels have no libamdhip64.so, only the name with a version.
        patterns = ("lib*/libamdhip64.so.*", "lib/*-linux-gnu/libamdhip64.so.*")
        beside = (path for pattern in patterns for path in self._around_compiler(pattern))
        if found := loaded_hip_runtime() or next(beside, None):
            return found
        raise BuildError(
            f"torch has not loaded a HIP runtime, and the ROCm of {self.device} has no "
            "libamdhip64: install ROCm's runtime too, or set ROCM_PATH"
        )

    def _around_compiler(self, pattern: str) -> list[Path]:
        """Matches in the folders that may be the root of the compiler's install, nearest first."""
        device = Path(self.device or "")
        roots = [*device.parents[:4], *device.resolve().parents[:4]]
        return [path for root in roots for path in sorted(root.glob(pattern))]

    def command_for(self, unit: Unit) -> list[str]:
        """To be run in a folder laid out like csrc, with an output added."""
        return [*self._compiler(unit.compiler), *unit.flags, "-c", unit.source]

    def _compiler(self, compiler: Compiler) -> list[str]:
        if compiler == "python":
            import pybind11

            headers = [pybind11.get_include(), sysconfig.get_path("include"), _torch("include")]
            if not Path(headers[1], "Python.h").exists():
                raise BuildError(f"{headers[1]} has no Python.h: install python3-dev or its like")
            return [*self.host, *(part for folder in headers for part in ("-isystem", folder))]
        if compiler == "host" or not self.device:
            return list(self.host)
        if self.target.vendor == "cuda":
            # nvcc takes one program, which in a CXX of "ccache g++ -w" is g++.
            programs = takewhile(lambda word: not word.startswith("-"), self.host)
            return [self.device, "-ccbin", _first_program([*programs][::-1]) or self.host[0]]
        # AMD's wheels keep the device libraries where clang does not look.
        for found in self._around_compiler("lib/llvm/amdgcn/bitcode"):
            root = found.parents[3]
            return [self.device, f"--rocm-path={root}", f"--rocm-device-lib-path={found}"]
        return [self.device]

    def link_command(self, objects: Iterable[str] = ()) -> list[str]:
        if not self.device:
            return [*self.host, *objects]
        if self.target.vendor == "cuda":
            libraries = Path(self.device).parents[1] / "lib"  # where NVIDIA's wheels have them
            return [*self._compiler("device"), f"-L{libraries}", *objects]
        return [*self.host, *objects, str(self.hip_runtime())]

    def sanitizer_preload(self) -> str:
        """LD_PRELOAD for a Python process that loads sanitized modules."""
        is_clang = "clang" in version(self.host)
        asan = f"libclang_rt.asan-{os.uname().machine}.so" if is_clang else "libasan.so"
        ask = [[*self.host, f"-print-file-name={name}"] for name in (asan, "libstdc++.so.6")]
        return ":".join(subprocess.check_output(command, text=True).strip() for command in ask)


def _torch(folder: str) -> str:
    return str(Path(torch.__file__).parent / folder)
