"""Keeps torch.compile from misplacing the views that an op writes.

torch replaces a written view with its base and a storage offset, and gets that wrong in several
ways: Inductor takes a symbolic offset for 0, and the base's own offset can be counted twice. So
while torch functionalises a graph, such a call becomes one of a second overload, which writes whole
bases and makes the views again when it runs.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode


def _note_view(view: Tensor, parent: Tensor) -> None:
    if isinstance(view, FunctionalTensor) and view is not parent:
        view._aiter_like_parent = parent  # type: ignore[attr-defined]


# It leaves nothing in the compiled graph. Only an op that writes is safe from being pruned earlier.
_library = torch.library.Library("aiter_like", "FRAGMENT")
_library.define("note_view(Tensor(a!) view, Tensor parent) -> ()")
_library.impl("note_view", _note_view, "CompositeImplicitAutograd")
note_view = torch.ops.aiter_like.note_view.default


def write_through_bases(
    library: torch.library.Library, op: OpOverload, run: Callable[..., None]
) -> None:
    """Gives `op`, which `run` implements, the overload `bases`, and the rule that selects it."""
    parameters = op._schema.arguments
    name = op.name().partition("::")[2]
    written = [i for i, parameter in enumerate(parameters) if parameter.is_write]
    lists = {i for i in written if isinstance(parameters[i].type, torch.ListType)}
    kinds = {name: kind for kind, name in re.findall(r"([\w\[\]?]+) (\w+)[,=)]", str(op._schema))}
    others = "".join(f", {kinds[p.name]} {p.name}" for p in parameters if not p.is_write)

    def run_on_bases(bases: list[Tensor], places: list[int], dtypes: str, *rest: Any) -> None:
        args, numbers, names = list(rest), iter(places), iter(dtypes.split())
        for i in written:
            views = [_view(name, bases, numbers, next(names)) for _ in range(next(numbers))]
            args.insert(i, views if i in lists else views[0] if views else None)
        run(*args)

    def functionalize(mode: Any, _: Any, types: Any, args: Sequence[Any], kwargs: Any) -> Any:
        args = [*args, *(kwargs.get(p.name, p.default_value) for p in parameters[len(args) :])]
        groups = [tensors_in([args[i]]) for i in written]
        views = tensors_in(groups)
        bases = list({id(base): base for base in map(_base, views)}.values())
        if list(map(id, bases)) == list(map(id, views)):
            return mode.__torch_dispatch__(op, types, tuple(args), {})
        places: list[int] = []
        for group in groups:
            places += [len(group), *(number for view in group for number in _place(view, bases))]
        dtypes = " ".join(str(view.dtype).removeprefix("torch.") for view in views)
        rest = [value for i, value in enumerate(args) if i not in written]
        return mode.__torch_dispatch__(on_bases, types, (bases, places, dtypes, *rest), {})

    library.define(
        f"{name}.bases(Tensor(a!)[] bases_, SymInt[] places_, str dtypes_{others}) -> ()"
    )
    library.impl(f"{name}.bases", run_on_bases, "CompositeExplicitAutograd")
    library.impl(f"{name}.bases", lambda *args: None, "Meta")
    on_bases = op.overloadpacket.bases
    torch.library.register_torch_dispatch(op, FunctionalTensorMode, functionalize, lib=library)


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """The tensors among an op's arguments, some of which may be lists."""
    groups = [value if isinstance(value, (list, tuple)) else [value] for value in values]
    return [item for group in groups for item in group if isinstance(item, Tensor)]


def _base(view: Tensor) -> Tensor:
    for link in ("_aiter_like_parent", "_inference_mode_base", "_base"):
        if (parent := getattr(view, link, None)) is not None:
            return _base(parent)
    return view


def _place(view: Tensor, bases: list[Tensor]) -> list[int]:
    """The numbers from which `_view` makes the view again."""
    base = _base(view)
    index = list(map(id, bases)).index(id(base))
    back = _from_symbols(_start(base) - _start(view))
    return [index, back, view.dim(), *view.shape, *view.stride(), *base.stride()]


def _start(tensor: Tensor) -> Any:
    return tensor.storage_offset() * tensor.itemsize


def _from_symbols(number: Any) -> Any:
    """`number`, traced as arithmetic on the graph's sizes and integers, and not on its offsets.

    It must not be positive, or torch might merge it with a node that asks for an equal offset.
    """
    if isinstance(number, int):
        return number
    from torch.utils._sympy.interp import sympy_interp  # sympy is slow to import
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    formula, shape_env = number.node.expr, number.node.shape_env
    symbols = {s: shape_env.create_symintnode(s, hint=None) for s in formula.free_symbols}
    return sympy_interp(PythonReferenceAnalysis, symbols, formula)


def _view(op: str, bases: list[Tensor], numbers: Iterator[int], dtype_name: str) -> Tensor:
    index, back, rank = islice(numbers, 3)
    base, dtype = bases[index], getattr(torch, dtype_name)
    shape, strides, traced = (tuple(islice(numbers, n)) for n in (rank, rank, base.dim()))
    if base.stride() != traced and any(
        size > 1 and a != b for size, a, b in zip(base.shape, base.stride(), traced, strict=True)
    ):
        raise RuntimeError(
            f"{op}: a tensor that it writes was traced with strides {list(traced)}, but the "
            f"compiled graph gave it {list(base.stride())}"
        )
    start = (_start(base) - back) // dtype.itemsize
    if dtype == base.dtype:
        return base.as_strided(shape, strides, start)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)
