"""Finds and reads the weights that a model keeps in other files."""

import math
import os
import re
from pathlib import Path, PureWindowsPath

from onnx import TensorProto

from tvmops.core.errors import BadFile, BadValue
from tvmops.core.limits import require_memory
from tvmops.frontends.onnx.files.recognising import placeholder
from tvmops.runtime.arrays import Array, aligned_empty
from tvmops.runtime.mapped_files import mapped_bytes

MAPPED_FILE_BYTES, _MAPPED_TENSOR_BYTES = 64 << 20, 4 << 10
"""A smaller file is read whole, so that nothing depends on it afterwards."""


def read_external(tensor: TensorProto, nbytes: int, model: Path) -> Array:
    """The tensor's bytes: mapped, or read straight into the memory that a program will use."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    offset, length = (_count(tensor, key, entries.get(key, "0")) for key in ("offset", "length"))
    path = data_file(tensor, model)
    subject = f"the external data file {entries['location']!r}"
    if length not in (0, nbytes):
        raise BadValue(
            f"tensor {tensor.name!r} declares a shape of {nbytes:,} bytes, but external data of "
            f"{length:,}; export the model again"
        )
    try:
        with path.open("rb") as file:
            if found := placeholder(file):
                raise BadValue(f"{subject} is {found}")
            if (size := file.seek(0, os.SEEK_END)) >= offset + nbytes:
                large = size >= MAPPED_FILE_BYTES and nbytes >= _MAPPED_TENSOR_BYTES
                if large and offset % math.gcd(nbytes // math.prod(tensor.dims) or 1, 8) == 0:
                    return mapped_bytes(file, offset, nbytes)
                require_memory(nbytes, f"tensor {tensor.name!r}")
                content = aligned_empty((nbytes,), "uint8")
                file.seek(offset)
                if file.readinto(content.data) == nbytes:
                    return content
    except OSError as error:
        raise BadFile(f"{subject} cannot be read: {error.strerror}") from error
    raise BadValue(
        f"{subject} is truncated: it has {size:,} bytes, but tensor {tensor.name!r} ends at "
        f"{offset + nbytes:,}; fetch it again"
    )


def data_file(tensor: TensorProto, model: Path) -> Path:
    """The real path of a tensor's data. A model must not get to read just any file."""
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    if not location or "\0" in location:
        raise BadValue(f"tensor {tensor.name!r} has external data, but names no file")
    subject = f"the external data of tensor {tensor.name!r}, {location!r},"
    outside = f"{subject} is outside the model's folder; keep it beside the model"
    # This takes both kinds of slash, as a model may have been written on Windows.
    written = PureWindowsPath(location)
    relative = Path(os.path.normpath(written.as_posix()))
    if written.anchor or ".." in relative.parts:
        raise BadValue(outside)
    folders = [model.parent.resolve(), model.resolve().parent]
    # A snapshot in a Hugging Face cache is links to the blobs of its repository or of the cache.
    snapshots = [folder for folder in folders[0].parents if folder.name == "snapshots"]
    stores = [owner / "blobs" for folder in snapshots for owner in folder.parents[:2]]
    for folder in folders:
        path = Path(os.path.realpath(folder / relative))
        if not any(map(path.is_relative_to, folders + stores)):
            raise BadValue(f"{outside}, and not behind a link")
        if os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
            return path
    raise BadFile(f"{subject} is missing; fetch that file into {folders[0]} too")


def _count(tensor: TensorProto, key: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", text):
        raise BadValue(f"the external data of tensor {tensor.name!r} cannot have {key} {text!r}")
    return int(text)
