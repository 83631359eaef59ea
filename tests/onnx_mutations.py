"""Damages small ONNX models at random, and judges what tvmops makes of them."""

import warnings

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tvmops
from tvmops.core import dtypes
from tvmops.core.limits import require_memory
from tvmops.frontends.onnx.files.reading import Model, read_model
from tvmops.frontends.onnx.files.structure import parts
from tvmops.graph.evaluation import evaluate_graph
from tvmops.harness.peers.onnx_runs import onnxruntime_outputs, tvmops_outputs

# A size is small or absurd. One in between would be valid, and only slow.
INTEGERS = (-(2**63), -(2**40), -5, -3, -2, -1, -1, 0, 0, 1, 1, 2, 2, 3, 4, 7, 2**40, 2**63 - 1)
FLOATS = (0.0, -1.0, 0.5, 2.0, float("inf"), float("nan"))
WORDS = (b"", b"SAME_UPPER", b"SAME_LOWER", b"VALID", b"edge", b"reflect", b"linear", b"\xff")
KINDS = ("float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool")
RANDOM = ("Bernoulli", "Multinomial", "Random")
OP_TYPES = sorted(
    {s.name for s in onnx.defs.get_all_schemas() if not s.domain and not s.name.startswith(RANDOM)}
)


def mutant(model, feed, rng):
    """The name of a mutation, the bytes that it gives, and inputs for them."""
    model, feed = onnx.ModelProto.FromString(model.SerializeToString()), dict(feed)
    mutation = rng.choice(MUTATIONS)
    content = mutation(model, feed, rng)
    return mutation.__name__, content or model.SerializeToString(), feed


def pick(model, kind, rng):
    return rng.choice([part for part in parts(model) if isinstance(part, kind)] or [kind()])


def changed(values, choices, rng):
    values = list(values)
    where = rng.randrange(len(values) + 1)
    values[where : where + rng.choice([0, 1, 1, 1])] = rng.choices(
        choices, k=rng.choice([0, 1, 1, 1])
    )
    return values


def some_bytes(model, feed, rng):
    content = bytearray(model.SerializeToString())
    where = rng.randrange(len(content))
    flipped = bytes([content[where] ^ 1 << rng.randrange(8)])
    content[where : where + 1] = rng.choice([flipped] * 4 + [b"", rng.randbytes(2)])
    return bytes(content)


def an_attribute(model, feed, rng):
    node = pick(model, onnx.NodeProto, rng)
    known = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    name = rng.choice([*known, *(a.name for a in node.attribute)] or ["axis"])
    attribute = next((a for a in node.attribute if a.name == name), None)
    if attribute is not None and rng.random() < 0.2:
        return node.attribute.remove(attribute)
    if attribute is None:
        kind = known[name].type.value if name in known else AttributeProto.INT
        attribute = node.attribute.add(name=name, type=kind)
    if rng.random() < 0.1:
        attribute.type = rng.randrange(9)
    if attribute.type == AttributeProto.INTS:
        attribute.ints[:] = changed(attribute.ints, INTEGERS, rng)
    for field, choices in ("i", INTEGERS), ("f", FLOATS), ("s", WORDS):
        if attribute.type == {"f": 1, "i": 2, "s": 3}[field]:
            setattr(attribute, field, rng.choice(choices))


def a_tensor(model, feed, rng):
    tensor, how = pick(model, TensorProto, rng), rng.randrange(6)
    if how == 0 or not tensor.data_type:
        tensor.dims[:] = changed(tensor.dims, INTEGERS, rng)
    elif how == 1:
        tensor.data_type = rng.randrange(32)
    else:
        array = varied(numpy_helper.to_array(tensor), rng)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def an_input(model, feed, rng):
    value = rng.choice([value for value in model.graph.input if value.name in feed])
    array = feed[value.name] = varied(feed[value.name], rng)
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    value.type.CopyFrom(helper.make_tensor_type_proto(kind, array.shape))


def varied(array, rng):
    """Of another type or shape, or with other integers."""
    if array.dtype == "int64" and array.ndim < 2 and rng.random() < 0.7:
        values = np.array(changed(array.flat, INTEGERS, rng), "int64")
        return values.reshape(array.shape) if values.size == array.size else values
    if rng.random() < 0.4:
        with np.errstate(all="ignore"):
            return array.astype(rng.choice(KINDS))
    return np.resize(array, changed(array.shape, (0, 1, 1, 2, 3, 5), rng))


def a_name(model, feed, rng):
    node = pick(model, onnx.NodeProto, rng)
    nodes = [part for part in parts(model) if isinstance(part, onnx.NodeProto)]
    names = ["", "other", *(name for each in nodes for name in (*each.input, *each.output))]
    side = rng.choice([node.input, node.input, node.output])
    side[:] = changed(side, names, rng)


def an_operator(model, feed, rng):
    pick(model, onnx.NodeProto, rng).op_type = rng.choice(OP_TYPES)


def an_opset(model, feed, rng):
    rng.choice(model.opset_import).version = rng.choice([-1, 2**40, *range(30)])


MUTATIONS = [some_bytes, an_attribute, a_tensor, an_input] * 2 + [a_name, an_operator, an_opset]


def verdict(content, feed, build=tvmops.compile):
    """ "refused", "right", "wrong", or "unjudged" if only tvmops runs it. Other errors pass on."""
    try:
        ours = list(tvmops_outputs(read_model(content), feed, build).values())
    except tvmops.Error:
        return "refused"
    model, found = onnx.ModelProto.FromString(content), "unjudged"
    # A stale annotation is no fault.
    del model.graph.value_info[:]
    for value in model.graph.output:
        value.ClearField("type")
    for judge in by_onnxruntime, by_reference:
        try:
            with warnings.catch_warnings(action="ignore"):
                theirs = judge(model, feed)
        except Exception:
            continue
        if alike(ours, theirs):
            return "right"
        found = "wrong"
    return found


def by_onnxruntime(model, feed):
    return list(onnxruntime_outputs(Model(model), feed).values())


def by_reference(model, feed):
    return ReferenceEvaluator(model).run(None, feed)


def alike(ours, theirs):
    if isinstance(ours, list) or isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(alike, ours, theirs))
    if ours is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return ours is theirs
    if ours.dtype.kind in "iub":
        return np.array_equal(ours, theirs)
    share = 1e-4 if ours.itemsize > 2 else 1e-2
    ours, theirs = ours.astype("float64"), theirs.astype("float64")
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-2)
    return np.allclose(ours, theirs, rtol=0, atol=share * scale, equal_nan=True)


def evaluating(graph):
    """Stands in for `compile`, so that many more mutants fit into the same time."""

    def program(*arrays):
        require_memory(64 * sum(v.size for node in graph.nodes for v in node.outputs), "a mutant")
        with np.errstate(all="ignore"):
            pairs = zip(evaluate_graph(graph, arrays), graph.outputs.values())
            results = tuple(np.asarray(a).astype(dtypes.NUMPY[spec.dtype]) for a, spec in pairs)
        return results if len(results) > 1 else results[0]

    return program
