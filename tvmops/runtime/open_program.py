"""A program with open sizes, which reads them from its arguments."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvmops.core.dims.conditions import Condition
from tvmops.core.dims.envelope import most
from tvmops.core.dims.size import Dim, at
from tvmops.core.errors import BadIndex, BadValue, TooLarge
from tvmops.core.limits import require_memory
from tvmops.core.spec import Shape, Spec, spec_at
from tvmops.core.wording import listed, listed_names
from tvmops.runtime.arrays import Array, CarriesLayout, as_numpy, is_array
from tvmops.runtime.native import NeedsRoom, OpenFunction
from tvmops.runtime.program import Function, Program
from tvmops.runtime.shapes import Binding

_MOST_SHAPES = 64
"""For so many, it remembers the checked sizes. Each takes a few kilobytes, and no code."""
_HEADROOM = 1.5
"""A run that outgrows a capacity starts again. Memory that it does not touch costs nothing."""


class OpenProgram(Program):
    """Each call is handed to a `fixed` program of its own shapes, which runs the same function."""

    def __init__(
        self,
        fixed: Callable[..., Program],
        dims: Sequence[Dim],
        decided: Sequence[Dim],
        conditions: Sequence[Condition],
        function: Function,
        variant: Callable[[tuple[str, ...]], Function],
        inputs: Mapping[str, Spec],
        outputs: Mapping[str, Spec],
        state: Sequence[str],
        *rest: Any,
    ) -> None:
        super().__init__(function, variant, {}, {}, (), *rest)
        self.inputs, self.outputs, self._decided = dict(inputs), dict(outputs), tuple(decided)
        on_entry = [condition for condition in conditions if condition.dims.isdisjoint(decided)]
        self._binding = binding = Binding(
            {name: spec.shape for name, spec in inputs.items()}, dims, on_entry
        )
        self._capacities = tuple(dim.typical for dim in decided)
        self._latest = [0] * len(decided)
        # Until the run has decided their sizes, outputs are flat, and as long as they can get.
        rooms = {n: Spec([most(s.size, decided)], s.dtype) for n, s in outputs.items()}
        results = rooms if decided else outputs

        def at_shapes(shapes: tuple[Shape, ...], capacities: Shape) -> tuple[Program, Any]:
            values = binding(shapes) | {dim.name: n for dim, n in zip(decided, capacities)}
            sizes = np.array([values[dim.name] for dim in (*dims, *decided)], "int64")
            sides = [{n: spec_at(s, values) for n, s in side.items()} for side in (inputs, results)]
            require_memory(sum(spec.nbytes for spec in sides[1].values()), "holding the outputs")

            def other(requests: tuple[str, ...]) -> Function:
                return _at(variant(requests), sizes)

            return fixed(_at(function, sizes), other, *sides, state, *rest), sizes

        # A run writes the sizes that it decides, so it cannot share them.
        self._at_shapes = at_shapes if decided else functools.lru_cache(_MOST_SHAPES)(at_shapes)
        self._names = [dim.name for dim in (*dims, *decided)]

    def __call__(self, /, *args: Any, out: Any = None, req: Any = "write", **named: Any) -> Any:
        if named or len(args) != len(self.inputs):
            args = self._bind(args, named)
        shapes = tuple(map(shape_of, args, self.inputs))
        if not self._decided:
            try:
                return self._at_shapes(shapes, ())[0](*args, out=out, req=req)
            except BadIndex as error:
                sizes = listed(f"{name}={n}" for name, n in self._binding(shapes).items())
                raise BadIndex(f"{error}, in a run with {sizes}") from None
        if out is not None or req != "write":
            names = listed_names(dim.name for dim in self._decided)
            raise BadValue(f"out= and req= need sizes that are known, but the data decides {names}")
        flat, values = self._deciding(args, shapes)
        shapes = tuple(at(spec.shape, values) for spec in self.outputs.values())
        results = tuple(map(_trimmed, flat if len(shapes) > 1 else [flat], shapes))
        return results if len(shapes) > 1 else results[0]

    def sizes_for(self, args: Sequence[Any]) -> dict[str, int]:
        """If the data decides any of them, it runs once."""
        shapes = tuple(map(shape_of, args, self.inputs))
        return self._deciding(args, shapes)[1] if self._decided else self._binding(shapes)

    def fixed_for(self, args: Sequence[Any]) -> Program:
        """The program that runs on these. If the data decides sizes, one run finds their room."""
        shapes = tuple(map(shape_of, args, self.inputs))
        if self._decided:
            self._deciding(args, shapes)
        return self._at_shapes(shapes, self._capacities)[0]

    def _deciding(
        self, args: Sequence[Any], shapes: tuple[Shape, ...]
    ) -> tuple[Any, dict[str, int]]:
        smallest, may_shrink = tuple(dim.min for dim in self._decided), True
        while True:
            try:
                program, sizes = self._at_shapes(shapes, capacities := self._capacities)
                results = program(*args)
            except TooLarge:  # capacities multiply, so together they may be far too generous
                if not may_shrink:
                    raise
                self._capacities, self._latest, may_shrink = smallest, [0] * len(smallest), False
                continue
            except NeedsRoom:
                self._capacities = self._grown(capacities, sizes[-len(capacities) :].tolist())
                continue
            self._latest = sizes[-len(capacities) :].tolist()
            return results, dict(zip(self._names, sizes.tolist()))

    def _grown(self, capacities: Shape, found: Sequence[int]) -> Shape:
        """Sizes that were equal in the latest run grow together, to spare each a new start."""
        latest = self._latest
        outgrown = {was: n for was, n, room in zip(latest, found, capacities) if n > room and was}
        wanted = (max(n, outgrown.get(was, 0)) for was, n in zip(latest, found))
        each = zip(self._decided, capacities, wanted)
        return tuple(room if size <= room else _room_for(dim, size) for dim, room, size in each)


def sides_at(program: Program, args: Sequence[Any]) -> tuple[dict[str, Spec], dict[str, Spec]]:
    """The specs of a call's inputs and of its `out=`, which has none if the data decides a size."""
    if not isinstance(program, OpenProgram):
        return program.inputs, program.outputs
    values = program._binding(tuple(map(shape_of, args, program.inputs)))
    sides = program.inputs, {} if program._decided else program.outputs
    inputs, outputs = ({n: spec_at(spec, values) for n, spec in side.items()} for side in sides)
    return inputs, outputs


def takes(program: Program, shapes: Sequence[Shape]) -> bool:
    if not isinstance(program, OpenProgram):
        return [spec.shape for spec in program.inputs.values()] == list(shapes)
    try:
        program._at_shapes(tuple(shapes), tuple(dim.min for dim in program._decided))
    except BadValue:
        return False
    return True


def _at(function: Function, sizes: Array) -> Function:
    if isinstance(function, OpenFunction):
        return function.at(sizes)
    return functools.partial(function, sizes=sizes)


def _room_for(dim: Dim, size: int) -> int:
    return min(dim.max, math.ceil(size * _HEADROOM))


def shape_of(value: Any, name: str) -> Shape:
    if type(value) is np.ndarray:
        return tuple(value.shape)
    if type(value) in (bool, int, float):
        return ()
    known = isinstance(value, CarriesLayout) or (is_array(value) and hasattr(value, "shape"))
    return tuple((value if known else as_numpy(value, f"input {name!r}")).shape)


def _trimmed(flat: Any, shape: Shape) -> Any:
    """A NumPy result is copied out of a room that it leaves mostly empty."""
    result = flat[: math.prod(shape)].reshape(shape)
    return result.copy() if type(flat) is np.ndarray and 2 * result.size < flat.size else result
