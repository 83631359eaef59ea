"""The plan of a graph for a kind of target, and a graph built with schedules of a test's own."""

from tvmops.compiler.backends.registry import BACKENDS
from tvmops.compiler.build import build
from tvmops.compiler.objects import build_object
from tvmops.compiler.planning import planner
from tvmops.compiler.scheduling import for_each


def plan(graph, kind="llvm"):
    return planner.plan(graph, BACKENDS[kind].passes)


def started(graph, machine, choose, path):
    """The function of flat arrays. Nothing comes from the cache, as a test may patch a template."""
    built = build(graph, machine, for_each(choose), build_object)
    built.backend.link(built.library, path)
    return built.backend.loader(path).start(built.plan, built.library)
