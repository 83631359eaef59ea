"""A compiled graph as a Python callable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.core import dtypes
from tvmops.core.errors import BadType, BadValue, suggestion
from tvmops.core.spec import Spec, show_shape
from tvmops.runtime.arrays import Array, aligned_empty, as_numpy, wrapper_for
from tvmops.runtime.native import NativeFunction

_WORTH_ALIGNING = 1 << 16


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
    `out=` takes arrays to write them into. Calls from several threads, and after a fork, are safe.

    Attributes:
        inputs, outputs: the `Spec` of each, by name and in order.
        target, threads: what it was compiled for.
        kernels: for each distinct kernel its `workload`, `template`, whether it is `tuned`, and
            how many `calls` of it a run makes.
    """

    def __init__(
        self,
        function: NativeFunction,
        inputs: Mapping[str, Spec],
        outputs: Mapping[str, Spec],
        target: str,
        threads: int,
        kernels: Sequence[KernelInfo],
    ) -> None:
        self.inputs, self.outputs = dict(inputs), dict(outputs)
        self.target, self.threads, self.kernels = target, threads, tuple(kernels)
        self._function = function
        self._expected = [(np.ndarray, s.shape, dtypes.NUMPY[s.dtype]) for s in inputs.values()]
        self._results = [
            (
                np.empty if s.nbytes < _WORTH_ALIGNING else aligned_empty,
                s.shape,
                dtypes.NUMPY[s.dtype],
            )
            for s in outputs.values()
        ]

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        if named or len(args) != len(self._expected):
            args = self._bind(args, named)
        kinds = [(type(a), getattr(a, "shape", None), getattr(a, "dtype", None)) for a in args]
        if kinds == self._expected:
            return self.run_unchecked(args) if out is None else self._run_into(args, out)
        arrays = [_checked(f"input {n!r}", a, s) for a, (n, s) in zip(args, self.inputs.items())]
        if out is not None:
            return self._run_into(arrays, out)
        results = self.run_unchecked(arrays)
        if wrap := wrapper_for(args):
            return tuple(map(wrap, results)) if isinstance(results, tuple) else wrap(results)
        return results

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {spec}" for name, spec in self.inputs.items())
        return f"<Program ({inputs}) -> {', '.join(map(str, self.outputs.values()))}>"

    def run_unchecked(self, arrays: Sequence[Array]) -> Any:
        """Run on NumPy arrays that are known to have the right shapes and dtypes."""
        results = [allocate(shape, dtype) for allocate, shape, dtype in self._results]
        self._function(*arrays, *results)
        return results[0] if len(results) == 1 else tuple(results)

    def accumulate(
        self, arrays: Sequence[Array], olds: Sequence[Array], targets: Sequence[Array]
    ) -> None:
        """Run into `targets`. The last inputs, `olds`, are those of them that are added to.

        Only the store of an element reads its old value, so that much may overlap. Otherwise a
        kernel could write an element before all that depends on it has been read.
        """
        direct = [
            target.flags.c_contiguous and not any(np.may_share_memory(target, a) for a in arrays)
            for target in targets
        ]
        results = [t if ok else np.empty(t.shape, t.dtype) for t, ok in zip(targets, direct)]
        self._function(*arrays, *olds, *results)
        for target, result in zip(targets, results):
            if target is not result:
                target[...] = result

    def _run_into(self, arrays: Sequence[Array], out: Any) -> Any:
        given = tuple(out) if isinstance(out, tuple | list) else (out,)
        self.accumulate(arrays, (), destinations(given, list(self.outputs.values())))
        return given[0] if len(given) == 1 else given

    def _bind(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        names = list(self.inputs)
        if len(args) > len(names):
            raise BadType(f"the program takes {len(names)} inputs {names}, but got {len(args)}")
        for name in named:
            if name not in names:
                hint = suggestion(name, names) or f"; its inputs are {names}"
                raise BadType(f"the program has no input {name!r}{hint}")
            if name in names[: len(args)]:
                raise BadType(f"input {name!r} was given twice")
        if missing := [name for name in names[len(args) :] if name not in named]:
            raise BadType(f"missing input {', '.join(map(repr, missing))}")
        return (*args, *(named[name] for name in names[len(args) :]))


def destinations(given: Sequence[Any], specs: Sequence[Spec]) -> list[Array]:
    """Writable views of the arrays given as `out`."""
    if len(given) != len(specs):
        raise BadValue(f"out has {len(given)} arrays, but there are {len(specs)} outputs")
    targets = [_checked("out", array, spec) for array, spec in zip(given, specs)]
    for n, (array, target) in enumerate(zip(given, targets)):
        if isinstance(array, np.generic) or not target.flags.writeable:
            raise BadValue("out is read-only")
        # Reading these made a copy, which the caller would never see.
        swapped = isinstance(array, np.ndarray) and not array.dtype.isnative
        if swapped or (hasattr(array, "is_neg") and array.is_neg()):
            raise BadValue("out is a byte-swapped or negated view, which cannot be written")
        if any(np.shares_memory(target, other) for other in targets[:n]):
            raise BadValue("two arrays of out overlap")
    return targets


def _checked(what: str, value: Any, spec: Spec) -> Array:
    if type(value) in (bool, int, float) and not spec.shape and what != "out":
        value = scalar_array(value, dtypes.of_scalar(value, [spec.dtype]))
    array = as_numpy(value, what)
    if array.dtype != dtypes.NUMPY[spec.dtype]:
        raise BadType(f"{what} must be {spec.dtype}, not {array.dtype}; convert it with astype")
    if array.shape != spec.shape:
        shapes = f"{show_shape(spec.shape)}, not {show_shape(array.shape)}"
        raise BadValue(f"{what} must have shape {shapes}")
    return array


def scalar_array(value: float, dtype: str) -> Array:
    try:
        with np.errstate(over="ignore"):
            return np.array(value, dtypes.NUMPY[dtype])
    except OverflowError:
        raise BadValue(f"the number {value} does not fit in {dtype}") from None
