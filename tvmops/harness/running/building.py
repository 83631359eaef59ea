"""Builds a graph as `compile` does, but with any choice of schedules and for any CPU."""

import functools
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tvmops.compiler.linking.link import Library, assemble, load
from tvmops.compiler.linking.objects import cached_object
from tvmops.compiler.pipeline import kernel_infos, loaded, plan_for
from tvmops.compiler.planning.fusion import Plan
from tvmops.compiler.scheduling import Schedule, choose_schedules, default_schedule
from tvmops.core import dtypes
from tvmops.core.cache import cached, digest, source_digest
from tvmops.core.errors import Unsupported
from tvmops.core.targets import Gpu
from tvmops.core.toolchain import cross_compiler
from tvmops.graph.graph import Graph
from tvmops.harness.running.emulation import EmulatedFunction, is_emulated
from tvmops.ir.kernel import Kernel
from tvmops.records.log import Logs, Lookup
from tvmops.runtime.arrays import aligned_empty
from tvmops.runtime.cuda.program import DeviceProgram
from tvmops.runtime.program import Function, Program
from tvmops.schedules.catalogue import alternatives
from tvmops.schedules.cpu.unscheduled import Unscheduled
from tvmops.schedules.template import Machine

_DRAWS = 20


def build(graph: Graph, machine: Machine, schedule: str, seed: int, logs: Logs) -> Program:
    """None of its code runs before the first call, not even that which folds the constants."""
    planned = plan_for(graph, machine)
    kernels = list(dict.fromkeys(call.kernel for call in planned.calls))
    if schedule == "tuned":
        chosen = choose_schedules(kernels, machine, Lookup(logs, machine.target.tuned_as))
    else:
        chosen = {kernel: _schedule(kernel, machine, schedule, seed) for kernel in kernels}
    library = assemble(planned, {kernel: cached_object(s) for kernel, s in chosen.items()})
    on_gpu = isinstance(machine.target, Gpu)
    function = loaded(planned, library, machine) if on_gpu else _deferred(planned, library, machine)
    infos = kernel_infos(planned, chosen)
    about = graph.inputs, graph.outputs, list(graph.updates), machine.target.name, machine.threads
    return (DeviceProgram if on_gpu else Program)(function, _no_variant, *about, infos)


def _deferred(planned: Plan, library: Library, machine: Machine) -> Function:
    native = not is_emulated(machine.target)

    def linked() -> Path:
        return library.cached() if native else _cross_linked(library, machine.target.architecture)

    @functools.cache
    def started() -> Function:
        if native:
            return load(planned, library, linked(), machine.threads)
        return _emulated(planned, library, linked(), machine)

    linked()  # now, for its errors, and again at the first call, as it may be evicted by then
    return lambda *arrays: started()(*arrays)


def _schedule(kernel: Kernel, machine: Machine, schedule: str, seed: int) -> Schedule:
    if schedule == "unscheduled":
        return Schedule(Unscheduled(kernel, machine), {})
    default = default_schedule(kernel, machine)
    rng = random.Random(f"{seed} {kernel.key}")
    for _ in range(_DRAWS if schedule == "sampled" else 0):
        template = rng.choice([t for t in alternatives(default.template) if not t.depends_on_tvm])
        sampled = Schedule(template, template.sample(rng))
        try:
            if template.accepts(sampled.knobs) and cached_object(sampled):
                return sampled
        except Unsupported:
            continue  # a template may refuse knobs, as it does for the tuner
    return default


def _cross_linked(library: Library, architecture: str) -> Path:
    name = digest(library.source, source_digest("runtime"), architecture)
    compiler = cross_compiler(architecture)
    return cached(f"programs/{name}.so", lambda path: library.write(path, compiler))


def _emulated(planned: Plan, library: Library, path: Path, machine: Machine) -> EmulatedFunction:
    arrays = {t: aligned_empty(t.shape, dtypes.NUMPY[t.dtype]) for t in library.folded}
    if arrays or library.prepare.faults:
        given = [planned.constants[tensor] for tensor in library.given]
        prepare = EmulatedFunction(machine.target, path, library.prepare, given, machine.threads)
        prepare(*arrays.values())
    constants = [(arrays | planned.constants)[tensor] for tensor in library.constants]
    return EmulatedFunction(machine.target, path, library.main, constants, machine.threads)


def _no_variant(requests: Sequence[str]) -> NoReturn:
    raise Unsupported("a program with chosen schedules only writes its outputs")
