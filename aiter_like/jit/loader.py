"""Loads each native module once."""

import ctypes
import importlib.util
from pathlib import Path
from types import ModuleType

import torch

from aiter_like import _env
from aiter_like.jit import faults
from aiter_like.jit.build import build
from aiter_like.jit.catalog import find_built
from aiter_like.jit.gradients import record_writes
from aiter_like.jit.recipe import Recipe
from aiter_like.jit.toolchain import BuildError, Toolchain

_modules: dict[Recipe, ModuleType] = {}


def import_file(path: Path) -> ModuleType:
    """Imports a built module. All have the entry point `native`; the prefix keeps them apart."""
    spec = importlib.util.spec_from_file_location(f"{path.stem}.native", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.initialize(torch, faults, record_writes)
    faults.take = module.take_fault
    return module


def load(recipe: Recipe) -> ModuleType:
    if recipe not in _modules:
        if recipe.target.sanitized and not hasattr(ctypes.CDLL(None), "__asan_init"):
            preload = Toolchain.find(recipe.target).sanitizer_preload()
            raise BuildError(
                "AITER_LIKE_SIM_SANITIZE=1 needs Python to be started with "
                f"LD_PRELOAD={preload} ASAN_OPTIONS=detect_leaks=0"
            )
        _modules[recipe] = import_file(find_built(recipe) or _build_if_allowed(recipe))
    return _modules[recipe]


def _build_if_allowed(recipe: Recipe) -> Path:
    if _env.flag("AITER_LIKE_DISABLE_JIT"):
        raise BuildError(
            f"the module {recipe} has not been built for this version of aiter_like and of Python, "
            f"and AITER_LIKE_DISABLE_JIT is set: see `aiter-like prebuild --arch {recipe.target}`"
        )
    return build(recipe)
