"""A command's input arrays: from .npy and .npz files, or random."""

import re
from collections.abc import Mapping
from pathlib import Path

from tvmops.core.dims.size import typical
from tvmops.core.errors import BadValue
from tvmops.core.limits import require_memory
from tvmops.core.spec import Spec
from tvmops.core.wording import listed_names
from tvmops.graph.samples import random_inputs
from tvmops.runtime.arrays import Array, as_numpy
from tvmops.runtime.shapes import Binding, dims_of
from tvmops.work.array_files import read_arrays
from tvmops.work.loading import Numbered, by_name


def read_inputs(texts: list[str] | None) -> list[tuple[str, Array]]:
    """Each array with its name, which is "" or `Numbered` if it may go by its position."""
    arrays = []
    for text in texts or ():
        name, _, file = ("", "", text) if Path(text).exists() else text.rpartition("=")
        found = read_arrays(file)
        numbers = {key: int(key[4:]) for key in found if re.fullmatch("arr_[0-9]{1,9}", key)}
        for key in sorted(found, key=lambda key: numbers.get(key, -1)):
            own = Numbered(key) if key in numbers else key
            arrays.append((name or own, as_numpy(found[key], file)))
    return arrays


def inputs_for(
    specs: Mapping[str, Spec], given: list[tuple[str, Array]], seed: int
) -> dict[str, Array]:
    if given:
        named = by_name(given, list(specs))
        if missing := [name for name in specs if name not in named]:
            subject = listed_names(missing)
            subject = f"inputs {subject} are" if missing[1:] else f"input {subject} is"
            raise BadValue(f"{subject} missing; give all or none")
        shapes = {name: spec.shape for name, spec in specs.items()}
        if dims := dims_of(shapes.values()):
            Binding(shapes, dims, ())([named[name].shape for name in specs])
        return {name: named[name] for name in specs}
    require_memory(sum(typical(spec.nbytes) for spec in specs.values()), "a set of inputs")
    return random_inputs(specs, seed)
