"""Runs a freshly linked library, and compares its results with the graphs' values in float64."""

import functools
import itertools
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvmops.core import dtypes
from tvmops.core.cache import cached, digest
from tvmops.core.dims.size import at
from tvmops.core.errors import (
    BadIndex,
    BadSize,
    CheckFailed,
    TooManySteps,
    Unavailable,
    Unsupported,
)
from tvmops.core.targets import Target
from tvmops.core.toolchain import cross_compiler, link_program
from tvmops.deploy.variants import Variant, obstacle
from tvmops.graph.evaluation import fixed_for, sizes_for
from tvmops.graph.graph import Graph
from tvmops.graph.resizing import decided_dims, input_dims
from tvmops.graph.samples import random_inputs
from tvmops.graph.scopes import Loop, ScopeNode, at_every_depth
from tvmops.harness.cases import Case, rules_for
from tvmops.harness.inputs.sizes import at_awkward_sizes
from tvmops.harness.oracle.comparison import reorders
from tvmops.harness.oracle.reference import evaluated
from tvmops.harness.quantizing import proved_little, quantized_case, quantizes
from tvmops.harness.running.emulation import emulator, is_emulated
from tvmops.harness.running.isolation import TIMEOUT_SECONDS, Fault, crash
from tvmops.harness.running.runners import runner_for
from tvmops.runtime.arrays import Array
from tvmops.runtime.exported.binding import STATUSES
from tvmops.runtime.exported.loading import ERRORS, load_entry
from tvmops.runtime.exported.manifest import read_manifest

_PROBE = Path(__file__).with_name("probe.c")
_FIRST_STATUS = 64
_GIVE_INPUTS = "give inputs that suit it"


@dataclass(frozen=True)
class ExportCheck:
    """How one entry fared on one target. `detail` says how it was run, or why it was not."""

    entry: str
    target: str
    checked: bool
    detail: str


def check_library(
    library: Path,
    graphs: Mapping[str, Graph],
    variants: Sequence[Variant],
    inputs: Mapping[str, list[Array]],
    seed: int,
) -> Iterator[ExportCheck]:
    """Raises `CheckFailed` at the first result that is wrong."""
    for number, (entry, graph) in enumerate(graphs.items()):
        reference = functools.cache(functools.partial(_cases, graph, inputs.get(entry), seed))
        for variant in variants:
            target, faults = variant.target, list[str]()
            cases = obstacle(target) or reference()
            if isinstance(cases, str):
                yield ExportCheck(entry, target.name, False, cases)
                continue
            try:
                for case in cases:
                    results, how = _results(library, number, entry, graph, target, case)
                    reordered = reorders(variant.entries[number].kernels)
                    where = f"at {case.fill}, " * (case is not cases[0])
                    faults += [where + text for text in case.mismatches(graph, results, reordered)]
            except (BadIndex, BadSize, TooManySteps) as error:
                yield ExportCheck(entry, target.name, False, f"{error}; {_GIVE_INPUTS}")
                continue
            except Unavailable as error:
                yield ExportCheck(entry, target.name, False, str(error))
                continue
            except Fault as fault:
                faults = [str(fault)]
            if faults:
                raise CheckFailed(
                    f"nothing was exported, as entry {entry!r} on {target.name} disagrees with "
                    f"float64: {faults[0]}; `tvmops check` finds the node at fault"
                )
            if all(map(proved_little, cases)):
                reason = "on these inputs, rounding to codes can change its results entirely"
                yield ExportCheck(entry, target.name, False, f"{reason}; {_GIVE_INPUTS}")
            else:
                yield ExportCheck(entry, target.name, True, f"agrees with float64{how}")


