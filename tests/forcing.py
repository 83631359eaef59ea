"""Runs a graph under chosen templates and knobs, with its arrays against unreadable pages."""

import ctypes
import mmap

import numpy as np

from tvmops.compiler.linking.link import assemble, load
from tvmops.compiler.linking.objects import build_object
from tvmops.compiler.planning.fusion import plan
from tvmops.compiler.scheduling import Schedule, default_schedule
from tvmops.schedules.catalogue import alternatives


def fenced(array, at_end):
    """A flat copy that touches a page which cannot be read or written, before it or after."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), "uint8")
    for start in (0, page + room):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    first = page + (room - array.nbytes if at_end else 0)
    copy = memory[first : first + array.nbytes].view(array.dtype)
    copy[:] = array.ravel()
    return copy


def sampled(template, chance, **wanted):
    """Knobs at random, among those whose values start with the `wanted` texts."""
    for _ in range(1000):
        knobs = template.sample(chance)
        if template.accepts(knobs) and all(knobs[k].startswith(v) for k, v in wanted.items()):
            return knobs
    raise AssertionError(f"{template.name} takes no knobs like {wanted}")


def fits(graph, machine, name):
    defaults = (default_schedule(call.kernel, machine) for call in plan(graph).calls)
    return any(each.name == name for default in defaults for each in alternatives(default.template))


def forced(graph, machine, name, choose, path):
    """A function of the graph's inputs, with template `name` for every kernel that it fits."""
    planned, objects, chosen = plan(graph), {}, {}
    for call in planned.calls:
        schedule = default_schedule(call.kernel, machine)
        for template in alternatives(schedule.template):
            if template.name == name:
                schedule = Schedule(template, choose(template))
                chosen[call.kernel] = schedule.knobs
        objects[call.kernel] = build_object(schedule)
    assert chosen, f"{name} fits none of {[kernel.describe() for kernel in objects]}"
    print(name, {kernel.describe(): knobs for kernel, knobs in chosen.items()})
    library = assemble(planned, objects)
    library.write(path)
    function, (spec,) = load(planned, library, path, machine.threads), graph.outputs.values()

    def run(*arrays):
        results = [fenced(np.full(spec.shape, 1e30, spec.dtype), end) for end in (False, True)]
        for at_end, result in enumerate(results):
            function(*(fenced(array, at_end) for array in arrays), result)
        np.testing.assert_array_equal(*results)
        return results[0].reshape(spec.shape)

    return run
