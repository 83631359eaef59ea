"""Adds the nodes of an imported model to the errors that compiling it raises."""

import contextlib
from collections.abc import Iterator

from tvmops.core.dims.size import least
from tvmops.core.errors import Error, TooLarge
from tvmops.core.wording import listed_names
from tvmops.graph.graph import Graph
from tvmops.graph.scopes import at_every_depth
from tvmops.ir.kernel import Kernel


@contextlib.contextmanager
def naming_nodes(kernel: Kernel) -> Iterator[None]:
    """For compiling one kernel. An error that is not ours keeps its message, and gets a note."""
    try:
        yield
    except Exception as error:
        if not kernel.nodes:
            raise
        where = f"the kernel of node{'s' * (len(kernel.nodes) > 1)} {listed_names(kernel.nodes)}"
        if isinstance(error, Error):
            raise type(error)(f"{where}: {error}") from error.__cause__
        error.add_note(f"in {where}")
        raise


@contextlib.contextmanager
def naming_largest(graph: Graph) -> Iterator[None]:
    """If memory runs out, it names the first node that makes a value of the greatest size."""
    try:
        yield
    except TooLarge as error:
        made = [(v, node) for node in at_every_depth(graph.nodes) for v in node.outputs]
        if not (made := [(value, node) for value, node in made if node.origin]):
            raise
        value, node = max(made, key=lambda pair: least(pair[0].spec.nbytes))
        raise TooLarge(
            f"{error} (the largest value is {value.spec}, of {node.origin[0]})"
        ) from None
