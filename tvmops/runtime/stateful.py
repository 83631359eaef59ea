"""A program that keeps some of its inputs from one run to the next, such as a key-value cache."""

import copy
import functools
import operator
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from tvmops.core import dtypes
from tvmops.core.dims.conditions import Condition
from tvmops.core.dims.size import Dim, at
from tvmops.core.errors import BadSize, BadType, BadValue, Unsupported
from tvmops.core.limits import require_memory
from tvmops.core.spec import Shape, Spec, show_shape
from tvmops.runtime.arrays import Array, aligned_zeros
from tvmops.runtime.open_program import OpenProgram, shape_of
from tvmops.runtime.program import Function, Program
from tvmops.runtime.shapes import Binding

_LEAST_CAPACITY = 256
"""Room that no run touches takes no memory."""
_NOTHING = np.zeros(1, "uint8")


@dataclass(frozen=True)
class Growth:
    """A run takes the state from `length` to `following`. Its buffers hold `needed + spare`."""

    length: Dim
    following: int
    needed: int
    spare: Dim

    @property
    def capacity(self) -> int:
        capacity: int = self.needed + self.spare
        return capacity


@dataclass(frozen=True)
class KeptState:
    """`axes` has, for each input that is kept, the axis along which it grows, if it does."""

    axes: Mapping[str, int | None]
    growth: Growth | None

    @property
    def hidden(self) -> int:
        """How many of the last inputs the caller does not give."""
        return len(self.axes) + bool(self.growth)


