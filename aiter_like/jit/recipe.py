"""Which files and flags make a module. Nothing here needs a compiler.

A family's sources are found by its name: the file `<family>.*` or the files in the folder
`<family>/`, in bind/, in the vendor's tree, and in portable/, which both vendors compile.
"""

import hashlib
import posixpath
import re
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from aiter_like.jit.target import Target

_PACKAGE = Path(__file__).resolve().parent.parent
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

_INCLUDE = re.compile(rb'^\s*#\s*include\s*([<"])([^>"]+)[>"]', re.MULTILINE)
# A source that reaches this line is compiled once for each word, in parallel, with AL_INSTANCE set
# to it. `// AL_INSTANCES(sm90):` adds words for the architectures that have that kernel folder.
_INSTANCES = re.compile(rb"^// AL_INSTANCES(?:\((\w+)\))?:(.*)$", re.MULTILINE)
# A source that reaches this line needs these others, whose objects several modules then share.
_LINKS = re.compile(rb"^// AL_LINKS:(.*)$", re.MULTILINE)

_HOST_FLAGS = ("-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing")
_SANITIZE = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")

# "python" is the host compiler with Python's, pybind11's and DLPack's headers in reach.
Compiler = Literal["python", "host", "device"]


def digest(*parts: str | bytes) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hashed.hexdigest()[:24]


def families() -> list[str]:
    return sorted({path.stem for path in (CSRC / "bind").iterdir()} - {"core"})


@dataclass(frozen=True)
class Unit:
    """One run of a compiler. Paths are relative to csrc."""

    source: str
    compiler: Compiler
    flags: tuple[str, ...]
    files: Mapping[str, bytes]  # the source and each of our headers that it reaches

    @cached_property
    def key(self) -> str:
        abi = sysconfig.get_config_var("SOABI" if self.compiler == "python" else "MULTIARCH")
        contents = (part for item in sorted(self.files.items()) for part in item)
        return digest(self.source, str(abi), *self.flags, *contents)


