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
    seed: Annotated[
        int | None,
        Option(min=0, help="Of random inputs, by default 0, and of a model's random nodes."),
    ] = None,
    winograd: options.Winograd = True,
    json: options.Json = False,
) -> None:
    """Compile and run once, and describe or save the outputs."""
    from tvmops.compiler.pipeline import compile
    from tvmops.frontends.onnx.files.reading import naming
    from tvmops.graph.graph import Graph
    from tvmops.harness.peers.onnx_runs import tvmops_outputs
    from tvmops.runtime.program import Program
    from tvmops.work.inputs import complete_inputs, inputs_for, read_inputs
    from tvmops.work.loading import load_model, load_work, names_model
    from tvmops.work.programs import exported_program

    given, programs = read_inputs(inputs), []

    def build(graph: Graph) -> Program:
        programs.append(
            compile(graph, target, threads=threads, logs=logs, winograd=winograd, seed=seed)
        )
        return programs[-1]

    exported = exported_program(name, target, threads, any((shape, dim, dtype, attr, backward)))
    if exported is None and names_model(name) and not backward:
        # The inputs are at hand, so the model's shapes may depend on their values.
        model, specs = load_model(name, shape, dim, dtype, attr, given)
        _require_suffix(output, len(model.proto.graph.output))
        feed = inputs_for(specs, given, seed or 0)
        with naming(name):
            arrays = _flattened(tvmops_outputs(model, feed, build, seed))
        _require_suffix(output, len(arrays))
    else:
        work = exported or load_work(name, shape, dtype, attr, backward, given, dim).graph
        _require_suffix(output, len(work.outputs))
        if exported:
            programs.append(exported)
        program = work if isinstance(work, Program) else build(work)
        result = program(*complete_inputs(work, given, seed or 0).values())
        arrays = dict(zip(work.outputs, result if isinstance(result, tuple) else (result,)))
    if output:
        _save(output.expanduser(), arrays)
    summaries = [_summary(key, array) for key, array in arrays.items()]
    if json:
        kernels = [kernel for program in programs for kernel in program.kernels]
        about = {"target": programs[-1].target, "threads": programs[-1].threads} if programs else {}
        tuned = sum(kernel.tuned for kernel in kernels)
        print_json({**about, "kernels": len(kernels), "tuned": tuned, "outputs": summaries})
        return
    statistics = ("min", "mean", "max")
    rows = [
        [
            s["name"],
            f"{s['dtype']}[{'x'.join(map(str, s['shape']))}]",
            *("-" if s[key] is None else f"{s[key]:.6g}" for key in statistics),
        ]
        for s in summaries
    ]
    print_table(["output", "type", *statistics], rows, left=2)


def _require_suffix(output: Path | None, count: int) -> None:
    kinds = (".npz", ".npy") if count == 1 else (".npz",)
    if output and output.suffix.lower() not in kinds:
        raise BadValue(f"--output must end in {' or '.join(kinds)}, not {output.name!r}")


def _flattened(outputs: dict[str, Any]) -> dict[str, Any]:
    """The items of a sequence are `name.0`, `name.1` and so on. An empty optional has no array.

    ZipMap's output is its matrix of scores.
    """
    from tvmops.harness.peers.onnx_runs import as_in_graph, is_maps

    arrays: dict[str, Any] = {}
    for name, value in outputs.items():
        if is_maps(value):
            arrays[name] = as_in_graph(value, list(value[0]))
        elif isinstance(value, list):
            arrays |= _flattened({f"{name}.{n}": item for n, item in enumerate(value)})
        elif value is not None:
            arrays[name] = value
    return arrays


def _summary(name: str, array: Any) -> dict[str, Any]:
    if array.dtype == object:
        blank = dict.fromkeys(("min", "mean", "max"))
        return {"name": name, "shape": array.shape, "dtype": "string", **blank}
    values = array.astype("float64")
    figures = {
        key: float(getattr(values, key)()) if array.size else None for key in ("min", "mean", "max")
    }
    return {"name": name, "shape": array.shape, "dtype": array.dtype.name, **figures}


def _save(file: Path, arrays: dict[str, Any]) -> None:
    """np.savez would take an output named `file` for its own argument."""
    import numpy as np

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
