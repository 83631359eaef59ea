"""A program for a GPU, which takes arrays that are there already without copying them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmops.core.errors import BadType, BadValue
from tvmops.core.spec import Spec
from tvmops.runtime.arrays import Array
from tvmops.runtime.cuda.arrays import CuPy, gpu_spec, is_on_gpu, library_of
from tvmops.runtime.cuda.function import DeviceFunction
from tvmops.runtime.cuda.timing import device_turns
from tvmops.runtime.destinations import given_outputs, write_requests
from tvmops.runtime.open_program import OpenProgram
from tvmops.runtime.program import Function, Program, checked_array, require_spec
from tvmops.runtime.torch_tensors import note_write


class Deferred:
    """A function that is loaded at its first use, so that compiling needs no driver."""

    def __init__(self, load: Callable[[int], DeviceFunction]) -> None:
        self.loaded = functools.cache(load)

    def __call__(self, *arrays: Array, **sizes: Array) -> None:
        self.loaded(0)(*arrays, **sizes)


def device_function(function: Function, device: int = 0) -> tuple[DeviceFunction, dict[str, Array]]:
    """What runs when `function` is called, and the `sizes=` that were bound to it, if any."""
    bound = function.keywords if isinstance(function, functools.partial) else {}
    inner: Any = function.func if isinstance(function, functools.partial) else function
    return inner.loaded(device) if isinstance(inner, Deferred) else inner, bound


class DeviceProgram(Program):
    """With any argument on the GPU, the results are there too, and the call only queues work."""

    _library: CuPy | None = None

    def __call__(self, /, *args: Any, out: Any = None, req: Any = "write", **named: Any) -> Any:
        if named or len(args) != len(self.inputs):
            args = self._bind(args, named)
        results = given_outputs(out, len(self.outputs))
        first = next(filter(is_on_gpu, (*args, *results)), None)
        if first is None:
            return super().__call__(*args, out=out, req=req)
        if self.target.startswith("cuda-sim"):
            raise BadValue("cuda-sim runs on the CPU; copy the arrays there first")
        library = self._library
        if library is None or not library.owns(first) or library.device_of(first) != library.device:
            library = self._library = library_of(first)
        self._queue(library, args, results, write_requests(req, len(results)))
        return results[0] if len(results) == 1 else tuple(results)

    def _queue(
        self, library: CuPy, args: Sequence[Any], results: list[Any], requests: tuple[str, ...]
    ) -> None:
        run = _Run(library)
        for (name, spec), array in zip(self.inputs.items(), args):
            run.read(f"input {name!r}", array, spec)
        specs = list(self.outputs.values())
        for n, request in enumerate(requests):
            if request == "add" and results[n] is None:
                raise BadValue("req='add' needs out=, the array to add to")
            if request == "add":
                run.read("out", results[n], specs[n])
        for n, request in enumerate(requests):
            if request != "null":
                results[n] = run.write("out", results[n], specs[n])
        for n in self._state:
            name, spec = list(self.inputs.items())[n]
            run.write(f"input {name!r}, which is updated,", args[n], spec)
        if self._state or set(requests) != {"null"}:
            function = self._function if set(requests) == {"write"} else self._variant(requests)
            loaded, sizes = device_function(function, library.device)
            loaded.queue(run.addresses, library.stream(), **sizes)
            for target, draft in run.drafts:
                library.assign(target, draft)


def device_seconds(program: Program, inputs: Sequence[Array], rounds: int) -> list[float]:
    """The GPU's own time for a run, in each round, once the arrays are there."""
    if program.target.startswith("cuda-sim"):
        raise BadValue("cuda-sim is a simulation, and is never timed")
    program = program.fixed_for(inputs) if isinstance(program, OpenProgram) else program
    function, sizes = device_function(program._function)
    results = [np.empty(spec.nbytes, np.uint8) for spec in program.outputs.values()]
    arrays = *inputs, *results, *(inputs[n] for n in program._state)
    return device_turns(function.driver, [function.repeatable(arrays, **sizes)], rounds)[0]


class _Run:
    """The buffers of one call. What a kernel cannot use as it is goes through a copy."""

    def __init__(self, library: CuPy) -> None:
        self.library = library
        self.addresses: list[int] = []
        self.drafts: list[tuple[Any, Any]] = []
        self._alive: list[Any] = []
        self._reads: list[tuple[int, int]] = []
        self._writes: list[tuple[int, int]] = []

    def read(self, what: str, array: Any, spec: Spec) -> None:
        if not self.library.owns(array) and not is_on_gpu(array):
            array = self.library.from_host(checked_array(what, array, spec))
        if (address := self._checked(what, array, spec)) is None:
            self.library.assign(self._new(spec), array)
        else:
            self._reads.append((address, address + spec.nbytes))
            self._take(array, address)

    def write(self, what: str, array: Any, spec: Spec) -> Any:
        if array is None:
            return self._new(spec)
        address = self._checked(what, array, spec)
        note_write(array)
        strides = self.library.strides(array) if address is None and spec.size else ()
        if any(size > 1 and not stride for size, stride in zip(spec.shape, strides)):
            raise BadValue(f"{what} is a broadcast view, whose elements share their memory")
        if address is not None:
            if _overlaps(address, spec.nbytes, self._writes):
                raise BadValue("two of the arrays to be written overlap")
            self._writes.append((address, address + spec.nbytes))
        if address is None or _overlaps(address, spec.nbytes, self._reads):
            self.drafts.append((array, self._new(spec)))
        else:
            self._take(array, address)
        return array

    def _checked(self, what: str, array: Any, spec: Spec) -> int | None:
        library = self.library
        if not library.owns(array):
            owner = type(library).__name__
            raise BadType(f"{what} must be a {owner} array on the GPU, as the others are")
        if array.shape != spec.shape or array.dtype != library.dtype(spec.dtype):
            require_spec(what, gpu_spec(array), spec)
        return library.direct(array, what)

    def _new(self, spec: Spec) -> Any:
        array = self.library.empty(spec.shape, self.library.dtype(spec.dtype))
        self._take(array, self.library.span(array, "a new array")[0])
        return array

    def _take(self, array: Any, address: int) -> None:
        self._alive.append(array)
        self.addresses.append(address)


def _overlaps(start: int, nbytes: int, ranges: Sequence[tuple[int, int]]) -> bool:
    return any(max(start, low) < min(start + nbytes, high) for low, high in ranges)
