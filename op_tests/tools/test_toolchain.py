"""Which GPU compiler and HIP runtime a build gets, among stand-ins that only tell a version."""

import shutil
import sys

import pytest
import torch

from aiter_like.jit import catalog, toolchain
from aiter_like.jit.build import module_path
from aiter_like.jit.cache import publish
from aiter_like.jit.recipe import Recipe
from aiter_like.jit.target import Target, parse_arch
from aiter_like.jit.toolchain import BuildError, Toolchain

pytestmark = pytest.mark.host

GFX942 = Target("gfx942")


def add_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{text}'\n")
    path.chmod(0o755)
    return str(path)


def add_nvcc(root, release):
    return add_file(root / "bin/nvcc", f"Cuda compilation tools, release {release}, V{release}.1")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has only what a test adds: programs in bin/, and packages in site/."""
    host, which = toolchain.host_compiler()[0], shutil.which
    for variable in ("CUDA_HOME", "ROCM_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("CXX", host)
    monkeypatch.setattr(toolchain, "loaded_hip_runtime", lambda: None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.syspath_prepend(tmp_path / "site")
    for package in ("nvidia", "_rocm_sdk_core"):
        add_file(tmp_path / "site" / package / "__init__.py")
        monkeypatch.delitem(sys.modules, package, raising=False)

    def only_ours(name):
        found = which(name, path=tmp_path / "bin")
        return found if str(found).startswith((str(tmp_path), host)) else None

    monkeypatch.setattr(shutil, "which", only_ours)
    return tmp_path


def test_pips_nvcc_serves_where_the_systems_is_missing_or_too_old(machine):
    from_pip = add_nvcc(machine / "site/nvidia/cu13", "13.0")
    assert Toolchain.find(Target("sm90a")).device == from_pip
    system = add_nvcc(machine, "12.6")
    assert Toolchain.find(Target("sm90a")).device == system
    assert Toolchain.find(Target("sm120")).device == from_pip


def test_pips_nvcc_is_not_used_beside_a_torch_for_an_older_driver(machine, monkeypatch):
    add_nvcc(machine / "site/nvidia/cu13", "13.0")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(BuildError, match="needs nvcc for NVIDIA GPUs and found none"):
        Toolchain.find(Target("sm90a"))


@pytest.mark.parametrize(
    ("arch", "too_old", "least"),
    [
        ("sm90", "11.8", "12.4"),
        ("sm100", "12.6", "12.8"),
        ("sm103", "12.8", "12.9"),
        ("sm110", "12.9", "13.0"),
        ("sm120", "12.6", "12.8"),
        ("sm121", "12.8", "12.9"),
    ],
)
def test_an_old_nvcc_is_named_with_the_version_needed(machine, monkeypatch, arch, too_old, least):
    target, old = Target(parse_arch(arch)), add_nvcc(machine, too_old)
    with pytest.raises(BuildError, match=f"{target} needs nvcc {least} or .*{old} is {too_old}"):
        Toolchain.find(target)
    enough = add_nvcc(machine / "newer", least)
    monkeypatch.setenv("CUDA_HOME", str(machine / "newer"))
    assert Toolchain.find(target).device == enough


def test_hipcc_is_judged_by_its_clang(machine):
    hipcc = add_file(machine / "bin/hipcc", "HIP version: 6.4.43484\nAMD clang version 19.0.0git")
    assert Toolchain.find(GFX942).device == hipcc
    with pytest.raises(BuildError, match=r"gfx950 needs clang 20 or later, but .* is 19\.0"):
        Toolchain.find(Target("gfx950"))


def test_amds_wheels_come_before_their_launchers_and_the_system(machine):
    add_file(machine / "bin/amdclang++", "AMD clang version 18.0.0git")
    clang = add_file(machine / "site/_rocm_sdk_core/lib/llvm/bin/clang++", "clang version 22.0.0")
    assert Toolchain.find(GFX942).device == clang


def test_torchs_runtime_is_linked_before_the_compilers_and_is_in_the_key(machine, monkeypatch):
    add_file(machine / "bin/amdclang++", "AMD clang version 20.0.0git")
    found, recipe = Toolchain.find(GFX942), Recipe("floor", GFX942)

    def linked_and_named():
        return found.link_command(["a.o"])[-1], module_path(recipe, found)

    def load_in_torch(name):
        monkeypatch.setattr(toolchain, "loaded_hip_runtime", lambda: machine / name)
        return str(machine / name)

    beside = add_file(machine / "lib/libamdhip64.so.7")
    linked, for_7 = linked_and_named()
    assert linked == beside
    assert (load_in_torch("torch/libamdhip64.so.7.1.3"), for_7) == linked_and_named()
    monkeypatch.setattr(torch.version, "hip", "6.4.43482")
    bundled = load_in_torch("torch/libamdhip64.so")
    linked, for_6 = linked_and_named()
    assert linked == bundled
    assert for_6 != for_7


def test_a_missing_runtime_is_named(machine):
    add_file(machine / "opt/rocm/llvm/bin/clang++")
    found = Toolchain(GFX942, ("g++",), str(machine / "opt/rocm/llvm/bin/clang++"))
    with pytest.raises(BuildError, match="has no libamdhip64: install ROCm's runtime"):
        found.link_command()


def test_a_prebuilt_module_for_another_rocm_is_passed_over(machine, monkeypatch):
    recipe = Recipe("floor", GFX942)
    modules = {major: machine / f"{recipe}-{recipe.key}-{major}.so" for major in (6, 7)}
    for major, path in modules.items():
        path.write_text(f"\0libamdhip64.so.{major}\0")
        publish(path, path)
    monkeypatch.setattr(catalog, "prebuilt_folders", lambda: [machine])
    monkeypatch.setattr(catalog, "loaded_hip_runtime", lambda: machine / "libamdhip64.so.7")
    assert catalog.find_built(recipe) == modules[7]
    modules[7].unlink()
    monkeypatch.setenv("AITER_LIKE_CACHE_DIR", str(machine))
    assert catalog.find_built(recipe) is None
