"""Runs op_tests once for each back end. `./run test` ends up here.

By default: everything on the best device present, then the tests marked `quick` on the other
simulated targets. With --full: everything on every target, and every architecture compiled.
Other arguments go to pytest.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from aiter_like.device import best_device
from aiter_like.jit.target import SIMULATED_ARCHS, Target, target_for
from aiter_like.jit.toolchain import Toolchain

NO_TESTS_SELECTED = 5
MAX_WORKERS = 8  # on a GPU, each holds some of its memory


def passes(full: bool) -> list[tuple[str, dict[str, str], str]]:
    """Each pass's name, environment and marker expression."""
    again = "not host" if full else "quick"
    on_cpu = f"not gpu and {again}"
    everything = {"AITER_LIKE_TEST_ALL_ARCHS": "1"} if full else {}
    cpu = {"AITER_LIKE_TEST_DEVICE": "cpu"}
    if torch.cuda.is_available():
        chosen = [("GPU", everything, "")]
        if target_for(best_device()).hardware.has_portable_build:
            chosen.append(("GPU, portable kernels", {"AITER_LIKE_PORTABLE": "1"}, again))
        others = SIMULATED_ARCHS
    else:
        first, others = SIMULATED_ARCHS[0], SIMULATED_ARCHS[1:]
        chosen = [(f"simulated {first}", {**everything, "AITER_LIKE_SIM_ARCH": first}, "")]
    chosen += [(f"simulated {a}", {**cpu, "AITER_LIKE_SIM_ARCH": a}, on_cpu) for a in others]
    sanitized = {**cpu, **sanitizer_environment(), "AITER_LIKE_SIM_ARCH": SIMULATED_ARCHS[0]}
    return [*chosen, (f"simulated {SIMULATED_ARCHS[0]}, sanitized", sanitized, on_cpu)]


def sanitizer_environment() -> dict[str, str]:
    toolchain = Toolchain.find(Target(SIMULATED_ARCHS[0], simulated=True))
    return {
        "AITER_LIKE_SIM_SANITIZE": "1",
        "LD_PRELOAD": toolchain.sanitizer_preload(),
        "ASAN_OPTIONS": "detect_leaks=0:protect_shadow_gap=0",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run test", description=__doc__, allow_abbrev=False)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--only", default="", metavar="TEXT", help="passes with this in their name")
    parser.add_argument("--skip", metavar="TEXT", help="leave out passes with this in their name")
    options, for_pytest = parser.parse_known_args()
    chosen = [each for each in passes(options.full) if options.only in each[0]]
    chosen = [each for each in chosen if not options.skip or options.skip not in each[0]]
    cores = min(len(os.sched_getaffinity(0)), MAX_WORKERS)

    def run(name: str, environment: dict[str, str], markers: str, *, alone: bool) -> int:
        slow = "AITER_LIKE_SIM_SANITIZE" in environment  # with one worker, it would end long after
        workers = cores if alone or slow else cores // len(chosen[1:])
        flags = ["-n", str(workers), "--dist", "worksteal"] if workers > 1 else []
        if "quick" in markers:  # collecting this file would import transformers for nothing
            flags.append("--ignore=op_tests/models/test_models.py")
        heading = f"\n===== {name}\n"
        print(heading * alone, end="", flush=True)
        result = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-m", markers, *flags, *for_pytest],
            env={**os.environ, **environment},
            stdout=None if alone else subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        print("" if alone else heading + result.stdout, end="", flush=True)
        return result.returncode

    # The first pass is the long one. The others share the cores, so none idles at a pass's end.
    codes = [run(*each, alone=True) for each in chosen[:1]]
    with ThreadPoolExecutor(len(SIMULATED_ARCHS) + 2) as pool:
        codes += pool.map(lambda each: run(*each, alone=False), chosen[1:])
    outcomes = {name: code for (name, *_), code in zip(chosen, codes, strict=True)}
    if failed := [name for name, code in outcomes.items() if code not in (0, NO_TESTS_SELECTED)]:
        sys.exit(f"tests failed on: {'; '.join(failed)}")
    if 0 not in outcomes.values():
        sys.exit("no test was selected")


if __name__ == "__main__":
    main()