@dataclass(frozen=True)
class Recipe:
    family: str
    target: Target
    defines: tuple[str, ...] = ()
    source_dir: Path | None = None  # laid out like csrc, and searched before it

    def __str__(self) -> str:
        return "-".join([self.family, *map(str.lower, self.defines), str(self.target)])

    @cached_property
    def key(self) -> str:
        """Covers everything but the compilers."""
        return digest(*self.link_flags, *(unit.key for unit in self.units))

    @property
    def link_flags(self) -> tuple[str, ...]:
        if self.target.simulated:
            return ("-shared", *(_SANITIZE if self.target.sanitized else ()))
        if self.target.vendor == "hip":
            return ("-shared",)
        return ("-shared", "-cudart=static", "--no-device-link", "-Xlinker=--exclude-libs,ALL")

    @cached_property
    def units(self) -> list[Unit]:
        target = self.target
        suffix = {"cuda": "cu", "hip": "hip"}[target.vendor]
        kernels = self._find(target.vendor, suffix) + self._find("portable", "cu")
        bindings = self._find("bind", "cpp")
        if not kernels or not bindings:
            raise ValueError(
                f"the family {self.family!r} needs bind/{self.family}.cpp and "
                f"{target.vendor}/{self.family}.{suffix} in {self._roots[0]}"
            )

        defines = tuple(f"-D{define}" for define in self.defines)
        compiler: Compiler = "host" if target.simulated else "device"
        host = (*_HOST_FLAGS, "-Iinclude")
        # A first call waits longest for pybind11, which -O1 compiles in three quarters of the time.
        units = [self._unit("bind/core/module.cpp", "python", (*host, "-O1"))]
        for source in kernels:
            unit = self._unit(source, compiler, (*self._kernel_flags(), *defines))
            units += [*self._instances(unit), *self._linked(unit)]
        runtime = f"{target.vendor}/platform/runtime.{suffix}"
        units.append(self._unit(runtime, compiler, self._kernel_flags()))
        for source in [*bindings, "bind/core/call.cpp", "bind/core/check.cpp"]:
            units.append(self._unit(source, "host", (*host, "-O2")))
        if target.simulated:
            # A fortified longjmp refuses to change stacks.
            flags = (*_HOST_FLAGS, "-O3", "-U_FORTIFY_SOURCE", *self._sanitizer_flags())
            engine = sorted(f"sim/{path.name}" for path in (CSRC / "sim").glob("*.cpp"))
            units += [self._unit(source, "host", flags) for source in engine]
        return list({unit.key: unit for unit in units}.values())  # two sources may link one file

    def _sanitizer_flags(self) -> tuple[str, ...]:
        # -Og and frame pointers let the engine tell one shuffle in the source from another.
        flags = (*_SANITIZE, "-DAL_SANITIZED", "-Og", "-g1", "-fno-omit-frame-pointer")
        return flags if self.target.sanitized else ()

    def _kernel_flags(self) -> tuple[str, ...]:
        target = self.target
        common = (
            f"-I{target.vendor}",
            f"-I{target.vendor}/platform",
            "-Iinclude",
            f"-DAL_ARCH={target.hardware.number}",
            f"-DAL_SHARED_KIB={target.hardware.shared_kib}",
            f"-DAL_HOPPER_KERNELS={int('sm90' in target.folders)}",
        )
        if target.simulated:
            stand_ins = ("-Isim", f"-Isim/{target.vendor}")
            options = ("-xc++", "-O1", "-Wno-psabi", "-DAL_SIMULATED", *self._sanitizer_flags())
            return (*_HOST_FLAGS, *stand_ins, *common, *options)
        if target.vendor == "hip":
            return (
                *_HOST_FLAGS,
                *common,
                "-xhip",
                "-O3",
                "-fno-slp-vectorize",  # packed fp32 wants other register pairs than MFMA does
                target.hardware.flag,
                "-Rpass-analysis=kernel-resource-usage",
            )
        return (
            *common,
            *("-std=c++20", "-O3", target.hardware.flag, "-Xptxas=-v"),
            "--expt-relaxed-constexpr",
            "-Xcompiler=" + ",".join(_HOST_FLAGS[1:]),
        )

    @property
    def _roots(self) -> tuple[Path, ...]:
        return (self.source_dir, CSRC) if self.source_dir else (CSRC,)

    def _find(self, folder: str, suffix: str) -> list[str]:
        root = self._roots[0]
        patterns = (f"{folder}/{self.family}.{suffix}", f"{folder}/{self.family}/*.{suffix}")
        return sorted(str(path.relative_to(root)) for each in patterns for path in root.glob(each))

    @cached_property
    def _contents(self) -> dict[str, bytes | None]:
        return {}

    def _read(self, path: str) -> bytes | None:
        """Reads each file once, so that the key and the build see the same bytes."""
        if path not in self._contents:
            found = (root / path for root in self._roots if (root / path).is_file())
            self._contents[path] = next(map(Path.read_bytes, found), None)
        return self._contents[path]

    def _instances(self, unit: Unit) -> list[Unit]:
        words = [
            word
            for text in unit.files.values()
            for folder, line in _INSTANCES.findall(text)
            if not folder or folder.decode() in self.target.folders
            for word in line.decode().split()
        ]
        flags = [(*unit.flags, f"-DAL_INSTANCE={word}") for word in words]
        return [replace(unit, flags=each) for each in flags] or [unit]

    def _linked(self, unit: Unit) -> list[Unit]:
        """They get only the defines that their files name."""
        linked = []
        for line in _LINKS.findall(b"\n".join(unit.files.values())):
            for source in line.decode().split():
                plain = self._unit(source, unit.compiler, self._kernel_flags())
                text = b"".join(plain.files.values())
                named = [f"-D{d}" for d in self.defines if d.partition("=")[0].encode() in text]
                linked.append(replace(plain, flags=(*plain.flags, *named)))
        return linked

    def _unit(self, source: str, compiler: Compiler, flags: tuple[str, ...]) -> Unit:
        search_path = [flag[2:] for flag in flags if flag.startswith("-I")]
        files: dict[str, bytes] = {}

        def visit(path: str) -> bool:
            text = None if path.startswith(("/", "..")) else self._read(path)
            if text is not None and path not in files:
                files[path] = text
                for bracket, name in _INCLUDE.findall(text):
                    beside = [posixpath.dirname(path)] if bracket == b'"' else []
                    for folder in beside + search_path:
                        if visit(posixpath.normpath(posixpath.join(folder, name.decode()))):
                            break
            return text is not None

        visit(source)
        return Unit(source, compiler, flags, files)
