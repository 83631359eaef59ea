"""`from_onnx`: a model as one graph."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from onnx import TensorProto

from tvmops.core.errors import BadType, BadValue, suggestion
from tvmops.core.spec import Spec
from tvmops.core.wording import listed
from tvmops.frontends.onnx.converters import ClassScores, Labels, Padded, as_constant, describe
from tvmops.frontends.onnx.files.cutting import cut, without_unusable
from tvmops.frontends.onnx.files.input_specs import constant_inputs, input_specs
from tvmops.frontends.onnx.files.reading import Model, Source, element_type, naming, read_model
from tvmops.frontends.onnx.folding import Knowledge, NeedsInputs
from tvmops.frontends.onnx.support import Custom, Support
from tvmops.frontends.onnx.walking import trimmed, walk
from tvmops.graph.graph import Graph, Value
from tvmops.graph.run_keys import run_key
from tvmops.runtime.arrays import Array

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def from_onnx(
    model: Source,
    *,
    outputs: str | Iterable[str] | None = None,
    shapes: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    constants: Mapping[str, Any] | None = None,
    trainable: bool | Iterable[str] = False,
    custom: Custom | None = None,
    seed: int | None = None,
) -> Graph:
    """The graph of an ONNX model, given as a path, bytes or an `onnx.ModelProto`.

    Whatever is not supported is refused, never skipped. An output of strings holds positions, and
    ZipMap's is the matrix of scores; the graph's `labels` list the classes of both.

    Args:
        outputs: the names of the values that the graph gives, in order, in place of the model's
            own outputs: any node's output, an input or a weight. Nodes that they do not need are
            not converted. The graph still takes the model's inputs, so the same feed serves.
        shapes: the shapes of inputs that have open sizes, as numbers and `Dim`s. A size for a
            named dimension holds for every input that shares the name.
        dims: numbers or `Dim`s for named dimensions, such as `{"batch": 1}`. Any other stays open,
            as a `Dim` of its own name.
        constants: values for inputs, such as `{"rate": 16000}`, which the graph then does not take.
        trainable: the names of weights that become inputs, after the model's own, so that `vjp`
            gives their gradients; or True for all weights of floats.
        custom: your operators for node types, such as `{"com.example.Swish": swish}`. Each gets
            the node's inputs, and its attributes as keywords.
        seed: repeats the sequence of numbers that random nodes draw, run after run.
    """
    (key,) = run_key(seed).outputs
    with naming(model):
        read = read_model(model)
        if outputs is not None:
            read = without_unusable(
                cut(read, outputs), shapes if isinstance(shapes, Mapping) else ()
            )
        support = Support(read, custom)
        arrays = constant_inputs(read.proto.graph, {} if constants is None else constants)
        specs = input_specs(
            read.proto.graph, shapes or {}, dims, arrays, keep_open=True, left_out=read.left_out
        )
        weights = _weights(read, trainable)
        fixed = {name: as_constant(array) for name, array in arrays.items()}
        weights = {name: spec for name, spec in weights.items() if name not in fixed}
        while True:
            try:
                return _graph(read, support, specs, weights, fixed, key)
            except _DecidesShape as found:
                if trainable is not True:
                    raise BadValue(f"{found.name!r} decides a shape, so it is no weight") from None
                del weights[found.name]


class _DecidesShape(Exception):
    def __init__(self, name: str) -> None:
        self.name = name


def _graph(
    model: Model,
    support: Support,
    specs: Mapping[str, Spec],
    weights: Mapping[str, Spec],
    fixed: Mapping[str, Any],
    key: Value,
) -> Graph:
    arguments = {name: Value(spec) for name, spec in {**specs, **weights}.items()}
    names = {arguments[name]: name for name in weights}

    def ask(value: Value) -> Array:
        sources = knowledge.sources_of(value) & {*arguments.values(), key}
        if not sources <= names.keys():
            raise knowledge.refusal("a shape", value)
        raise _DecidesShape(min(names[source] for source in sources))

    asking = ask if weights else None
    knowledge = Knowledge(arguments.values(), key, asking, deciding=True, weights=names)
    knowledge.names = {value: name for name, value in arguments.items()}
    results = walk(model, support, knowledge, {**arguments, **fixed})
    labels: dict[str, tuple[int | str, ...]] = {}
    for name, result in results.items():
        if isinstance(result, Labels):
            results[name], labels[name] = result.positions, result.names
        elif isinstance(result, ClassScores):
            results[name], labels[name] = result.scores, result.classes
        elif isinstance(result, Padded):
            results[name] = trimmed(result, knowledge)
        elif not isinstance(result, Value):
            raise NeedsInputs(
                f"output {name!r} is {describe(result)}, which a graph cannot give; "
                "run the model with tvmops.onnx_backend or tvmops run"
            )
    graph = knowledge.settled(Graph(arguments, results))
    read = {*graph.ends, *(v for node in graph.nodes for v in node.operands)}
    kept = {name: v for name, v in graph.arguments.items() if name in specs or v in read}
    if knowledge.choices:
        warnings.warn(
            f"{listed(knowledge.choices, ' and ')}, so the graph refuses sizes at which the model "
            "would do otherwise; give another typical size, or use an InferenceSession",
            stacklevel=3,
        )
    return Graph(kept, graph.results, labels=labels)


def _weights(model: Model, trainable: bool | Iterable[str]) -> dict[str, Spec]:
    floats = {t.name: t for t in model.proto.graph.initializer if t.data_type in _FLOATS}
    if isinstance(trainable, bool):
        names = list(floats) if trainable else []
    elif isinstance(trainable, Iterable):
        names = [trainable] if isinstance(trainable, str) else list(trainable)
    else:
        raise BadType(f"trainable is True, False or the names of weights, not {trainable!r}")
    for name in names:
        if not isinstance(name, str) or name not in floats:
            raise BadValue(f"it has no weight of floats {name!r}{suggestion(str(name), floats)}")
    return {name: Spec(floats[name].dims, element_type(floats[name].data_type)) for name in names}
