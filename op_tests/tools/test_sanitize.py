"""`./run sanitize`, with a script in place of compute-sanitizer."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.host

# Prints its tool and torch's switch, then runs the program that follows its four other options.
STAND_IN = """#!/bin/sh
echo "ran $2 uncached=$PYTORCH_NO_CUDA_MEMORY_CACHING"
[ "$2" = "$FINDS_ERRORS" ] && exit 1
shift 10
exec "$@"
"""


def sanitize(folder, *arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "build_tools.sanitize", *arguments],
        cwd=Path(__file__).parents[2],
        env={"PATH": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **environment},
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.fixture
def selection(tmp_path):
    """One test, which compares with a FlashInfer that is installed, and one that does not."""
    (tmp_path / "compute-sanitizer").write_text(STAND_IN)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    (tmp_path / "flashinfer.py").touch()
    (tmp_path / "test_two.py").write_text(
        "import pytest\ndef test_ours(): pass\ndef test_theirs(): pytest.importorskip('flashinfer')"
    )
    return str(tmp_path / "test_two.py")


def test_an_error_under_one_tool_fails_the_run_and_the_other_still_runs(tmp_path, selection):
    result = sanitize(tmp_path, selection, FINDS_ERRORS="memcheck")
    assert (result.returncode, result.stderr) == (1, "tests failed under: memcheck\n")
    assert "ran memcheck uncached=1\n" in result.stdout
    assert "1 passed, 1 skipped" in result.stdout.partition("ran racecheck")[2]


def test_one_tool_can_run_with_the_caching_allocator(tmp_path, selection):
    result = sanitize(tmp_path, "--tool", "memcheck", "--caching-allocator", selection)
    assert result.returncode == 0
    assert "ran memcheck uncached=\n" in result.stdout
    assert "racecheck" not in result.stdout


def test_a_missing_sanitizer_is_named(tmp_path):
    result = sanitize(tmp_path)
    assert result.returncode == 1
    assert "compute-sanitizer is not on PATH" in result.stderr
