"""Builds a graph under sampled knobs, and runs it on arrays that end at a guarded page."""

import ctypes
import mmap

import numpy as np

from tvmops.compiler.fusion import plan
from tvmops.compiler.link import assemble, load
from tvmops.compiler.objects import build_object
from tvmops.compiler.scheduling import Schedule, default_schedule
from tvmops.core.targets import resolve_target
from tvmops.schedules.template import Machine


def guarded(array):
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + page), "uint8")
    address = ctypes.c_void_p(memory.ctypes.data + room)
    assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    copy = memory[room - array.nbytes : room].view(array.dtype)
    copy[:] = array.ravel()
    return copy


def templates(graph, **options):
    machine = Machine(resolve_target("llvm"), 1)
    calls = [call for call in plan(graph, **options).calls if not call.output.static]
    return [default_schedule(call.kernel, machine).template.name for call in calls]


def with_sampled_knobs(graph, target, threads, chance, path, **fixed):
    """A function from the graph's inputs to the list of its outputs."""
    planned, machine, objects = plan(graph), Machine(resolve_target(target), threads), {}
    for kernel in dict.fromkeys(call.kernel for call in planned.calls):
        template = default_schedule(kernel, machine).template
        knobs = next(filter(template.accepts, (template.sample(chance) for _ in range(100))))
        knobs |= {name: value for name, value in fixed.items() if name in knobs}
        print(template.name, knobs)  # shown if the test fails
        objects[kernel] = build_object(Schedule(template, knobs))
    library = assemble(planned, objects)
    library.write(path)
    function = load(planned, library, path, threads)

    def run(*arrays):
        specs = graph.outputs.values()
        results = [guarded(np.full(spec.shape, 77, spec.dtype)) for spec in specs]
        function(*map(guarded, arrays), *results)
        return [result.reshape(spec.shape) for result, spec in zip(results, specs)]

    return run
