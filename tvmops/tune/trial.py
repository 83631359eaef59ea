"""What a worker does with a candidate: build it, check it, and time it."""

import functools
import pickle
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tvmops.compiler.backends.registry import BACKENDS, backend_for
from tvmops.compiler.build import Artifact, build
from tvmops.compiler.objects import build_in_parts, build_object, cached_object, object_name
from tvmops.compiler.planning.grouping import Call
from tvmops.compiler.planning.planner import Plan
from tvmops.compiler.scheduling import Schedule
from tvmops.core import dtypes
from tvmops.core.affinity import seconds_waited
from tvmops.core.dims.size import at
from tvmops.core.errors import Unavailable
from tvmops.core.limits import require_memory
from tvmops.core.roofline import measure_peaks
from tvmops.core.targets import Target
from tvmops.core.tolerance import relative_error
from tvmops.core.toolchain import c_compiler
from tvmops.harness.oracle.comparison import mismatch
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Kernel, buffer
from tvmops.runtime.arrays import Array, aligned_empty, exportable
from tvmops.schedules.template import WINOGRAD
from tvmops.tune import oracle
from tvmops.tune.locks import gpu_address
from tvmops.tune.measurement import Measurement, Submission, Timed, code_digest
from tvmops.tune.sizes import checked_sizes, timed_sizes


class WrongOutput(Exception):
    """A candidate's result is not the reference's."""


@dataclass(frozen=True)
class Built:
    """A library that calls the kernel on `copies` sets of weights in turn.

    In a model, other layers push a kernel's weights out of the cache between its calls. With
    enough copies the same happens here.
    """

    kernel: Kernel
    copies: int
    artifact: Artifact
    path: Path
    reordered: bool


def entry_for(schedule: Schedule, copies: int) -> Submission:
    plain = Schedule(schedule.template, schedule.knobs)
    return Submission(f"{object_name(schedule)}x{copies}", pickle.dumps(plain), copies)


def device_for(target: Target, threads: int, code: str) -> str:
    """Names the device here that would time `target`, or says why none is fit to."""
    if code != code_digest():
        raise Unavailable("its tvmops has changed since it started; restart it")
    c_compiler()
    target.require_exact(threads)
    return socket.gethostname() + ("" if BACKENDS[target.kind].on_host else f" {gpu_address()}")


def build_entry(entry: Submission, parent: Path) -> None:
    """Into a folder of the entry's name, from which any worker of this machine can run it."""
    folder = parent / entry.name
    folder.mkdir(exist_ok=True)
    schedule = pickle.loads(entry.schedule)
    built = build_trial(schedule, entry.copies, folder / "trial.so", entry.cached)
    (folder / "built").write_bytes(pickle.dumps(built))


def measure_entries(folders: list[Path], rounds: int, wants_peaks: bool) -> Measurement:
    candidates = list(map(_built, folders))
    threads = candidates[0].artifact.machine.threads
    started, waited = time.perf_counter(), seconds_waited()
    times = measure(candidates, rounds)
    waiting = (seconds_waited() - waited) / (time.perf_counter() - started)
    return Measurement(times, _peaks(threads) if wants_peaks else None, waiting)


def prepare(folder: Path) -> None:
    kernel = _built(folder).kernel
    require_checkable(kernel)
    _cases(kernel)


def require_checkable(kernel: Kernel) -> None:
    size = sum(tensor.size for tensor in (*kernel.inputs, kernel.output))
    elements = sum(at(size, sizes) for sizes in timed_sizes(kernel))
    require_memory(32 * elements, f"checking {kernel.describe()} in float64")


@functools.lru_cache(maxsize=8)
def _built(folder: Path) -> Built:
    built: Built = pickle.loads((folder / "built").read_bytes())
    return built


def build_trial(schedule: Schedule, copies: int, path: Path, cached: bool = False) -> Built:
    kernel = schedule.template.kernel
    plan = plan_of(kernel, copies, dict.fromkeys(kernel.inputs, np.empty(0)))
    machine = schedule.template.machine
    linkable = backend_for(machine).on_host and not schedule.template.depends_on_tvm
    whole = cached_object if cached else build_object
    own, *parts = build_in_parts(schedule) if linkable and not cached else [whole(schedule)]
    built = build(plan, machine, lambda *_: {kernel: schedule}, lambda _: own)
    built.backend.link(replace(built.library, objects=(*built.library.objects, *parts)), path)
    reordered = schedule.template.name == WINOGRAD
    return Built(kernel, copies, replace(built, schedules={}), path, reordered)


