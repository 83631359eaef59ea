"""Names a library's constants by their content, without folding them.

    w                  is    sha256(w)
    packed = pack(w)   is    digest(the layout that `pack` writes, sha256(w))

Constants with one key have the same values, whichever kernels and graphs they come from.
"""

import hashlib

import numpy as np

from tvmops.compiler.linking.assembly import Library
from tvmops.compiler.planning.planner import Plan
from tvmops.core.cache import digest
from tvmops.ir.expr import Tensor
from tvmops.runtime.arrays import Array


class ContentKeys:
    """It reads each array once, and holds it so that no other takes its `id`."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Array, str]] = {}

    def of(self, array: Array) -> str:
        if id(array) not in self._known:
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            self._known[id(array)] = array, hashlib.sha256(content.data).hexdigest()
        return self._known[id(array)][1]

    def read_by(self, plan: Plan, library: Library) -> dict[Tensor, str]:
        """The constants of a run."""
        keys = {tensor: self.of(array) for tensor, array in plan.constants.items()}
        for run in library.folding:
            sources = [keys.get(tensor) for tensor in run.buffers]
            made = run.function.recipe, sources, run.offsets
            keys |= {t: digest(made, run.buffers.index(t), t.nbytes) for t in run.results}
        return {tensor: keys[tensor] for tensor in library.constants}
