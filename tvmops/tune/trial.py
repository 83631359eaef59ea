"""What a worker does with a candidate: build it, check it, and time it."""

import functools
import pickle
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvmops.compiler.linking.device import DeviceLibrary, load_on_device
from tvmops.compiler.linking.link import Library, assemble, load
from tvmops.compiler.linking.objects import build_object, object_name
from tvmops.compiler.planning.fusion import Plan
from tvmops.compiler.planning.grouping import Call
from tvmops.compiler.scheduling import Schedule
from tvmops.core import dtypes
from tvmops.core.cuda_driver import gpu_driver
from tvmops.core.errors import Unavailable
from tvmops.core.limits import require_memory, usable_cores
from tvmops.core.roofline import measure_peaks
from tvmops.core.targets import Gpu, Target, host, require_runnable
from tvmops.core.timing import in_turns, ratio
from tvmops.core.toolchain import c_compiler
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Kernel, buffer
from tvmops.runtime.arrays import Array, aligned_empty, exportable
from tvmops.runtime.cuda.function import DeviceFunction
from tvmops.runtime.cuda.timing import device_turns
from tvmops.runtime.program import Function
from tvmops.schedules.template import Machine
from tvmops.tune import oracle
from tvmops.tune.races import Entry, Raced, Timed, code_digest
from tvmops.tune.turns import gpu_address

SELF_WARMING_SECONDS = 0.004
"""In a run this long, cold caches and sleeping threads count for little."""

_HOPELESS = 1.5
"""A candidate that is this much slower than the first contender needs no more rounds."""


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
    machine: Machine
    library: Library
    path: Path


def entry_for(schedule: Schedule, copies: int) -> Entry:
    plain = Schedule(schedule.template, schedule.knobs)
    return Entry(f"{object_name(schedule)}x{copies}", pickle.dumps(plain), copies)


def device_for(target: Target, threads: int, code: str) -> str:
    """Names the device here that would time `target`, or says why none is fit to."""
    if code != code_digest():
        raise Unavailable("its tvmops has changed since it started; restart it")
    c_compiler()
    if isinstance(target, Gpu):
        if gpu_driver().arch != target.cpu:
            raise Unavailable(f"its GPU is cuda:{gpu_driver().arch}")
        return f"{socket.gethostname()} {gpu_address()}"
    # A level such as x86-64-v3 names no CPU, so any that can run it will do.
    if target.cpu != host().cpu and not target.cpu.startswith(("x86-64", "generic")):
        raise Unavailable(f"its CPU is {host().name}")
    require_runnable(target)
    if usable_cores() < threads:
        raise Unavailable(f"it has cores for threads={usable_cores()} at most")
    return socket.gethostname()


def build_entry(entry: Entry, parent: Path) -> None:
    """Into a folder of the entry's name, from which any worker of this machine can race it."""
    folder = parent / entry.name
    folder.mkdir(exist_ok=True)
    built = build(pickle.loads(entry.schedule), entry.copies, folder / "trial.so")
    (folder / "built").write_bytes(pickle.dumps(built))


def race_entries(folders: list[Path], rounds: int, wants_peaks: bool) -> Raced:
    contenders = list(map(_built, folders))
    times = race(contenders, rounds)
    return Raced(times, _peaks(contenders[0].machine.threads) if wants_peaks else None)


def prepare(folder: Path) -> None:
    kernel = _built(folder).kernel
    require_checkable(kernel)
    _cases(kernel)


def require_checkable(kernel: Kernel) -> None:
    elements = sum(tensor.size for tensor in (*kernel.inputs, kernel.output))
    require_memory(32 * elements, f"checking {kernel.describe()} in float64")


@functools.lru_cache(maxsize=8)
def _built(folder: Path) -> Built:
    built: Built = pickle.loads((folder / "built").read_bytes())
    return built


