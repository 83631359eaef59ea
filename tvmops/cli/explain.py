"""`tvmops explain`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tvmops.cli import options
from tvmops.cli.output import duration, print_fitted, print_json
from tvmops.core.errors import BadValue, Unsupported

if TYPE_CHECKING:
    from tvmops.compiler.profiling import KernelProfile
    from tvmops.compiler.scheduling import Schedule
    from tvmops.core.roofline import Peaks

_MOST_NODES = 6
"""In the table. JSON has them all."""


def explain(
    name: options.Name,
    flags: options.GraphOptions = options.NO_FLAGS,
    inputs: options.Inputs = None,
    kernel: Annotated[
        list[int] | None, Option(help="Only the kernel of this number. Repeat for several.")
    ] = None,
    tir: Annotated[bool, Option("--tir", help="Also print each kernel's TIR.")] = False,
    asm: Annotated[bool, Option("--asm", help="Also print each kernel's assembly.")] = False,
    target: options.Target = "llvm",
    threads: options.Threads = None,
    logs: options.Logs = None,
    winograd: options.Winograd = True,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """List the kernels: what each fuses, its schedule, and its share of the time and roofline."""
    from tvmops.compiler.backends.registry import BACKENDS
    from tvmops.compiler.pipeline import machine_for
    from tvmops.compiler.profiling import profile
    from tvmops.core.roofline import measure_peaks
    from tvmops.core.targets import resolve_target
    from tvmops.work.inputs import inputs_for, read_inputs
    from tvmops.work.loading import load_work

    if not BACKENDS[resolve_target(target).kind].on_host:
        raise Unsupported(f"explain times kernels on a CPU, not on {target!r}; use --target llvm")
    given = read_inputs(inputs)
    graph = load_work(name, flags, given).graph
    machine = machine_for(graph, target, threads, winograd)
    peaks = measure_peaks(machine.threads)  # before any of the program's threads spin
    profiles = profile(graph, list(inputs_for(graph.inputs, given, seed).values()), machine, logs)
    numbers = range(1, len(profiles) + 1)
    if unknown := [number for number in kernel or () if number not in numbers]:
        raise BadValue(f"there is no kernel {unknown[0]}; the {len(numbers)} here count from 1")
    seconds = sum(each.seconds for each in profiles)
    entries = [
        {"number": number, **_entry(each, seconds, peaks), **_code(each.schedule, tir, asm)}
        for number, each in zip(numbers, profiles)
        if not kernel or number in kernel
    ]
    document = {
        "target": machine.target.name,
        "threads": machine.threads,
        "microseconds": seconds * 1e6,
        "peak_flops_per_second": peaks.flops_per_second,
        "peak_bytes_per_second": peaks.bytes_per_second,
        "kernels": entries,
    }
    (print_json if json else _print)(document)


def _entry(profile: "KernelProfile", total_seconds: float, peaks: "Peaks") -> dict[str, Any]:
    from tvmops.compiler.profiling import bytes_moved

    schedule, kernel = profile.schedule, profile.schedule.template.kernel
    flops, nbytes = profile.sized.flops, bytes_moved(profile.sized)
    each = profile.seconds / profile.calls if profile.calls else None
    return {
        "workload": kernel.describe(),
        "key": kernel.key,
        "fused": kernel.operators,
        "nodes": profile.nodes,
        "template": schedule.template.name,
        "static_template": profile.static_template,
        "knobs": schedule.knobs,
        "tuned": schedule.record is not None,
        "calls": profile.calls,
        "microseconds": each and each * 1e6,
        "share_of_time": profile.seconds / total_seconds if total_seconds else 0.0,
        "flops": flops,
        "bytes": nbytes,
        "bound": "compute"
        if peaks.least_seconds(flops, 0) > peaks.least_seconds(0, nbytes)
        else "memory",
        "share_of_roofline": peaks.least_seconds(flops, nbytes) / each if each else None,
    }


def _code(schedule: "Schedule", tir: bool, asm: bool) -> dict[str, str]:
    """Of all its phases: packing comes before the product itself."""
    from tvmops.schedules.emit.codegen import generate

    phases = schedule.template.phases(schedule.knobs) if tir or asm else []
    functions = {f"phase{n}": phase.function for n, phase in enumerate(phases)}
    code = {}
    if tir:
        code["tir"] = "\n\n".join(
            f.with_attr("global_symbol", n).script() for n, f in functions.items()
        )
    if asm:
        code["asm"] = str(generate(functions, schedule.template.machine.cpu).inspect_source("asm"))
    return code


def _print(document: dict[str, Any]) -> None:
    entries = document["kernels"]
    headings = ["#", "time", "each", "calls", "roofline", "tuned", "kernel"]
    print_fitted(headings, map(_row, entries), numbers=6)
    print(
        f"\n{duration(document['microseconds'])} in kernels on {document['target']}, "
        f"threads={document['threads']}; the roofline is "
        f"{document['peak_flops_per_second'] / 1e9:.0f} GFLOP/s and "
        f"{document['peak_bytes_per_second'] / 1e9:.1f} GB/s"
    )
    for entry in (entry for entry in entries if entry["static_template"]):
        print(
            "Kernel {number} has an open size, which sent it to {template}. With fixed sizes it "
            "would get {static_template}.".format(**entry)
        )
    for entry in entries:
        for kind in [kind for kind in ("tir", "asm") if kind in entry]:
            print(f"\n# {kind} of kernel {entry['number']}: {entry['workload']}\n{entry[kind]}")


def _row(entry: dict[str, Any]) -> list[str]:
    roofline, nodes = entry["share_of_roofline"], entry["nodes"]
    lines = [
        f"{' '.join(entry['fused']) or 'copy'} {entry['workload'].partition(' ')[2]}",
        " ".join([f"{entry['template']}:", *(f"{k}={v}" for k, v in entry["knobs"].items())]),
    ]
    if nodes:
        more = f", and {len(nodes) - _MOST_NODES} more" * (len(nodes) > _MOST_NODES)
        lines.append(f"nodes: {', '.join(nodes[:_MOST_NODES])}{more}".replace("\n", " "))
    return [
        str(entry["number"]),
        f"{entry['share_of_time']:.1%}",
        duration(entry["microseconds"]),
        str(entry["calls"]),
        "-" if roofline is None else f"{roofline:.0%} {entry['bound']}",
        "yes" if entry["tuned"] else "no",
        "\n".join(lines),
    ]
