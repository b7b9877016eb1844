"""Which modules the library has, and where built ones lie. Nothing here builds or writes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from glob import glob
from importlib.util import find_spec
from pathlib import Path

from aiter_like import _env
from aiter_like.jit.build import module_path
from aiter_like.jit.cache import cache_dir, is_whole
from aiter_like.jit.recipe import Recipe, families
from aiter_like.jit.target import Target
from aiter_like.jit.toolchain import BuildError, Toolchain, hip_major, loaded_hip_runtime

# A namespace package, so that the wheels for several architectures install side by side.
PREBUILT_PACKAGE = "aiter_like_prebuilt"

_variants: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)


def declare(family: str, defines: tuple[str, ...]) -> None:
    """Notes a stub's variant. Stubs with defines must be made when aiter_like is imported."""
    _variants[family].add(defines)


def chosen_families(names: Sequence[str] | None) -> list[str]:
    """`names`, checked; or every family, if there are none."""
    for name in names or ():
        if name not in families():
            raise ValueError(f"no family is named {name!r}; they are {', '.join(families())}")
    return list(dict.fromkeys(names or families()))


def default_modules(targets: Iterable[Target], names: Sequence[str] | None = None) -> list[Recipe]:
    """Every module that the library's own stubs can ask for, in all families or the named ones."""
    return [
        Recipe(family, target, defines)
        for target in targets
        for family in chosen_families(names)
        for defines in sorted(_variants[family]) or [()]
    ]


def prebuilt_folders() -> list[Path]:
    spec = find_spec(PREBUILT_PACKAGE)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def find_built(recipe: Recipe) -> Path | None:
    """A whole module made from exactly the recipe's sources: a prebuilt one, else a cached one.

    A cached one must also be from the present compilers, unless we could not build with them.
    """
    if prebuilt := _from_any_compiler(recipe, prebuilt_folders()):
        return prebuilt
    if not _env.flag("AITER_LIKE_DISABLE_JIT"):
        with suppress(BuildError):
            cached = module_path(recipe, Toolchain.find(recipe.target))
            return cached if is_whole(cached) else None
    return _from_any_compiler(recipe, [cache_dir() / "modules"])


def _from_any_compiler(recipe: Recipe, folders: Iterable[Path]) -> Path | None:
    pattern = f"{recipe}-{recipe.key}-*.so"
    # Unlike Path.glob, this finds nothing in a folder that we may not enter.
    paths = (folder / name for folder in folders for name in sorted(glob(pattern, root_dir=folder)))
    return next((path for path in paths if is_whole(path) and _suits_our_runtime(path)), None)


def _suits_our_runtime(module: Path) -> bool:
    """A module for another major version of ROCm would load a second runtime beside torch's."""
    needed = re.search(rb"libamdhip64\.so\.(\d+)", module.read_bytes())
    if needed and (ours := loaded_hip_runtime()):
        return needed[1].decode() == hip_major(ours)
    return True
