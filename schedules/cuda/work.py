"""Writes the struct with which a skeleton in `kernels/` is told what to compute."""

import contextlib
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvmops.core.dims.size import Size, divides
from tvmops.core.targets import Gpu
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Stage
from tvmops.ir.rewrite import combined, substitute
from tvmops.ir.scalar import TRUE, Reduction, call
from tvmops.ir.step_ranges import StepRange
from tvmops.schedules.cuda.boxes import Boxes
from tvmops.schedules.cuda.printing import Body, Parameters, magnitude, type_name, variable
from tvmops.schedules.template import Machine, Phase

SKELETONS = Path(__file__).parent / "kernels"
WARP = 32
Point = dict[Expr, Expr]


@dataclass(frozen=True)
class DeviceCode:
    """The function of a `Phase`, whose tasks are blocks and whose scratch is shared memory."""

    skeleton: str
    text: str
    contracts: bool = False
    """Whether the compiler may fuse a multiply and an add, as TVM's own builds do."""


def gpu_of(machine: Machine) -> Gpu:
    assert isinstance(machine.target, Gpu)
    return machine.target


def cuda_source(phases: Sequence[Phase]) -> str:
    """One file with a kernel for each phase, named `phase0`, `phase1` and so on."""
    skeletons = dict.fromkeys(phase.function.skeleton for phase in phases)
    texts = [phase.function.text.replace("@", str(n)) for n, phase in enumerate(phases)]
    return "".join(f"#include <{name}.cuh>\n" for name in skeletons) + "".join(texts)


class WorkStruct:
    """`constants` become members of the struct: numbers as they are, and text as a dtype.

    An open size is a member that is set when the kernel starts, and any other is `constexpr`.
    """

    def __init__(self, skeleton: str, machine: Machine, **constants: int | str) -> None:
        self._skeleton, self._constants = skeleton, constants
        self._maps: list[tuple[Boxes, int]] = []
        self._buffers: dict[Tensor, None] = {}
        self._methods: list[str] = []
        self._size = Parameters()

    @contextlib.contextmanager
    def method(self, name: str, *others: str, **axes: Expr) -> Iterator[Body]:
        """Its parameters are the `axes`, and then the `others` as they are declared."""
        body = Body({axis: word for word, axis in axes.items()}, self._buffers, self._size)
        yield body
        parameters = ", ".join([*(f"Index {word}" for word in axes), *others])
        head = f"__device__ __forceinline__ void {name}({parameters}) const {{"
        self._methods += [head, *(f"  {line}" for line in body.lines), "}"]

    def define(self, **constants: int | str) -> None:
        self._constants |= constants

    def tensor_map(self, name: str, boxes: Boxes | None, lines: int, **batch: Expr) -> None:
        """Adds the number of a map for boxes of so many lines, or -1 for none, and the method
        that gives a batch's two outer coordinates."""
        self._constants[f"{name.upper()}_MAP"] = len(self._maps) if boxes else -1
        if boxes:
            self._maps.append((boxes, lines))
            self._buffers[boxes.tensor] = None
            with self.method(f"{name}_corner", "int (&corner)[4]", **batch) as body:
                body.assign(["corner[2]", "corner[3]"], boxes.outer)

    def combiner(self, kind: str, dtype: str, name: str = "combine") -> None:
        """Adds the method that folds a second partial result into a first."""
        with self.method(name, f"{dtype} &total", f"{dtype} other") as body:
            both = call(kind, variable("total", dtype), variable("other", dtype))
            body.assign(["total"], [both])

    def step_range(
        self, axes: Sequence[Expr], steps: StepRange, point: Point, **given: Expr
    ) -> None:
        """Adds the method that says which steps count in a `span`: a point of the axes before the
        one that has `steps`. Steps run through all the `axes` in row-major order."""
        at = axes.index(steps.axis)
        span, inner = ix.axis("span", ix.extent_of(axes[:at])), ix.extent_of(axes[at + 1 :])
        self._constants["SPANS"] = span.extent
        with self.method("range", "Index &first", "Index &stop", **given, span=span) as body:
            ends = (
                substitute(e, point | point_at(span, axes[:at])) for e in (steps.first, steps.stop)
            )
            body.assign(["first", "stop"], [(span * steps.axis.extent + e) * inner for e in ends])

    def finish(
        self,
        writes: Tensor,
        blocks: int,
        shared_bytes: int = 0,
        resident: int = 1,
        cluster: int = 0,
    ) -> Phase:
        """`resident` blocks must fit on a multiprocessor at once, which caps their registers.

        With a `cluster` it is for Hopper, and the grid is cut down to what the card holds at once.
        """
        if cluster:
            self._constants["MAPS"] = len(self._maps)
        buffers = (*(tensor for tensor in self._buffers if tensor is not writes), writes)
        pointers = [f"{'const ' * (t is not writes)}{type_name(t.dtype)} *" for t in buffers]
        sizes = {n: v for n, v in self._constants.items() if isinstance(v, Size)}
        derived = [f"const Index {n} = {self._size(v, 'Index')};" for n, v in sizes.items()]
        for tensor in buffers:
            self._size(tensor.nbytes)  # from which the simulator learns its bounds
        maps = tuple(boxes.numbers(buffers.index(boxes.tensor), n) for boxes, n in self._maps)
        for number in itertools.chain(*maps):
            self._size(number)
        atoms, mapped = self._size.atoms, ["const TensorMap *maps"] * bool(maps)
        numbers = [value for value in self._constants.values() if not isinstance(value, str)]
        largest = magnitude(*numbers, blocks if atoms or cluster else 0)
        members = [
            f"using Index = {'int32' if largest < 1 << 30 else 'int64'};",
            *(_member(name, value) for name, value in self._constants.items() if name not in sizes),
            *(f"{member};" for member in mapped),
            *(f"{pointer}{tensor.name};" for pointer, tensor in zip(pointers, buffers)),
            *(f"int64 {name};" for name in atoms.values()),
            *derived,
            *self._methods,
        ]
        names = [*["maps"] * bool(maps), *(tensor.name for tensor in buffers), *atoms.values()]
        numbered = [*atoms.values(), "first"] if atoms else []
        parameters = [f"{p}__restrict__ {t.name}" for p, t in zip(pointers, buffers)]
        kinds = [*pointers, *["int64"] * len(numbered)]
        threads = int(self._constants["THREADS"])
        text = (
            (SKELETONS / "phase.cu.in")
            .read_text()
            .format(
                members=textwrap.indent("\n".join(members), "  "),
                parameters=", ".join(
                    [*mapped, *parameters, *(f"int64 {name}" for name in numbered)]
                ),
                names=", ".join(names),
                block=", Work@::Index(first + blockIdx.x)" if atoms else "",
                arguments="a.maps, " * bool(maps)
                + ", ".join(f"({kind})a.at[{n}]" for n, kind in enumerate(kinds)),
                maps=f"TensorMap maps[{len(maps)}]; " * bool(maps),
                constant="const __grid_constant__ " * bool(maps),
                cluster=f"__cluster_dims__({cluster}, 1, 1) " * (cluster > 1),
                count=len(kinds),
                skeleton=self._skeleton,
                threads=threads,
                resident=resident,
            )
        )
        code = DeviceCode(self._skeleton, text)
        launch = blocks, shared_bytes, threads
        return Phase(code, buffers, writes, *launch, "", tuple(atoms), maps, cluster)


