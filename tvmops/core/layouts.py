"""How an array's axes are ordered and blocked in memory."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.core.errors import BadType, BadValue
from tvmops.core.spec import Shape, as_shape, show_shape

_ALPHABET = "abcdefghijklmnopqrstuvwxyz"
_FAMILIES = ("ncdhw", "goidhw", _ALPHABET)


@dataclass(frozen=True)
class Layout:
    """`order` lists the logical axes from the outermost in memory. `blocks` of (axis, size) follow.

    A blocked axis is padded to a whole number of blocks.
    """

    name: str
    order: tuple[int, ...]
    blocks: tuple[tuple[int, int], ...]

    def stored_shape(self, shape: Shape) -> Shape:
        if len(shape) != len(self.order):
            raise BadValue(
                f"layout {self.name} is for {len(self.order)} axes, not shape {show_shape(shape)}"
            )
        outer = [-(-shape[axis] // self.block_of(axis)) for axis in self.order]
        return as_shape([*outer, *(size for _, size in self.blocks)])

    def block_of(self, axis: int) -> int:
        return math.prod(size for blocked, size in self.blocks if blocked == axis)

    def padded_shape(self, shape: Shape) -> Shape:
        return tuple(-(-n // self.block_of(a)) * self.block_of(a) for a, n in enumerate(shape))

    def logical_order(self) -> list[int]:
        """The stored axes, with those of each logical axis together and the outermost first."""
        owners = [*self.order, *(axis for axis, _ in self.blocks)]
        return sorted(range(len(owners)), key=owners.__getitem__)

    def offsets(self, shape: Shape) -> np.ndarray[Any, Any]:
        """Where each element is stored, counted in elements."""
        stored = self.stored_shape(shape)
        indices = list(np.indices(shape, sparse=True))
        offsets, stride = np.zeros(shape, "int64"), 1
        owners = [*self.order, *(axis for axis, _ in self.blocks)]
        for axis, size in zip(owners[::-1], stored[::-1]):
            indices[axis], digit = np.divmod(indices[axis], max(1, size))
            offsets += digit * stride
            stride *= size
        return offsets


def as_layout(tag: Layout | str) -> Layout:
    """From a tag such as NHWC, nChw8c, OIhw16i16o, gOIhw8i8o or aBc8b, in any letter case.

    The logical order of the letters is ncdhw for data, goidhw for weights, or else alphabetical.
    """
    if isinstance(tag, Layout):
        return tag
    if not isinstance(tag, str):
        raise BadType(f"a layout is a tag such as 'nChw8c', not {tag!r}")
    if match := re.fullmatch(r"([a-z]+)((?:[1-9]\d{0,3}[a-z])*)", tag.strip().lower()):
        letters, blocks = match[1], re.findall(r"(\d+)([a-z])", match[2])
        blocked = {letter for _, letter in blocks}
        for family in (*_FAMILIES[:-1], _ALPHABET[: len(letters)]):
            logical = [letter for letter in family if letter in letters]
            if len(logical) == len(letters) and blocked <= set(letters):
                name = "".join(c.upper() if c in blocked else c for c in letters) + match[2]
                sizes = tuple((logical.index(letter), int(size)) for size, letter in blocks)
                return Layout(name, tuple(map(logical.index, letters)), sizes)
    raise BadValue(
        f"{tag!r} is not a layout; name each axis once and then its blocks, "
        "as in nhwc, nChw8c, OIhw16i16o, gOIhw8i8o or aBc8b"
    )
