"""Runs a program between guard bytes, and notices what it should not have touched."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvmops.core import dtypes
from tvmops.core.spec import Spec
from tvmops.harness.oracle.comparison import bits
from tvmops.runtime.arrays import Array, aligned_empty
from tvmops.runtime.open_program import sides_at
from tvmops.runtime.program import Program

GUARD_BYTES = 256
POISONS = 0xFF, 0x5A
"""The first makes a NaN of any float. A second tells an unwritten element from a computed one."""


@dataclass(frozen=True)
class Observation:
    """`results` are the outputs, then the new state."""

    results: list[Array]
    faults: list[str]


class _Guarded:
    """A poisoned array, with more poison on both sides."""

    def __init__(self, spec: Spec, poison: int) -> None:
        self._block, self._poison = aligned_empty((spec.nbytes + 2 * GUARD_BYTES,), "u1"), poison
        self._block[:] = poison
        self.array: Array = np.ndarray(
            spec.shape, dtypes.NUMPY[spec.dtype], self._block, GUARD_BYTES
        )

    def overruns(self) -> list[str]:
        sides = {
            "before the start": self._block[:GUARD_BYTES],
            "past the end": self._block[-GUARD_BYTES:],
        }
        return [side for side, guard in sides.items() if (guard != self._poison).any()]


def observe(program: Program, state: Sequence[str], arrays: Sequence[Array]) -> Observation:
    """Two runs on copies of `arrays`, of which those named in `state` may change."""
    first, second = (_run(program, state, arrays, poison) for poison in POISONS)
    faults = list(dict.fromkeys(first.faults + second.faults))
    for name, one, other in zip([*program.outputs, *state], first.results, second.results):
        if one.shape != other.shape:
            faults.append(f"{name}: its shape differs between two runs")
            continue
        differ = bits(one) != bits(other)
        if not differ.any():
            continue
        patterns = [int.from_bytes(bytes([poison]) * one.itemsize) for poison in POISONS]
        unwritten = (bits(one) == patterns[0]) & (bits(other) == patterns[1])
        wrong, verb = (
            (unwritten, "were not written")
            if unwritten.any()
            else (differ, "differ between two runs")
        )
        faults.append(f"{name}: {_count(wrong)} {verb}, the first at {_first(wrong)}")
    return Observation(first.results, faults)


def _run(
    program: Program, state: Sequence[str], arrays: Sequence[Array], poison: int
) -> Observation:
    specs = sides_at(program, arrays)
    inputs, outputs = ({name: _Guarded(s, poison) for name, s in side.items()} for side in specs)
    for held, array in zip(inputs.values(), arrays, strict=True):
        held.array[...] = array
    given = [held.array for held in outputs.values()]
    found = program(*(held.array for held in inputs.values()), out=given or None)
    results = given or ([found] if len(program.outputs) == 1 else list(found))
    faults = [
        f"it wrote {side} of {name}"
        for name, held in (*inputs.items(), *outputs.items())
        for side in held.overruns()
    ]
    for (name, held), array in zip(inputs.items(), arrays):
        if name not in state and (changed := bits(held.array) != bits(array)).any():
            faults.append(f"it modified {_count(changed)} of the input {name}")
    return Observation([*results, *(inputs[name].array for name in state)], faults)


def _count(wrong: Array) -> str:
    return f"{wrong.sum()} of {wrong.size} elements"


def _first(wrong: Array) -> list[int]:
    return [int(n) for n in np.unravel_index(wrong.argmax(), wrong.shape)]
