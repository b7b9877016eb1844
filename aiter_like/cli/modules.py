"""The commands that list native modules, clear them away and describe their builds."""

import json
import shlex
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from aiter_like.cli.options import Arch, AsJson, print_columns, print_json, targets
from aiter_like.jit import cache
from aiter_like.jit.catalog import default_modules, find_built, prebuilt_folders
from aiter_like.jit.recipe import CSRC, Recipe
from aiter_like.jit.toolchain import Toolchain


class Filter(str, Enum):
    ALL = "all"
    AOT = "aot"
    JIT = "jit"
    COMPILED = "compiled"
    NOT_COMPILED = "not-compiled"


_STATUSES = {
    Filter.ALL: ("prebuilt", "cached", "not built"),
    Filter.AOT: ("prebuilt",),
    Filter.JIT: ("cached", "not built"),
    Filter.COMPILED: ("prebuilt", "cached"),
    Filter.NOT_COMPILED: ("not built",),
}


def _describe(recipe: Recipe) -> dict[str, Any]:
    path = find_built(recipe)
    is_prebuilt = path and path.parent in prebuilt_folders()
    return {
        "name": str(recipe),
        "family": recipe.family,
        "target": str(recipe.target),
        "defines": list(recipe.defines),
        "key": recipe.key,
        "status": "prebuilt" if is_prebuilt else "cached" if path else "not built",
        "path": path and str(path),
        "sources": list(dict.fromkeys(unit.source for unit in recipe.units)),
    }


def _print_modules(modules: list[dict[str, Any]], detailed: bool) -> None:
    if not detailed:
        return print_columns((module["name"], module["status"]) for module in modules)
    for module in modules:
        print(module["name"])
        print_columns(
            (f"  {name}", (" ".join(value) if isinstance(value, list) else value) or "none")
            for name, value in module.items()
            if name != "name"
        )


def list_modules(
    name: Annotated[str | None, typer.Argument(help="A module or family to show in full.")] = None,
    arch: Arch = None,
    as_json: AsJson = False,
) -> None:
    """List the native modules, or show one in detail."""
    recipes = default_modules(targets(arch))
    chosen = [_describe(recipe) for recipe in recipes if name in (None, recipe.family, str(recipe))]
    if not chosen:
        raise ValueError(f"no module or family is named {name!r}; list-modules alone lists them")
    print_json(chosen) if as_json else _print_modules(chosen, detailed=name is not None)


def module_status(
    detailed: Annotated[bool, typer.Option("--detailed", help="Show keys and paths.")] = False,
    only: Annotated[
        Filter,
        typer.Option(
            "--filter",
            help="aot: from a prebuilt wheel. jit: the rest. not-compiled: exits 1 if any.",
        ),
    ] = Filter.ALL,
    arch: Arch = None,
    as_json: AsJson = False,
) -> None:
    """Show which modules are prebuilt, cached or still to be built."""
    modules = list(map(_describe, default_modules(targets(arch))))
    chosen = [module for module in modules if module["status"] in _STATUSES[only]]
    if as_json:
        print_json(chosen)
    else:
        _print_modules(chosen, detailed)
        statuses = [module["status"] for module in modules]
        print(", ".join(f"{statuses.count(status)} {status}" for status in _STATUSES[Filter.ALL]))
    if only is Filter.NOT_COMPILED and chosen:
        raise RuntimeError(f"{len(chosen)} of {len(modules)} modules are not built")


def clear_cache() -> None:
    """Delete what aiter_like built in the cache folder, and nothing else."""
    count = len(cache.entries("modules"))
    cache.clear()
    print(f"deleted {count} module{'s' * (count != 1)} from {cache.cache_dir()}")


def export_compile_commands(
    path: Annotated[Path, typer.Argument(help="The file to write.")] = Path(
        "compile_commands.json"
    ),
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Overrides PATH.")] = None,
    arch: Annotated[
        list[str], typer.Option(help="The defaults make every kernel plain C++, as clangd likes.")
    ] = ["gfx942-simulated", "sm90a-simulated"],  # noqa: B006
) -> None:
    """Write the build's commands as a compilation database, for clangd."""
    commands: dict[str, list[str]] = {}
    for recipe in default_modules(targets(arch)):
        toolchain = Toolchain.find(recipe.target)
        for unit in recipe.units:
            commands.setdefault(unit.source, toolchain.command_for(unit))
    entries = [
        {"directory": str(CSRC), "file": str(CSRC / source), "command": shlex.join(command)}
        for source, command in commands.items()
    ]
    (output or path).write_text(json.dumps(entries, indent=2))
    print(f"wrote {len(entries)} commands to {output or path}")
