"""What a template is."""

from __future__ import annotations

import functools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from tvmops.core import dtypes
from tvmops.core.dims.size import Size, greatest, is_open, maximum, minimum, typical
from tvmops.core.targets import Cpu, Target
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Kernel

Knobs = dict[str, Any]
Space = dict[str, Sequence[Any]]

WINOGRAD = "winograd"
"""The name of the template that `Machine.winograd` allows."""
LARGER = 8
"""Defaults for open sizes also allow for runs with so many times the typical work."""

_OPERATIONS_PER_TASK = 1 << 15
"""Handing a task to another thread costs about as much as this much work."""


@dataclass(frozen=True)
class Machine:
    target: Target
    threads: int
    winograd: bool = True
    """Whether convolutions may trade some rounding for fewer multiplications."""
    common_layout: bool = False
    """Whether constant weights are packed so that any register tile can read them."""
    untried: bool = False
    """Whether instructions may be used that no device has run yet. Only checks of them set it."""

    @property
    def cpu(self) -> Cpu:
        assert isinstance(self.target, Cpu)
        return self.target

    def lanes(self, dtype: str) -> int:
        return self.target.vector_bytes // max(4, dtypes.itemsize(dtype))

    def tasks(self, work: int, per_thread: int = 4) -> int:
        """Into how many tasks to cut `work` operations. Spare tasks even out unequal cores."""
        wanted = self.threads * per_thread if self.threads > 1 else 1
        return _limited(wanted, work)


