"""Every family builds for the real GPUs, through the JIT that their users run."""

import os
import re
import subprocess
import sys

import pytest
import torch

from aiter_like.jit.build import build
from aiter_like.jit.catalog import default_modules
from aiter_like.jit.loader import import_file
from aiter_like.jit.recipe import Recipe
from aiter_like.jit.target import AMD_ARCHS, Target
from aiter_like.jit.toolchain import BuildError, Toolchain
from build_tools.hot_loops import UNITS, estimate, loops
from build_tools.resources import (
    ALL_ARCHS,
    amd_disassembly,
    ci_modules,
    clang_20_modules,
    compiler_log,
    kernel_resources,
    spills,
)
from build_tools.toolchains import ROCM_BY_CLANG

pytestmark = pytest.mark.host

EVERYTHING = os.environ.get("AITER_LIKE_TEST_ALL_ARCHS")
RECIPES = default_modules(map(Target, ALL_ARCHS)) if EVERYTHING else ci_modules()
CLANG_20_RECIPES = default_modules(map(Target, AMD_ARCHS)) if EVERYTHING else clang_20_modules()


def require_compiler(target):
    try:
        Toolchain.find(target)
    except BuildError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{error}. `./run toolchains` installs one")
    return target


def python_with_hip(runtime, code, *arguments, **variables):
    """Runs `code` with the runtime loaded first, as a ROCm build of torch has it."""
    environment = {**os.environ, "LD_PRELOAD": str(runtime.resolve()), **variables}
    command = [sys.executable, "-c", code, *arguments]
    reply = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert reply.returncode == 0, reply.stderr
    return reply.stdout


IMPORT = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("native", sys.argv[1])
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
print(callable(module.bind))
"""


def check_module(recipe):
    toolchain = Toolchain.find(require_compiler(recipe.target))
    if recipe.target.vendor == "hip" and not torch.version.hip:
        assert python_with_hip(toolchain.hip_runtime(), IMPORT, build(recipe)) == "True\n"
    else:
        assert callable(import_file(build(recipe)).bind)
    kernels = kernel_resources(recipe)
    assert kernels
    assert all(kernel.registers > 0 for kernel in kernels)
    assert spills(recipe, kernels) == []
    assert "wgmma.mma_async instructions are serialized" not in compiler_log(recipe)


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_compiles_links_and_imports_without_spills(recipe):
    check_module(recipe)


@pytest.mark.parametrize("recipe", CLANG_20_RECIPES, ids=str)
def test_so_does_clang_20(recipe, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(ROCM_BY_CLANG[20]))
    check_module(recipe)


# The JIT finds the compiler, builds and loads. The call then reaches a runtime that has no GPU.
FIRST_CALL = """
import os, torch
from aiter_like.jit import build, loader, recipe, target, toolchain
del os.environ["LD_PRELOAD"]  # the compilers must not inherit it
print(toolchain.rocm_clang(), toolchain.loaded_hip_runtime(), sep="\\n")
module = loader.import_file(build.build(recipe.Recipe("floor", target.Target("gfx942"))))
try:
    module.bind("move_bytes", "move_bytes", ["source", "destination"])(*torch.zeros(2, 1, 4))
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize("layout", ["/opt/rocm", "wheels"])
def test_a_first_call_reaches_a_real_hip_runtime(layout, monkeypatch):
    root = ROCM_BY_CLANG[20 if layout == "wheels" else 22]
    monkeypatch.setenv("ROCM_PATH", str(root))
    runtime = Toolchain.find(require_compiler(Target("gfx942"))).hip_runtime()
    variables = {"HIP_VISIBLE_DEVICES": "-1"}
    if layout == "wheels":  # found by importing, with no variable set
        variables |= {"ROCM_PATH": "", "PYTHONPATH": os.pathsep.join([str(root.parent), *sys.path])}
    compiler, loaded, error = python_with_hip(runtime, FIRST_CALL, **variables).splitlines()
    assert compiler.startswith(str(root))
    assert loaded == str(runtime.resolve())
    assert "no ROCm-capable device" in error


