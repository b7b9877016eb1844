"""Reads the library's environment variables. docs/environment.md lists them."""

import os
import sys

_TRUE, _FALSE = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def flag(name: str) -> bool:
    """A switch, off when unset."""
    value = os.environ.get(name, "").strip().lower()
    if value not in _TRUE + _FALSE:
        raise ValueError(f"{name} must be 1 or 0, got {os.environ[name]!r}")
    return value in _TRUE


def builds_on_import() -> bool:
    """Never for the command line. It imports the package before it can turn an error into one
    line, and each command builds what it needs."""
    typed = sys.orig_argv[-len(sys.argv) :]  # from the script or the module's name on
    program = os.path.basename("".join(typed[:1])).removeprefix("-m")
    return program not in ("aiter-like", "aiter_like") and flag("AITER_LIKE_BUILD_ON_IMPORT")


def count(name: str, default: int) -> int:
    """A positive whole number."""
    value = os.environ.get(name, "").strip() or str(default)
    if not value.isdecimal() or int(value) == 0:
        raise ValueError(f"{name} must be a positive whole number, got {value!r}")
    return int(value)
