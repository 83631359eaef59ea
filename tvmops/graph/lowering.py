"""Joins the definitions of a graph's nodes into one network of tensors."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tvmops.core.dims.size import Dim
from tvmops.graph.graph import Node, Value, nodes_behind
from tvmops.graph.scopes import Form, ScopeNode
from tvmops.ir.bounds import Check
from tvmops.ir.expr import Tensor, producers
from tvmops.ir.kernel import Kernel, Label
from tvmops.ir.rewrite import rebase
from tvmops.ir.scalar import const
from tvmops.runtime.arrays import Array
from tvmops.runtime.mapped_files import unchanged


@dataclass(frozen=True)
class Opaque:
    """A loop or a branch from outside. To the network, its outputs are leaves.

    A `Dim` in place of the form is one that takes the value of `control`. A node there has a
    user's own TVM code, and planning puts a kernel in its place.
    """

    form: Form | Dim | Node | Kernel
    control: Tensor | None
    passed: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.passed if self.control is None else (self.control, *self.passed)


@dataclass
class Network:
    """`labels` names the operators that each computed tensor came from, for reports."""

    inputs: list[Tensor]
    outputs: list[Tensor] = field(default_factory=list)
    constants: dict[Tensor, Array] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    labels: dict[Tensor, tuple[Label, ...]] = field(default_factory=dict)
    scopes: list[Opaque] = field(default_factory=list)


def lower(
    arguments: Iterable[Value], results: Sequence[Value], fixed: Collection[int] = ()
) -> Network:
    """Tensors are interned, so nodes that do the same work on the same values become one.

    The arguments at the positions `fixed` become invariant leaves.
    """
    tensors = {
        v: Tensor.leaf(f"in{n}", v.shape, v.dtype, n in fixed) for n, v in enumerate(arguments)
    }
    network = Network(list(tensors.values()))
    alike: dict[object, list[Tensor]] = {}

    def tensor_of(value: Value) -> Tensor:
        if value not in tensors:
            assert value.array is not None
            tensors[value] = _constant(unchanged(value.array), network.constants, alike)
        return tensors[value]

    for node in nodes_behind(results):
        if isinstance(node, ScopeNode):
            stem, control = f"scope{len(network.scopes)}", node.inputs[0]
            made = [Tensor.leaf(f"{stem}_{v.position}", v.shape, v.dtype) for v in node.outputs]
            steering = None if control is None else tensor_of(control)
            passed = tuple(map(tensor_of, node.passed))
            network.scopes.append(Opaque(node.form, steering, passed, tuple(made)))
            tensors.update(zip(node.outputs, made))
            continue
        definition = node.definition
        leaves = {
            leaf: tensor_of(value)
            for leaf, value in zip(definition.inputs, node.inputs)
            if leaf is not None and value is not None
        }
        if definition.decides is not None:
            network.scopes.append(Opaque(definition.decides, tensor_of(node.operands[0]), (), ()))
        if definition.has_tvm_code:
            faults = rebase([check.fault for check in definition.checks], leaves)
            network.checks += [
                Check(faults[c.fault], node.blamed(c.message)) for c in definition.checks
            ]
            stem, passed = f"scope{len(network.scopes)}", tuple(map(tensor_of, node.operands))
            made = [Tensor.leaf(f"{stem}_{v.position}", v.shape, v.dtype) for v in node.outputs]
            network.scopes.append(Opaque(node, None, passed, tuple(made)))
            tensors.update(zip(node.outputs, made))
            continue
        moved = rebase([*definition.outputs, *(c.fault for c in definition.checks)], leaves)
        tensors.update(zip(node.outputs, (moved[out] for out in definition.outputs)))
        network.checks += [Check(moved[c.fault], node.blamed(c.message)) for c in definition.checks]
        for tensor in producers(definition.outputs):
            if tensor.body is not None:
                network.labels.setdefault(moved[tensor], (Label(node.op.name, node.origin_names),))
    network.outputs = [tensor_of(value) for value in results]
    return network


def _constant(
    array: Array, constants: dict[Tensor, Array], alike: dict[object, list[Tensor]]
) -> Tensor:
    """One number becomes a literal. Equal arrays share a leaf."""
    if array.size == 1 and array.item() == array.item():
        return Tensor.computed(array.shape, const(array.item(), array.dtype.name))
    content = array.reshape(-1).view(np.uint8)
    candidates = alike.setdefault((array.shape, array.dtype, content[:256].tobytes()), [])
    for leaf in candidates:
        if np.array_equal(constants[leaf].reshape(-1).view(np.uint8), content):
            return leaf
    leaf = Tensor.leaf(f"c{len(constants)}", array.shape, array.dtype.name, invariant=True)
    constants[leaf] = array
    candidates.append(leaf)
    return leaf
