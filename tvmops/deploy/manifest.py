"""What a library says of itself. Format 2 is format 1 with open sizes, and 3 adds state."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tvmops.compiler.scheduling import tvm_version
from tvmops.core.dims.storing import to_data
from tvmops.core.version import VERSION
from tvmops.deploy import glibc
from tvmops.deploy import weights as stored
from tvmops.deploy.interface import EntrySignature, Interface, Parameter
from tvmops.deploy.variants import Variant
from tvmops.runtime.exported.manifest import Manifest


def describe(
    interface: Interface,
    variants: Sequence[Variant],
    weights: stored.StoredWeights,
    *,
    kind: str,
    architecture: str,
    threads: int,
    simulator: str | None,
) -> Manifest:
    fields = [{"name": dim, "c_name": field} for dim, field in interface.fields.items()]
    driver = interface.backend.libraries(simulator)
    return {
        "format": interface.version,
        "name": interface.name,
        "kind": kind,
        "device": interface.backend.device,
        "architecture": architecture,
        "versions": {
            "tvmops": VERSION,
            "tvm": tvm_version(),
            "interface": interface.version,
            "weights": stored.FORMAT,
        },
        "needs": [*sorted(glibc.LIBRARIES), *driver],
        "glibc": glibc.show(glibc.OLDEST),
        "simulator": simulator,
        "threads": threads,
        "weights": {
            "file": None if weights.embedded else weights.file.name,
            "bytes": weights.nbytes,
            "sha256": weights.sha256.hex(),
        },
        "entries": list(map(_entry, interface.entries)),
        "targets": [_target(interface, variant) for variant in variants],
    } | ({"sizes": fields} if fields else {})


def _entry(entry: EntrySignature) -> dict[str, Any]:
    return (
        {
            "name": entry.name,
            "symbol": entry.symbol,
            "inputs": list(map(_parameter, entry.inputs)),
            "outputs": [_output(p, entry.labels.get(p.name)) for p in entry.outputs],
            "updates": [entry.inputs[n].name for n in entry.state],
        }
        | (_sizes(entry) if entry.sizes.roles else {})
        | _state(entry)
    )


def _state(entry: EntrySignature) -> dict[str, Any]:
    if entry.kept is None:
        return {}
    growth = entry.kept.growth
    sizes = growth and {name: to_data(size) for name, size in vars(growth).items()}
    return {"state": {"axes": entry.kept.axes, "in_place": entry.in_place, "growth": sizes}}


def _sizes(entry: EntrySignature) -> dict[str, Any]:
    sizes = entry.sizes
    return {
        "shapes_symbol": entry.shapes_symbol,
        "dims": [{"dim": to_data(dim), "role": role} for dim, role in sizes.roles.items()],
        "readings": [
            reading._asdict() | {"dim": reading.dim.name, "rest": to_data(reading.rest)}
            for reading in sizes.readings
        ],
        "conditions": [
            vars(condition) | {"left": to_data(condition.left), "right": to_data(condition.right)}
            for condition in sizes.conditions
        ],
    }


def _parameter(p: Parameter) -> dict[str, Any]:
    shape = list(map(to_data, p.spec.shape))
    return {"name": p.name, "c_name": p.identifier, "shape": shape, "dtype": p.spec.dtype}


def _output(p: Parameter, labels: Sequence[int | str] | None) -> dict[str, Any]:
    return _parameter(p) | ({} if labels is None else {"labels": list(labels)})


def _target(interface: Interface, variant: Variant) -> dict[str, Any]:
    arena, scratch = variant.typical_memory(f for each in variant.entries for f in each.functions)
    return {
        "name": variant.target.name,
        "features": list(variant.features),
        "arena_bytes": arena,
        "scratch_bytes_per_thread": scratch,
        "folded_at_create_bytes": sum(b.nbytes for b in variant.blocks if b.offset < 0),
        "kernels": {
            entry.name: list(map(dataclasses.asdict, compiled.kernels))
            for entry, compiled in zip(interface.entries, variant.entries)
        },
    }
