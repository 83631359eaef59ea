"""A command's input arrays: from .npy and .npz files, or random."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tvmops.cli.work import by_name
from tvmops.core.errors import BadFile, BadValue
from tvmops.core.limits import require_memory
from tvmops.core.spec import Spec
from tvmops.graph.graph import Graph
from tvmops.graph.samples import random_inputs
from tvmops.runtime.arrays import Array, as_numpy
from tvmops.runtime.program import Program


def read_inputs(texts: list[str] | None) -> list[tuple[str, Array]]:
    """Each array with its name, or with "" if it goes by its position."""
    arrays = []
    for text in texts or ():
        name, _, file = ("", "", text) if Path(text).exists() else text.rpartition("=")
        try:
            content = np.load(Path(file).expanduser(), allow_pickle=False)
            found = {name: content} if isinstance(content, np.ndarray) else dict(content)
        except OSError as error:
            raise BadFile(f"{file}: cannot be read: {error.strerror or error}") from error
        except (EOFError, ValueError, zipfile.BadZipFile):
            raise BadValue(f"{file}: not a whole .npy or .npz file of numbers") from None
        for key, array in found.items():
            # np.savez calls the arrays that it was given without names arr_0, arr_1 and so on.
            arrays.append((name or ("" if key.startswith("arr_") else key), as_numpy(array, file)))
    return arrays


def complete_inputs(
    graph: Graph | Program, given: list[tuple[str, Array]], seed: int
) -> dict[str, Array]:
    return inputs_for(graph.inputs, given, seed)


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
