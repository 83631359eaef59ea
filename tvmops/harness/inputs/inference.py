"""Works out all of an operator's inputs from the shape of its data and its attributes."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tvmops.core.dtypes import INTEGERS
from tvmops.core.errors import BadValue, Error
from tvmops.core.spec import Shape, Spec, as_shape, show_shape
from tvmops.graph.op import Op
from tvmops.graph.samples import Positions, Sample, Uniform
from tvmops.graph.tracing import trace
from tvmops.harness.inputs.attributes import parsed
from tvmops.harness.inputs.positions import input_spec, with_positions

_SPELLINGS = {
    "kernel_size": ("kernel_size", "kernel"),
    "filters": ("filters", "num_filter", "out_channels", "out_features", "num_hidden"),
    "no_bias": ("no_bias",),
    "num_args": ("num_args",),
    "padding": ("padding", "pad"),
    "dilation": ("dilation", "dilate"),
    "groups": ("groups", "num_group"),
}
"""The first four describe inputs, unless the operator has such an attribute."""
_HINTS = ("kernel_size", "filters", "no_bias", "num_args")
_WEIGHTS = ("weight", "weights", "w")
_PER_CHANNEL = ("bias", "running_mean", "running_var", "gamma", "beta")


def as_shapes(given: Any) -> list[Shape | Spec | None]:
    """One shape, or several. A `Spec` brings its own dtype, and None leaves an input out."""
    if isinstance(given, str | int | Spec) or (
        isinstance(given, Sequence) and given and all(hasattr(n, "__index__") for n in given)
    ):
        given = [given]
    if not isinstance(given, Iterable):
        raise BadValue(f"shapes must be a shape or a list of shapes, not {given!r}")
    return [s if s is None or isinstance(s, Spec) else as_shape(s) for s in given]


def complete(
    op: Op, shapes: Sequence[Shape | Spec | None], attrs: Mapping[str, Any], dtype: str
) -> Sample:
    """The call with every input.

    A missing weight or per-channel parameter gets the shape that the operator accepts, and any
    other missing input the last shape again.
    """
    attrs, hints = _separated(op, parsed(attrs, op))
    signature, attrs = op.signature, op.signature.check_attributes(attrs)
    given = [s.shape if isinstance(s, Spec) else s for s in shapes]
    if not given or given[0] is None:
        raise BadValue(f"{op.name}: give at least the shape of its first input")
    last = next(shape for shape in reversed(given) if shape is not None)
    count = len(signature.tensors)
    if signature.many:
        count = hints.get("num_args", max(len(given), count + 2 if len(given) == 1 else 0))
    if not isinstance(count, int) or not len(given) <= count <= 1 << 12:
        raise BadValue(f"{op.name}: {len(given)} shapes were given, for {count!r} inputs")
    options: list[Sequence[Shape | Spec | None]] = [[shape] for shape in shapes]
    for name in map(signature.tensor_name, range(len(given), count)):
        optional = name in signature.tensors and name not in signature.required
        wanted = not optional or (len(given) == 1 and not (name == "bias" and hints.get("no_bias")))
        if name in (*_WEIGHTS, *_PER_CHANNEL) and wanted:
            found = list(_parameter_shapes(name, given[0], hints, attrs.get("groups", 1)))
            # An operator whose samples have weights like the data takes the last shape again.
            alike = not hints and all(len(set(map(repr, s.inputs))) == 1 for s in op.samples)
            options.append([*found, *([None] if optional else [last] if alike else [])])
        else:
            options.append([None] if optional else [last, (), last[:1], last[::-1]])
    errors = []
    # Inputs that repeat a shape try the same one, or a long list of them would never end.
    width = len(signature.tensors)
    for head in itertools.product(*options[:width]):
        chosen = [*head, *(each[0] for each in options[width:])]
        inputs = [_input(op, n, shape, dtype) for n, shape in enumerate(chosen)]
        try:
            graph = trace(op, *(input_spec(x, dtype) for x in inputs), **attrs)
        except Error as error:
            errors.append(error)
            continue
        shape = next(iter(graph.outputs.values())).shape
        if len(given) > 1 or hints.get("filters") in (None, _channels(shape, hints)):
            return with_positions(op, Sample(*inputs, **attrs), dtype)
    needs = ""
    if len(given) < count and set(_WEIGHTS) & set(signature.required):
        needs = "; give the weight's shape, or the attributes filters and kernel_size"
    cause = errors[0] if errors else f"{op.name}: no weight fits x of {show_shape(given[0])}"
    raise BadValue(f"{cause}{needs}")


def _separated(op: Op, attrs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The operator's own attributes, and those that only describe its inputs."""
    own: dict[str, Any] = {}
    hints: dict[str, Any] = {}
    known = op.signature.attributes
    usual = {word: name for name, words in _SPELLINGS.items() for word in words}
    for key, value in attrs.items():
        name = key if key in known else usual.get(key, key)
        (hints if name in _HINTS and name not in known else own)[name] = value
    if not isinstance(filters := hints.get("filters", 1), int) or filters < 1:
        raise BadValue(f"{op.name}: filters must be a positive whole number, not {filters!r}")
    return own, hints


def _parameter_shapes(
    name: str, data: Shape, hints: Mapping[str, Any], groups: int
) -> Iterator[Shape]:
    filters, kernel = hints.get("filters", 0), hints.get("kernel_size")
    if name not in _WEIGHTS or not (filters or kernel):
        yield from [(filters,)] if filters else dict.fromkeys([data[1:2], data[-1:]])
    elif kernel is None:
        yield from ((filters, *data[-1:]), (*data[-1:], filters))
    else:
        ranks = len(data) - 2, len(data) - 1
        for window in (
            [(kernel,) * n for n in ranks] if isinstance(kernel, int) else [as_shape(kernel)]
        ):
            if len(window) < len(data):
                channels = data[-len(window) - 1]
                count, groups = filters or channels, max(1, groups)
                yield count, channels // groups, *window
                yield channels, count // groups, *window


def _channels(output: Shape, hints: Mapping[str, Any]) -> int | None:
    """The output's size along the axis of the filters."""
    kernel = hints.get("kernel_size")
    if isinstance(kernel, int):
        return hints.get("filters") if hints.get("filters") in output[:2] else None
    return output[-1 - (0 if kernel is None else len(as_shape(kernel)))] if output else None


def _input(op: Op, position: int, shape: Shape | Spec | None, dtype: str) -> Any:
    """The operator's samples tell what an input holds: a condition, indices, or a variance."""
    if shape is None:
        return None
    known = [s.inputs[position] for s in op.samples if position < len(s.inputs)]
    model = next((given for given in known if given is not None), None)
    own = getattr(model, "dtype", None) or (
        "int64" if op.signature.tensor_name(position) in op.indices else dtype
    )
    spec = shape if isinstance(shape, Spec) else Spec(shape, dtype if "float" in str(own) else own)
    if op.signature.tensor_name(position) in op.indices:
        return Positions(spec.shape, 0, 2, spec.dtype)
    if isinstance(model, Uniform):
        kind = Positions if spec.dtype in INTEGERS else Uniform
        return kind(spec.shape, model.low, model.high, spec.dtype)
    return spec
