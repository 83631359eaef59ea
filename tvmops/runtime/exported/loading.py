"""`load`: an exported library as a `Program`."""

import ctypes
import functools
import operator
import os
import platform
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import numpy as np

from tvmops.core import errors
from tvmops.core.cuda_driver import Driver, gpu_driver
from tvmops.core.dims.conditions import Condition
from tvmops.core.dims.storing import from_data
from tvmops.core.errors import BadValue, Error, Unavailable, Unsupported, nearest_or_some
from tvmops.core.limits import resolve_threads
from tvmops.core.spec import Spec
from tvmops.runtime.arrays import Array
from tvmops.runtime.cuda.function import DeviceFunction
from tvmops.runtime.cuda.program import Deferred, DeviceProgram
from tvmops.runtime.exported.binding import Binding
from tvmops.runtime.exported.manifest import Manifest, manifest_in, opened
from tvmops.runtime.native import NeedsRoom
from tvmops.runtime.open_program import OpenProgram
from tvmops.runtime.program import KernelInfo, Program
from tvmops.runtime.stateful import Growth, KeptState, StatefulProgram

ERRORS: dict[str, type[Exception]] = {
    "BAD_ARGUMENT": BadValue,
    "BAD_INDEX": errors.BadIndex,
    "TOO_MANY_STEPS": errors.TooManySteps,
    "BAD_WEIGHTS": errors.BadFile,
    "NO_MEMORY": errors.TooLarge,
    "UNAVAILABLE": Unavailable,
    "BAD_SIZE": errors.BadSize,
}
_libraries: dict[tuple[int, int], ctypes.CDLL] = {}
_simulator = functools.cache(Driver)


def load(
    library: str | os.PathLike[str],
    *,
    entry: str | None = None,
    threads: int | None = None,
    weights: str | os.PathLike[str] | None = None,
    target: str | None = None,
) -> Any:
    """The `Program` in an exported library; with several entries, a dict of them by name.

    It needs neither TVM nor a C compiler. It runs the library's code, so trust the file.

    Args:
        entry: the one entry to return.
        threads: how many threads a run may use; by default the usable cores.
        weights: the file of weights, if it is not beside the library.
        target: one of the targets in the manifest; by default the best that runs here.
    """
    return load_entry(library, entry, threads, weights, target, keeps_state=True)


def load_entry(
    library: str | os.PathLike[str],
    entry: str | None,
    threads: int | None,
    weights: str | os.PathLike[str] | None,
    target: str | None,
    keeps_state: bool,
) -> Any:
    """Without `keeps_state`, the buffers of any state are inputs that a run updates."""
    count = resolve_threads(threads)
    with opened(library) as file:
        manifest = manifest_in(file)
        try:
            code = _dlopen(file, manifest)
            binding = Binding(code, manifest, ERRORS, count, weights, target)
            programs = _programs(
                manifest, binding, count, Path(file.name).resolve().parent, keeps_state
            )
        except Error:
            raise
        except (LookupError, TypeError, AttributeError, ValueError):
            raise BadValue(f"{file.name}: its manifest is damaged; export it again") from None
    if entry is None:
        return programs if len(programs) > 1 else next(iter(programs.values()))
    if entry not in programs:
        hint = nearest_or_some(str(entry), programs, "entries")
        raise BadValue(f"{file.name} has no entry {entry!r}{hint}")
    return programs[entry]


def _dlopen(file: BinaryIO, manifest: Manifest) -> ctypes.CDLL:
    """By its descriptor: by its path, the loader would give an earlier export of the same name."""
    if os.pread(file.fileno(), 7, 0) == b"!<arch>":
        raise BadValue(f"{file.name} is a static library; export a .so to load it")
    if manifest["architecture"] != platform.machine():
        raise Unavailable(
            f"{file.name} cannot run here: it is {manifest['architecture']} code and this "
            f"machine is {platform.machine()}"
        )
    about = os.fstat(file.fileno())
    if (key := (about.st_dev, about.st_ino)) not in _libraries:
        descriptor = os.dup(file.fileno())  # stays open, so that no other library gets its name
        try:
            _libraries[key] = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
        except OSError as error:
            os.close(descriptor)
            raise Unavailable(f"{file.name} cannot be loaded: {error}") from error
    return _libraries[key]


