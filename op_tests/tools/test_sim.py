"""The simulator catches the bugs that a GPU would let pass."""

import os
import subprocess
import sys

import pytest
import torch

from aiter_like.jit.loader import load
from aiter_like.jit.recipe import Recipe
from aiter_like.jit.target import Target
from build_tools.run_tests import sanitizer_environment

pytestmark = pytest.mark.host

NONE, TENSOR_OVERRUN, SHARED_OVERRUN, MISALIGNED, ONE_BRANCH, EACH_BRANCH, NO_BARRIER = range(7)


def run_in_a_process(sources, bug, environment):
    return subprocess.run(
        [sys.executable, sources / "run.py", str(bug)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize(
    ("bug", "report"),
    [
        (NONE, "off by 0.0"),
        (TENSOR_OVERRUN, "heap-buffer-overflow"),
        (MISALIGNED, "misaligned address"),
        (EACH_BRANCH, "divergent shuffle: other lanes"),
    ],
)
def test_the_sanitized_mode_reports(planted_sources, bug, report):
    environment = sanitizer_environment()
    environment["ASAN_OPTIONS"] += ":detect_stack_use_after_return=1"  # the default from g++ 13 on
    if bug == EACH_BRANCH and "clang" in environment["LD_PRELOAD"]:
        pytest.skip("only a g++ build tells two shuffles apart")
    result = run_in_a_process(planted_sources, bug, environment)
    assert report in result.stdout + result.stderr
    assert (result.returncode == 0) == (bug == NONE)


def test_a_shared_memory_overrun_hits_a_guard_page(planted_sources):
    result = run_in_a_process(planted_sources, SHARED_OVERRUN, {"PYTHONFAULTHANDLER": "1"})
    assert "Segmentation fault" in result.stderr


def test_the_sanitized_mode_says_how_to_start_python(planted_sources):
    result = run_in_a_process(planted_sources, NONE, {"AITER_LIKE_SIM_SANITIZE": "1"})
    assert "needs Python to be started with LD_PRELOAD=" in result.stderr


@pytest.fixture(params=["gfx942", "sm80"])
def planted(request, planted_sources):
    recipe = Recipe("planted", Target(request.param, simulated=True), source_dir=planted_sources)
    native = load(recipe).bind("planted", "planted", ["x", "out", "bug"])

    def is_right(bug, blocks=1):
        x, out = torch.rand(2, blocks, 128)
        native(x, out, bug)
        return torch.equal(out, x.flip(1).view(-1, 64, 2).flip(2).view(-1, 128))

    return is_right


def test_a_missing_barrier_gives_wrong_output(planted):
    assert planted(NONE, blocks=3)
    assert not planted(NO_BARRIER)


def test_a_divergent_shuffle_raises_and_the_next_launch_works(planted):
    with pytest.raises(RuntimeError, match=r"divergent shuffle: only (16|32) lanes of wave 0"):
        planted(ONE_BRANCH)
    assert planted(NONE)