def build(schedule: Schedule, copies: int, path: Path) -> Built:
    kernel = schedule.template.kernel
    plan = plan_of(kernel, copies, dict.fromkeys(kernel.inputs, np.empty(0)))
    library = assemble(plan, {kernel: build_object(schedule)})
    machine = schedule.template.machine
    (DeviceLibrary.of(library) if isinstance(machine.target, Gpu) else library).write(path)
    return Built(kernel, copies, machine, library, path)


def race(contenders: list[Built], rounds: int) -> list[Timed]:
    """Check each, then time them in turns. A wrong one raises, so it never gets a time."""
    runs, errors = zip(*map(_checked, contenders))
    on_gpu = isinstance(contenders[0].machine.target, Gpu)
    times = device_turns(gpu_driver(), runs, rounds) if on_gpu else _host_turns(runs, rounds)
    return [
        Timed([seconds / built.copies for seconds in own], error)
        for built, own, error in zip(contenders, times, errors)
    ]


def _host_turns(runs: Sequence[Callable[[], None]], rounds: int) -> list[list[float]]:
    times = in_turns(runs, 1, warm_up=False)
    if warm_up := times[0][0] < SELF_WARMING_SECONDS:
        times = in_turns(runs, 1)
    if len(runs) != 2 or ratio(times[1], times[0]) < _HOPELESS:
        times = [a + b for a, b in zip(times, in_turns(runs, rounds - 1, warm_up=warm_up))]
    return times


def plan_of(kernel: Kernel, copies: int, arrays: dict[Tensor, Array]) -> Plan:
    calls, constants = [], dict[Tensor, Array]()
    for n in range(copies):
        own = {t: buffer(f"{t.name}_{n}", t.size, t.dtype, True) for t in kernel.inputs if t.static}
        constants |= {copy: arrays[tensor] for tensor, copy in own.items()}
        own |= {t: buffer(f"{t.name}_{n}", t.size, t.dtype) for t in kernel.results}
        calls.append(Call(kernel, tuple(own.get(t, t) for t in kernel.inputs), own[kernel.output]))
    inputs = [tensor for tensor in kernel.sources if not tensor.static]
    return Plan(inputs, [own[tensor] for tensor in kernel.results], constants, calls, {})


_cases = functools.lru_cache(maxsize=32)(oracle.cases)
_peaks = functools.cache(measure_peaks)


@functools.lru_cache(maxsize=32)
def _outputs(kernel: Kernel) -> list[Array]:
    return [aligned_empty(result.shape, dtypes.NUMPY[result.dtype]) for result in kernel.results]


_loaded: dict[Path, tuple[Callable[[], None], float]] = {}


def _checked(built: Built) -> tuple[Callable[[], None], float]:
    """The few most recently used stay loaded, among them the one that the others race against."""
    if built.path not in _loaded:
        _loaded[built.path] = _load_and_check(built)
    _loaded[built.path] = _loaded.pop(built.path)
    while len(_loaded) > 4:
        del _loaded[next(iter(_loaded))]
    return _loaded[built.path]


def _load_and_check(built: Built) -> tuple[Callable[[], None], float]:
    kernel, errors, runs = built.kernel, [], []
    cases, outputs = _cases(kernel), _outputs(kernel)
    plan = plan_of(kernel, built.copies, cases[0].inputs)
    function: Function
    if isinstance(target := built.machine.target, Gpu):
        function = load_on_device(plan, built.library, built.path, target)
    else:
        function = load(plan, built.library, built.path, built.machine.threads)
    for case in cases:
        arrays = [exportable(array) for array in (*(case.inputs[t] for t in plan.inputs), *outputs)]
        runs.append(functools.partial(function, *arrays))
        for array in arrays[len(plan.inputs) :]:
            array[:] = 0x7F  # an element that is never written must not pass
        runs[-1]()
        errors.append(max(map(oracle.relative_error, outputs, case.expected)))
        if errors[-1] > oracle.tolerance(kernel):
            raise WrongOutput(f"its output is off by {errors[-1]:.1e} of the largest value")
    if isinstance(function, DeviceFunction):
        return functools.partial(function.queue, function.stage(*runs[0].args)), errors[0]
    return runs[0], errors[0]
