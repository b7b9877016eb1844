"""Writes docs/reference.md from the signatures and docstrings of the public names.

python -m build_tools.reference
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiter_like

PAGE = Path(__file__).parents[1] / "docs/reference.md"

_INTRODUCTION = """# API reference

Every public name, in alphabetical order. [api.md](api.md) lists them by family.
`./run reference` writes this page from the docstrings, so edit those."""

# In a docstring, a line such as "q, k: ..." begins an entry, and indented lines continue it.
_ENTRY = re.compile(r"^(\w+(?:, \w+)*): ", re.MULTILINE)


def _signature(name: str, function: Any) -> str:
    """Without annotations, which print differently in each version of Python."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    if any(each.name.startswith("_") for each in parameters):
        return name  # users get one from an op, and never make it
    return textwrap.fill(f"{name}{inspect.Signature(parameters)}", 100, subsequent_indent="    ")


def _markdown(paragraph: str) -> str:
    if _ENTRY.match(paragraph):
        paragraph = _ENTRY.sub(r"- `\1`: ", paragraph).replace("\n    ", "\n  ")
    return re.sub(r"(`[^`]*`)|<(?=\w)", lambda found: found[1] or "&lt;", paragraph)


def _section(level: str, name: str, value: Any) -> Iterator[str]:
    if not value.__doc__:
        raise ValueError(f"{name} is public, so it needs a docstring")
    yield f"{level} `{name}`"
    yield f"```py\n{_signature(name, value)}\n```"
    yield from map(_markdown, inspect.cleandoc(value.__doc__).split("\n\n"))
    for member, method in vars(value).items() if inspect.isclass(value) else ():
        if inspect.isfunction(method) and not member.startswith("_"):
            yield from _section(f"{level}#", f"{name}.{member}", method)


def text() -> str:
    parts = [_INTRODUCTION]
    for name in sorted(aiter_like.__all__, key=str.lower):
        parts += _section("##", name, getattr(aiter_like, name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