def _programs(
    manifest: Manifest, binding: Binding, threads: int, folder: Path, keeps_state: bool
) -> dict[str, Program]:
    (variant,) = (each for each in manifest["targets"] if each["name"] == binding.target)
    programs, lock = dict[str, Program](), threading.RLock()
    kind: Callable[..., Program]
    parts: tuple[Any, ...]
    for number, entry in enumerate(manifest["entries"]):
        inputs, outputs = (
            {a["name"]: Spec(map(from_data, a["shape"]), a["dtype"]) for a in entry[side]}
            for side in ("inputs", "outputs")
        )
        roles: dict[Any, str] = {from_data(d["dim"]): d["role"] for d in entry.get("dims", ())}
        given, decided = ([d for d in roles if roles[d] == role] for role in ("given", "decided"))
        call = _Entry(binding, number, [dim.name for dim in (*given, *decided)])
        state = entry["updates"]
        kernels = [
            KernelInfo(k["workload"], k["template"], k["tuned"], k["calls"])
            for k in variant["kernels"][entry["name"]]
        ]
        if keeps_state and (kept := entry.get("state")):
            growth: Any = kept["growth"] and {n: from_data(s) for n, s in kept["growth"].items()}
            form = KeptState(kept["axes"], growth and Growth(**growth))
            sizes = given, decided, _conditions(entry) if roles else []
            parts = call, inputs, outputs, binding.target, threads, kernels
            programs[entry["name"]] = StatefulProgram(form, kept["in_place"], sizes, *parts)
            continue
        about = _no_variant, inputs, outputs, state, binding.target
        if manifest["device"] == "cpu":
            kind, parts = Program, (call, *about, threads, kernels)
        else:
            simulator = manifest["simulator"]
            driver = _simulator(str(folder / simulator)) if simulator else gpu_driver()
            start = functools.partial(_Queued, driver, call, len(outputs) + len(state), lock)
            kind, parts = DeviceProgram, (Deferred(start), *about, 1, kernels)
        if roles:
            kind = functools.partial(OpenProgram, kind, given, decided, _conditions(entry))
        programs[entry["name"]] = kind(*parts)
    return programs


def _conditions(entry: Manifest) -> list[Condition]:
    return [
        Condition(from_data(c["left"]), c["relation"], from_data(c["right"]), c["owner"])
        for c in entry["conditions"]
    ]


class _Entry:
    """`names` are those of the `Dim`s in a call's `sizes`."""

    def __init__(self, binding: Binding, number: int, names: Sequence[str]) -> None:
        self._binding, self._number, self._names = binding, number, names

    def __call__(self, *arrays: Array, sizes: Array | None = None) -> None:
        whole = [
            a if a.flags.c_contiguous and a.flags.aligned else np.array(a, order="C")
            for a in arrays
        ]
        self.run([array.ctypes.data for array in whole], None, sizes)
        for array, copy in zip(arrays, whole):
            if copy is not array and array.flags.c_contiguous and array.flags.writeable:
                array[...] = copy  # it may be an output that is not aligned

    def run(self, addresses: Sequence[int], stream: int | None, sizes: Array | None) -> None:
        room = [] if sizes is None else sizes.tolist()
        named = None if sizes is None else dict(zip(self._names, room))
        had_room = self._called(addresses, stream, named)
        # C takes outputs to have the shapes at the capacities, but these hold any up to them.
        while not had_room and named and all(map(operator.le, named.values(), room)):
            had_room = self._called(addresses, stream, named)
        if sizes is not None and named:
            sizes[:] = [*named.values()]
        if not had_room:
            raise NeedsRoom

    def _called(
        self, addresses: Sequence[int], stream: int | None, named: dict[str, int] | None
    ) -> bool:
        if stream is None:
            return self._binding.call(self._number, addresses, named)
        return self._binding.queue(self._number, addresses, stream, named)


class _Queued(DeviceFunction):
    """An entry whose weights and arena belong to the library."""

    def __init__(self, driver: Driver, entry: _Entry, outputs: int, lock: Any, device: int) -> None:
        if device:
            raise Unsupported(
                f"the arrays are on GPU {device}, but an exported library runs on GPU 0; "
                "choose that one with CUDA_VISIBLE_DEVICES"
            )
        self.driver, self._outputs, self._lock, self._staging = driver, outputs, lock, []
        self._run = entry.run

    def queue(self, addresses: Sequence[int], stream: int = 0, sizes: Array | None = None) -> None:
        with self._lock:
            self._run(addresses, stream, sizes)


def _no_variant(requests: Sequence[str]) -> NoReturn:
    raise Unsupported("an exported program only writes its outputs, so req must be 'write'")
