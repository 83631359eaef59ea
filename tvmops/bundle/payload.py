"""Collects a bundle's libraries and arrays, and describes each for the manifest."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvmops.compiler.build import build
from tvmops.compiler.planning.planner import Plan
from tvmops.compiler.scheduling import Schedule
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Kernel
from tvmops.runtime.arrays import Array
from tvmops.schedules.template import Machine

Entry = dict[str, Any]


@dataclass(frozen=True)
class Payload:
    """Files are named by their content, so several processes can fill one folder."""

    folder: Path
    machine: Machine

    def file(self, content: bytes, suffix: str) -> str:
        name = hashlib.blake2b(content, digest_size=10).hexdigest() + suffix
        (self.folder / name).write_bytes(content)
        return name

    def array(self, array: Array) -> Entry:
        name = self.file(np.ascontiguousarray(array).tobytes(), ".bin")
        return {"file": name, "dtype": array.dtype.name, "size": array.size}

    def candidate(
        self,
        role: str,
        plan: Plan,
        schedules: Mapping[Kernel, Schedule],
        seeded: Mapping[Tensor, Entry] | None = None,
    ) -> Entry:
        """`seeded` stands for some constants. A "trial" is left out if time is short."""
        built = build(plan, self.machine, lambda *_: schedules)
        library = built.library
        read = dict.fromkeys([*library.given, *library.constants])
        given = [tensor for tensor in read if tensor in plan.constants]
        numbers = {tensor: n for n, tensor in enumerate([*given, *library.folded])}
        entries = {
            name: {
                "symbol": entry.symbol,
                "arena_bytes": entry.arena_bytes,
                "scratch_bytes": entry.scratch_bytes,
                "constants": [numbers[tensor] for tensor in constants],
            }
            for name, entry, constants in (
                ("prepare", library.prepare, library.given),
                ("main", library.main, library.constants),
            )
        }
        return {
            "role": role,
            "library": self.file(built.linked().read_bytes(), ".so"),
            "arrays": [(seeded or {}).get(t) or self.array(plan.constants[t]) for t in given],
            "folded": [tensor.nbytes for tensor in library.folded],
            **entries,
        }
