"""Reads an operator's attributes from text."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from tvmops.graph.op import Op

_WORDS = {"true": True, "false": False, "none": None}


def parsed(attrs: Mapping[str, Any], op: Op | None = None) -> dict[str, Any]:
    """Text such as "2", "(3,3)", "3x3" or "true" becomes what it spells. Other values stay.

    So does the text of an attribute that `op` has as text by default, as in reduction="none".
    """
    parameters = op.signature.attributes if op else {}
    texts = {key for key, parameter in parameters.items() if isinstance(parameter.default, str)}
    return {
        key: _value(value.strip(), key in texts) if isinstance(value, str) else value
        for key, value in attrs.items()
    }


def _value(text: str, is_text: bool) -> Any:
    if text.lower() in _WORDS:
        return text.lower() if is_text else _WORDS[text.lower()]
    if re.fullmatch(r"-?\d+([xX]-?\d+)+", text):
        text = text.lower().replace("x", ",")
    if re.fullmatch(r"[-+]?(inf|nan)", text.lower()):
        return float(text)
    try:
        return ast.literal_eval(text)
    except (SyntaxError, TypeError, ValueError):
        return text