def measure(candidates: list[Built], rounds: int) -> list[Timed]:
    """Check each, then time them in turns. A wrong one raises, so it never gets a time."""
    runs, errors = zip(*map(_checked, candidates))
    times = candidates[0].artifact.backend.in_turns(runs, rounds)
    sizes = len(timed_sizes(candidates[0].kernel))
    return [
        Timed([seconds / (built.copies * sizes) for seconds in own], error)
        for built, own, error in zip(candidates, times, errors)
    ]


def plan_of(kernel: Kernel, copies: int, arrays: dict[Tensor, Array]) -> Plan:
    calls, constants = [], dict[Tensor, Array]()
    for n in range(copies):
        own = {
            t: buffer(f"{t.name}_{n}", t.size, t.dtype, True) for t in kernel.inputs if t.invariant
        }
        constants |= {copy: arrays[tensor] for tensor, copy in own.items()}
        own |= {t: buffer(f"{t.name}_{n}", t.size, t.dtype) for t in kernel.results}
        calls.append(Call(kernel, tuple(own.get(t, t) for t in kernel.inputs), own[kernel.output]))
    inputs = [tensor for tensor in kernel.sources if not tensor.invariant]
    outputs, dims = [own[tensor] for tensor in kernel.results], sorted(kernel.dims, key=str)
    return Plan(inputs, outputs, constants, calls, {}, dims=tuple(dims))


_cases = functools.lru_cache(maxsize=32)(oracle.cases)
_peaks = functools.cache(measure_peaks)


@functools.lru_cache(maxsize=32)
def _outputs(kernel: Kernel) -> list[Array]:
    """Long enough for each of its cases."""
    sizes = checked_sizes(kernel)
    return [
        aligned_empty((max(at(result.size, each) for each in sizes),), dtypes.NUMPY[result.dtype])
        for result in kernel.results
    ]


_loaded: dict[Path, tuple[Callable[[], None], float]] = {}


def _checked(built: Built) -> tuple[Callable[[], None], float]:
    """The few most recently used stay loaded, among them the default."""
    if built.path not in _loaded:
        _loaded[built.path] = _load_and_check(built)
    _loaded[built.path] = _loaded.pop(built.path)
    while len(_loaded) > 4:
        del _loaded[next(iter(_loaded))]
    return _loaded[built.path]


def _load_and_check(built: Built) -> tuple[Callable[[], None], float]:
    kernel, errors, timed = built.kernel, [], []
    cases, backend = _cases(kernel), built.artifact.backend
    plan = plan_of(kernel, built.copies, cases[0].inputs)
    function = backend.loader(built.path).start(plan, built.artifact.library)
    for case in cases:
        outputs = [room[: len(wanted)] for room, wanted in zip(_outputs(kernel), case.expected)]
        arrays = [exportable(array) for array in (*(case.inputs[t] for t in plan.inputs), *outputs)]
        values = np.array([case.sizes[dim.name] for dim in plan.dims], "int64")
        sizes = {"sizes": values} if plan.dims else {}
        for array in arrays[len(plan.inputs) :]:
            array[:] = 0x7F  # an element that is never written must not pass
        function(*arrays, **sizes)
        for output, expected, rule in zip(outputs, case.expected, case.rules):
            if fault := mismatch(output, expected, rule.for_program(built.reordered)):
                where = "".join(f"at {name}={size}, " for name, size in sorted(case.sizes.items()))
                raise WrongOutput(f"{where}in its output, {fault}")
        if case.timed:
            errors.append(max(map(relative_error, outputs, case.expected)))
            timed.append((arrays, sizes))
    runs = [backend.repeatable(function, arrays, **sizes) for arrays, sizes in timed]
    return runs[0] if len(runs) == 1 else functools.partial(_each, runs), max(errors)


def _each(runs: list[Callable[[], None]]) -> None:
    for run in runs:
        run()
