"""The compiled parts of a prepared model, of which the most recently used are kept."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvmops.core.limits import usable_memory
from tvmops.graph.graph import Graph, Value, replayed
from tvmops.graph.scopes import at_every_depth
from tvmops.ir.expr import topological
from tvmops.runtime.arrays import Array
from tvmops.runtime.program import Program

_MOST_KEPT, _SHARE_OF_MEMORY = 256, 1 / 8


@dataclass(frozen=True)
class ModelPart:
    """Computes more arrays from those at hand. The last stage of a call has no `answer`.

    Attributes:
        reads: the positions of its program's inputs among the arrays at hand.
        answer: where the array then stands whose value decides the next stage.
        readers: of a last stage, what makes each of the model's outputs from its arrays.
    """

    program: Program | None
    reads: Sequence[int]
    weight_bytes: int
    answer: int | None = None
    readers: Sequence[Callable[[Sequence[Array]], Any]] = ()

    def compute(self, at_hand: Sequence[Array]) -> Sequence[Array]:
        if self.program is None:
            return ()
        results = self.program(*(at_hand[n] for n in self.reads))
        return results if isinstance(results, tuple) else (results,)

    def outputs(self, at_hand: Sequence[Array]) -> list[Any]:
        computed = self.compute(at_hand)
        return [read(computed) for read in self.readers]


class Stages:
    """Each program packs the weights for itself, so their size bounds how many are kept."""

    def __init__(self, build: Callable[[Graph], Program]) -> None:
        self._build, self._lock = build, threading.Lock()
        self._kept: OrderedDict[Any, ModelPart] = OrderedDict()

    def get(self, path: Any) -> ModelPart | None:
        with self._lock:
            if path in self._kept:
                self._kept.move_to_end(path)
            return self._kept.get(path)

    def add(
        self, path: Any, at_hand: Sequence[Value], ends: Sequence[Value], **role: Any
    ) -> ModelPart:
        graph, reads = _between(at_hand, ends)
        read = {value for node in at_every_depth(graph.nodes) for value in node.operands}
        weights = sum(value.spec.nbytes for value in read if value.array is not None)
        stage = ModelPart(self._build(graph) if ends else None, reads, weights, **role)
        with self._lock:
            self._kept[path] = stage
            # A path starts with two entries and gains one with each of this call's stages.
            while len(self._kept) >= len(path) and self._too_many():
                self._kept.popitem(last=False)
        return stage

    def _too_many(self) -> bool:
        held = sum(stage.weight_bytes for stage in self._kept.values())
        return len(self._kept) > _MOST_KEPT or held > _SHARE_OF_MEMORY * usable_memory()


def _between(starts: Sequence[Value], ends: Sequence[Value]) -> tuple[Graph, list[int]]:
    """The graph that computes `ends`, and the positions of those `starts` that are its inputs."""
    positions = {value: n for n, value in enumerate(starts)}

    def operands(value: Value) -> list[Value]:
        return value.node.operands if value.node and value not in positions else []

    values = list(topological(ends, operands))
    stand_ins = {value: Value(value.spec) for value in values if value in positions}
    nodes = dict.fromkeys(v.node for v in values if v.node and v not in positions)
    new = replayed(nodes, stand_ins)
    arguments = {f"in{n}": value for n, value in enumerate(stand_ins.values())}
    results = {f"out{n}": new.get(value, value) for n, value in enumerate(ends)}
    return Graph(arguments, results), [positions[value] for value in stand_ins]
