"""What planning decides by rule, unless the tuner has found that a graph is faster otherwise."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from tvmops.core.errors import suggestion


@dataclass(frozen=True)
class Choices:
    """Each holds for a whole graph, and changes only its rounding.

    Attributes:
        planar_filters: a convolution with fewer filters keeps the rows of its image last, if they
            are long. Any other is stored channels-last.
        costly_epilogues: whether a product computes a function such as GELU as it stores.
        tables, bands, siblings, shared_rows, attention: whether the pass of that name runs.
        recomputed_attention: whether its backward pass may compute the weights again.
        full_vectors: whether a CPU with AVX-512 uses it. Some then lower their clock.
    """

    version: ClassVar[int] = 1
    planar_filters: int = 8
    costly_epilogues: bool = True
    tables: bool = True
    bands: bool = True
    siblings: bool = True
    shared_rows: bool = True
    attention: bool = True
    recomputed_attention: bool = True
    full_vectors: bool = True

    @classmethod
    def space(cls) -> dict[str, Sequence[Any]]:
        flags = dict.fromkeys(asdict(cls()), (True, False))
        return {**flags, "planar_filters": (0, 8, 33)}

    @classmethod
    def fault_in(cls, knobs: Mapping[str, Any]) -> str | None:
        space = cls.space()
        for name, value in knobs.items():
            if name not in space:
                return f"a plan has no choice {name!r}{suggestion(name, space)}"
            if not any(type(option) is type(value) and option == value for option in space[name]):
                return f"{name} is one of {json.dumps(space[name])}, not {json.dumps(value)}"
        return None

    @property
    def knobs(self) -> dict[str, Any]:
        """Those that depart from the rules."""
        return dict(sorted(asdict(self).items() - asdict(RULES).items()))

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.knobs.items()) or "the rules"


RULES = Choices()
