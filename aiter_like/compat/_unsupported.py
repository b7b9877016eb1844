"""No argument of a peer's is silently ignored."""

import functools
import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from torch import Tensor


def refuse_unless_default(op: str, **arguments: tuple[object, object]) -> None:
    """Each keyword is `name=(value, default)`, for an argument that we do not implement."""
    for name, (value, default) in arguments.items():
        if isinstance(value, Tensor) or value != default:
            raise NotImplementedError(f"{op}: {name} is not supported; leave it as {default!r}")


def refuse_unless_none(op: str, **arguments: object) -> None:
    refuse_unless_default(op, **{name: (value, None) for name, value in arguments.items()})


def with_keywords(
    op: Callable[..., Any], hints: Mapping[str, object], **unsupported: object
) -> Callable[..., Any]:
    """`op` with further parameters and their defaults. `hints` follow its positional parameters
    and are ignored. The others are keyword-only, and must be left alone."""
    own = inspect.signature(op)
    count = sum(p.kind is not p.KEYWORD_ONLY for p in own.parameters.values())

    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) <= count + len(hints):
            args = args[:count]
        if kwargs:
            given = {name: (kwargs[name], x) for name, x in unsupported.items() if name in kwargs}
            refuse_unless_default(op.__name__, **given)
            kwargs = {n: x for n, x in kwargs.items() if n not in hints and n not in given}
        return op(*args, **kwargs)

    parameters = list(own.parameters.values())
    parameters[count:count] = [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=x) for name, x in hints.items()
    ]
    parameters += [Parameter(n, Parameter.KEYWORD_ONLY, default=x) for n, x in unsupported.items()]
    vars(call)["__signature__"] = own.replace(parameters=parameters)
    return call
