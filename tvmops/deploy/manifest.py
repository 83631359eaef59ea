"""What a library says of itself. Later formats may add keys to format 1, and keep those it has."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tvmops.compiler.scheduling import tvm_version
from tvmops.core.version import VERSION
from tvmops.deploy import interface as c_interface
from tvmops.deploy import weights as stored
from tvmops.deploy.interface import EntrySignature, Interface, Parameter
from tvmops.deploy.variants import Variant
from tvmops.runtime.exported.manifest import FORMAT, Manifest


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
    driver = interface.backend.libraries(simulator)
    return {
        "format": FORMAT,
        "name": interface.name,
        "kind": kind,
        "device": interface.backend.device,
        "architecture": architecture,
        "versions": {
            "tvmops": VERSION,
            "tvm": tvm_version(),
            "interface": c_interface.VERSION,
            "weights": stored.FORMAT,
        },
        "needs": ["libc.so.6", "libm.so.6", "libpthread.so.0", *driver],
        "simulator": simulator,
        "threads": threads,
        "weights": {
            "file": None if weights.embedded else weights.file.name,
            "bytes": weights.nbytes,
            "sha256": weights.sha256.hex(),
        },
        "entries": list(map(_entry, interface.entries)),
        "targets": [_target(interface, variant) for variant in variants],
    }


def _entry(entry: EntrySignature) -> dict[str, Any]:
    return {
        "name": entry.name,
        "symbol": entry.symbol,
        "inputs": list(map(_parameter, entry.inputs)),
        "outputs": [_output(p, entry.labels.get(p.name)) for p in entry.outputs],
        "updates": [entry.inputs[n].name for n in entry.state],
    }


def _parameter(p: Parameter) -> dict[str, Any]:
    return {"name": p.name, "c_name": p.identifier, "shape": [*p.spec.shape], "dtype": p.spec.dtype}


def _output(p: Parameter, labels: Sequence[int | str] | None) -> dict[str, Any]:
    return _parameter(p) | ({} if labels is None else {"labels": list(labels)})


def _target(interface: Interface, variant: Variant) -> dict[str, Any]:
    return {
        "name": variant.target.name,
        "features": list(variant.features),
        "arena_bytes": variant.arena_bytes,
        "scratch_bytes_per_thread": variant.scratch_bytes,
        "folded_at_create_bytes": sum(b.nbytes for b in variant.blocks if b.offset < 0),
        "kernels": {
            entry.name: list(map(dataclasses.asdict, compiled.kernels))
            for entry, compiled in zip(interface.entries, variant.entries)
        },
    }