def _limited(tasks: int, work: int) -> int:
    return minimum(tasks, maximum(1, work // _OPERATIONS_PER_TASK))


@dataclass(frozen=True)
class Phase:
    """A TIR function `(args, scratch, task)`, to be run for each task, that fills `writes`.

    `args` holds the addresses of `buffers`, then the values of `parameters`.
    An invariant `writes` is filled only once.
    """

    function: Any
    buffers: tuple[Tensor, ...]
    writes: Tensor
    tasks: int
    scratch_bytes: int
    threads: int = 1
    """Of a block, on a GPU."""
    layout: str = ""
    """If set, it is equal for phases of any kernels that make the same of the same `buffers`."""
    parameters: tuple[Size, ...] = ()
    """The atoms of its open sizes."""
    maps: tuple[tuple[int, ...], ...] = ()
    """On a GPU, the numbers from which the host makes each of its tensor maps."""
    cluster: int = 0
    """On a GPU, if not 0: its blocks stay to share all tasks, in clusters of so many.

    Such a phase has instructions of sm_90a, which no other architecture runs.
    """

    def only_if(self, flag: int) -> Phase:
        """With no tasks in a run where the open size `flag` is 0 and not 1."""
        return replace(self, tasks=self.tasks * flag)


def exceeds(size: int, count: int) -> int:
    """A flag for `Phase.only_if`: 1 in a run where the size is more, and otherwise 0."""
    return minimum(1, maximum(0, size - count))


class HeldWeights(NamedTuple):
    """For parts of a matrix of weights, over its two axes, how to read them once packed."""

    column: Expr
    depth: Expr
    parts: Mapping[Expr, Expr]


class Template(ABC):
    """A way to schedule one kernel for one machine.

    Raise `version` when a knob changes its meaning. Older records are then set aside, unless their
    version is among `migrates`.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1
    migrates: ClassVar[tuple[int, ...]] = ()
    """The earlier versions whose knobs `migrated` translates."""
    skips_work: ClassVar[bool] = False
    """Whether it does fewer multiplications than the kernel spells, and so may beat the peak."""
    takes_open_sizes: ClassVar[bool] = False
    """Whether `match` is asked about kernels with open sizes. It may still decline some."""
    depends_on_tvm: ClassVar[bool] = False
    """Whether TVM makes the schedule, so that its knobs hold for one version of TVM only."""

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        self.kernel, self.machine, self.stage = kernel, machine, kernel.stages[-1]

    @classmethod
    @abstractmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        """The template for this kernel, if its structure fits."""

    @abstractmethod
    def space(self) -> Space:
        """The values that each knob can take, in order."""

    @abstractmethod
    def default(self) -> Knobs:
        """Good knobs, without measuring."""

    @abstractmethod
    def phases(self, knobs: Knobs) -> list[Phase]:
        """The functions that compute the kernel, in order."""

    def accepts(self, knobs: Knobs) -> bool:
        space = self.space()
        return knobs.keys() == space.keys() and all(
            any(type(option) is type(value) and option == value for option in space[name])
            for name, value in knobs.items()
        )

    def held_weights(self, knobs: Knobs) -> HeldWeights | None:
        """So that a lookup in the same weights needs no second copy of them."""
        return None

    def migrated(self, knobs: Knobs, version: int) -> Knobs:
        """The knobs that give the schedule which these gave in `version`."""
        return knobs

    def sample(self, rng: random.Random) -> Knobs:
        """Knobs at random. Like those of `mutate`, they may not be accepted."""
        return {name: rng.choice(options) for name, options in self.space().items()}

    def mutate(self, knobs: Knobs, rng: random.Random) -> Knobs:
        space = self.space()
        free = [name for name, options in space.items() if len(options) > 1]
        changed = rng.sample(free, min(len(free), rng.choice((1, 1, 2))))
        return knobs | {name: _moved(knobs[name], space[name], rng) for name in changed}

    def effect(self, knobs: Knobs) -> Hashable:
        """Equal for knobs that give the same code, so that the tuner tries only one of them."""
        return repr(sorted(knobs.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).match, (self.kernel, self.machine)

    def features(self, knobs: Knobs) -> list[float]:
        """What the tuner's cost model sees of a candidate.

        It also learns from other kernels, in times over their defaults'. So a feature means the
        same for each kernel, and some tell how the candidate differs from the default.
        """
        space, default, (work, rows, vectors, *others) = self._surroundings
        places = {name: options.index(knobs[name]) for name, options in space.items()}
        values = [knobs[name] if type(knobs[name]) is int else n for name, n in places.items()]
        steps = [place - default[name] for name, place in places.items()]
        tasks = max(1, knobs.get("tasks", 0) * self.machine.threads)
        down, across = (knobs.get(name, 1) for name in ("rows", "vectors"))
        fits = work / tasks, rows / tasks, down * across, fill(rows, down), fill(vectors, across)
        return [*values, *steps, sum(map(bool, steps)), *fits, work, rows, vectors, *others]

    @functools.cached_property
    def _surroundings(self) -> tuple[Space, dict[str, int], list[float]]:
        """The space, the default's place in it, and the kernel's sizes against the machine's."""
        kernel = self.kernel.at({dim.name: dim.typical for dim in self.kernel.dims})
        space, default, stages = self.space(), self.default(), kernel.stages
        target, stage = self.machine.target, stages[-1]
        work = sum(each.work for each in stages)
        buffers = (*kernel.inputs, kernel.output)
        nbytes = max(1, sum(tensor.nbytes for tensor in buffers))
        lanes = max(1, self.machine.lanes(stage.out.dtype))
        sizes = [
            work,
            math.prod(stage.shape[:-1]),
            stage.shape[-1] / lanes,
            fill(stage.shape[-1], lanes),
            stage.reduction.length if stage.reduction else 0,
            work / nbytes,
            nbytes / target.l2_bytes,
            sum(tensor.nbytes for tensor in buffers if tensor.invariant) / nbytes,
            len(stages),
            lanes,
            self.machine.threads,
        ]
        places = {n: own.index(default[n]) if default[n] in own else 0 for n, own in space.items()}
        return space, places, sizes


def fill(extent: float, tile: float) -> float:
    """How much of the tiles that cover `extent` is used."""
    extent = typical(extent)  # type: ignore[arg-type]
    return extent / (math.ceil(extent / tile) * tile) if extent and tile else 1.0


def _moved(value: Any, options: Sequence[Any], rng: random.Random) -> Any:
    """Another of the options. They are in order, so a neighbour is the likeliest to be good."""
    at = options.index(value) if value in options else 0
    others = [n for n in range(len(options)) if n != at]
    return options[rng.choices(others, [1 / abs(n - at) for n in others])[0]]


class Alternative(Template):
    """A second way to schedule some of the kernels that another template matches."""

    instead_of: type = Template
    """It is the default only for kernels that a template of this class would get."""

    @abstractmethod
    def preferred(self) -> bool:
        """Whether it is expected to be the faster, and so is the default."""


def task_counts(machine: Machine) -> Sequence[int]:
    """The values of the knob `tasks`, per thread. With 0 there is one task in all."""
    return (0, 1, 2, 4, 8) if machine.threads > 1 else (0,)


def default_tasks(machine: Machine, work: int) -> int:
    """Open work gets enough for its largest size, since `total_tasks` takes fewer at run time."""
    work = greatest(work)
    wanted = math.ceil(machine.tasks(work) / machine.threads) if machine.tasks(work) > 1 else 0
    return max(count for count in task_counts(machine) if count <= wanted)


def total_tasks(machine: Machine, knobs: Knobs, work: int = 0) -> int:
    tasks = int(max(1, knobs["tasks"] * machine.threads))
    return _limited(tasks, work) if is_open(work) else tasks
