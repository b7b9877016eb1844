"""`aiter-like show-config`."""

import os
import platform
import shlex
from collections.abc import Callable
from typing import Any

import torch

import aiter_like
from aiter_like.cli.options import AsJson, print_columns, print_json
from aiter_like.device import best_device
from aiter_like.jit import toolchain
from aiter_like.jit.cache import cache_dir
from aiter_like.jit.catalog import default_modules, find_built, prebuilt_folders
from aiter_like.jit.recipe import CSRC
from aiter_like.jit.target import architecture, target_for

_SHARED_VARIABLES = ("CXX", "CUDA_HOME", "ROCM_PATH", "MAX_JOBS")


def show_config(as_json: AsJson = False) -> None:
    """Show versions, devices, compilers, folders and settings."""
    report = configuration()
    if as_json:
        return print_json(report)
    for section, facts in report.items():
        print(f"{section}:" if facts else f"{section}: none")
        print_columns((f"  {name}", value or "none") for name, value in facts.items())


def configuration() -> dict[str, dict[str, Any]]:
    """Whatever is wrong with the machine or a setting is reported, not raised."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return {
        "versions": {
            "aiter_like": aiter_like.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "torch_cuda": torch.version.cuda,
            "torch_hip": torch.version.hip,
            "system": platform.platform(),
        },
        "gpus": {str(g): f"{torch.cuda.get_device_name(g)} ({architecture(g)})" for g in gpus},
        "compilers": {
            "host": _or_error(lambda: _compiler(*toolchain.host_compiler())),
            "cuda": _or_error(lambda: _compiler(toolchain.nvcc())),
            "hip": _or_error(lambda: _compiler(toolchain.rocm_clang())),
        },
        "folders": {
            "sources": str(CSRC),
            "cache": str(cache_dir()),
            "prebuilt": os.pathsep.join(map(str, prebuilt_folders())) or None,
        },
        "modules": {
            "target": _or_error(lambda: str(target_for(best_device()))),
            "built": _or_error(_built),
        },
        "environment": {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith("AITER_LIKE_") or name in _SHARED_VARIABLES
        },
    }


def _or_error(fact: Callable[[], str]) -> str:
    try:
        return fact()
    except (ValueError, RuntimeError, OSError) as error:
        return f"unavailable: {error}"


def _compiler(*command: str) -> str:
    return f"{shlex.join(command)}: {toolchain.version(command)}"


def _built() -> str:
    recipes = default_modules([target_for(best_device())])
    return f"{sum(find_built(recipe) is not None for recipe in recipes)} of {len(recipes)}"
