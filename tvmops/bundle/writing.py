"""Writes a bundle's folder: the jobs, the files that they name, and the script with its modules."""

import functools
import json
import multiprocessing
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tvmops.bundle import planning
from tvmops.bundle.payload import Entry, Payload
from tvmops.bundle.planning import Workload
from tvmops.bundle.results import BundleStep
from tvmops.bundle.runner import FORMAT, LIBRARIES
from tvmops.compiler.backends.registry import backend_for
from tvmops.compiler.build import plan_for
from tvmops.compiler.scheduling import tvm_version
from tvmops.core.cache import digest
from tvmops.core.errors import BadFile, BadValue, TooLarge, Unsupported
from tvmops.core.limits import usable_cores
from tvmops.core.targets import host
from tvmops.harness.running.emulation import is_emulated
from tvmops.records.log import Logs, Lookup
from tvmops.schedules.template import Machine

MOST_BYTES = 40 << 20
Task = Callable[[Payload], Iterable[Entry]]
"""Builds some jobs."""

_PACKAGE = Path(__file__).parent.parent
_MODULES = (
    "bundle/runner/*.py", "core/errors.py", "core/cuda_driver.py", "core/timing.py",
    "core/tolerance.py", "core/wording.py", "runtime/context.py", "runtime/cuda/launching.py",
    "runtime/cuda/timing.py",
)  # fmt: skip
_tasks: list[Callable[[], Iterable[Entry]]] = []
"""Forked builders find their work here, since graphs and users' operators do not pickle."""


@dataclass(frozen=True)
class Written:
    folder: str
    target: str
    jobs: int
    candidates: int
    bytes: int


class SearchOptions(NamedTuple):
    """Each kernel gets `trials` candidates, which learn from the `past` ones and from `logs`."""

    trials: int
    seed: int
    logs: Logs
    past: Sequence[BundleStep]
    benchmark: bool


def workload_tasks(
    workloads: Sequence[Workload], machine: Machine, options: SearchOptions
) -> list[Task]:
    """Each workload's new kernels, with `trials` candidates each, and then its benchmark."""
    trials, seed, logs, past, benchmark = options
    records, seen = Lookup(logs, machine.target.tuned_as), set[str]()
    tasks: list[Task] = []
    for workload in workloads:
        for call in plan_for(workload.graph, machine).calls if trials else ():
            if not (call.output.invariant or call.kernel.is_opaque or call.kernel.key in seen):
                seen.add(call.kernel.key)
                search = records, trials, 1000 * seed + len(seen) + len(past), past
                tasks.append(one_job(planning.tuning, call.kernel, *search))
        if benchmark:
            tasks.append(one_job(planning.benchmark, workload, records))
    return tasks


def one_job(build: Callable[..., Entry], *arguments: object) -> Task:
    return lambda payload: [build(payload, *arguments)]


def write_bundle(
    folder: Path,
    machine: Machine,
    tasks: Sequence[Task],
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Written:
    """The folder appears whole, by a rename. It must be new, so that no results are lost."""
    target = machine.target
    if not tasks:
        raise BadValue("there is nothing to bundle: no kernel to tune, and no benchmark")
    if is_emulated(target):
        raise Unsupported(f"a bundle for {target.name} must be made on {target.architecture}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadFile(f"{folder} exists already; remove it, or name a new folder with -o")
    try:
        folder.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            dir=folder.absolute().parent, prefix=".bundle-"
        ) as scratch:
            files, draft = Path(scratch, "files"), Path(scratch, "draft")
            files.mkdir()
            draft.mkdir()
            manifest = _manifest(Payload(files, machine), tasks, progress)
            (draft / "manifest.json").write_text(json.dumps(manifest, separators=(",", ":")))
            _pack_libraries(files)
            with zipfile.ZipFile(draft / "payload.zip", "w", zipfile.ZIP_DEFLATED) as archive:
                for file in sorted(files.iterdir()):
                    archive.write(file, file.name)
                    _require_small(sum(entry.compress_size for entry in archive.filelist))
            _copy_script(draft)
            size = _require_small(sum(f.stat().st_size for f in draft.rglob("*") if f.is_file()))
            draft.replace(folder)
    except OSError as error:
        raise BadFile(f"cannot write the bundle {folder}: {error.strerror or error}") from error
    jobs = manifest["jobs"]
    return Written(
        str(folder), target.name, len(jobs), sum(len(j["candidates"]) for j in jobs), size
    )


def _pack_libraries(files: Path) -> None:
    """They have much in common, so they are compressed together."""
    with tarfile.open(files / LIBRARIES, "w:xz", preset=2) as archive:
        for library in sorted(files.glob("*.so")):
            archive.add(library, library.name)
            library.unlink()


def _manifest(
    payload: Payload, tasks: Sequence[Task], progress: Callable[[int, int], None]
) -> Entry:
    _tasks[:] = [functools.partial(task, payload) for task in tasks]
    jobs: list[Entry] = []
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("fork")) as builders:
        try:
            for done, built in enumerate(builders.map(_run_task, range(len(tasks))), 1):
                jobs += built
                progress(done, len(tasks))
        finally:
            builders.shutdown(cancel_futures=True)
    tuned = {job["kernel"]["key"]: n for n, job in enumerate(jobs) if job["kind"] == "tune"}
    for job in jobs:
        if job["kind"] == "bench":
            job["tuned_by"] = tuned.get(job["tuned_by"])
    target = payload.machine.target
    return {
        "format": FORMAT,
        "id": digest(target.name, payload.machine.threads, jobs),
        "target": target.name,
        "threads": payload.machine.threads,
        "simulated": target.simulated,
        "host": host().architecture,
        "needs": target.needs,
        "tvm": tvm_version(),
        "runtime": _runtime(payload),
        "jobs": jobs,
    }


def _run_task(number: int) -> list[Entry]:
    return list(_tasks[number]())


def _runtime(payload: Payload) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        path = backend_for(payload.machine).runtime(Path(folder))
        return None if path is None else payload.file(path.read_bytes(), ".so")


def _copy_script(draft: Path) -> None:
    shutil.copyfile(_PACKAGE / "bundle/runner/run.py.in", draft / "run.py")
    for source in (file for pattern in _MODULES for file in _PACKAGE.glob(pattern)):
        copy = draft / "tvmops" / source.relative_to(_PACKAGE)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    for package in [path for path in draft.rglob("*") if path.is_dir()]:
        (package / "__init__.py").touch()


def _require_small(size: int) -> int:
    if size > MOST_BYTES:
        raise TooLarge(
            f"the bundle would be over its limit of {MOST_BYTES >> 20} MiB; give fewer --trials, "
            "or leave out the benchmark, which holds a model's weights, with --no-benchmark"
        )
    return size