INSTRUCTIONS = {
    ("cache", "gfx942"): ["global_load_dwordx4", "v_cvt_pk_fp8_f32", "_dpp"],
    ("cache", "gfx950"): ["global_load_dwordx4", "v_cvt_pk_fp8_f32", "v_cvt_pk_bf16_f32"],
    ("mla", "gfx942"): [
        "global_load_dwordx4",
        "ds_read_b128",
        "v_mfma_f32_16x16x16_bf16",
        "v_mfma_f32_16x16x32_fp8_fp8",
    ],
    ("mla", "gfx950"): [
        "global_load_dwordx4",
        "ds_read_b128",
        "v_mfma_f32_16x16x32_bf16",
        "v_mfma_f32_16x16x128_f8f6f4",
        "ds_read_b64_tr_b8",
    ],
    ("attention", "gfx942"): [
        "v_mfma_f32_16x16x16_bf16",
        "v_mfma_f32_32x32x8_bf16",
        "v_mfma_f32_32x32x16_fp8_fp8",
        "v_cvt_pk_f32_fp8",
    ],
    ("attention", "gfx950"): [
        "ds_read_b64_tr_b16",
        "v_mfma_f32_32x32x16_bf16",
        "v_mfma_f32_32x32x64_f8f6f4",
        "v_cvt_pk_f32_fp8",
    ],
    ("sparse", "gfx942"): ["v_mfma_f32_16x16x16_bf16", "v_cvt_pk_f32_fp8"],
    ("sparse", "gfx950"): ["v_mfma_f32_16x16x32_bf16", "v_cvt_scalef32_pk_bf16_fp8"],
    ("indexer", "gfx942"): ["global_load_dwordx4", "v_mfma_f32_32x32x8_f16", "32x32x16_fp8_fp8"],
    ("indexer", "gfx950"): ["global_load_dwordx4", "v_mfma_f32_32x32x16_f16", "32x32x64_f8f6f4"],
}


@pytest.mark.parametrize(("family", "arch"), INSTRUCTIONS)
def test_amd_code_uses_the_instructions_it_was_written_for(family, arch):
    recipes = default_modules([require_compiler(Target(arch))], [family])
    code = amd_disassembly(recipes[0])
    assert [name for name in INSTRUCTIONS[family, arch] if name not in code] == []
    # The planner alone may read through a pointer that is either to LDS or to memory.
    kernels = re.split(r"^(?=[0-9a-f]{16} <)", code, flags=re.MULTILINE)
    flat = [text.partition("\n")[0] for text in kernels if "flat_load_dwordx4" in text]
    assert [name for name in flat if "aiter_like::Plan<" not in name] == []
    assert not any(re.search(r"Mla\w*<", text) and "flat_load" in text for text in kernels)


HELD_LOOPS = ["GQA decode", "GQA prefill", "MLA, 16 heads", "MLA, 64 heads", "indexer, decode",
              "MLA, 64 heads, fp8", "sparse MLA, 64 heads, fp8, any scale", "RMS norm",
              "MoE combine", "GQA prefill, heads of 256", "GQA decode, fp8 queries",
              "GQA prefill, fp8 queries", "MLA, 16 heads, fp8 queries",
              "MLA, 64 heads, fp8 queries", "indexer, decode, fp8 queries"]  # fmt: skip


@pytest.mark.parametrize("arch", UNITS)
@pytest.mark.parametrize("title", HELD_LOOPS)
def test_amd_loops_keep_their_loads_in_flight_and_few_other_instructions(title, arch):
    require_compiler(Target(arch))
    loop = next(loop for loop in loops(arch) if loop.title == title)
    found = estimate(loop, arch)
    assert found.in_flight == loop.loads
    assert found.ceiling >= 0.8


@pytest.mark.parametrize("arch", ["sm90a", "gfx942"])
def test_the_report_sees_a_spill(arch, planted_sources):
    recipe = Recipe("planted", require_compiler(Target(arch)), source_dir=planted_sources)
    kernels = {kernel.name: kernel for kernel in kernel_resources(recipe)}
    assert spills(recipe, list(kernels.values())) == ["Spills"]
    assert kernels["Planted"].shared_bytes == 512
