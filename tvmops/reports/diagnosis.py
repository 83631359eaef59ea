"""Finds out what works in this installation: each target, the cache and the tuning logs."""

import functools
import importlib
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tvmops.core import cache_space
from tvmops.core.errors import Unavailable
from tvmops.core.imports import import_without_torch
from tvmops.core.sizes import format_size
from tvmops.harness.running.isolation import in_child
from tvmops.harness.running.names import ALL_TARGETS
from tvmops.reports import surroundings
from tvmops.reports.findings import Finding, guarded, probed

_ANOTHER_CACHE = "set TVMOPS_CACHE to a folder where you can write and run programs"
_REMEDIES = {
    "llvm": "mend what is marked broken above",
    "cuda": "it needs a GPU of sm_80 or later, its driver, and NVRTC or nvcc",
    "cuda-sim": "it needs a C++ compiler, g++ 12 or later",
}
_OTHER_CPU = "it needs a CPU of that kind, or for another architecture qemu and the cross compiler"


def diagnose() -> Iterator[tuple[str, list[Finding]]]:
    """Each section's name and findings, the slow ones last."""
    sections = {
        "machine": surroundings.machine,
        "packages": surroundings.packages,
        "optional packages": surroundings.optional_packages,
        "tools": surroundings.tools,
        "CUDA": surroundings.cuda,
        "storage": _storage,
        # In a child, since a TVM that does not fit its tvm-ffi may crash.
        "targets": lambda: in_child(_targets),
    }
    for name, section in sections.items():
        yield name, guarded(name, section)


def _storage() -> Iterator[Finding]:
    yield probed("cache", _cache, _ANOTHER_CACHE, "broken")
    remedy = "set TVMOPS_CACHE_LIMIT to a size, or unset it"
    yield probed("cache limit", lambda: format_size(cache_space.size_limit()), remedy, "broken")
    remedy = "mend or delete that line, or set TVMOPS_LOGS to another folder"
    yield probed("tuning logs", _own_logs, remedy, "broken")
    yield probed("shipped logs", _shipped_logs, "install tvmops again", "broken")


def _cache() -> str:
    from tvmops.core.cache import cache_folder

    folder = cache_folder()
    with cache_space.draft_folder(folder):
        if os.statvfs(folder).f_flag & os.ST_NOEXEC:
            raise Unavailable(f"{folder} is mounted noexec, so code cannot be loaded from it")
    used = cache_space.usage(folder)
    return (
        f"{folder}: {format_size(used.entry_bytes)} in {used.entries} entries, and "
        f"{format_size(used.history_bytes)} of tuning history"
    )


def _own_logs() -> str:
    from tvmops.records.log import logs_folder

    folder = logs_folder(None)
    return f"{folder}: {_records(folder)}"


def _shipped_logs() -> str:
    from tvmops.records.log import SHIPPED

    return _records(SHIPPED)


def _records(folder: Path) -> str:
    from tvmops.records.files import read_lines
    from tvmops.records.log import Lookup, RecordWarning

    counts: Counter[str] = Counter()
    for file in sorted(folder.glob("*/*.jsonl")):
        counts[file.parent.name] += sum(map(bool, read_lines(file)))
    with warnings.catch_warnings(action="error", category=RecordWarning):
        for target in counts:
            Lookup(folder, target)
    return ", ".join(f"{n} records in {target}" for target, n in counts.items()) or "no records"


def _targets() -> list[Finding]:
    """Compiles and runs a small graph on each."""
    os.dup2(2, 1)  # what a library prints must not end up in the JSON document
    compiler = probed(
        "TVM", _compiler, "install the pinned versions that are named above", "broken"
    )
    if compiler.status != "ok":
        return [compiler]
    from tvmops.core.cache import cache_folder

    findings = [compiler]
    findings.append(probed("tuner", _tuner, "pip install --force-reinstall xgboost-cpu", "broken"))
    try:
        # An empty cache puts the compilers to the test, and leaves the user's as it is.
        with cache_space.draft_folder(cache_folder()) as empty:
            os.environ["TVMOPS_CACHE"] = str(empty)
            for name in ALL_TARGETS:
                run, remedy = functools.partial(_run_on, name), _REMEDIES.get(name, _OTHER_CPU)
                findings.append(
                    probed(name, run, remedy, "broken" if name == "llvm" else "unavailable")
                )
    except OSError:
        findings.append(Finding("llvm", "broken", "nothing runs without a cache", _ANOTHER_CACHE))
    return findings


def _compiler() -> str:
    tvm = import_without_torch("tvm")
    from tvmops.core.targets import host

    cpu, llvm = host(), tvm.target.codegen.llvm_version_major()
    return (
        f"LLVM {llvm}, which takes this CPU for {cpu.name}, with {cpu.vector_bytes * 8}-bit vectors"
    )


def _tuner() -> str:
    """XGBoost has a native library of its own, which may fail to load."""
    return f"XGBoost {importlib.import_module('xgboost').__version__} loads"


def _run_on(target: str) -> str:
    import numpy as np

    from tvmops.graph.tracing import trace
    from tvmops.harness.running.runners import runner_for

    runner, x = runner_for(target), np.arange(37, dtype="float32")
    runner.require()
    found = runner.run(trace(lambda x: x * x + 1, x), lambda program: program(x))
    if not np.array_equal(found, x * x + 1):
        raise Unavailable("it ran, but gave a wrong result")
    stand_in = " in the simulator" if target.startswith("cuda") else " under qemu"
    return "runs" + stand_in * runner.simulated
