"""Records the peers' signatures, so that comparing ours with them needs no peer installed.

    python op_tests/compat/peer_signatures.py FOLDER... > op_tests/compat/peer_signatures.txt

The folders hold the unpacked PyPI releases in `RELEASES`. They are parsed, and never imported. Of
two that have a name, the later counts.
"""

import ast
import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path

from aiter_like import compat

RELEASES = "flashinfer-python 0.6.18 and 0.7.8.post1, flash-attn 2.8.3.post2, "
RELEASES += "flash-attn-4 4.0.0b43 and amd-aiter 0.1.7.post2.dev18"
PREFIX = "aiter_like.compat."
# aiter's release is older than the aiter that we follow, and these have changed since.
CHANGED = r"aiter\.(mla\..*|test_common\..*|ops\.quant\..*|.*get_mla.*|.*rmsnorm2d_fwd_with_add)"


def exports():
    """Each function and class, by its module in the peer. A package only repeats its modules'."""
    for found in pkgutil.walk_packages(compat.__path__, PREFIX):
        if found.name.split(".")[2] in ("aiter", "flashinfer", "flash_attn") and not found.ispkg:
            module = importlib.import_module(found.name)
            for name in getattr(module, "__all__", ()):
                yield found.name.removeprefix(PREFIX), name, getattr(module, name)


def _line(name, node):
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"{name}({ast.unparse(node.args)})"


def lines(folders):
    """A name that the peer binds by assignment has no parameters on its line."""
    for module, name, ours in exports():
        paths = [folder / module.replace(".", "/") for folder in folders]
        files = [file for p in paths for file in (p.with_suffix(".py"), *sorted(p.rglob("*.py")))]
        sources = [file.read_text() for file in files if file.exists()]
        nodes = [node for source in sources if name in source for node in ast.parse(source).body]
        full, last = f"{module}.{name}", {getattr(node, "name", None): node for node in nodes}
        if re.fullmatch(CHANGED, full):
            continue
        if isinstance(node := last.get(name), ast.FunctionDef):
            yield _line(full, node)
        elif isinstance(node, ast.ClassDef):
            yield full
            methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
            for method, definition in methods.items():
                is_public = method == "__init__" or not method.startswith("_")
                if is_public and inspect.isfunction(getattr(ours, method, None)):
                    yield _line(f"{full}.{method}", definition)
        elif any(f"\n{name} = " in source for source in sources):
            yield full


if __name__ == "__main__":
    print(f"# From {RELEASES}, by peer_signatures.py.")
    print(*lines([Path(folder) for folder in sys.argv[1:]]), sep="\n")
