"""`compile_ops`: gives a typed stub a native body."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ParamSpec, get_type_hints

import torch
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from aiter_like import _env
from aiter_like.device import best_device
from aiter_like.jit import faults
from aiter_like.jit.catalog import declare
from aiter_like.jit.gradients import trace_writes
from aiter_like.jit.loader import load
from aiter_like.jit.recipe import Recipe
from aiter_like.jit.target import target_for
from aiter_like.jit.views import tensors_in, write_through_bases

P = ParamSpec("P")

_library = torch.library.Library("aiter_like", "DEF")

Pairs = Sequence[tuple[str, str]]
Native = Callable[..., bool]  # false if the tensors are not on its device

# An op's entry. It is written out for each stub, since forwarding *args and binding keywords
# would cost as much as the binding's checks. `__native` is that of the latest call's device. The
# dispatcher costs several microseconds, so only a trace goes through it.
_ENTRY = """
def entry{parameters}:
    if __is_compiling() or __dispatch_modes() or __is_in_mode():
        __trace({names})
    elif not __native({names}):
        __eager({names})
"""
_SCOPE = {
    "__is_compiling": is_dynamo_compiling,
    "__dispatch_modes": _len_torch_dispatch_stack,
    "__is_in_mode": is_in_torch_dispatch_mode,
    "__native": lambda *args: False,
}


def compile_ops(
    family: str,
    *,
    mutates: Sequence[str],
    in_place: Pairs = (),
    may_overlap: Pairs = (),
    function: str | None = None,
    name: str | None = None,
    defines: Sequence[str] = (),
    source_dir: str | os.PathLike[str] | None = None,
) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Replaces a stub with the C++ function of the same name, less any leading underscore.

    The first call on a device builds the family's module for that device, or finds it in the
    cache; with `AITER_LIKE_BUILD_ON_IMPORT=1` that happens here instead. The op writes into its
    arguments and returns nothing. It is also registered under `torch.ops.aiter_like`, which is
    how `torch.compile` sees it. Errors use the stub's name and its parameters' names.

    family: which sources to build: bind/<family>.cpp, and cuda/<family>.cu or hip/<family>.hip.
        A folder of that name may stand in for a file.
    mutates: the parameters that the op writes. One that overlaps another argument is refused.
    in_place: pairs of parameters, such as `("out", "input")`, that may be the very same view.
    may_overlap: pairs that may share memory in any way, as far as the binding allows.
    function: the exported C++ function, if several stubs share one.
    name: what errors and `torch.ops` call the op, if not the stub's name.
    defines: macros, `NAME` or `NAME=value`, that make a separate variant of the module. A variant
        is never built on import.
    source_dir: a folder laid out like csrc that holds your own family.
    """
    if not re.fullmatch(r"[A-Za-z0-9]+", family):
        raise ValueError(f"compile_ops: family must be letters and digits, got {family!r}")
    if isinstance(defines, str) or not all(re.fullmatch(r"\w+(=\w+)?", d) for d in defines):
        raise ValueError(f"compile_ops: defines must list NAME or NAME=value, got {defines!r}")
    root = None if source_dir is None else Path(source_dir).absolute()
    if root is None:
        declare(family, tuple(defines))

    def decorate(stub: Callable[P, None]) -> Callable[P, None]:
        op = name or stub.__name__.lstrip("_")
        signature = inspect.signature(stub)
        names = list(signature.parameters)
        hints = get_type_hints(stub)
        lead = next((i for i, name in enumerate(names) if hints.get(name) is torch.Tensor), None)
        if lead is None or hints.get("return") is not type(None):
            raise TypeError(f"compile_ops: {op} must take a Tensor and be annotated `-> None`")
        natives: dict[object, Native] = {}  # by device
        count = sum(p.kind is not p.KEYWORD_ONLY for p in signature.parameters.values())
        if unknown := set(mutates).union(*in_place, *may_overlap).difference(names):
            raise ValueError(f"compile_ops: {op} has no parameter {min(unknown)!r}")
        written = [names.index(name) for name in mutates]

        def native_for(device: torch.device) -> Native:
            module = load(Recipe(family, target_for(device), tuple(defines), root))
            exported = function or stub.__name__.lstrip("_")
            gpu = (device.index or 0) if device.type == "cuda" else -1
            if gpu >= 0:
                faults.gpus.add(device)
            native = module.bind(exported, op, names, mutates, in_place, may_overlap, gpu)
            return natives.setdefault(device, native)

        def eager(*args: Any, **kwargs: Any) -> None:
            if len(args) != len(names):
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                args = tuple(bound.arguments.values())
            native = natives.get(getattr(args[lead], "device", None))
            if native is None:
                _require_real_tensor(op, names[lead], args[lead])
                native = native_for(args[lead].device)
            scope["__native"] = native
            native(*args)

        key = "_".join([op, *defines]).replace("=", "_")
        _library.define(key + torch.library.infer_schema(stub, mutates_args=tuple(mutates)))
        _library.impl(key, eager, "CompositeExplicitAutograd")
        _library.impl(key, lambda *args, **kwargs: None, "Meta")
        _library.impl(key, torch.library.fallthrough_kernel, "Autograd")  # see `record_writes`
        traced = getattr(torch.ops.aiter_like, key).default
        write_through_bases(_library, traced, eager)

        def trace(*args: Any) -> None:
            if is_dynamo_compiling():
                from aiter_like.jit.dynamo import comptime, request_finish

                comptime(request_finish)
            trace_writes(op, tensors_in([args[i] for i in written]), tensors_in(args))
            traced(*args[:count], **dict(zip(names[count:], args[count:], strict=True)))

        scope: dict[str, Any] = {**_SCOPE, "__eager": eager, "__trace": trace}
        call = _with_signature(stub, scope)
        if not defines and _env.builds_on_import():
            native_for(best_device())
        return call

    return decorate


def _with_signature(stub: Callable[P, None], scope: dict[str, Any]) -> Callable[P, None]:
    given = inspect.signature(stub).parameters
    bare = inspect.Signature([inspect.Parameter(p.name, p.kind) for p in given.values()])
    exec(_ENTRY.format(parameters=bare, names=", ".join(given)), scope)
    entry = functools.update_wrapper(scope.pop("entry"), stub)
    for defaults in ("__defaults__", "__kwdefaults__"):
        setattr(entry, defaults, getattr(inspect.unwrap(stub), defaults))
    return entry


def _require_real_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}")
    if value.device.type not in ("cuda", "cpu"):
        raise ValueError(f"{op}: {name} must be on a GPU or the CPU, got {value.device}")
