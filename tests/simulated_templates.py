"""Programs for the simulator with a chosen template, or with a fault in a skeleton."""

import random
import shutil

from tvmops.compiler import objects
from tvmops.compiler.backends import cuda
from tvmops.compiler.build import build
from tvmops.compiler.scheduling import Schedule, alternatives, default_schedule, for_each
from tvmops.core.targets import resolve_target
from tvmops.schedules.cuda.work import SKELETONS
from tvmops.schedules.template import Machine


def program_with(graph, name, seed=None, target="cuda-sim", **fixed):
    """With a `seed` its knobs are drawn, and otherwise they are the default ones but `fixed`."""

    def choose(kernel, machine):
        default, rng = default_schedule(kernel, machine), random.Random(seed)
        template = next((t for t in alternatives(default.template) if t.name == name), None)
        if template is None:
            return default
        draws = [] if seed is None else [template.sample(rng) for _ in range(200)]
        options = (knobs | fixed for knobs in [*draws, template.default()])
        return Schedule(template, next(filter(template.accepts, options)))

    built = build(graph, Machine(resolve_target(target), 1, untried=True), for_each(choose))
    assert name in [kernel.template for kernel in built.kernels]
    return built.program(graph, built.start(), None)


def plant_fault(file, old, new, tmp_path, monkeypatch):
    """Later builds use a copy of the skeletons in which one has this change."""
    header = shutil.copytree(SKELETONS, tmp_path / "kernels") / f"{file}.cuh"
    assert old in header.read_text()
    header.write_text(header.read_text().replace(old, new))
    monkeypatch.setattr(cuda, "SKELETONS", header.parent)
    for module in (objects, cuda):
        monkeypatch.setattr(module, "source_digest", lambda *folders: str(tmp_path))
