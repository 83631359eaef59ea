"""Works out the specs of a model's inputs from what it declares and what the user gives."""

import numbers
import reprlib
import shlex
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any, cast

import numpy as np
import onnx

from tvmops.core import dtypes
from tvmops.core.dims.size import greatest, is_open, least
from tvmops.core.errors import BadType, BadValue, NeedsSize, Unsupported, suggestion
from tvmops.core.spec import Shape, Spec, as_shape, show_shape
from tvmops.core.wording import listed
from tvmops.frontends.onnx.files.dimensions import Dimensions, names_in, size_of, solved
from tvmops.frontends.onnx.files.open_dimensions import with_dims
from tvmops.frontends.onnx.files.reading import element_type
from tvmops.frontends.onnx.files.structure import weight_names
from tvmops.runtime.arrays import Array

_EXAMPLE_SIZES = (1, 128, 224, 224)
_NO_NAMES = ("", "?", "-1", "None", "*")


def run_time_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older models list their weights as inputs too."""
    weights = set(weight_names(graph))
    return [value for value in graph.input if value.name not in weights]


def input_specs(
    graph: onnx.GraphProto,
    shapes: Mapping[str, Any],
    dims: Mapping[str, int] | None = None,
    constants: Mapping[str, Array] | None = None,
    *,
    keep_open: bool = False,
    left_out: Collection[str] = (),
) -> dict[str, Spec]:
    """A size given for a named dimension of one input holds for all inputs that share the name.

    A weight that is listed as an input stays a weight, unless `shapes` names it. `constants` are
    checked and left out. With `keep_open`, a size that nothing gives becomes a `Dim`. The inputs
    that are `left_out` get no spec, but their shapes and dimensions may still be given.
    """
    if not isinstance(shapes, Mapping):
        raise BadType(f"shapes maps the name of an input to its shape, and cannot be {shapes!r}")
    if twice := shapes.keys() & (constants := constants or {}):
        raise BadValue(f"input {min(twice)!r} is given a value, so it takes no shape as well")
    shapes = {**shapes, **{name: array.shape for name, array in constants.items()}}
    needed = {value.name for value in run_time_inputs(graph)}
    inputs = {v.name: v for v in graph.input if v.name in needed or v.name in shapes}
    _require_inputs(shapes, inputs)
    if not isinstance(dims := {} if dims is None else dims, Mapping):
        raise BadType(f"dims maps the name of a dimension to its size, and cannot be {dims!r}")
    declared = {
        name: _dimensions(value, dims)
        for name, value in inputs.items()
        if name not in left_out or value.type.HasField("tensor_type")
    }
    chosen = _checked_dims(dims, declared)
    given = {name: as_shape(shape) for name, shape in shapes.items() if name in declared}
    for name, shape in given.items():
        _require_fit(name, declared[name], shape, chosen)
    sizes = _implied_sizes(declared, given, chosen)

    found: dict[str, Dimensions] = {
        name: [*given[name]] if name in given else _filled(dimensions, sizes)
        for name, dimensions in declared.items()
        if name not in constants and name not in left_out
    }
    specs = {}
    still_open: dict[str, Dimensions] = {}
    for name, filled in (with_dims(found, sizes) if keep_open else found).items():
        if filled is None or any(isinstance(size, str) for size in filled):
            still_open[name] = filled
        else:
            specs[name] = Spec(cast(list[int], filled), _dtype(inputs[name]))
    if still_open:
        raise NeedsSize(_open_sizes(still_open, sizes))
    return specs


def dimension_names(graph: onnx.GraphProto) -> set[str]:
    tensors = [value for value in run_time_inputs(graph) if value.type.HasField("tensor_type")]
    return set(_names(map(_dimensions, tensors)))


def constant_inputs(graph: onnx.GraphProto, constants: Mapping[str, Any]) -> dict[str, Array]:
    """The values as arrays of their inputs' types. One number also fills a shape such as (1,)."""
    if not isinstance(constants, Mapping):
        raise BadType(f"constants maps an input's name to its value, and cannot be {constants!r}")
    inputs, arrays = {value.name: value for value in graph.input}, {}
    _require_inputs(constants, inputs)
    for name, given in constants.items():
        declared = _dimensions(inputs[name]) or []
        dtype = _dtype(inputs[name])
        array = converted(given, dtype)
        if array is None:
            raise BadType(f"input {name!r} is {dtype}, which cannot hold {reprlib.repr(given)}")
        single = not array.ndim and all(size == 1 for size in declared)
        arrays[name] = array.reshape([1] * len(declared)) if single else array
    return arrays


def converted(given: Any, dtype: str) -> Array | None:
    """Only floats are rounded."""
    try:
        exact = np.asarray(given)
    except ValueError:
        return None
    if exact.dtype.name not in dtypes.ALL:
        return None
    with np.errstate(all="ignore"):
        array = exact.astype(dtypes.NUMPY[dtype])
    return array if dtype in dtypes.FLOATS or (array == exact).all() else None


def _require_inputs(names: Iterable[str], inputs: Collection[str]) -> None:
    for name in names:
        if name not in inputs:
            hint = suggestion(str(name), inputs) or f"; its inputs are {listed(inputs)}"
            raise BadValue(f"there is no input {name!r}{hint}")


