"""What the converters of com.microsoft share."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tvmops.core.errors import Unsupported
from tvmops.frontends.onnx.converters import CONVERTERS, Site

DOMAIN = "com.microsoft"
_OPSET = 21


def standard(site: Site, op_type: str, *inputs: Any, **attributes: Any) -> Any:
    """What one of ONNX's own operators gives, as a part of the node at `site`."""
    part = dataclasses.replace(site, inputs=inputs, opset=_OPSET, used=(True,))
    return CONVERTERS[op_type].function(part, **attributes)


def refuse_inputs(site: Site, names: Mapping[int, str]) -> None:
    for position, name in names.items():
        if site[position] is not None:
            raise Unsupported(f"its input {name} is not supported")
