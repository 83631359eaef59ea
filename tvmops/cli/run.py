"""`tvmops run`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tvmops.cli import options
from tvmops.cli.output import print_json, print_table


def run(
    name: options.Name,
    flags: options.GraphOptions = options.NO_FLAGS,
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
    from tvmops.work.inputs import inputs_for, read_inputs
    from tvmops.work.loading import exported_program, load_model, load_work, names_model, taken_by
    from tvmops.work.outputs import flattened, require_suffix, save_outputs

    given, programs = read_inputs(inputs), []

    def build(graph: Graph) -> Program:
        programs.append(
            compile(graph, target, threads=threads, logs=logs, winograd=winograd, seed=seed)
        )
        return programs[-1]

    exported = exported_program(name, target, threads, flags)
    if exported is None and names_model(name) and not flags.backward:
        # The inputs are at hand, so the model's shapes may depend on their values.
        model, specs, fixed = load_model(name, flags, given)
        require_suffix(output, len(model.outputs))
        feed = inputs_for(specs, taken_by(model, given), seed or 0) | fixed
        with naming(name):
            arrays = flattened(tvmops_outputs(model, feed, build, seed))
        require_suffix(output, len(arrays))
    else:
        work = exported or load_work(name, flags, given).graph
        require_suffix(output, len(work.outputs))
        if exported:
            programs.append(exported)
        program = work if isinstance(work, Program) else build(work)
        result = program(*inputs_for(work.inputs, given, seed or 0).values())
        arrays = dict(zip(work.outputs, result if isinstance(result, tuple) else (result,)))
    if output:
        save_outputs(output.expanduser(), arrays)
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


def _summary(name: str, array: Any) -> dict[str, Any]:
    if array.dtype == object:
        blank = dict.fromkeys(("min", "mean", "max"))
        return {"name": name, "shape": array.shape, "dtype": "string", **blank}
    values = array.astype("float64")
    figures = {
        key: float(getattr(values, key)()) if array.size else None for key in ("min", "mean", "max")
    }
    return {"name": name, "shape": array.shape, "dtype": array.dtype.name, **figures}
