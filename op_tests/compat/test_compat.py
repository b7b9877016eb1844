"""The adapters as a whole: their signatures beside the peers', and the page that lists them."""

import enum
import importlib
import inspect
import pkgutil
import re
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import peer_signatures
import pytest
import torch

from aiter_like import compat
from aiter_like.compat import aiter, flashinfer

pytestmark = pytest.mark.host

PREFIX = "aiter_like.compat."
FLASHINFER_MODULES = [flashinfer.__name__] + [
    module.name
    for module in pkgutil.walk_packages(flashinfer.__path__, f"{flashinfer.__name__}.")
    if "._" not in module.name
]


def parameters(function):
    """The named ones. FlashInfer passes `*args` on to kernels that its callers compile."""
    named = inspect.signature(function).parameters.values()
    return [p for p in named if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def differences(name, ours, theirs):
    """Ours must take every call that theirs does, with the same defaults."""
    if isinstance(ours, enum.EnumMeta):
        if {m.name: m.value for m in ours} != {m.name: m.value for m in theirs}:
            yield f"{name}: other members"
    elif inspect.isclass(ours):
        for method, function in inspect.getmembers(ours, inspect.isfunction):
            if method == "__init__" or (not method.startswith("_") and hasattr(theirs, method)):
                yield from differences(f"{name}.{method}", function, getattr(theirs, method))
    elif callable(ours):
        mine, wanted = parameters(ours), parameters(theirs)
        defaults = {p.name: p.default for p in mine}
        for p in wanted:
            if p.name not in defaults:
                yield f"{name}: no {p.name}"
            elif p.default is not p.empty and defaults[p.name] != p.default:
                yield f"{name}: {p.name} defaults to {defaults[p.name]!r}, not {p.default!r}"
        extra = {p.name for p in mine if p.default is p.empty} - {p.name for p in wanted}
        order, their_order = (
            [p.name for p in ps if p.kind != p.KEYWORD_ONLY] for ps in (mine, wanted)
        )
        if extra or order[: len(their_order)] != their_order:
            yield f"{name}: takes {order}, not {their_order}"


@pytest.mark.parametrize("module", FLASHINFER_MODULES)
def test_signatures_are_the_installed_flashinfers(module):
    ours = importlib.import_module(module)
    theirs = pytest.importorskip(module.removeprefix(PREFIX), exc_type=ImportError)
    shared = [name for name in ours.__all__ if hasattr(theirs, name)]  # no version has them all
    names = [name for name in shared if not inspect.ismodule(getattr(ours, name))]
    assert [
        difference
        for name in names
        for difference in differences(name, getattr(ours, name), getattr(theirs, name))
    ] == []


def test_signatures_are_the_recorded_ones():
    lines = Path(peer_signatures.__file__).with_suffix(".txt").read_text().splitlines()[1:]
    recorded = dict(line.removesuffix(")").partition("(")[::2] for line in lines)
    defaults = vars(aiter) | {"torch": torch, "TopKTieBreak": flashinfer.TopKTieBreak}
    defaults["SfLayout"] = SimpleNamespace(layout_linear=2)
    found = [
        f"{module}.{name}: not in the peer"
        for module, name, _ in peer_signatures.exports()
        if not module.startswith("aiter") and f"{module}.{name}" not in recorded
    ]
    for name, text in recorded.items():
        if text:
            found += differences(
                name, attrgetter(name)(compat), eval(f"lambda {text}: 0", defaults)
            )
    assert not found, "\n".join(found)


def test_the_signature_comparison_sees_each_kind_of_difference():
    def theirs(a, b=1, *args, c=2): ...

    assert not list(differences("f", lambda a, b=1, *, c=2, d=3: None, theirs))
    for ours in (
        lambda a, b=1: 0,
        lambda a, b=0, c=2: 0,
        lambda a, c=2, b=1: 0,
        lambda a, b=1, *, c=2, d: 0,
    ):
        assert list(differences("f", ours, theirs))


def test_the_porting_page_lists_every_adapter_and_no_other():
    page = (Path(__file__).parents[2] / "docs/porting.md").read_text()
    listed = set()
    for section in page.split("\n## ")[1:-1]:  # the last is TVM's, which exports nothing
        peer = "aiter_like." + re.search(r"`(compat\.\w+)`", section)[1]
        for row in re.findall(r"^\| (`.*) \|$", section, re.MULTILINE):
            cells = row.split("|")
            module = f"{peer}.{cells.pop(0).strip('` ')}" if "| Module |" in section else peer
            names = re.findall(r"`([a-zA-Z]\w*)`", cells[0])
            twins = [f"{name}_inplace" for name in names if "`_inplace`" in cells[0]]
            listed |= {getattr(importlib.import_module(module), name) for name in names + twins}
    for found in pkgutil.walk_packages(compat.__path__, PREFIX):
        if found.name.split(".")[2] not in ("transformers", "tvm"):
            module = importlib.import_module(found.name)
            exported = {getattr(module, name) for name in getattr(module, "__all__", ())}
            assert {x for x in exported - listed if not inspect.ismodule(x)} == set()
