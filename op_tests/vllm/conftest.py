"""These tests need vLLM, which has a venv of its own: `run`, in this folder, makes it."""

import os
from collections import Counter
from types import SimpleNamespace

import pytest

from aiter_like.jit import decorator

collect_ignore_glob = [] if os.environ.get("AITER_LIKE_TEST_VLLM") else ["*.py"]

_calls = Counter()


def _counting(load):
    def load_and_count(recipe):
        def bind(function, op, *args):
            native = load(recipe).bind(function, op, *args)

            def call(*values):
                has_run = native(*values)
                _calls[op] += bool(has_run)
                return has_run

            return call

        return SimpleNamespace(bind=bind)

    return load_and_count


if not collect_ignore_glob:
    decorator.load = _counting(decorator.load)


@pytest.fixture
def calls():
    """How often each of our ops has run in this test."""
    _calls.clear()
    return _calls
