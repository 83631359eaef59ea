"""Reads .npy and .npz files."""

from pathlib import Path

import numpy as np

from tvmops.core.errors import BadFile, BadValue, TooLarge
from tvmops.runtime.arrays import Array


def read_arrays(file: str) -> dict[str, Array]:
    """The one array of a .npy file has the empty name."""
    try:
        with Path(file).expanduser().open("rb") as stream:
            content = np.load(stream, allow_pickle=False)
            found = {"": content} if isinstance(content, np.ndarray) else dict(content)
    except MemoryError:
        raise TooLarge(f"{file}: its header asks for more memory than there is") from None
    except Exception as error:  # Python's parser and each decompressor have errors of their own
        if isinstance(error, OSError) and error.strerror:
            raise BadFile(f"{file}: cannot be read: {error.strerror}") from error
    else:
        if all(isinstance(array, np.ndarray) for array in found.values()):
            return found
    raise BadValue(f"{file}: not a whole .npy or .npz file of numbers")
