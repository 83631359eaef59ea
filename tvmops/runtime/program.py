"""A compiled graph as a Python callable."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from tvmops.core import dtypes
from tvmops.core.errors import BadType, BadValue, nearest_or_some
from tvmops.core.spec import Spec, show_shape
from tvmops.core.wording import listed_names
from tvmops.runtime.arrays import Array, CarriesLayout, aligned_empty, as_numpy, wrapper_for
from tvmops.runtime.destinations import (
    given_outputs,
    require_apart,
    require_writable,
    write_requests,
)
from tvmops.runtime.torch_tensors import is_tensor, new_tensor, note_write, tensor_maker, view_of

Function = Callable[..., None]
"""Runs on arrays in the host's memory: the inputs, then the outputs."""

_WORTH_ALIGNING = 1 << 16
_HALF_MAX = 65504


@dataclass(frozen=True)
class KernelInfo:
    """One distinct kernel of a program, and how it was scheduled."""

    workload: str
    template: str
    tuned: bool
    calls: int


class Program:
    """A compiled graph. Call it with arrays, by position or by name.

    One output comes back as an array and several as a tuple, of the same library as the inputs.
    `out=` takes arrays to write them into, which may overlap the inputs. `req=` says for all
    outputs, or for each, whether to "write" it, "add" it to `out`, or skip it ("null"); a new
    combination is compiled at its first use. Calls from several threads or a fork are safe.

    Attributes:
        inputs, outputs: the `Spec` of each, by name and in order.
        target, threads: what it was compiled for.
        kernels: for each distinct kernel its `workload`, `template`, whether it is `tuned`, and
            how many `calls` of it a run makes.
    """

    def __init__(
        self,
        function: Function,
        variant: Callable[[tuple[str, ...]], Function],
        inputs: Mapping[str, Spec],
        outputs: Mapping[str, Spec],
        state: Sequence[str],
        target: str,
        threads: int,
        kernels: Sequence[KernelInfo],
        held_bytes: int = 0,
    ) -> None:
        self.inputs, self.outputs = dict(inputs), dict(outputs)
        self.target, self.threads, self.kernels = target, threads, tuple(kernels)
        self._function, self._variant, self._held_bytes = function, variant, held_bytes
        self._state = [list(inputs).index(name) for name in state]
        self._expected = [(s.shape, dtypes.NUMPY[s.dtype]) for s in inputs.values()]
        self._results = [
            (
                np.empty if s.nbytes < _WORTH_ALIGNING else aligned_empty,
                s.shape,
                dtypes.NUMPY[s.dtype],
            )
            for s in outputs.values()
        ]

    def __call__(self, /, *args: Any, out: Any = None, req: Any = "write", **named: Any) -> Any:
        if named or len(args) != len(self._expected):
            args = self._bind(args, named)
        plain = True
        for array, (shape, dtype) in zip(args, self._expected):  # quicker than a comprehension
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                plain = False
        simple = plain and req == "write" and not self._state
        if simple and out is None and len(self._results) == 1:
            allocate, shape, dtype = self._results[0]
            self._function(*args, result := allocate(shape, dtype))
            return result
        if simple and out is None:
            results = [allocate(shape, dtype) for allocate, shape, dtype in self._results]
            self._function(*args, *results)
        elif simple and self._takes_directly(out, args):
            results = [out]
            self._function(*args, out)
        else:
            results = self._run(args, plain, out, req)
        return results[0] if len(results) == 1 else tuple(results)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {spec}" for name, spec in self.inputs.items())
        return f"<Program ({inputs}) -> {', '.join(map(str, self.outputs.values()))}>"

    def __copy__(self) -> "Program":
        return self

    def __deepcopy__(self, memo: object) -> "Program":
        return self

    def __reduce__(self) -> NoReturn:
        raise BadType(
            "a Program is loaded code, and cannot be pickled; pickle its Graph and compile that, "
            "or write it with tvmops.export and read it with tvmops.load"
        )

    def _takes_directly(self, out: Any, arrays: Sequence[Array]) -> bool:
        if type(out) is not np.ndarray or len(self._results) != 1 or not out.flags.carray:
            return False
        fits = (out.shape, out.dtype) == self._results[0][1:]
        return fits and not any(np.may_share_memory(out, array) for array in arrays)

    def _run(self, args: Sequence[Any], plain: bool, out: Any, req: Any) -> list[Any]:
        specs, count = self.inputs.items(), len(self.outputs)
        arrays = (
            args
            if plain
            else [checked_array(f"input {n!r}", a, s) for a, (n, s) in zip(args, specs)]
        )
        requests = write_requests(req, count)
        results = given_outputs(out, count)
        wrap, targets, olds = None if plain else wrapper_for(args), [], []
        for_torch = not plain and wrap is None and any(map(is_tensor, args))
        for n, (spec, request) in enumerate(zip(self.outputs.values(), requests)):
            if request == "null":
                continue
            if results[n] is not None:
                targets.append(checked_array("out", results[n], spec))
                require_writable("out", results[n], targets[-1])
                note_write(results[n])
                olds += targets[-1:] if request == "add" else []
            elif request == "add":
                raise BadValue("req='add' needs out=, the array to add to")
            elif for_torch:
                results[n] = new_tensor(spec.shape, spec.dtype)
                targets.append(view_of(results[n], "a result"))
            else:
                allocate, shape, dtype = self._results[n]
                targets.append(allocate(shape, dtype))
        for n in self._state:
            require_writable(
                f"input {list(self.inputs)[n]!r}, which is updated,", args[n], arrays[n]
            )
            note_write(args[n])
        written = targets + [arrays[n] for n in self._state]
        require_apart(written)
        if written:
            function = self._function if set(requests) == {"write"} else self._variant(requests)
            _run_into(function, arrays, olds, written)
        for n, target in zip((n for n in range(count) if requests[n] != "null"), targets):
            if results[n] is None:
                results[n] = wrap(target) if wrap else target
            elif isinstance(results[n], CarriesLayout):
                results[n].assign(target)
        for n in self._state:
            if isinstance(args[n], CarriesLayout):
                args[n].assign(arrays[n])
        return results

    def _bind(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        names = list(self.inputs)
        if len(args) > len(names):
            taken = f"{len(names)} inputs ({listed_names(names)})"
            raise BadType(f"the program takes {taken}, but got {len(args)}")
        for name in named:
            if name not in names:
                hint = nearest_or_some(name, names, "inputs")
                raise BadType(f"the program has no input {name!r}{hint}")
            if name in names[: len(args)]:
                raise BadType(f"input {name!r} was given twice")
        if missing := [name for name in names[len(args) :] if name not in named]:
            raise BadType(f"missing input {listed_names(missing)}")
        return (*args, *(named[name] for name in names[len(args) :]))


def held_bytes(program: Program) -> int:
    """The memory that it keeps to itself between calls."""
    return program._held_bytes


def unchecked(program: Program) -> Callable[[Sequence[Array], Any], Any]:
    """`call(arrays, out)`, for native NumPy arrays that are known to fit the program's inputs."""
    if program._state or len(program._results) != 1:
        return lambda arrays, out: program(*arrays, out=out)
    function, (allocate, shape, dtype) = program._function, program._results[0]

    def call(arrays: Sequence[Array], out: Any) -> Any:
        if out is None:
            out = allocate(shape, dtype)
        elif not program._takes_directly(out, arrays):
            return program(*arrays, out=out)
        function(*arrays, out)
        return out

    return call


def unchecked_for_torch(program: Program) -> Callable[[Sequence[Any]], list[Any]] | None:
    """`call(arrays)` gives new tensors, for a CPU program with no state and no empty array.

    The arrays must fit its inputs, and have contiguous memory of their own.
    """
    specs = [*program.inputs.values(), *program.outputs.values()]
    if program._state or not all(spec.size for spec in specs):
        return None
    function = program._function
    makers = [tensor_maker(spec.shape, spec.dtype) for spec in program.outputs.values()]

    def call(arrays: Sequence[Any]) -> list[Any]:
        function(*arrays, *(results := [make() for make in makers]))
        return results

    return call


def _run_into(
    function: Function, arrays: Sequence[Array], olds: list[Array], targets: list[Array]
) -> None:
    """A target that overlaps an input goes through a copy: a kernel may write an element before
    all that depends on it has been read. What is added to is an input too, since some kernels
    store an element twice, where their tiles overlap."""
    arrays = [*arrays, *olds]
    direct = [
        target.flags.c_contiguous and not any(np.may_share_memory(target, a) for a in arrays)
        for target in targets
    ]
    results = [t if ok else np.empty(t.shape, t.dtype) for t, ok in zip(targets, direct)]
    function(*arrays, *results)
    for target, result in zip(targets, results):
        if target is not result:
            target[...] = result


def checked_array(what: str, value: Any, spec: Spec) -> Array:
    array = as_numpy(value, what) if spec.shape else array_or_number(value, what, [spec.dtype])
    require_spec(what, array, spec)
    return array


def require_spec(what: str, array: Array | Spec, spec: Spec) -> None:
    if dtypes.NUMPY[spec.dtype] != array.dtype:
        raise BadType(f"{what} must be {spec.dtype}, not {array.dtype}; convert it with astype")
    if array.shape != spec.shape:
        shapes = f"{show_shape(spec.shape)}, not {show_shape(array.shape)}"
        raise BadValue(f"{what} must have shape {shapes}")


def array_or_number(value: Any, what: str, beside: Sequence[str] = ()) -> Array:
    """A view of an array, or a Python number in the dtype that suits those `beside` it."""
    if type(value) in (bool, int, float):
        return scalar_array(value, dtypes.of_scalar(value, list(beside)))
    return as_numpy(value, what)


def scalar_array(value: float, dtype: str) -> Array:
    try:
        if -_HALF_MAX <= value <= _HALF_MAX:  # no float overflows, and errstate is slow
            return np.array(value, dtypes.NUMPY[dtype])
        with np.errstate(over="ignore"):
            return np.array(value, dtypes.NUMPY[dtype])
    except OverflowError:
        raise BadValue(f"the number {value} does not fit in {dtype}") from None
