"""Makes a `Dim` of each dimension that a model's inputs leave open, and guesses what is typical.

A formula such as `past + length` gets a `Dim` of its own, since exporters write wrong ones. What
the model's nodes need of it then ties it to the others.
"""

import re
from collections.abc import Mapping

from tvmops.core.dims.size import Dim, at, dims_in, typical
from tvmops.frontends.onnx.files.dimensions import Dimensions, size_of

_IMAGE_SIDE, _MOST_COLOURS, _LONGEST_NAME = 224, 4, 180
_BATCH = re.compile("batch", re.IGNORECASE)
_LENGTH = re.compile("seq|len|time|token|step|frame|sample|past|cache", re.IGNORECASE)


def with_dims(inputs: Mapping[str, Dimensions], known: Mapping[str, int]) -> dict[str, Dimensions]:
    """An unnamed dimension is called after its input and axis, as in `image_0`."""
    given = dims_in([size for sizes in inputs.values() for size in sizes or ()])
    taken = {str(size) for sizes in inputs.values() for size in sizes or ()}
    dims: dict[str, Dim] = {}

    def named(name: str, axis: int, size: int | str) -> int:
        if not isinstance(size, str):
            return size
        label = size
        if size == "?" or len(size) > _LONGEST_NAME or not size.strip():
            label = f"{name[:_LONGEST_NAME]}_{axis}"
            while label in taken or label in dims:
                label += "_"
        return dims.setdefault(label, Dim(label))

    shapes = {
        name: tuple(named(name, axis, size) for axis, size in enumerate(sizes))
        for name, sizes in inputs.items()
        if sizes is not None
    }
    usual: dict[str, int] = {}
    for shape in shapes.values():
        for axis, size in enumerate(shape):
            if isinstance(size, Dim) and (guess := _guess(size.name, axis, shape)) is not None:
                usual.setdefault(size.name, guess)
    guessed = {
        dim.name: _with_typical(dim, usual.get(dim.name)) for dim in (*dims.values(), *given)
    }
    values = {name: typical(at(size, guessed)) for name, size in {**guessed, **known}.items()}
    for name in dims:
        others = {other: value for other, value in values.items() if other != name}
        guessed[name] = _with_typical(guessed[name], size_of(name, others))
    return {name: [*at(shapes[name], guessed)] if name in shapes else None for name in inputs}


def _guess(name: str, axis: int, shape: tuple[int, ...]) -> int | None:
    """It decides only for which sizes kernels are fastest."""
    if _BATCH.search(name) or (axis == 0 and len(shape) > 1 and not _LENGTH.search(name)):
        return 1
    colours = [n for n in (1, 3) if len(shape) == 4 and typical(shape[n]) <= _MOST_COLOURS]
    is_side = bool(colours) and axis not in (0, colours[0]) and not _LENGTH.search(name)
    return _IMAGE_SIDE if is_side else None


def _with_typical(dim: Dim, guess: int | None) -> Dim:
    if guess is None or dim.stated_typical is not None:
        return dim
    return Dim(dim.name, min=dim.min, max=dim.max, typical=sorted((dim.min, guess, dim.max))[1])
