"""`tvmops run`."""

import zipfile
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tvmops.cli import options
from tvmops.cli.output import print_json, print_table
from tvmops.core.errors import BadFile, BadValue


def run(
    name: options.Name,
    shape: options.Shapes = None,
    dim: options.Dims = None,
    dtype: options.Dtypes = None,
    attr: options.Attrs = None,
    backward: options.Backward = False,
    inputs: options.Inputs = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Save the outputs: .npz, or .npy for one.")
    ] = None,
    target: options.Target = "llvm",
    threads: options.Threads = None,
    logs: options.Logs = None,
    seed: options.Seed = 0,
    winograd: options.Winograd = True,
    json: options.Json = False,
) -> None:
    """Compile and run once, and describe or save the outputs."""
    from tvmops.cli.inputs import complete_inputs, read_inputs
    from tvmops.cli.programs import exported_program
    from tvmops.cli.work import load_work
    from tvmops.compiler.pipeline import compile
    from tvmops.runtime.program import Program

    given = read_inputs(inputs)
    exported = exported_program(name, target, threads, any((shape, dim, dtype, attr, backward)))
    graph = exported or load_work(name, shape, dtype, attr, backward, given, dim).graph
    kinds = (".npz", ".npy") if len(graph.outputs) == 1 else (".npz",)
    if output and output.suffix.lower() not in kinds:
        raise BadValue(f"--output must end in {' or '.join(kinds)}, not {output.name!r}")
    program = (
        graph
        if isinstance(graph, Program)
        else compile(graph, target, threads=threads, logs=logs, winograd=winograd)
    )
    result = program(*complete_inputs(graph, given, seed).values())
    arrays = dict(zip(graph.outputs, result if isinstance(result, tuple) else (result,)))
    if output:
        _save(output.expanduser(), arrays)
    summaries = [_summary(key, array) for key, array in arrays.items()]
    if json:
        tuned = sum(kernel.tuned for kernel in program.kernels)
        about = {"target": program.target, "threads": program.threads}
        print_json({**about, "kernels": len(program.kernels), "tuned": tuned, "outputs": summaries})
        return
    statistics = ("min", "mean", "max")
    rows = [
        [s["name"], str(spec), *("-" if s[key] is None else f"{s[key]:.6g}" for key in statistics)]
        for s, spec in zip(summaries, graph.outputs.values())
    ]
    print_table(["output", "type", *statistics], rows, left=2)


def _summary(name: str, array: Any) -> dict[str, Any]:
    values = array.astype("float64")
    figures = {
        key: float(getattr(values, key)()) if array.size else None for key in ("min", "mean", "max")
    }
    return {"name": name, "shape": array.shape, "dtype": array.dtype.name, **figures}


def _save(file: Path, arrays: dict[str, Any]) -> None:
    """np.savez would take an output named `file` for its own argument."""
    import numpy as np

    # The format has no bfloat16, and would hold untyped bytes. float32 has all of its values.
    arrays = {
        n: a.astype("float32") if a.dtype.name == "bfloat16" else a for n, a in arrays.items()
    }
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
