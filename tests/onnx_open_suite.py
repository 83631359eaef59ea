"""ONNX's node tests with the axes of their inputs left open.

python tests/onnx_open_suite.py PATTERN...   prints those that fail; --evaluate skips compiling
"""

import functools
import re
import sys
import warnings
from collections import Counter

import numpy as np
import onnx
from comparing import as_tuple
from onnx.backend.test.loader import load_model_tests
from onnx_models import run_onnxruntime
from onnx_suite import RANDOM, recorded

import tvmops
from tvmops.core import dtypes
from tvmops.core.errors import BadSize, NeedsSize
from tvmops.frontends.onnx.folding import NeedsInputs
from tvmops.graph.evaluation import evaluate_graph
from tvmops.graph.resizing import conditions_of, decided_dims, input_dims, resized
from tvmops.runtime.shapes import Binding

_MOST_PARAMETERS = 8


@functools.cache
def cases():
    """Those that pass with fixed sizes, and take and give only plain arrays."""
    with warnings.catch_warnings(action="ignore"):
        found = {case.name[5:]: case for case in load_model_tests(kind="node")}
    failing = recorded()
    return {
        name: case
        for name, case in found.items()
        if name not in failing and not RANDOM.fullmatch(name)
        if all(_is_plain(array) for side in case.data_sets[0] for array in side)
    }


def _is_plain(array):
    return isinstance(array, np.ndarray | np.generic) and array.dtype.name in dtypes.ALL


def _is_parameter(name, array):
    listed = array.dtype == "int64" or name.lower() in ("scales", "roi")
    return not array.ndim or (array.ndim == 1 and array.size <= _MOST_PARAMETERS and listed)


def opened(case):
    """Axes of one size share a name. Those of size 1 broadcast, and stay."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.ir_version = min(model.ir_version, 10)
    feed = {v.name: np.asarray(a) for v, a in zip(model.graph.input, case.data_sets[0][0])}
    dims = {}
    for value in model.graph.input:
        array = feed[value.name]
        for axis, size in zip(value.type.tensor_type.shape.dim, array.shape):
            if size != 1 and not _is_parameter(value.name, array):
                axis.dim_param = name = f"n{size}"
                dims[name] = tvmops.Dim(name, typical=size)
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    return model, feed, dims


def other_feeds(model, feed, dims):
    """Each has one size changed, and repeats the numbers of the test."""
    for name, dim in dims.items():
        for size in {dim.typical + 3, 2 * dim.typical, 1, 0} - {dim.typical}:
            shapes = {
                value.name: [
                    size if axis.dim_param == name else old
                    for axis, old in zip(value.type.tensor_type.shape.dim, feed[value.name].shape)
                ]
                for value in model.graph.input
            }
            yield {key: np.resize(array, shapes[key]) for key, array in feed.items()}


def _evaluator(graph):
    shapes = {name: spec.shape for name, spec in graph.inputs.items()}
    binding = Binding(shapes, input_dims(graph), conditions_of(graph))
    return lambda *arrays: evaluate_graph(
        resized(graph, binding([array.shape for array in arrays])), arrays
    )


def outcome(name, compiled=True):
    """Either "passed" or why it needs a number. A wrong result or another error is raised.

    Other sizes are compared with a graph that is imported for them, or else with ONNX Runtime.
    """
    case = cases()[name]
    model, feed, dims = opened(case)
    constants = {}
    try:
        try:
            graph = tvmops.from_onnx(model, dims=dims)
        except NeedsInputs:
            constants = {key: array for key, array in feed.items() if _is_parameter(key, array)}
            graph = tvmops.from_onnx(model, dims=dims, constants=constants)
    except (NeedsSize, NeedsInputs) as error:
        return str(error)
    deciding = bool(decided_dims(graph))
    run = tvmops.compile(graph, threads=1) if compiled or deciding else _evaluator(graph)
    results = _listed(run(*(feed[key] for key in graph.inputs)))
    _assert_alike(results, case.data_sets[0][1], [s.dtype for s in graph.outputs.values()])
    for other in other_feeds(model, feed, dims):
        arrays = [other.get(key) for key in graph.inputs]
        try:
            if deciding:
                expected = _from_backend(model, other)
            else:
                shapes = {key: array.shape for key, array in zip(graph.inputs, arrays)}
                fixed = tvmops.from_onnx(model, shapes=shapes, constants=constants)
                expected = evaluate_graph(fixed, arrays)
        except tvmops.Error:
            continue
        if expected is None:
            continue
        print({key: array.shape for key, array in other.items()})  # shown if the test fails
        try:
            results = _listed(run(*arrays))
        except BadSize as error:
            print(f"refused: {error}")
            continue
        _assert_alike(results, expected, [s.dtype for s in graph.outputs.values()])
    return "passed"


def _from_backend(model, feed):
    """ONNX Runtime can crash on an empty input, so it gets none."""
    if not all(array.size for array in feed.values()):
        return None
    try:
        return run_onnxruntime(model.SerializeToString(), feed)
    except Exception:  # it has no common base for its errors
        return None


def _listed(results):
    return results if isinstance(results, list) else as_tuple(results)


def _assert_alike(results, expected, types):
    for ours, theirs, dtype in zip(results, expected, types, strict=True):
        assert ours.shape == theirs.shape
        if dtype not in dtypes.FLOATS:
            np.testing.assert_array_equal(ours, theirs)
            continue
        ours, theirs = ours.astype("float64"), np.asarray(theirs, "float64")
        share = 2e-2 if dtype in dtypes.HALVES else 1e-3
        largest = abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=share, atol=share * largest / 10 + 1e-7)


def main(arguments):
    patterns = [each for each in arguments if each != "--evaluate"]
    verdicts = Counter()
    for name in (n for n in cases() if any(re.search(p, n) for p in patterns)):
        try:
            verdict = outcome(name, patterns == arguments)
        except Exception as error:
            verdict = f"FAILED {type(error).__name__}: {' '.join(str(error).split())}"
        verdicts[verdict.split()[0] if verdict.startswith(("passed", "FAILED")) else "needs"] += 1
        print(f"== {name}: {verdict[:300]}", flush=True)
    print(dict(verdicts))


if __name__ == "__main__":
    main(sys.argv[1:])
