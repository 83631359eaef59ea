"""A command's input arrays: from .npy and .npz files, or random."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tvmops.core.errors import BadFile, BadValue, TooLarge
from tvmops.core.limits import require_memory
from tvmops.core.spec import Spec
from tvmops.graph.samples import random_inputs
from tvmops.runtime.arrays import Array, as_numpy
from tvmops.work.loading import Numbered, by_name


def read_inputs(texts: list[str] | None) -> list[tuple[str, Array]]:
    """Each array with its name, which is "" or `Numbered` if it may go by its position."""
    arrays = []
    for text in texts or ():
        name, _, file = ("", "", text) if Path(text).exists() else text.rpartition("=")
        found = _read(file)
        numbers = {key: int(key[4:]) for key in found if re.fullmatch("arr_[0-9]{1,9}", key)}
        for key in sorted(found, key=lambda key: numbers.get(key, -1)):
            own = Numbered(key) if key in numbers else key
            arrays.append((name or own, as_numpy(found[key], file)))
    return arrays


def _read(file: str) -> dict[str, Array]:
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


def inputs_for(
    specs: Mapping[str, Spec], given: list[tuple[str, Array]], seed: int
) -> dict[str, Array]:
    if given:
        named = by_name(given, list(specs))
        if missing := [name for name in specs if name not in named]:
            raise BadValue(f"input {', '.join(map(repr, missing))} is missing; give all or none")
        return {name: named[name] for name in specs}
    require_memory(sum(spec.nbytes for spec in specs.values()), "a set of inputs")
    return random_inputs(specs, seed)
