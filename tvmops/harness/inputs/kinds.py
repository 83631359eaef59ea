"""The kinds of array that a caller may hand to an operator."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tvmops.core.layouts import Layout, as_layout
from tvmops.core.spec import Shape
from tvmops.harness.oracle.comparison import bits
from tvmops.harness.running.guards import GUARD_BYTES, POISONS
from tvmops.runtime.arrays import Array, aligned_empty
from tvmops.runtime.blocked import BlockedArray

_TAGS = {
    4: ("nChw8c", "nChw16c", "nhwc", "OIhw8i8o", "OIhw16i16o", "Ohwi8o"),
    5: ("gOIhw8i8o", "nCdhw8c", "Goihw16g", "ndhwc"),
}


@dataclass(frozen=True)
class Held:
    """An array to pass, all the memory around it, and where in that each element lies.

    Elements are read and written through `offsets`, and so not by the conversions under test.
    """

    array: Any
    memory: Array
    offsets: Array
    padding: Array

    def read(self) -> Array:
        return np.asarray(self.memory[self.offsets])

    def write(self, values: Array) -> None:
        self.memory[self.offsets] = values

    def strays(self, before: Array) -> int:
        """How many elements outside the array differ from `before`. Padding may become zero."""
        changed = bits(self.memory) != bits(before)
        changed[self.offsets] = False
        changed[self.padding] &= bits(self.memory)[self.padding] != 0
        return int(changed.sum())


def _memory(count: int, dtype: Any, stale: Any = None, shift: int = 0) -> tuple[Array, int]:
    """Room for `count` elements and where it starts. It is poisoned, or holds `stale` numbers."""
    size = np.dtype(dtype).itemsize
    margin = GUARD_BYTES // size
    # What is reused was made for something larger.
    total = count + 2 * margin + (0 if stale is None else count // 2 + margin)
    block = aligned_empty((-(-total * size // 8) * 8 + 8,), "u1")
    block[:] = POISONS[0]
    if stale is not None:
        old = block.view(stale)
        old[:] = np.arange(len(old)) % 97 + 1
    return np.ndarray(total, dtype, block, shift), margin


def _viewed(
    shape: Shape,
    dtype: Any,
    whole: Shape | None = None,
    index: Any = ...,
    stale: Any = None,
    shift: int = 0,
) -> Held:
    """A NumPy view, by `index`, of an array of the shape `whole`."""
    whole = shape if whole is None else whole
    count = math.prod(whole)
    memory, start = _memory(count, dtype, stale, shift)
    array = memory[start : start + count].reshape(whole)[index]
    offsets = np.arange(start, start + count).reshape(whole)[index]
    return Held(array, memory, offsets, np.empty(0, "int64"))


def _with_neighbours(shape: Shape) -> tuple[Shape, Any]:
    """A larger shape, and the index of its first axis that gives `shape`."""
    return ((shape[0] + 2, *shape[1:]), slice(1, -1)) if shape else ((3,), 1)


def _plain(shape: Shape, dtype: Any, turn: int, sliced: bool = False, reused: bool = False) -> Held:
    whole, index = _with_neighbours(shape) if sliced else (shape, None)
    return _viewed(shape, dtype, whole, (index, ...) if sliced else ..., dtype if reused else None)


def _blocked(
    shape: Shape,
    dtype: Any,
    turn: int,
    store: Callable[[Shape], Shape] = lambda shape: shape or (1,),
    sliced: bool = False,
    reused: bool = False,
) -> Held:
    whole, index = _with_neighbours(shape) if sliced else (shape, None)
    stored = store(whole)
    layout = _layout(len(stored), turn)
    count = math.prod(layout.stored_shape(stored))
    memory, start = _memory(count, dtype, dtype if reused else None)
    offsets = layout.offsets(stored).reshape(whole) + start
    unused = np.ones(count, bool)
    unused[offsets - start] = False
    padding = np.flatnonzero(unused) + start
    if not reused:
        memory[padding] = 0
    array = BlockedArray.wrap(memory[start : start + count], layout, stored).reshape(whole)
    if index is not None:
        array, offsets = array[index], offsets[index]
    return Held(array, memory, np.asarray(offsets), padding)


def _layout(rank: int, turn: int) -> Layout:
    """The layouts that suit a rank take turns."""
    letters = "abcdefghijklmnopqrstuvwxyz"[:rank]
    channel = letters[min(1, rank - 1)]
    tags = _TAGS.get(rank) or (
        f"{letters}8{channel}",
        f"{letters}16{channel}",
        letters[::-1] + "4a",
    )
    return as_layout(tags[turn % len(tags)])


def _other_shape(shape: Shape) -> Shape:
    rolled = (*shape[1:], *shape[:1])
    return rolled if rolled != shape else (math.prod(shape), *[1] * (len(shape) - 1))


def _other_rank(shape: Shape) -> Shape:
    if len(shape) == 4:
        return shape[0], math.prod(shape[1:])
    padded = (*shape, 1, 1, 1)
    return *padded[:3], math.prod(padded[3:])


def _retyped(shape: Shape, dtype: Any, turn: int) -> Held:
    return _viewed(shape, dtype, stale="int16" if np.dtype(dtype).itemsize == 8 else "float64")


def _strided(shape: Shape, dtype: Any, turn: int) -> Held:
    whole = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    return _viewed(shape, dtype, whole, (..., slice(1, None, 2) if shape else 1))


def _reversed(shape: Shape, dtype: Any, turn: int) -> Held:
    return _viewed(shape, dtype, index=(*[slice(None, None, -1)] * len(shape), ...))


def _read_only(shape: Shape, dtype: Any, turn: int) -> Held:
    held = _viewed(shape, dtype)
    held.array.flags.writeable = False
    return held


KINDS: dict[str, Callable[[Shape, Any, int], Held]] = {
    "plain": _plain,
    "blocked": _blocked,
    "blocked_other_shape": partial(_blocked, store=_other_shape),
    "blocked_other_rank": partial(_blocked, store=_other_rank),
    "sliced": partial(_plain, sliced=True),
    "sliced_blocked": partial(_blocked, sliced=True),
    "sliced_blocked_other_shape": partial(_blocked, store=_other_shape, sliced=True),
    "sliced_blocked_other_rank": partial(_blocked, store=_other_rank, sliced=True),
    "reused": partial(_plain, reused=True),
    "reused_blocked": partial(_blocked, reused=True),
    "reused_blocked_other_rank": partial(_blocked, store=_other_rank, reused=True),
    "reused_sliced": partial(_plain, sliced=True, reused=True),
    "reused_other_dtype": _retyped,
    "strided": _strided,
    "reversed": _reversed,
    "misaligned": lambda shape, dtype, turn: _viewed(shape, dtype, shift=1),
    "read_only": _read_only,
}


def hold(kind: str, values: Array, turn: int = 0) -> Held:
    """`values` in an array of that kind. `turn` picks among the layouts that suit it."""
    held = KINDS[kind](values.shape, values.dtype, turn)
    held.write(values)
    return held
