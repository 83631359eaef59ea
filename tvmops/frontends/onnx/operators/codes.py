"""Lets an operator that only moves elements move the codes of narrow types and of strings."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from tvmops import ops
from tvmops.core.errors import BadType
from tvmops.frontends.onnx.converters import Labels, Narrow, Site, converts, describe, kind_of
from tvmops.frontends.onnx.operators.operands import table


def moves(*op_types: str, domain: str = "") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`converts` for such an operator. Its first input holds the elements."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def on_codes(site: Site, **attributes: Any) -> Any:
            coded = [x for x in site.inputs if isinstance(x, Narrow | Labels)]
            if not coded:
                return function(site, **attributes)
            if others := [x for x in coded if kind_of(x) != kind_of(site[0])]:
                raise BadType(f"it cannot mix {describe(others[0])} with another type")
            lists = (x.names for x in coded if isinstance(x, Labels))
            names = tuple(dict.fromkeys(name for listed in lists for name in listed))
            codes = [_codes(x, names) for x in site.inputs]
            moved = function(dataclasses.replace(site, inputs=codes), **attributes)

            def typed(part: Any) -> Narrow | Labels:
                is_narrow = isinstance(site[0], Narrow)
                return Narrow(part, site[0].kind) if is_narrow else Labels(part, names)

            return tuple(map(typed, moved)) if isinstance(moved, tuple) else typed(moved)

        converts(*op_types, domain=domain, takes=(Narrow, Labels))(on_codes)
        return function

    return register


def _codes(x: Any, names: tuple[str, ...]) -> Any:
    """Of strings, their positions among `names`."""
    if not isinstance(x, Labels):
        return x.codes if isinstance(x, Narrow) else x
    if x.names == names:
        return x.positions
    places = {name: n for n, name in enumerate(names)}
    return ops.take(table([places[name] for name in x.names], "int64"), x.positions)
