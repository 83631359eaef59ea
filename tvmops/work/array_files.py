"""Reads .npy and .npz files, and says what any other file is. Nothing is unpickled."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from tvmops.core.errors import BadFile, BadValue, TooLarge
from tvmops.core.wording import listed_names
from tvmops.frontends.onnx.files.recognising import why_no_arrays
from tvmops.runtime.arrays import Array

_NOT_WHOLE = "not a whole .npy or .npz file of numbers"
_PICKLED = "pickled Python objects, such as a dict, None or a ragged list, which are never loaded"


def read_arrays(file: str) -> dict[str, Array]:
    """The one array of a .npy file has the empty name."""
    try:
        with Path(file).expanduser().open("rb") as stream:
            return _arrays_in(stream)
    except BadValue as error:
        raise BadValue(f"{file}: {error}") from None
    except MemoryError:
        raise TooLarge(f"{file}: its header asks for more memory than there is") from None
    except Exception as error:  # Python's parser and each decompressor have errors of their own
        if isinstance(error, OSError) and error.strerror:
            raise BadFile(f"{file}: cannot be read: {error.strerror}") from error
    raise BadValue(f"{file}: {_NOT_WHOLE}")


def _arrays_in(stream: BinaryIO) -> dict[str, Array]:
    if reason := why_no_arrays(stream):
        raise BadValue(f"{_NOT_WHOLE}: {reason}")
    stream.seek(0)
    try:
        content = np.load(stream, allow_pickle=False)
    except ValueError as error:
        if _is_about_objects(error):
            raise BadValue(f"it holds {_PICKLED}; save an array of numbers") from None
        raise
    if isinstance(content, np.ndarray):
        return {"": content}
    found, pickled = {}, []
    for key in content:
        try:
            found[key] = content[key]
        except ValueError as error:
            if not _is_about_objects(error):
                raise
            pickled.append(key)
    if pickled:
        raise BadValue(f"it is a .npz file with {_PICKLED}; save it without {_members(pickled)}")
    if others := [key for key, array in found.items() if not isinstance(array, np.ndarray)]:
        raise BadValue(
            f"it is a .npz file with more than arrays; save it without {_members(others)}"
        )
    return found


def _is_about_objects(error: ValueError) -> bool:
    return str(error).startswith("Object arrays cannot be loaded")


def _members(names: list[str]) -> str:
    return f"the member{'s' * (len(names) > 1)} {listed_names(names)}"