def _dtype(value: onnx.ValueInfoProto) -> str:
    return element_type(value.type.tensor_type.elem_type, f"input {value.name!r}")


def _dimensions(value: onnx.ValueInfoProto, given: Container[str] = ()) -> Dimensions:
    """One without a name goes by that of its `Dim`, such as `image_0`, if that is `given`."""
    if not value.type.HasField("tensor_type"):
        raise Unsupported(f"input {value.name!r} is not a tensor")
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        d.dim_value
        if d.HasField("dim_value") and d.dim_value >= 0
        else d.dim_param
        if d.dim_param not in _NO_NAMES
        else (label if (label := f"{value.name}_{axis}") in given else "?")
        for axis, d in enumerate(value.type.tensor_type.shape.dim)
    ]


def _named(dimensions: Dimensions) -> list[str]:
    return [d for d in dimensions or () if isinstance(d, str) and d != "?"]


def _names(declared: Iterable[Dimensions]) -> list[str]:
    named = [d for dimensions in declared for d in _named(dimensions)]
    return list(dict.fromkeys([*(name for d in named for name in names_in(d)), *named]))


def _checked_dims(dims: Mapping[str, int], declared: Mapping[str, Dimensions]) -> dict[str, int]:
    known = _names(declared.values())
    for name, size in dims.items():
        if name not in known:
            others = f"; they have {listed(known)}" if known else "; none of theirs has a name"
            hint = suggestion(str(name), known) or others
            raise BadValue(f"the inputs have no dimension {name!r}{hint}")
        whole = isinstance(size, numbers.Integral) and not isinstance(size, bool)
        if not is_open(size) and (not whole or int(size) < 0):
            wanted = "a whole number from 0, or a Dim"
            raise BadValue(f"dimension {name!r} must be {wanted}, not {size!r}")
    return {name: size if is_open(size) else int(size) for name, size in dims.items()}


def _require_fit(name: str, declared: Dimensions, shape: Shape, chosen: Mapping[str, int]) -> None:
    if declared is None:
        return
    pairs = list(zip(declared, shape))
    if len(declared) != len(shape) or any(isinstance(d, int) and d != n for d, n in pairs):
        raise BadValue(f"input {name!r} has shape {_shown(declared)}, not {show_shape(shape)}")
    for d, n in pairs:
        if isinstance(d, str) and (size := size_of(d, chosen)) is not None and size != n:
            stated = f"open, from {least(size)} to {greatest(size)}" if is_open(size) else size
            raise BadValue(
                f"dimension {d!r} is {stated}, but input {name!r} {_shown(declared)} was given as "
                f"{show_shape(shape)}; make the two agree"
            )


def _implied_sizes(
    declared: Mapping[str, Dimensions], given: Mapping[str, Shape], chosen: Mapping[str, int]
) -> dict[str, int]:
    """Exporters reuse a name for unrelated sizes, so a name with two sizes implies nothing."""
    seen: dict[str, set[int]] = defaultdict(set)
    for name, shape in given.items():
        for d, n in zip(declared[name] or (), shape):
            if isinstance(d, str) and d != "?":
                seen[d].add(n)
    sizes = {d: next(iter(found)) for d, found in seen.items() if len(found) == 1} | dict(chosen)
    count = -1
    while count < len(sizes):
        count = len(sizes)
        for formula, size in list(sizes.items()):
            sizes |= {d: n for d, n in solved(formula, size, sizes).items() if d not in seen}
    return sizes


def _filled(dimensions: Dimensions, sizes: Mapping[str, int]) -> Dimensions:
    if dimensions is None:
        return None
    found = [size_of(d, sizes) if isinstance(d, str) else d for d in dimensions]
    return [d if size is None else size for d, size in zip(dimensions, found)]


def _shown(dimensions: Dimensions) -> str:
    return "(any shape)" if dimensions is None else f"({', '.join(map(str, dimensions))})"


def _open_sizes(inputs: Mapping[str, Dimensions], sizes: Mapping[str, int]) -> str:
    some = listed(f"{name!r} {_shown(dimensions)}" for name, dimensions in inputs.items())
    subject = f"input {some} has" if len(inputs) == 1 else f"inputs {some} have"
    name, first = next(iter(inputs.items()))
    example = [_example(n) if isinstance(d, str) else d for n, d in enumerate(first or ["?"])]
    flags, keywords = f"--shape {name}={show_shape(example)}", "shapes="
    names: dict[str, int] = {}
    for dimensions in inputs.values():
        for d in _named(dimensions):
            axis = (dimensions or []).index(d)
            names |= {n: _example(axis) for n in names_in(d) if n not in names and n not in sizes}
    if names and all(dimensions and "?" not in dimensions for dimensions in inputs.values()):
        flags += f" or --dim {listed((shlex.quote(f'{d}={n}') for d, n in names.items()), ',')}"
        keywords += " or dims="
    return f"{subject} open sizes; give them with {flags}, or with {keywords} in Python"


def _example(axis: int) -> int:
    return _EXAMPLE_SIZES[min(axis, len(_EXAMPLE_SIZES) - 1)]
