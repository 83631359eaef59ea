"""Templates whose schedules are traces of TVM's instructions: a user's own, or MetaSchedule's.

The knobs are a sketch's number and the decisions taken in it. The sketches are made anew each
time, so a record holds numbers only, and never instructions to replay.
"""

import contextlib
import functools
import random
import sys
import types
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import tvm
from tvm import s_tir

from tvmops.core.errors import Error, Unsupported, last_line
from tvmops.ir.kernel import Kernel, Stage, TvmCall
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template

_INTRINSICS = "tvm.s_tir.tensor_intrin"


class Traced(Template):
    depends_on_tvm = True

    @property
    @abstractmethod
    def _module(self) -> Any:
        """Before it is scheduled."""

    @property
    @abstractmethod
    def _sketches(self) -> list[Any]: ...

    def _replay(self, sketch: int, decisions: list[Any], seed: int = 1) -> Any:
        """Decisions that are None, or missing at the end, are drawn at random."""
        schedule, given = s_tir.Schedule(self._module, seed=seed), iter(decisions)

        def decide(instruction: Any, *_: Any) -> Any:
            return next(given, None) if instruction.kind.name.startswith("Sample") else None

        self._sketches[sketch].apply_to_schedule(schedule, True, decide)
        return schedule

    def _finished(self, knobs: Knobs) -> Any:
        return self._replay(knobs["sketch"], knobs["decisions"])

    def _draw(self, sketch: int, kept: list[Any], rng: random.Random) -> Knobs:
        try:
            trace = self._replay(sketch, kept, rng.randrange(1, 1 << 30)).trace
        except (RuntimeError, ValueError):
            return {}
        return {"sketch": sketch, "decisions": _decisions(trace)}

    def space(self) -> Space:
        return {"sketch": range(len(self._sketches))}

    def default(self) -> Knobs:
        return self._draw(0, [], random.Random(0))

    def sample(self, rng: random.Random) -> Knobs:
        return self._draw(rng.randrange(len(self._sketches)), [], rng)

    def mutate(self, knobs: Knobs, rng: random.Random) -> Knobs:
        dropped = rng.randrange(max(1, len(knobs["decisions"])))
        kept = [None if n == dropped else d for n, d in enumerate(knobs["decisions"])]
        return self._draw(knobs["sketch"], kept, rng)

    def accepts(self, knobs: Knobs) -> bool:
        try:
            exact = self._draw(knobs["sketch"], knobs["decisions"], random.Random(0)) == knobs
            return exact and self._finished(knobs) is not None
        except (LookupError, RuntimeError, TypeError, ValueError):
            return False


def _decisions(trace: Any) -> list[Any]:
    taken = [trace.get_decision(i) for i in trace.insts if i.kind.name.startswith("Sample")]
    return [np.array(decision, "int64").tolist() for decision in taken]


class UsersCode(Traced):
    """The schedule or the PrimFunc that the kernel carries. Its default is what the user drew."""

    name = "tvm"

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        assert kernel.tvm is not None
        self.call: TvmCall = kernel.tvm

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return None if kernel.tvm is None else cls(kernel, machine)

    @abstractmethod
    def filling(self, stage: Stage) -> Phase:
        """For a stage that copies or clears a buffer."""

    @abstractmethod
    def lowered(self, function: Any) -> list[Phase]: ...

    @functools.cached_property
    def _module(self) -> Any:
        return tvm.IRModule({"main": self.call.function.loaded()})

    @functools.cached_property
    def _sketches(self) -> list[Any]:
        if self.call.function.trace is None:
            return []
        schedule = s_tir.Schedule(self._module)
        s_tir.Trace.apply_json_to_schedule(tvm.ir.load_json(self.call.function.trace), schedule)
        return [schedule.trace]

    @functools.cached_property
    def _drawn(self) -> list[Any]:
        return [decision for sketch in self._sketches for decision in _decisions(sketch)]

    def space(self) -> Space:
        return super().space() if self._drawn else {}

    def default(self) -> Knobs:
        return {"sketch": 0, "decisions": self._drawn} if self._drawn else {}

    def sample(self, rng: random.Random) -> Knobs:
        return super().sample(rng) if self._drawn else {}

    def mutate(self, knobs: Knobs, rng: random.Random) -> Knobs:
        return super().mutate(knobs, rng) if self._drawn else {}

    def accepts(self, knobs: Knobs) -> bool:
        return super().accepts(knobs) if self._drawn else not knobs

    def features(self, knobs: Knobs) -> list[float]:
        return [0.0, *(float(n) for each in knobs.get("decisions", ()) for n in np.ravel(each))]

    def phases(self, knobs: Knobs) -> list[Phase]:
        try:
            if not self._sketches:
                return [*map(self.filling, self.kernel.stages), *self.lowered(self._module["main"])]
            return self.lowered(self._replay(0, knobs.get("decisions", [])).mod["main"])
        except (Error, RuntimeError, ValueError) as error:
            where = (
                f"{self.kernel.label}: its TVM code cannot be built for {self.machine.target.name}"
            )
            raise Unsupported(f"{where}: {last_line(error)}") from error


class Searched(Traced):
    """MetaSchedule's generated space, for kernels that no template fits."""

    name = "metaschedule"

    @abstractmethod
    def _setting(self, ms: Any) -> tuple[Any, Any, list[Any]]:
        """The PrimFunc, TVM's target, and the rules."""

    @functools.cached_property
    def _context(self) -> Any:
        from tvm.s_tir import meta_schedule as ms

        function, target, rules = self._setting(ms)
        steps = ms.Postproc.create(target.kind.name)
        generator = ms.space_generator.PostOrderApply(
            sch_rules=rules, postprocs=steps, mutator_probs={}
        )
        # A context imports every tensor intrinsic, which takes a minute. These rules use none.
        with _stubbed(_INTRINSICS):
            module = tvm.IRModule({"main": function})
            return ms.TuneContext(
                module, target=target, space_generator=generator, rand_state=1, num_threads=1
            )

    @property
    def _module(self) -> Any:
        return self._context.mod

    @functools.cached_property
    def _sketches(self) -> list[Any]:
        return [sketch.trace.simplified(True) for sketch in self._context.generate_design_space()]

    def _finished(self, knobs: Knobs) -> Any:
        schedule = super()._finished(knobs)
        schedule.enter_postproc()
        if not all(step.apply(schedule) for step in self._context.space_generator.postprocs):
            raise ValueError("MetaSchedule rejects these decisions")
        return schedule

    def features(self, knobs: Knobs) -> list[float]:
        from tvm.s_tir import meta_schedule as ms

        candidate = ms.MeasureCandidate(self._finished(knobs), [])
        (stores,) = ms.feature_extractor.PerStoreFeature().extract_from(self._context, [candidate])
        return [knobs["sketch"], *stores.numpy().max(axis=0, initial=0)]


@contextlib.contextmanager
def _stubbed(module: str) -> Iterator[None]:
    stub = types.ModuleType(module)
    sys.modules.setdefault(module, stub)
    try:
        yield
    finally:
        if sys.modules[module] is stub:
            del sys.modules[module]
