"""Checks gradients against central differences in float64, which owe nothing to our autodiff."""

from collections.abc import Callable, Sequence

import numpy as np

from tvmops.runtime.arrays import Array

_STEP = 1e-6
_AGREEMENT = 1e-6
_MOST_ELEMENTS = 2000
"""Up to this size, a wrong gradient is differenced element by element to find the worst."""

Function = Callable[[Sequence[Array]], Sequence[Array]]


def gradient_mismatch(
    function: Function,
    arrays: Sequence[Array],
    position: int,
    upstream: Sequence[Array],
    gradient: Array,
    rng: np.random.Generator,
    directions: int = 2,
    agreement: float = _AGREEMENT,
) -> str | None:
    """How `gradient` departs from the slope of `sum(function(arrays) * upstream)`, if it does.

    It is tried along random directions of the input at `position`.
    """

    def slope(direction: Array, step: float = _STEP) -> tuple[float, float]:
        """With the size of its terms."""
        before, array, after = arrays[:position], arrays[position], arrays[position + 1 :]
        ahead, behind = (
            [np.where(np.isfinite(y), y, 0) for y in function([*before, moved, *after])]
            for moved in (np.array(array + step * direction), np.array(array - step * direction))
        )
        terms = [(a - b) / (2 * step) * u for a, b, u in zip(ahead, behind, upstream, strict=True)]
        # The differences lose half the digits of the outputs that they are taken of.
        sizes = [abs(t).sum() + 1e-3 * abs(a * u).sum() for t, a, u in zip(terms, ahead, upstream)]
        return sum(t.sum() for t in terms), sum(sizes)

    if gradient.shape != arrays[position].shape:
        return f"its shape is {gradient.shape}, not {arrays[position].shape}"
    for _ in range(directions):
        direction = np.asarray(rng.standard_normal(gradient.shape))
        claimed = (gradient * direction).sum()
        # A step may straddle a kink, or be too long for a sharp bend. A shorter one then agrees.
        for step in (_STEP, _STEP / 16):
            measured, size = slope(direction, step)
            if abs(claimed - measured) <= agreement * size:
                break
        else:
            text = f"along a random direction it gives the slope {claimed:.9g}, "
            text += f"but finite differences give {measured:.9g}"
            return text + (_worst(gradient, slope) if gradient.size <= _MOST_ELEMENTS else "")
    return None


def _worst(gradient: Array, slope: Callable[[Array], tuple[float, float]]) -> str:
    units = (np.eye(1, gradient.size, n).reshape(gradient.shape) for n in range(gradient.size))
    measured, sizes = np.array([slope(unit) for unit in units]).T
    errors = np.nan_to_num(np.abs(gradient.ravel() - measured), nan=np.inf)
    worst, count = int(errors.argmax()), (errors > _AGREEMENT * sizes).sum()
    where = [int(n) for n in np.unravel_index(worst, gradient.shape)]
    return (
        f"; {count} of {gradient.size} elements are wrong; the worst, at {where}, "
        f"is {gradient.flat[worst]:.9g} and not {measured[worst]:.9g}"
    )
