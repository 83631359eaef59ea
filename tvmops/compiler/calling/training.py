"""`value_and_grad`: a loss and its gradients from one program."""

import functools
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from tvmops.autodiff.vjp import Wrt, backpropagate, select_inputs, unused_name
from tvmops.compiler.calling.jit import jit
from tvmops.core import dtypes
from tvmops.core.dims.conditions import collecting
from tvmops.core.dims.size import strict_equality
from tvmops.core.errors import BadType, BadValue
from tvmops.graph import state
from tvmops.graph.definition import Definition, internal
from tvmops.graph.graph import Graph, Node, Value, constant
from tvmops.graph.resizing import with_sizes_of
from tvmops.graph.trees import map_arrays
from tvmops.ir.expr import Tensor
from tvmops.runtime.arrays import as_numpy


@overload
def value_and_grad(function: Graph, wrt: Wrt = None) -> Graph: ...
@overload
def value_and_grad(function: Callable[..., Any], wrt: Wrt = None) -> Callable[..., Any]: ...
def value_and_grad(function: Graph | Callable[..., Any], wrt: Wrt = None) -> Any:
    """Computes what `function` does, and the gradients of its loss: its only or first result.

    Of a graph, this is a graph with the gradients as further outputs; `wrt` is as for `vjp`.

    Of a function, it is a function that returns `(value, grads)` and is compiled as by `jit`. `wrt`
    is an argument's position, for which `grads` is shaped like that argument (an array, or a list
    or dict of them); or several positions, for a tuple of those. By default it is all positions.
    What is not a float array has None for its gradient.
    """
    if isinstance(function, Graph):
        names, results = select_inputs(function, wrt), dict(function.results)
        with collecting("a written gradient") as assumed, strict_equality():
            grads = _of_loss(next(iter(results.values())), [function.arguments[n] for n in names])
        for name, gradient in zip(names, grads):
            results[unused_name(f"grad_{name}", results)] = gradient
        whole = Graph(function.arguments, results, function.updates, labels=function.labels)
        return with_sizes_of(function, whole, assumed)

    @functools.wraps(function, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        positions = (
            range(len(args)) if wrt is None else [wrt] if isinstance(wrt, int | str) else wrt
        )
        marked, trees, marks = list(args), [], dict[Value, None]()

        def mark(array: Any) -> Value:
            alias = _alias(
                array if isinstance(array, Value) else constant(as_numpy(array, "an argument"))
            )
            marks.update({alias: None} if alias.dtype in dtypes.FLOATS else {})
            return alias

        for n in positions:
            if not isinstance(n, int) or not -len(args) <= n < len(args):
                raise BadValue(f"wrt must be positions among the {len(args)} arguments, not {n!r}")
            marked[n] = map_arrays(marked[n], mark)
            trees.append(marked[n])
        if not marks:
            raise BadType("there is no float array to differentiate with respect to")
        value = function(*marked, **kwargs)
        loss = value[0] if isinstance(value, tuple | list) else value
        found = dict(zip(marks, _of_loss(loss, list(marks))))
        grads = tuple(map_arrays(tree, found.get, everything=True) for tree in trees)
        return value, grads[0] if isinstance(wrt, int) else grads

    return jit(both)


def _alias(value: Value) -> Value:
    """So that other uses of the same value, outside the function, stay out of its gradient."""
    leaf = Tensor.leaf("x", value.shape, value.dtype)
    definition = Definition((leaf,), (leaf,), (), False)
    return Node(internal(state.ALIAS), (value,), {}, definition).outputs[0]


def _of_loss(loss: Any, wrt: list[Value]) -> list[Value]:
    if not isinstance(loss, Value) or loss.size != 1 or loss.dtype not in dtypes.FLOATS:
        raise BadValue(
            f"the loss must be one float computed from the inputs, not {loss}; or use vjp"
        )
    with state.recording():  # gradients refer to values as they were, whatever was written since
        return backpropagate([(loss, constant(np.ones(loss.shape, dtypes.NUMPY[loss.dtype])))], wrt)
