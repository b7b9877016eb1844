"""Runs tests on an NVIDIA GPU under compute-sanitizer's memcheck, then under its racecheck.

Other arguments go to pytest. Without any, it runs the tests marked `quick`. The largest cases
take minutes each under racecheck. compute-sanitizer must be on PATH.
"""

import argparse
import os
import shutil
import subprocess
import sys

TOOLS = ("memcheck", "racecheck")

_OPTIONS = (
    *("--error-exitcode", "1"),
    *("--kernel-name", "kns=aiter_like"),  # racecheck also finds hazards in cuBLAS
    # With backtraces, torch.compile's CUDA graphs fail, and tests with threads can hang.
    *("--show-backtrace", "no"),
    *("--report-api-errors", "no"),  # NCCL makes calls that fail, and the ops check their own
)

# FlashInfer's paged prefill can give wrong rows under memcheck. Hidden, its comparisons skip.
_PYTEST = "import sys, pytest; sys.modules['flashinfer'] = None; sys.exit(pytest.main())"
_ONE_PROCESS = ("-p", "no:xdist")  # pytest's workers can hang under one sanitizer

# Without torch's caching allocator a graph cannot be captured, and forked processes abort. The
# second test runs only on the simulator.
_NOT_UNCACHED = (
    "--deselect=op_tests/tools/test_selftest.py::test_the_checks_pass[probe]",
    "--deselect=op_tests/moe/test_moe_functions.py::test_simulated_ranks_share_one_workspace_tensor",
)

# These run torch's matrix products. With --kernel-name, racecheck 2025.3 fails on those with an
# illegal access, even in a program that never imports aiter_like.
_NOT_UNDER_RACECHECK = (
    "--ignore=op_tests/models",
    "--deselect=op_tests/topk/test_topk.py::test_every_call_finishes_while_another_stream_is_busy",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run sanitize", description=__doc__, allow_abbrev=False)
    parser.add_argument("--tool", choices=TOOLS, help="run only this one")
    parser.add_argument(
        "--caching-allocator",
        action="store_true",
        help="keep torch's allocator under memcheck, where it hides overruns. Tests need it if "
        "they capture a graph, count allocations or use MoE's peer transport",
    )
    options, selection = parser.parse_known_args()
    if not (sanitizer := shutil.which("compute-sanitizer")):
        sys.exit("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")

    failed = []
    for tool in [options.tool] if options.tool else TOOLS:
        print(f"\n===== {tool}", flush=True)
        environment = dict(os.environ)
        pytest = [sys.executable, "-c", _PYTEST, "-q", *_ONE_PROCESS]
        pytest += selection or ["-m", "quick"]
        if tool == "racecheck":
            pytest += _NOT_UNDER_RACECHECK
        elif not options.caching_allocator:  # so that each tensor is an allocation of its own
            environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
            pytest += _NOT_UNCACHED
        command = [sanitizer, "--tool", tool, *_OPTIONS, *pytest]
        if subprocess.run(command, env=environment, check=False).returncode:
            failed.append(tool)
    if failed:
        sys.exit(f"tests failed under: {', '.join(failed)}")


if __name__ == "__main__":
    main()
