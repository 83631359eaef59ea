"""Reads the values of `Dim`s from the shapes of a call's inputs, and checks them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tvmops.core.dims.conditions import Condition
from tvmops.core.dims.size import Dim, along, at, dims_in, sizes_in
from tvmops.core.errors import BadSize, BadValue, Unsupported
from tvmops.core.spec import Shape, show_shape
from tvmops.core.wording import listed, listed_names


class Reading(NamedTuple):
    """That axis of that input has the size `slope * dim + rest`. Earlier readings give `rest`."""

    dim: Dim
    input: int
    axis: int
    slope: int
    rest: int


def dims_of(shapes: Iterable[Shape]) -> list[Dim]:
    """In the order in which they first appear."""
    sizes = sizes_in(list(shapes))
    return list(dict.fromkeys(d for size in sizes for d in sorted(size.dims, key=str)))


def readings(shapes: Sequence[Shape]) -> list[Reading]:
    """For each `Dim` that the shapes determine."""
    found: dict[Dim, Reading] = {}
    places = [(n, k, size) for n, shape in enumerate(shapes) for k, size in enumerate(shape)]
    places.sort(key=lambda place: not isinstance(place[2], Dim))
    for _ in dims_of(shapes):
        for n, axis, size in places:
            if len(unknown := dims_in(size) - found.keys()) == 1:
                (dim,) = unknown
                slope, rest = along(size, dim) or (0, size)
                if type(slope) is int and slope and dim not in dims_in(rest):
                    found[dim] = Reading(dim, n, axis, slope, rest)
    return list(found.values())


class Binding:
    """`dims` are all those that the inputs must determine."""

    def __init__(
        self, inputs: Mapping[str, Shape], dims: Iterable[Dim], conditions: Iterable[Condition]
    ) -> None:
        self._inputs, self._conditions = dict(inputs), tuple(conditions)
        self._readings = readings(list(inputs.values()))
        if missing := set(dims) - {reading.dim for reading in self._readings}:
            names = listed_names(sorted(dim.name for dim in missing))
            raise Unsupported(
                f"no input's shape tells the value of {names}; let it be an axis of an input"
            )

    def __call__(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        names, values = list(self._inputs), dict[str, int]()
        for (name, wanted), shape in zip(self._inputs.items(), shapes):
            if len(shape) != len(wanted):
                raise BadValue(_misfit(name, wanted, shape))
        for dim, n, axis, slope, rest in self._readings:
            values[dim.name] = value = (shapes[n][axis] - at(rest, values)) // slope
            if not dim.min <= value <= dim.max:
                limit = f"at least {dim.min}" if value < dim.min else f"at most {dim.max}"
                raise BadSize(
                    f"{dim.name!r} must be {limit}, but input {names[n]!r} of shape "
                    f"{show_shape(shapes[n])} makes it {value}; pass other sizes, or build with "
                    "wider bounds if the model allows them"
                )
        for (name, wanted), shape in zip(self._inputs.items(), shapes):
            for size, given in zip(wanted, shape):
                if at(size, values) != given:
                    sources = listed(
                        f"{r.dim.name!r} is {values[r.dim.name]} in input {names[r.input]!r}"
                        for r in self._readings
                        if r.dim in dims_in(size)
                    )
                    message = _misfit(name, wanted, shape)
                    raise BadSize(f"{message}: {sources}") if sources else BadValue(message)
        for condition in self._conditions:
            condition.require(values)
        return values


def _misfit(name: str, wanted: Shape, given: Sequence[int]) -> str:
    return f"input {name!r} must have shape {show_shape(wanted)}, not {show_shape(given)}"
