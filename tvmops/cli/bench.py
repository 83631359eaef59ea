"""`tvmops bench`."""

import functools
import statistics
import sys
from typing import Annotated, Any

from typer import Exit, Option

from tvmops.cli import options
from tvmops.cli.output import duration, print_json, print_table
from tvmops.cli.reporting import ReportPath, planned_page
from tvmops.core.errors import BadValue
from tvmops.core.timing import in_turns, ratio

_TURN_SECONDS = 0.03
_PAUSE_SECONDS = 0.15
"""Long enough for the threads of ONNX Runtime and of OpenBLAS to stop spinning."""


def bench(
    name: options.Name,
    flags: options.GraphOptions = options.NO_FLAGS,
    inputs: options.Inputs = None,
    vs: Annotated[
        str | None, Option(help="A peer: onnxruntime for a model, numpy for an operator.")
    ] = None,
    rounds: Annotated[int, Option(min=2, help="How many turns each candidate gets.")] = 15,
    target: options.Target = "llvm",
    threads: options.Threads = None,
    logs: options.Logs = None,
    seed: options.Seed = 0,
    winograd: options.Winograd = True,
    report: ReportPath = None,
    json: options.Json = False,
) -> None:
    """Time the compiled program, alone or in turns with a peer whose outputs must agree."""
    from tvmops.compiler.backends.registry import backend_for
    from tvmops.compiler.pipeline import compile, machine_for
    from tvmops.compiler.profiling import profile
    from tvmops.runtime.cuda.program import DeviceProgram, device_seconds
    from tvmops.runtime.stateful import StatefulProgram, from_the_start
    from tvmops.work.inputs import inputs_for, read_inputs
    from tvmops.work.loading import exported_program, load_work
    from tvmops.work.peers import agreement, start_peer

    page, given = planned_page(report, name, flags), read_inputs(inputs)
    program = exported_program(name, target, threads, flags)
    if program and vs:
        raise BadValue("--vs needs the model or the operator itself, and not an export of it")
    peaks = None
    if program is None:
        work = load_work(name, flags, given)
        machine = machine_for(work.graph, target, threads, winograd)
        if page:
            peaks = backend_for(machine).peaks()  # before any of the program's threads spin
        program = compile(work.graph, target, threads=threads, logs=logs, winograd=winograd)
    feed = inputs_for(program.inputs, given, seed)
    arrays, peer = list(feed.values()), (vs or "").strip().lower()
    if peer and isinstance(program, DeviceProgram):
        raise BadValue("--vs runs on the CPU; a bundle times a GPU against PyTorch")
    candidates = {"tvmops": lambda: program(*arrays)}
    if isinstance(program, StatefulProgram):
        candidates["tvmops"] = functools.partial(from_the_start, program, arrays)
    ours = candidates["tvmops"]()
    result: dict[str, Any] = {
        "target": program.target,
        "threads": program.threads,
        "kernels": len(program.kernels),
        "tuned": sum(kernel.tuned for kernel in program.kernels),
    }
    if peer:
        candidates[peer] = start_peer(peer, work, feed, program.threads)
        result["error"], result["tolerance"] = agreement(work.graph, ours, candidates[peer]())
    pause = _PAUSE_SECONDS if peer and program.threads > 1 else 0
    if isinstance(program, DeviceProgram):
        times = [device_seconds(program, arrays, rounds)]
    else:
        times = in_turns(list(candidates.values()), rounds, _TURN_SECONDS, pause)
    result["microseconds"] = {
        key: dict(
            zip(
                ("lower_quartile", "median", "upper_quartile"),
                statistics.quantiles([t * 1e6 for t in own], method="inclusive"),
            )
        )
        for key, own in zip(candidates, times)
    }
    if peer:
        result["speedup"] = ratio(times[1], times[0])
    (print_json if json else _print_result)(result)
    if page:
        from tvmops.reports.pages import bench_page

        profiles = profile(work.graph, arrays, machine, logs) if peaks else ()
        page.write(bench_page(page.work, result, profiles, peaks))
    if peer and not result["error"] <= result["tolerance"]:
        print(
            f"tvmops: the outputs differ from {peer}'s by {result['error']:.1e} of the largest",
            file=sys.stderr,
        )
        raise Exit(1)


def _print_result(result: dict[str, Any]) -> None:
    rows = [[name, *map(duration, own.values())] for name, own in result["microseconds"].items()]
    print_table(["", "lower quartile", "median", "upper quartile"], rows)
    print("{target}, threads={threads}, {tuned} of {kernels} kernels tuned.".format(**result))
    if "speedup" in result:
        print(
            f"tvmops runs at {result['speedup']:.2f}x the speed of {rows[1][0]}. "
            f"The outputs differ by {result['error']:.1e} of the largest."
        )
