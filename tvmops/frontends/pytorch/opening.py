"""Tells where a graph with open sizes would be much worse than one for the sizes at hand."""

from collections.abc import Sequence

from tvmops.compiler.build import plan_for
from tvmops.compiler.pipeline import machine_for
from tvmops.core.dims.size import at
from tvmops.core.spec import Spec
from tvmops.graph.graph import Graph
from tvmops.graph.resizing import input_dims, resized, sizes_given
from tvmops.graph.scopes import at_every_depth
from tvmops.ir.expr import producers
from tvmops.ir.kernel import is_banded

_LARGE_BYTES = 64 << 20
"""A smaller intermediate is not worth a compile for each size."""


def loses_by_opening(graph: Graph, specs: Sequence[Spec]) -> bool:
    """A user's own schedule needs fixed sizes. So do bands, which keep all pairs out of memory."""
    if not input_dims(graph):
        return False
    definitions = [node.definition for node in at_every_depth(graph.nodes)]
    if any(definition.schedules for definition in definitions):
        return True
    sizes = sizes_given(graph, specs)
    tensors = producers(tensor for definition in definitions for tensor in definition.outputs)
    if not any(at(tensor.nbytes, sizes) > _LARGE_BYTES for tensor in tensors):
        return False
    fixed = resized(graph, sizes)
    calls = plan_for(fixed, machine_for(fixed, "llvm", None, here=False)).calls
    return any(is_banded(call.kernel.stages[0]) for call in calls)
