"""Runs a user's PrimFunc with stock TVM, in float64 and on one thread, as the oracle of checks."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import ir, tirx

from tvmops.core import dtypes
from tvmops.core.exiting import inside_tvm
from tvmops.ir.evaluate import Array
from tvmops.ir.tvm_functions import TvmFunction, calls_in, in_sequence, spec_of_buffer

_TIED_TO_WIDTH = ("reinterpret", "extern", "llvm")
"""A function that calls one of these keeps its own floats."""


@inside_tvm()
def evaluate_function(function: TvmFunction, given: Sequence[Array]) -> list[Array]:
    """Its results, with every float as a float64."""
    specs, call = _built(function)
    arrays = [
        np.zeros(spec.shape, dtype)
        if n is None
        else np.array(given[n], dtype, order="C").reshape(spec.shape)
        for spec, n in zip(specs, function.inputs)
        for dtype in [dtypes.NUMPY[spec.dtype]]
    ]
    tensors = [tvm.runtime.tensor(array) for array in arrays]
    call(*tensors)
    results = (tensors[n].numpy() for n in function.results)
    return [a.astype("float64") if a.dtype.name in dtypes.FLOATS else a for a in results]


@functools.lru_cache(maxsize=64)
def _built(function: TvmFunction) -> tuple[list[Any], Any]:
    """TVM's own thread pool would not survive a fork, so every loop is serial."""
    loaded = function.loaded()
    if not any(word in name for name in calls_in(loaded) for word in _TIED_TO_WIDTH):
        loaded = _widened(function.source)
    plain = in_sequence(loaded, list(tirx.ForKind))
    return list(map(spec_of_buffer, plain.params)), tvm.compile(plain, "llvm").jit()["main"]


def _widened(source: str) -> Any:
    def wider(entry: dict[str, Any]) -> dict[str, Any]:
        kind, times, lanes = str(entry.get("dtype")).partition("x")
        return entry | {"dtype": f"float64{times}{lanes}"} if kind in dtypes.FLOATS else entry

    return ir.load_json(json.dumps(json.loads(source, object_hook=wider)))
