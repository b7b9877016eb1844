"""Turns recipes into modules in the cache, with ninja."""

import errno
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from aiter_like import _env
from aiter_like.jit.cache import cache_dir, is_whole, lock, private_folder, publish
from aiter_like.jit.recipe import Recipe, Unit, digest
from aiter_like.jit.toolchain import BuildError, Toolchain

Progress = Callable[[int, int], object]  # is told the steps done, and the steps in all

_RULE = "rule run\n  command = $line\n  description = $name\n"
_STEP_ENDED = "step ended: "  # ninja prints this, the step's name, then what its command printed
_FAILED = "FAILED: "  # starts that, with the command, if it failed


def module_path(recipe: Recipe, toolchain: Toolchain) -> Path:
    compilers = digest(*toolchain.module_identity())[:12]
    return cache_dir() / "modules" / f"{recipe}-{recipe.key}-{compilers}.so"


def object_path(unit: Unit, toolchain: Toolchain) -> Path:
    """Where a compiled unit is kept. What its compiler printed lies beside it, as `.log`."""
    key = digest(unit.key, toolchain.identity(unit.compiler))
    return cache_dir() / "objects" / f"{Path(unit.source).stem}-{key}.o"


def build(recipe: Recipe) -> Path:
    """The path of the recipe's module, which is built, with a notice, unless the cache holds it."""
    module = module_path(recipe, Toolchain.find(recipe.target))
    if not is_whole(module):
        with _notice(str(recipe)):
            build_all([recipe])
    return module


def build_all(recipes: Sequence[Recipe], progress: Progress = lambda *_: None) -> list[Path]:
    """The same for many, in one run of ninja: every core stays busy, and no unit is done twice."""
    modules = [module_path(recipe, Toolchain.find(recipe.target)) for recipe in recipes]
    try:
        with ExitStack() as held:
            missing = {}
            for module, recipe in sorted(dict(zip(modules, recipes, strict=True)).items()):
                if not is_whole(module):
                    held.enter_context(lock(module.stem))  # in one order, so none deadlock
                    if not is_whole(module):
                        missing[module] = recipe
            if missing:
                _build_in(held.enter_context(private_folder(min(missing).stem)), missing, progress)
    except OSError as error:
        raise BuildError(
            f"could not build in {cache_dir()}: {error}. "
            "Set AITER_LIKE_CACHE_DIR to a writable folder with free space"
        ) from error
    return modules


def _build_in(work: Path, modules: Mapping[Path, Recipe], progress: Progress) -> None:
    """Compiles a copy of the very bytes that were hashed, so an edit meanwhile does no harm."""
    steps: dict[Path, str] = {}  # by where their results belong
    sources: dict[str, bytes] = {}

    def add_step(result: Path, command: list[str], inputs: Sequence[str] = ()) -> None:
        name, line = result.name, _ninja_text([*command, "-o", result.name])
        steps[result] = f"build {name}: run {' '.join(inputs)}\n  name = {name}\n  line = {line}\n"

    for module, recipe in modules.items():
        toolchain = Toolchain.find(recipe.target)
        objects = {object_path(unit, toolchain): unit for unit in recipe.units}
        for cached, unit in objects.items():
            if cached in steps or (work / cached.name).exists():
                continue
            if is_whole(cached):
                (work / cached.name).write_bytes(cached.read_bytes())
                continue
            for path, text in unit.files.items():
                if sources.setdefault(path, text) != text:
                    raise BuildError(f"{path} changed as the build began: try again")
            add_step(cached, toolchain.command_for(unit))
        names = [cached.name for cached in objects]
        add_step(module, [*toolchain.link_command(names), *recipe.link_flags], names)

    for path, text in sources.items():
        (work / path).parent.mkdir(parents=True, exist_ok=True)
        (work / path).write_bytes(text)
    (work / "build.ninja").write_bytes(os.fsencode(_RULE + "".join(steps.values())))
    logs = _run_ninja(work, lambda done: progress(done, len(steps)))
    errors = "".join(log for log in logs.values() if log.startswith((_FAILED, "ninja: ")))
    if os.strerror(errno.ENOSPC) in errors:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    for result in steps:  # those that succeeded are kept, so the next try does only the rest
        if not (log := logs.get(result.name, _FAILED)).startswith(_FAILED):
            result.parent.mkdir(exist_ok=True)
            if result not in modules:
                result.with_suffix(".log").write_text(log)
            publish(work / result.name, result)
    if failed := [str(recipe) for module, recipe in modules.items() if not is_whole(module)]:
        raise BuildError(f"could not build {', '.join(failed)} (paths are within csrc):\n{errors}")


def _run_ninja(work: Path, steps_ended: Callable[[int], object]) -> dict[str, str]:
    """What each step that ran printed, by its name. What ninja printed before any is under ""."""
    import ninja

    jobs = _env.count("MAX_JOBS", len(os.sched_getaffinity(0)))
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    step, logs = "", {"": ""}
    with subprocess.Popen(
        [Path(ninja.BIN_DIR, "ninja"), f"-j{jobs}", "-k0"],
        cwd=work,
        env={**environment, "TMPDIR": ".", "LC_ALL": "C", "NINJA_STATUS": _STEP_ENDED},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            if line.startswith(_STEP_ENDED):
                step = line.removeprefix(_STEP_ENDED).strip()
                logs[step] = ""
                steps_ended(len(logs) - 1)
            else:
                logs[step] += line
    return logs


def _ninja_text(command: list[str]) -> str:
    """A command as ninja must be given it for the shell to see these exact arguments."""
    if any("\n" in argument for argument in command):
        raise BuildError(f"ninja cannot run a command with a line break in a path: {command}")
    return shlex.join(command).replace("$", "$$")


@contextmanager
def _notice(name: str) -> Iterator[None]:
    """One line on stderr. On a terminal it counts the seconds as they pass."""
    start, done = time.monotonic(), threading.Event()
    label = f"aiter_like: compiling {name} ..."
    is_terminal = sys.stderr.isatty()

    def show(text: str, end: str) -> None:
        print(f"\r{label} {text}" if is_terminal else text, end=end, file=sys.stderr, flush=True)

    def tick() -> None:
        while not done.wait(1) and is_terminal:
            show(f"{time.monotonic() - start:.0f} s", end="")

    print(label, end=" ", file=sys.stderr, flush=True)
    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    outcome = "failed after"
    try:
        yield
        outcome = "done in"
    finally:
        done.set()
        ticker.join()
        show(f"{outcome} {time.monotonic() - start:.1f} s", end="\n")
