"""What the converters of com.microsoft share."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from tvmops.core.errors import BadValue, Unsupported
from tvmops.frontends.onnx.converters import CONVERTERS, Site, converts
from tvmops.frontends.onnx.operators.operands import as_type, widened

_OPSET = 21


def fused(
    *op_types: str,
    inputs: tuple[int, float],
    domain: str = "com.microsoft",
    takes: tuple[type, ...] = (),
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Like `converts`. ONNX has no schema for these, so each gives its fewest and most inputs."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def counted(site: Site, **attributes: Any) -> Any:
            if not inputs[0] <= len(site.inputs) <= inputs[1]:
                raise BadValue(f"it cannot have {len(site.inputs)} inputs")
            return function(site, **attributes)

        return converts(*op_types, domain=domain, takes=takes)(counted)

    return register


def rounded_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """A converter of one result that sees half types as float32, so that no step can overflow."""

    @functools.wraps(function)
    def converter(site: Site, **attributes: Any) -> Any:
        inputs = [None if value is None else widened(value) for value in site.inputs]
        result = function(dataclasses.replace(site, inputs=inputs), **attributes)
        return as_type(result, site[0].dtype)

    return converter


def standard(site: Site, op_type: str, *inputs: Any, **attributes: Any) -> Any:
    """What one of ONNX's own operators gives, as a part of the node at `site`."""
    part = dataclasses.replace(site, inputs=inputs, opset=_OPSET, used=(True,), named=(True,))
    return CONVERTERS[op_type].function(part, **attributes)


def refuse_inputs(site: Site, names: Mapping[int, str]) -> None:
    for position, name in names.items():
        if site[position] is not None:
            raise Unsupported(f"its input {name} is not supported")