def _member(name: str, value: int | str) -> str:
    if isinstance(value, str):
        return f"using {name} = {value};"
    kind = "bool" if isinstance(value, bool) else "int" if value < 1 << 30 else "int64"
    return f"static constexpr {kind} {name} = {str(value).lower()};"


def point_at(position: Expr, axes: Sequence[Expr]) -> Point:
    return dict(zip(axes, ix.unflatten(position, [axis.extent for axis in axes])))


def run_at(vector: Expr, lanes: int, axes: Sequence[Expr]) -> list[Point]:
    """The points of one vector, where `axes` are taken in row-major order."""
    return [point_at(vector * lanes + n, axes) for n in range(lanes)]


def elements(array: str, count: int, dtype: str) -> list[Expr]:
    return [variable(f"{array}[{n}]", dtype) for n in range(count)]


def names_of(variables: Sequence[Expr]) -> list[str]:
    return [each.value[1] for each in variables]


def fold(reduction: Reduction, states: Sequence[Expr], point: Point) -> list[Expr]:
    """The accumulators after the term at `point`."""
    terms = [substitute(source, point) for source in reduction.sources]
    return combined(reduction, states, terms)


def result_at(stage: Stage, point: Point, total: Expr | None = None) -> Expr:
    """The stage's value at `point`, given the result of its reduction there."""
    known = point if total is None or stage.reduced is None else {**point, stage.reduced: total}
    return substitute(stage.body, known)


def store_results(
    body: Body, stage: Stage, points: Sequence[Point], totals: Sequence[Expr], guard: Expr = TRUE
) -> None:
    offsets = [substitute(stage.position, point) for point in points]
    values = [result_at(stage, point, total) for point, total in zip(points, totals, strict=True)]
    body.store(stage.out, offsets, values, guard)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def powers_of_two(least: int, most: int) -> tuple[int, ...]:
    """From `least` up to the first that reaches `most`."""
    return tuple(
        1 << n for n in range(least.bit_length() - 1, (max(least, most) - 1).bit_length() + 1)
    )


def dividing(extent: int, most: int) -> tuple[int, ...]:
    """The counts of lanes, up to `most`, that leave no ragged vector."""
    return tuple(lanes for lanes in powers_of_two(1, most) if divides(lanes, extent))
