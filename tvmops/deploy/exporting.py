"""`export`: graphs go in, and a library and its header come out."""

import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tvmops.compiler.pipeline import with_state
from tvmops.core.errors import BadFile, BadType, BadValue, Error, Unsupported
from tvmops.core.files import PathLike, absolute
from tvmops.core.limits import resolve_threads
from tvmops.core.progress import showing
from tvmops.core.targets import Target
from tvmops.core.toolchain import compiler_for
from tvmops.core.wording import listed_names
from tvmops.deploy import glibc, linking
from tvmops.deploy.backends import export_for
from tvmops.deploy.checking import ExportCheck, check_library
from tvmops.deploy.interface import header, interface_of, require_replaceable_header
from tvmops.deploy.manifest import describe
from tvmops.deploy.names import library_name
from tvmops.deploy.tables import library_source
from tvmops.deploy.targets import demands, export_targets
from tvmops.deploy.variants import Variant, build_variant
from tvmops.deploy.weights import Weights
from tvmops.deploy.wheels import require_package_name, wheel_version, write_wheel
from tvmops.graph.graph import Graph, require_graph
from tvmops.graph.kept_state import State, in_buffers
from tvmops.graph.run_keys import is_unseeded, reseeded
from tvmops.harness.graphs import checked_inputs
from tvmops.records.log import Logs
from tvmops.runtime.arrays import Array
from tvmops.runtime.exported.manifest import Manifest
from tvmops.runtime.stateful import KeptState
from tvmops.schedules.template import Machine

_KINDS = {".so": "shared", ".a": "static"}
_MOST_EMBEDDED_BYTES = 2**31 - 2**27
"""Code reaches its data by 32-bit offsets, across the weights."""


@dataclass(frozen=True)
class Export:
    """What was written, and how it was checked. As a path, it is the library's."""

    library: Path
    header: Path
    files: tuple[Path, ...]
    manifest: Manifest
    checks: tuple[ExportCheck, ...]

    def __fspath__(self) -> str:
        return str(self.library)


def export(
    graph: Graph | Mapping[str, Graph],
    path: PathLike,
    target: object = "llvm",
    *,
    threads: int | None = None,
    logs: Logs = None,
    winograd: bool = True,
    weights: str = "embedded",
    wheel: bool = False,
    version: str | None = None,
    check: bool = True,
    inputs: Any = None,
    seed: int = 0,
    state: State = None,
) -> Export:
    """Write libNAME.so or libNAME.a, and NAME.h beside it. Nothing is replaced until all is built.

    Args:
        graph: one graph, whose C function is NAME_run, or several by the names of their functions.
        target: as for `compile`, or a list of targets, of which the library picks one when it runs.
            "portable" is all levels of x86-64, which share one copy of the weights.
        threads: the number that kernels split their work for; by default the usable cores.
        weights: "embedded" in the library, or in a "file" beside it, libNAME.weights.
        wheel: also write a Python package that needs only NumPy.
        version: of that package; by default "1.0".
        check: run the library, and compare it with float64. A warning says where it could not.
        inputs: for the check, in order or by name; with several graphs, a dict of those by entry.
            By default they are random, from `seed`.
        state: as for `compile`. Each context of the library keeps its own.
    """
    graphs, (targets, portable) = _graphs(graph), export_targets(target)
    options = _Options(resolve_threads(threads), logs, winograd, weights, wheel, check, seed)
    if version is not None and not wheel:
        raise BadValue("the version is that of a wheel, so ask for one too, with --wheel")
    numbered = wheel_version("1.0" if version is None else version)
    options = replace(options, version=numbered, packs=not portable)
    arrays = _inputs(graphs, {"run": inputs} if isinstance(graph, Graph) else inputs)
    if state:
        if wheel:
            raise Unsupported(
                "state does not go with a wheel; open the library with tvmops.load, which keeps "
                "state, or export without state and pass those arrays in and out"
            )
        if len(graphs) > 1:
            raise Unsupported("state does not go with several entries; export a library for each")
        ((entry, plain),) = graphs.items()
        graphs[entry], kept = with_state(plain, state, targets[0])
        options = replace(options, kept=kept)
        arrays = {key: in_buffers(plain, kept, given) for key, given in arrays.items()}
    if not isinstance(path, str | os.PathLike):
        raise BadType(f"the library's path must be text or a Path, not {type(path).__name__}")
    library = absolute(path)
    if library.suffix.lower() not in _KINDS:
        raise BadValue(f"the library's name must end in .so or .a, not {library.name!r}")
    if library.is_dir():
        raise BadFile(f"cannot write {library}: it is a folder")
    try:
        require_replaceable_header(library.with_name(f"{library_name(library)}.h"))
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent, prefix=".draft-") as folder:
            drafts, manifest, checks = _build(
                Path(folder), library, graphs, targets, options, arrays
            )
            files = _publish(drafts, library.parent)
    except Error:
        raise
    except OSError as error:
        raise BadFile(f"cannot write {library}: {error.strerror}") from error
    if manifest["glibc"] != glibc.show(glibc.OLDEST):
        cause = "its kernels or the C compiler use something that older ones lack"
        warnings.warn(f"{library.name} needs glibc {manifest['glibc']}: {cause}", stacklevel=2)
    for each in checks:
        if check and not each.checked:
            message = f"entry {each.entry!r} was not checked on {each.target}: {each.detail}"
            warnings.warn(message, stacklevel=2)
    return Export(library, library.with_name(f"{manifest['name']}.h"), files, manifest, checks)


