"""The file of a golden snapshot: a zip archive of a JSON manifest, and each array's bare bytes."""

import contextlib
import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tvmops.core import dtypes
from tvmops.core.errors import BadFile, BadValue, suggestion
from tvmops.core.files import PathLike, write_whole
from tvmops.core.limits import require_memory
from tvmops.core.spec import Spec
from tvmops.runtime.arrays import Array

VERSION = 1
_MANIFEST = "golden.json"
_MOST_MANIFEST_BYTES = 1 << 24


class StoredCall(msgspec.Struct, frozen=True):
    """What was run. `tensors` names each input in order, with None for one left out."""

    op: str
    attrs: dict[str, Any]
    tensors: list[str | None]
    seed: int
    target: str
    accumulate: str | None = None
    backward: str | bool = True
    reordered: bool = False


class _Stored(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    dtype: str
    member: str


class _Manifest(msgspec.Struct, frozen=True):
    version: int
    call: StoredCall
    groups: dict[str, dict[str, _Stored]]
    fills: tuple[str, ...] = ()
    """Further forward runs. Each has the groups "<fill>/inputs" and "<fill>/outputs"."""


class StoredRun(NamedTuple):
    """`inputs` includes the state."""

    inputs: dict[str, Array]
    outputs: dict[str, Array]


def write(
    file: PathLike,
    call: StoredCall,
    groups: Mapping[str, Mapping[str, Array]],
    fills: Mapping[str, StoredRun],
) -> Path:
    """Members carry no date, so the same snapshot is the same bytes."""
    runs = {
        f"{fill}/{side}": arrays
        for fill, run in fills.items()
        for side, arrays in run._asdict().items()
    }
    groups = {**groups, **runs}
    stored: dict[str, dict[str, _Stored]] = {group: {} for group in groups}
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for group, arrays in groups.items():
            for n, (name, array) in enumerate(arrays.items()):
                stored[group][name] = _Stored(array.shape, array.dtype.name, f"{group}/{n}.bin")
                archive.writestr(zipfile.ZipInfo(stored[group][name].member), array.tobytes())
        try:
            # Unlike msgspec's, this encoder keeps an infinite attribute.
            text = json.dumps(
                msgspec.to_builtins(_Manifest(VERSION, call, stored, tuple(fills))), indent=1
            )
        except TypeError as error:
            raise BadValue(f"{call.op}: its attributes cannot be stored: {error}") from None
        archive.writestr(zipfile.ZipInfo(_MANIFEST), text)
    return write_whole(file, content.getvalue())


class Reader:
    """Reads no array until it is asked for."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        with archive.open(_MANIFEST) as member:
            fields = json.loads(member.read(_MOST_MANIFEST_BYTES))
        if fields["version"] > VERSION:
            raise BadValue(
                f"it has format {fields['version']}, and this tvmops reads up to {VERSION}; upgrade"
            )
        self._archive, self._manifest = archive, msgspec.convert(fields, _Manifest)
        self.call = self._manifest.call

    def group(self, group: str) -> dict[str, Array]:
        return {name: self.array(group, name) for name in self._manifest.groups[group]}

    def fills(self) -> dict[str, StoredRun]:
        return {
            fill: StoredRun(*(self.group(f"{fill}/{side}") for side in StoredRun._fields))
            for fill in self._manifest.fills
        }

    def array(self, group: str, name: str | int) -> Array:
        names = list(entries := self._manifest.groups[group])
        if isinstance(name, int) and -len(names) <= name < len(names):
            name = names[name]
        if not isinstance(name, str) or name not in entries:
            hint = suggestion(str(name), names) or f"; they are {names}"
            raise BadValue(f"there is no {name!r} among its {group}{hint}")
        spec, member = Spec(entries[name].shape, entries[name].dtype), entries[name].member
        if self._archive.getinfo(member).file_size != spec.nbytes:
            raise BadValue(f"{name!r} among its {group} does not have the size of {spec}")
        require_memory(spec.nbytes, f"the array {name!r}")
        content = bytearray(self._archive.read(member))
        return np.frombuffer(content, dtypes.NUMPY[spec.dtype]).reshape(spec.shape)


@contextlib.contextmanager
def reading(file: PathLike) -> Iterator[Reader]:
    path = Path(file).expanduser()
    try:
        with zipfile.ZipFile(path) as archive:
            yield Reader(archive)
    except OSError as error:
        raise BadFile(f"{path}: cannot be read: {error.strerror or error}") from error
    except BadValue as error:
        raise BadValue(f"{path}: {error}") from None
    except (
        *(EOFError, LookupError, RuntimeError, TypeError, ValueError),
        *(msgspec.ValidationError, zipfile.BadZipFile, zlib.error),
    ) as error:
        raise BadValue(f"{path}: not a whole golden snapshot ({error})") from None
