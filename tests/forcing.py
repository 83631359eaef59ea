"""Runs a graph under chosen templates and knobs, with its arrays against unreadable pages."""

import ctypes
import mmap

import numpy as np
from planning import plan, started

from tvmops.compiler.scheduling import Schedule, default_schedule
from tvmops.schedules.cpu.catalogue import alternatives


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
    assert fits(graph, machine, name), f"{name} fits none of its kernels"

    def schedule(kernel, machine):
        default = default_schedule(kernel, machine)
        for template in alternatives(default.template):
            if template.name == name:
                print(name, kernel.describe(), knobs := choose(template))
                return Schedule(template, knobs)
        return default

    function, (spec,) = started(graph, machine, schedule, path), graph.outputs.values()

    def run(*arrays):
        results = [fenced(np.full(spec.shape, 1e30, spec.dtype), end) for end in (False, True)]
        for at_end, result in enumerate(results):
            function(*(fenced(array, at_end) for array in arrays), result)
        np.testing.assert_array_equal(*results)
        return results[0].reshape(spec.shape)

    return run