@dataclass(frozen=True)
class _Options:
    threads: int
    logs: Logs
    winograd: bool
    weights: str
    wheel: bool
    check: bool
    seed: int
    kept: KeptState | None = None
    version: str = ""
    packs: bool = True

    def __post_init__(self) -> None:
        for name in ("winograd", "wheel", "check"):
            if not isinstance(getattr(self, name), bool):
                raise BadType(f"{name} must be True or False, not {getattr(self, name)!r}")
        if str(self.weights).strip().lower() not in ("embedded", "file"):
            raise BadValue(f"weights must be 'embedded' or 'file', not {self.weights!r}")
        if not isinstance(self.seed, int) or self.seed < 0:
            raise BadValue(f"seed must be a whole number from 0, not {self.seed!r}")

    @property
    def embeds(self) -> bool:
        return self.weights.strip().lower() == "embedded"


def _build(
    folder: Path,
    library: Path,
    graphs: Mapping[str, Graph],
    targets: Sequence[Target],
    options: _Options,
    inputs: Mapping[str, list[Array]],
) -> tuple[dict[str, Path], Manifest, tuple[ExportCheck, ...]]:
    """The drafts by their final names, with the library last."""
    name, kind, first = library_name(library), _KINDS[library.suffix.lower()], targets[0]
    backend, architecture = export_for(first), first.architecture
    compiler = compiler_for(architecture)
    if options.wheel:
        require_package_name(name)
        if backend.queues or kind == "static":
            raise Unsupported("a wheel wraps a .so for a CPU, as it passes NumPy's arrays")
    threads = first.threads(options.threads)
    store = Weights(
        folder / ("weights" if options.embeds else f"lib{name}.weights"), options.embeds
    )

    def variant_for(target: Target) -> Variant:
        machine = Machine(target, threads, options.winograd)
        return build_variant(graphs, machine, options.logs, store, options.packs)

    variants = list(map(variant_for, targets))
    fallbacks = [export_for(variant.target).fallback(*variant.needs) for variant in variants]
    fitting = [demands(target) for target, other in zip(targets, fallbacks) if not other]
    fallback = next(filter(None, fallbacks), None)
    if fallback and not any(own <= demands(fallback) for own in fitting):
        variants.append(variant_for(fallback))
        variants.sort(key=lambda variant: demands(variant.target), reverse=True)
        targets = [variant.target for variant in variants]
    sizes, in_place = [each.sizes for each in variants[0].entries], variants[0].entries[0].in_place
    interface = interface_of(name, graphs, sizes, backend, options.kept, in_place)
    weights = store.finish()
    if weights.embedded and weights.nbytes > _MOST_EMBEDDED_BYTES:
        raise Unsupported(
            f"{weights.nbytes / 2**30:.1f} GiB of weights are too many to embed; "
            "keep them in a file with --weights file"
        )

    drafts = {} if weights.embedded else {weights.file.name: weights.file}
    simulator = None
    if stand_in := export_for(targets[0]).simulator():
        simulator = f"lib{name}.simulator.so"
        drafts[simulator] = Path(shutil.copy(stand_in, folder / simulator))
    about: Any = {"kind": kind, "architecture": architecture, "threads": threads}
    manifest = describe(interface, variants, weights, simulator=simulator, **about)
    drafts[f"{name}.h"] = folder / "interface.h"
    text = header(interface, [target.name for target in targets], manifest["weights"]["file"])
    (folder / "interface.h").write_text(text)
    (folder / "library.c").write_text(library_source(interface, variants, weights, simulator))

    def link() -> Path:
        """An archive is checked through a shared library of its one object."""
        (folder / "manifest.json").write_text(json.dumps(manifest))
        with showing("linking"):
            linking.link_object(folder, compiler, interface, variants)
            return linking.link_shared(folder, compiler, library.name)

    shared = link()
    floor, others = glibc.needed_by(shared, compiler), glibc.other_libraries(shared, compiler)
    if floor > glibc.OLDEST or others:
        manifest |= {"glibc": glibc.show(floor), "needs": manifest["needs"] + others}
        shared = link()
    if options.check and any(map(is_unseeded, graphs.values())):
        # Nobody can foretell its random numbers, so the check runs the same code with a seed.
        (folder / "seeded").mkdir()
        twins = {entry: reseeded(graph, options.seed) for entry, graph in graphs.items()}
        plain = replace(options, wheel=False)
        _, _, checks = _build(folder / "seeded", library, twins, targets, plain, inputs)
    elif options.check:
        with showing("checking against float64"):
            checks = tuple(check_library(shared, graphs, variants, inputs, options.seed))
    else:
        checks = tuple(
            ExportCheck(e, t.name, False, "it was switched off") for e in graphs for t in targets
        )
    if options.wheel:
        wheel = write_wheel(folder, manifest, options.version, {**drafts, "library.so": shared})
        drafts[wheel.name] = wheel
    drafts[library.name] = shared if kind == "shared" else linking.archive(folder, compiler)
    return drafts, manifest, checks