class StatefulProgram(Program):
    """A `Program` that keeps its state. That starts as zeros, or empty if it grows.

    Calls from several threads take turns. A call that fails does not advance the state.
    """

    def __init__(
        self,
        kept: KeptState,
        in_place: Collection[str],
        sizes: tuple[Sequence[Dim], Sequence[Dim], Sequence[Condition]],
        function: Function,
        inputs: Mapping[str, Spec],
        outputs: Mapping[str, Spec],
        *about: Any,
    ) -> None:
        """`function` may write the new value of what is `in_place` over the old one."""
        super().__init__(function, _no_variant, {}, {}, (), *about)
        given = list(inputs.items())[: -len(kept.axes)]
        self.inputs, self.outputs = dict(given[: len(inputs) - kept.hidden]), dict(outputs)
        self._kept, self._specs = kept, [inputs[name] for name in kept.axes]
        self._in_place = [name in in_place for name in kept.axes]
        (dims, decided, conditions), shapes = sizes, {name: spec.shape for name, spec in given}
        on_entry = [condition for condition in conditions if condition.dims.isdisjoint(decided)]
        self._binding = Binding(shapes, dims, on_entry)
        # Each shape once, and without the axis that grows.
        pairs = zip(self._specs, kept.axes.values())
        self._forms = {along_axis(s.shape, axis, 0): n for n, (s, axis) in zip(kept.axes, pairs)}
        kind: Any = functools.partial(OpenProgram, Program, *sizes) if dims or decided else Program
        self._kind, self._about = kind, (_no_variant, dict(given), outputs, (), *about)
        self._start(_Memory([], [], [], 0, 0))

    def _start(self, memory: "_Memory") -> None:
        self._memory, self._lock = memory, threading.Lock()
        count = len(self.inputs), len(self.inputs) + bool(self._kept.growth)
        self._program = self._kind(
            functools.partial(_step, self._function, memory, *count), *self._about
        )

    @property
    def length(self) -> int:
        """How many positions the state that grows holds."""
        return self._memory.length

    @property
    def state(self) -> dict[str, Array]:
        """A copy of each array that is kept, by the name of its input. Empty before a first run."""
        with self._lock:
            held = zip(self._kept.axes.items(), self._memory.buffers)
            return {name: _first(array, axis, self.length).copy() for (name, axis), array in held}

    def reset(self) -> None:
        """Start again. The next run may have other sizes, such as another batch."""
        with self._lock:
            self._memory.clear()

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` positions."""
        if isinstance(length, bool) or not isinstance(length, int | np.integer):
            raise BadType(f"length must be a whole number, not {length!r}")
        with self._lock:
            if not 0 <= length <= self.length:
                raise BadValue(
                    f"the state holds {self.length} positions, so it cannot keep {length}"
                )
            fixed = [name for name, axis in self._kept.axes.items() if axis is None]
            if length == 0 and self._kept.growth:
                self._memory.clear()
            elif fixed and (length < self.length or not self._kept.growth):
                raise Unsupported(f"the state {fixed[0]!r} has no positions to go back to; reset()")
            self._memory.length = operator.index(length)

    def fork(self) -> "StatefulProgram":
        """A program with the same code and weights, and a copy of the state."""
        other = object.__new__(type(self))
        with self._lock:
            vars(other).update(vars(self))
            other._start(copy.copy(self._memory))
            other._allocate([array.shape for array in self._memory.buffers])
        return other

    def __copy__(self) -> "StatefulProgram":
        return self.fork()

    def __deepcopy__(self, memo: object) -> "StatefulProgram":
        return self.fork()

    def __call__(self, /, *args: Any, out: Any = None, req: Any = "write", **named: Any) -> Any:
        if named or len(args) != len(self.inputs):
            args = self._bind(args, named)
        shapes = [*map(shape_of, args, self.inputs)]
        growth, memory = self._kept.growth, self._memory
        with self._lock:
            if growth and memory.length > growth.length.max:
                raise BadSize(
                    f"the state holds {memory.length} positions, but {growth.length.name!r} is at "
                    f"most {growth.length.max}; truncate() or reset() it"
                )
            values = self._binding(shapes + [(memory.length, 0, 0)] * bool(growth))
            needed, is_first = at(growth.needed, values) if growth else 0, not memory.buffers
            self._provide(values, needed)
            sizes = [np.empty((memory.length, memory.capacity - needed, 0), "uint8")] * bool(growth)
            try:
                results = self._program(*args, *sizes, out=out, req=req)
            except BaseException:
                if is_first:
                    memory.clear()
                raise
            memory.buffers, memory.targets = memory.targets, memory.buffers
            memory.length = at(growth.following, values) if growth else 0
        return results

    def _provide(self, values: Mapping[str, int], needed: int) -> None:
        memory, forms = self._memory, [at(form, values) for form in self._forms]
        for name, old, new in zip(self._forms.values(), memory.forms, forms):
            if old != new:
                axis, length = self._kept.axes[name], memory.length
                held, wanted = (show_shape(along_axis(shape, axis, length)) for shape in (old, new))
                raise BadSize(
                    f"the state {name!r} has shape {held}, but these inputs need {wanted}; "
                    "call reset() first"
                )
        if not memory.buffers or needed > memory.capacity:
            capacity = max(_LEAST_CAPACITY, 2 * needed)
            pairs = zip(self._specs, self._kept.axes.values())
            self._allocate(
                [along_axis(at(spec.shape, values), axis, capacity) for spec, axis in pairs]
            )
            memory.forms, memory.capacity = forms, capacity

    def _allocate(self, shapes: Sequence[Shape]) -> None:
        """New buffers, with what the old ones held."""
        memory, types = self._memory, [dtypes.NUMPY[spec.dtype] for spec in self._specs]
        require_memory(sum(Spec(s, t).nbytes for s, t in zip(shapes, types)) // 2, "the state")
        buffers = list(map(aligned_zeros, shapes, types))
        for new, old, axis in zip(buffers, memory.buffers, self._kept.axes.values()):
            _first(new, axis, memory.length)[...] = _first(old, axis, memory.length)
        pairs = zip(buffers, self._in_place)
        targets = [
            array if same else aligned_zeros(array.shape, array.dtype) for array, same in pairs
        ]
        memory.buffers, memory.targets = buffers, targets


@dataclass
class _Memory:
    """A run reads `buffers` and writes `targets`, which then change places. Some are the same."""

    buffers: list[Array]
    targets: list[Array]
    forms: list[Shape]
    length: int
    capacity: int

    def clear(self) -> None:
        self.buffers, self.targets, self.forms, self.length, self.capacity = [], [], [], 0, 0


def _step(
    function: Function, memory: _Memory, given: int, inputs: int, *arrays: Array, **sizes: Array
) -> None:
    """An empty array would take the slow way to the function, so a byte stands in for it."""
    first = *arrays[:given], *[_NOTHING] * (inputs - given), *memory.buffers
    function(*first, *arrays[inputs:], *memory.targets, **sizes)


def from_the_start(program: StatefulProgram, arrays: Sequence[Array]) -> Any:
    """A call to time. It is like the first after `reset`, but the state keeps its memory."""
    memory = program._memory
    with program._lock:
        memory.length = 0
        for buffer, axis in zip(memory.buffers, program._kept.axes.values()):
            if axis is None:
                buffer.fill(0)
    return program(*arrays)


def along_axis(shape: Shape, axis: int | None, size: int) -> Shape:
    return shape if axis is None else (*shape[:axis], size, *shape[axis + 1 :])


def _first(array: Array, axis: int | None, length: int) -> Array:
    return array if axis is None else array[(*[slice(None)] * axis, slice(length))]


def _no_variant(requests: Sequence[str]) -> NoReturn:
    raise Unsupported("a program with state only writes its outputs, so req must be 'write'")
