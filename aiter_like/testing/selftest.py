"""Runs the checks behind `aiter-like selftest`. One that fails does not stop the rest.

`testing/<family>/selftest.py` has a function `checks(device)`, which yields that family's: each is
a name, and a function that runs ops and raises unless they match the reference.
"""

import importlib
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

import aiter_like
from aiter_like.jit.catalog import chosen_families

Checks = Iterator[tuple[str, Callable[[], object]]]


@dataclass(frozen=True)
class Outcome:
    family: str
    check: str
    seconds: float
    error: str | None = None
    traceback: str | None = None


def families_in_order(names: Sequence[str] | None) -> list[str]:
    """The instruction probes come first, since a failure among them explains the later ones."""
    return sorted(chosen_families(names), key=lambda family: family != "probe")


def checks_of(family: str, device: torch.device) -> Checks:
    yield from importlib.import_module(f"aiter_like.testing.{family}.selftest").checks(device)


def run_family(family: str, device: torch.device) -> Iterator[Outcome]:
    for name, check in checks_of(family, device):
        torch.manual_seed(0)
        start, failure = time.monotonic(), []
        try:
            check()
            aiter_like.synchronize(device)
        except Exception as error:
            failure = [f"{type(error).__name__}: {error}", traceback.format_exc()]
        yield Outcome(family, name, round(time.monotonic() - start, 3), *failure)
