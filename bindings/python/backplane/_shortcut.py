"""Puts a builtin of the native core in the place of a function, which then gets only the unusual calls."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from . import _core

_F = TypeVar("_F", bound=Callable[..., Any])


def shortened(*facts: object, method_of: type | None = None) -> Callable[[_F], _F]:
    """The facts are the objects that the builtin needs, as `_core.shorten` lists them."""

    def shorten(function: _F) -> _F:
        # A builtin's signature is the first line of its text, and has no annotations.
        plain = inspect.Signature([p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()])
        text = f"{function.__name__}{str(plain).replace('(self', '($self')}\n--\n\n{inspect.getdoc(function)}"
        return cast(_F, _core.shorten(function.__name__, text, function, facts, method_of or function.__module__))

    return shorten
