"""Builds families for any GPU and lists what each kernel uses. A spill is a failure.

python -m build_tools.resources [--arch sm90a,gfx942] [--clang 20] [FAMILY ...]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from aiter_like.jit.build import build, build_all, object_path
from aiter_like.jit.catalog import default_modules
from aiter_like.jit.recipe import Recipe
from aiter_like.jit.target import AMD_ARCHS, ARCHITECTURES, Target, parse_arch
from aiter_like.jit.toolchain import Toolchain, rocm_clang
from aiter_like.ops.attention.variants import DEFINES
from build_tools.toolchains import ROCM_BY_CLANG, activate

CI_ARCHS = ("sm90a", "gfx942", "gfx950")
CI_VARIANTS = [(arch, DEFINES[torch.bfloat16, 256]) for arch in AMD_ARCHS]  # see hot_loops.py
ALL_ARCHS = tuple(ARCHITECTURES)

# What each vendor's compiler prints: a kernel's first line, then its figures, which are summed.
_PATTERNS = {
    "cuda": (
        r"Compiling entry function '(\w+)'",
        r"Used (\d+) registers",
        r"(\d+) bytes (?:stack frame|spill stores)",
    ),
    "hip": (
        r"Function Name: (\w+)",
        r"remark: +[AV]GPRs: (\d+)",
        r"(?:ScratchSize \[bytes/lane\]|VGPRs Spill): (\d+)",
    ),
}


@dataclass(frozen=True)
class KernelResources:
    name: str
    registers: int  # vector registers per thread
    shared_bytes: int
    spilled: int  # anything that a thread keeps in memory: spills and indexed arrays


def ci_modules(families: Sequence[str] = ()) -> list[Recipe]:
    """What CI has time for: each family's main module for all of CI_ARCHS, and CI_VARIANTS."""
    recipes = default_modules(map(Target, CI_ARCHS), families)
    return [r for r in recipes if not r.defines or (r.target.arch, r.defines) in CI_VARIANTS]


def clang_20_modules(families: Sequence[str] = ()) -> list[Recipe]:
    """What CI also builds with clang 20: by default the modules whose registers are tightest."""
    recipes = default_modules([Target("gfx942")], families or ("attention", "mla"))
    return [recipe for recipe in recipes if not recipe.defines]


def _device_objects(recipe: Recipe) -> list[Path]:
    build(recipe)
    toolchain = Toolchain.find(recipe.target)
    return [object_path(unit, toolchain) for unit in recipe.units if unit.compiler == "device"]


def compiler_log(recipe: Recipe) -> str:
    return "".join(path.with_suffix(".log").read_text() for path in _device_objects(recipe))


def kernel_resources(recipe: Recipe) -> list[KernelResources]:
    start, *figures = _PATTERNS[recipe.target.vendor]
    _, *parts = re.split(start, compiler_log(recipe))
    names = subprocess.check_output(["c++filt"], input="\n".join(parts[::2]), text=True)
    kernels = []
    for symbol, name, text in zip(parts[::2], names.splitlines(), parts[1::2], strict=True):
        short = re.sub(r"aiter_like::|\(anonymous namespace\)::", "", name)
        # entry<Kernel, shared bytes, Params>
        entry = re.match(r"void entry<(.*), (\d+), \D", short)
        assert entry, f"{name} was not launched through launch_kernel"
        registers, spilled = (sum(map(int, re.findall(figure, text))) for figure in figures)
        if spilled and recipe.target.vendor == "hip":
            # LLVM may keep a stack slot for scalars that it then held in lanes of a register.
            code = amd_disassembly(recipe, f"--disassemble-symbols={symbol}")
            assert "s_endpgm" in code, f"{name} was not found in the module"
            spilled *= "scratch_" in code
        kernels.append(KernelResources(entry[1], registers, int(entry[2]), spilled))
    return kernels


def spills(recipe: Recipe, kernels: Sequence[KernelResources]) -> list[str]:
    """Hopper's profiling build may keep two words in memory. It touches them between spans."""
    allowed = 24 if recipe.target.arch == "sm90a" and "AL_PROFILE" in recipe.defines else 0
    return [kernel.name for kernel in kernels if kernel.spilled > allowed]


def amd_disassembly(recipe: Recipe, option: str = "--demangle") -> str:
    objdump = Path(rocm_clang()).resolve().with_name("llvm-objdump")
    with tempfile.TemporaryDirectory() as folder:
        # The GPU's code is an ELF file inside the host's. LLVM 20's objdump cannot unpack it.
        for path in _device_objects(recipe):
            _, magic, rest = path.read_bytes()[1:].partition(b"\x7fELF")
            if magic:
                Path(folder, path.name).write_bytes(magic + rest)
        images = sorted(Path(folder).iterdir())
        return subprocess.run(  # objdump warns of each image that lacks a symbol asked for
            [objdump, "--disassemble", option, *images], capture_output=True, check=True, text=True
        ).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", metavar="FAMILY")
    parser.add_argument("--arch", help="separated by commas, or 'all'. Default: what CI builds")
    parser.add_argument("--clang", type=int, choices=ROCM_BY_CLANG, help="for AMD. Default: 22")
    parser.add_argument("--disassemble", action="store_true", help="print AMD machine code instead")
    options = parser.parse_args()
    activate()
    if options.clang:
        os.environ["ROCM_PATH"] = str(ROCM_BY_CLANG[options.clang])
    if options.arch:
        archs = ALL_ARCHS if options.arch == "all" else map(parse_arch, options.arch.split(","))
        recipes = default_modules(map(Target, archs), options.families)
    else:
        recipes = (clang_20_modules if options.clang == 20 else ci_modules)(options.families)
    build_all(recipes)
    spilling = []
    for recipe in recipes:
        if options.disassemble:
            print(amd_disassembly(recipe))
            continue
        kernels = kernel_resources(recipe)
        print(f"\n{recipe}\nregisters  shared  spilled  kernel")
        for k in kernels:
            print(f"{k.registers:9}  {k.shared_bytes:6}  {k.spilled:7}  {k.name}")
        spilling += spills(recipe, kernels)
    if spilling:
        sys.exit(f"{len(spilling)} kernels spill")


if __name__ == "__main__":
    main()