def _cases(graph: Graph, arrays: list[Array] | None, seed: int) -> list[Case] | str:
    """Or the reason why there is none. Random inputs come at typical sizes, and at small ones."""
    others: Iterable[tuple[str, list[Array]]] = ()
    if arrays is None:
        forms = [node.form for node in at_every_depth(graph.nodes) if isinstance(node, ScopeNode)]
        if any(isinstance(form, Loop) and form.limit is None for form in forms):
            return f"a loop without max_steps might not end on random inputs; {_GIVE_INPUTS}"
        arrays = list(random_inputs(graph.inputs, seed).values())
        others = itertools.islice(at_awkward_sizes(graph, seed), bool(input_dims(graph)))
    try:
        return [_case(graph, *each) for each in (("its inputs", arrays), *others)]
    except (IndexError, BadSize, TooManySteps) as error:
        return f"{error}; {_GIVE_INPUTS}"
    except (Unsupported, MemoryError) as error:
        return f"it has no value in float64: {error}"


def _case(graph: Graph, name: str, arrays: list[Array]) -> Case:
    fixed = fixed_for(graph, arrays)
    if quantizes(fixed):
        return quantized_case(fixed, name, arrays)
    return Case(name, arrays, evaluated(fixed, arrays), rules_for(fixed, arrays))


def _results(
    library: Path, number: int, entry: str, graph: Graph, target: Target, case: Case
) -> tuple[list[Array], str]:
    """The outputs and the new state, and what stood in for the device."""
    if is_emulated(target):
        return _emulated(library, number, graph, target, case.inputs), " under qemu"

    def run() -> list[Array]:
        own = dict(zip(graph.inputs, (array.copy() for array in case.inputs)))
        program = load_entry(library, entry, None, None, target.name, keeps_state=False)
        rooms = [] if decided_dims(graph) else _poisoned(graph, case.inputs)[: len(graph.outputs)]
        out = rooms[0] if len(rooms) == 1 else tuple(rooms) or None
        result: Any = program(*own.values(), out=out)
        outputs = result if isinstance(result, tuple) else (result,)
        return [*outputs, *(own[key] for key in graph.updates)]

    return runner_for(target.name).shielded(run), " in the simulator" * target.simulated


def _poisoned(graph: Graph, arrays: list[Array]) -> list[Array]:
    """Room for each result, in which an element that is never written does not pass for a zero."""
    sizes = sizes_for(graph, arrays)
    return [np.full(at(end.shape, sizes), 77, dtypes.NUMPY[end.dtype]) for end in graph.ends]


def _emulated(
    library: Path, number: int, graph: Graph, target: Target, arrays: list[Array]
) -> list[Array]:
    """A size that the data decides gets just the room that it needs in float64."""
    manifest, sizes = read_manifest(library), sizes_for(graph, arrays)
    fields = ",".join(str(sizes.get(each["name"], 0)) for each in manifest.get("sizes", ()))
    ends = _poisoned(graph, arrays)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(n)) for n in range(len(arrays) + len(ends))]
        for file, array in zip(files, [*arrays, *ends]):
            file.write_bytes(array.tobytes())
        probe = _probe(target.architecture)
        words = probe, library, manifest["name"], target.name, number, fields, *files
        command = [*emulator(target.architecture), *map(str, words)]
        try:
            done = subprocess.run(command, capture_output=True, timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise Unavailable(f"qemu did not finish in {TIMEOUT_SECONDS:g} seconds") from None
        if 0 < done.returncode - _FIRST_STATUS < len(STATUSES):
            kind = ERRORS.get(STATUSES[done.returncode - _FIRST_STATUS], Fault)
            raise kind(done.stdout.decode(errors="replace").strip())
        if done.returncode:
            raise crash(done.returncode)
        return [
            np.frombuffer(file.read_bytes(), end.dtype).reshape(end.shape)
            for file, end in zip(files[len(arrays) :], ends)
        ]


def _probe(architecture: str) -> Path:
    def build(path: Path) -> None:
        link_program(path, [_PROBE], ["-Wl,--no-as-needed", "-ldl"], cross_compiler(architecture))

    return cached(f"runtime/probe-{architecture}-{digest(_PROBE.read_bytes())}", build)
