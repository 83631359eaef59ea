"""A command's output arrays, in .npy and .npz files."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from tvmops.core.errors import BadFile, BadValue
from tvmops.harness.peers.onnx_runs import as_in_graph, is_maps


def save_outputs(file: Path, arrays: dict[str, Any]) -> None:
    """np.savez would take an output named `file` for its own argument."""
    # The format has no bfloat16 or float8, and would hold untyped bytes. float32 has their values.
    arrays = {n: a.astype("float32") if a.dtype.isbuiltin == 2 else a for n, a in arrays.items()}
    # It would pickle strings that are objects.
    arrays = {n: a.astype("str") if a.dtype == object else a for n, a in arrays.items()}
    try:
        if file.suffix.lower() == ".npy":
            with file.open("wb") as stream:
                np.save(stream, *arrays.values())
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise BadFile(f"cannot write {file}: {error.strerror}") from error


def require_suffix(output: Path | None, count: int) -> None:
    kinds = (".npz", ".npy") if count == 1 else (".npz",)
    if output and output.suffix.lower() not in kinds:
        raise BadValue(f"--output must end in {' or '.join(kinds)}, not {output.name!r}")


def flattened(outputs: dict[str, Any]) -> dict[str, Any]:
    """The items of a sequence are `name.0`, `name.1` and so on. An empty optional has no array.

    ZipMap's output is its matrix of scores.
    """
    arrays: dict[str, Any] = {}
    for name, value in outputs.items():
        if is_maps(value):
            arrays[name] = as_in_graph(value, list(value[0]))
        elif isinstance(value, list):
            arrays |= flattened({f"{name}.{n}": item for n, item in enumerate(value)})
        elif value is not None:
            arrays[name] = value
    return arrays
