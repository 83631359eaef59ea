"""The targets of one library, in the order in which it tries them."""

from tvmops.core.errors import BadValue
from tvmops.core.targets import Target, resolve_target
from tvmops.deploy.backends import export_for
from tvmops.harness.running.names import target_names

_PORTABLE = "portable"
_LEVELS = ("llvm:x86-64", "llvm:x86-64-v2", "llvm:x86-64-v3", "llvm:x86-64-v4")


def export_targets(given: object) -> tuple[list[Target], bool]:
    """The most demanding first, and whether "portable" was among them."""
    names = target_names(given)
    spelled = (each for name in names for each in (_LEVELS if name == _PORTABLE else [name]))
    found = {target.name: target for target in map(resolve_target, spelled)}
    kinds = {(t.kind, t.simulated, t.architecture): name for name, t in found.items()}
    if len(kinds) > 1:
        raise BadValue(
            f"one library cannot hold {' and '.join(kinds.values())}; export one for each"
        )
    usable = (export_for(target).usable() for target in found.values())
    return sorted(usable, key=demands, reverse=True), _PORTABLE in names


def demands(target: Target) -> tuple[int, ...]:
    backend = export_for(target)
    return backend.capability(), target.vector_bytes, len(backend.features())