def _publish(drafts: Mapping[str, Path], folder: Path) -> tuple[Path, ...]:
    """All are on the disk before the first is renamed, so the renames follow each other at once."""
    for name, draft in drafts.items():
        if (folder / name).is_dir():
            raise BadFile(f"cannot write {folder / name}: it is a folder")
        with draft.open("rb") as file:
            os.fsync(file.fileno())
    return tuple(draft.replace(folder / name) for name, draft in drafts.items())


def _graphs(given: Graph | Mapping[str, Graph]) -> dict[str, Graph]:
    graphs = dict(given) if isinstance(given, Mapping) else {"run": given}
    if not graphs:
        raise BadValue("there is no graph to export")
    for name, graph in graphs.items():
        if not isinstance(name, str):
            raise BadType(f"an entry's name must be text, not {name!r}")
        require_graph(graph)
        if not graph.ends:
            raise BadValue(f"entry {name!r} has no output")
    return graphs


def _inputs(graphs: Mapping[str, Graph], given: Any) -> dict[str, list[Array]]:
    if given is not None and (not isinstance(given, Mapping) or not set(given) <= set(graphs)):
        raise BadValue(f"inputs must be a dict whose keys are among {listed_names(graphs)}")
    return {
        entry: checked_inputs(graphs[entry], arrays, 0)
        for entry, arrays in (given or {}).items()
        if arrays is not None
    }
