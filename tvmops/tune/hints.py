"""Carries knobs that suited another shape over to a template's own space."""

import math
import re
from collections.abc import Sequence
from typing import Any

from tvmops.schedules.template import Knobs, Template


def repaired(template: Template, hint: Knobs, usual: Knobs) -> Knobs:
    """The accepted knobs nearest to `hint`. What does not carry over comes from `usual`."""
    if template.accepts(hint):
        return hint
    space = template.space()
    knobs = usual | {
        name: _nearest(hint[name], options, usual[name])
        for name, options in space.items()
        if name in hint
    }
    while knobs != usual and not template.accepts(knobs):
        steps = [knobs | {name: usual[name]} for name in space if knobs[name] != usual[name]]
        knobs = next(filter(template.accepts, steps), steps[0])
    return knobs


def _nearest(value: Any, options: Sequence[Any], otherwise: Any) -> Any:
    """Among the options that are spelt alike but for their numbers, as `6x4` and `5x4` are."""
    form, numbers = _parts(value)
    distances = [
        (sum(abs(a - b) for a, b in zip(numbers, own)), n)
        for n, (spelling, own) in enumerate(map(_parts, options))
        if spelling == form
    ]
    return options[min(distances)[1]] if distances else otherwise


def _parts(value: Any) -> tuple[list[str], list[float]]:
    pieces = re.split(r"(\d{1,18})", str(value))
    return pieces[::2], [math.log1p(int(number)) for number in pieces[1::2]]
