"""`tvmops explain`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tvmops.cli import options
from tvmops.cli.output import duration, print_fitted, print_json
from tvmops.compiler.planning.choices import Choices
from tvmops.core.errors import BadValue, Unavailable

if TYPE_CHECKING:
    from tvmops.compiler.profiling import KernelProfile
    from tvmops.compiler.scheduling import Schedule
    from tvmops.core.roofline import Peaks
    from tvmops.core.targets import Target

_MOST_NODES = 6
"""In the table. JSON has them all."""


def explain(
    name: options.Name,
    flags: options.GraphOptions = options.NO_FLAGS,
    inputs: options.Inputs = None,
    kernel: Annotated[
        list[int] | None, Option(help="Only the kernel of this number. Repeat for several.")
    ] = None,
    tir: Annotated[
        bool, Option("--tir", help="Also print each kernel's TIR, or its CUDA source.")
    ] = False,
    asm: Annotated[
        bool, Option("--asm", help="Also print each kernel's assembly, or its PTX.")
    ] = False,
    target: options.Target = "llvm",
    threads: options.Threads = None,
    logs: options.Logs = None,
    winograd: options.Winograd = True,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """List the kernels: what each fuses, its schedule, and its share of the time and roofline."""
    from tvmops.compiler.backends.registry import backend_for
    from tvmops.compiler.pipeline import machine_for
    from tvmops.compiler.profiling import profile
    from tvmops.compiler.scheduling import Recorded
    from tvmops.work.inputs import inputs_for, read_inputs
    from tvmops.work.loading import load_work

    given = read_inputs(inputs)
    graph = load_work(name, flags, given).graph
    machine = machine_for(graph, target, threads, winograd)
    untimed = _why_untimed(machine.target)
    peaks = backend_for(machine).peaks()  # before any of the program's threads spin
    arrays = list(inputs_for(graph.inputs, given, seed).values())
    profiles = profile(graph, arrays, machine, logs, timed=not untimed)
    numbers = range(1, len(profiles) + 1)
    if unknown := [number for number in kernel or () if number not in numbers]:
        raise BadValue(f"there is no kernel {unknown[0]}; the {len(numbers)} here count from 1")
    seconds = sum(each.seconds or 0 for each in profiles)
    entries = [
        {"number": number, **_entry(each, seconds, peaks), **_code(each.schedule, tir, asm)}
        for number, each in zip(numbers, profiles)
        if not kernel or number in kernel
    ]
    document = {
        "target": machine.target.name,
        "threads": machine.threads,
        "plan": Recorded(logs).choices(graph, machine).knobs,
        "microseconds": None if untimed else seconds * 1e6,
        **({"untimed": untimed} if untimed else {}),
        "peak_flops_per_second": peaks and peaks.flops_per_second,
        "peak_bytes_per_second": peaks and peaks.bytes_per_second,
        "kernels": entries,
    }
    (print_json if json else _print)(document)


def _why_untimed(target: "Target") -> str | None:
    if target.simulated:
        return "a simulation is never timed"
    try:
        if target.kind == "cuda":
            target.require_runnable()
    except Unavailable:
        return "this machine has no GPU that runs it"
    return None


def _entry(profile: "KernelProfile", total_seconds: float, peaks: "Peaks | None") -> dict[str, Any]:
    from tvmops.compiler.profiling import bytes_moved
    from tvmops.reports.roofline import Share, roofline_share

    schedule, kernel = profile.schedule, profile.schedule.template.kernel
    flops, nbytes = profile.sized.flops, bytes_moved(profile.sized)
    each = (
        profile.seconds / profile.calls if profile.seconds is not None and profile.calls else None
    )
    computes = peaks and peaks.least_seconds(flops, 0) > peaks.least_seconds(0, nbytes)
    share = Share()
    if each and peaks:
        templates = [schedule.template.name]
        share = roofline_share(peaks, each, flops, nbytes, templates, kernel.output.dtype)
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
        "share_of_time": profile.seconds and profile.seconds / total_seconds,
        "flops": flops,
        "bytes": nbytes,
        "bound": peaks and ("compute" if computes else "memory"),
        "share_of_roofline": share.value,
        "why_no_share": share.why_not,
        **_launches(profile),
    }


def _code(schedule: "Schedule", tir: bool, asm: bool) -> dict[str, str]:
    """Of all its phases: packing comes before the product itself."""
    from tvmops.compiler.backends.registry import backend_for

    backend, forms = backend_for(schedule.template.machine), {"tir": tir, "asm": asm}
    phases = schedule.template.phases(schedule.knobs) if tir or asm else []
    return {form: backend.listing(phases, form == "asm") for form in forms if forms[form]}


def _launches(profile: "KernelProfile") -> dict[str, list[dict[str, int]]]:
    """On a GPU, those of a run, at typical sizes."""
    from tvmops.core.dims.size import typical

    template = profile.schedule.template
    if template.machine.target.kind != "cuda":
        return {}
    launches = [
        {"blocks": typical(p.tasks), "threads": p.threads, "shared_bytes": p.scratch_bytes}
        for p in template.phases(profile.schedule.knobs)
        if not p.writes.invariant and typical(p.tasks)
    ]
    return {"launches": launches}


def _print(document: dict[str, Any]) -> None:
    entries = document["kernels"]
    headings = ["#", "time", "each", "calls", "roofline", "tuned", "kernel"]
    print_fitted(headings, map(_row, entries), numbers=6)
    summary = f"{duration(document['microseconds'])} in kernels on {document['target']}"
    if "untimed" in document:
        summary = f"The kernels for {document['target']} were not timed: {document['untimed']}"
    elif document["peak_flops_per_second"]:
        summary += (
            f", threads={document['threads']}; the roofline is "
            f"{document['peak_flops_per_second'] / 1e9:.0f} GFLOP/s and "
            f"{document['peak_bytes_per_second'] / 1e9:.1f} GB/s"
        )
    print(f"\n{summary}")
    if any(entry["why_no_share"] for entry in entries):
        print("A cause in brackets says why the roofline is no bound for that kernel.")
    if document["plan"]:
        print(f"Planned with {Choices(**document['plan'])}, from the tuning log.")
    for entry in (entry for entry in entries if entry["static_template"]):
        print(
            "Kernel {number} has an open size, which sent it to {template}. With fixed sizes it "
            "would get {static_template}.".format(**entry)
        )
    for entry in entries:
        for kind in [kind for kind in ("tir", "asm") if kind in entry]:
            print(f"\n# {kind} of kernel {entry['number']}: {entry['workload']}\n{entry[kind]}")


def _roofline(entry: dict[str, Any]) -> str:
    if entry["share_of_roofline"] is not None:
        return f"{entry['share_of_roofline']:.0%} {entry['bound']}"
    return f"({entry['why_no_share']})" if entry["why_no_share"] else "-"


def _row(entry: dict[str, Any]) -> list[str]:
    nodes = entry["nodes"]
    lines = [
        f"{' '.join(entry['fused']) or 'copy'} {entry['workload'].partition(' ')[2]}",
        " ".join([f"{entry['template']}:", *(f"{k}={v}" for k, v in entry["knobs"].items())]),
    ]
    lines += [
        "blocks={blocks} threads={threads} shared_bytes={shared_bytes}".format(**launch)
        for launch in entry.get("launches", ())
    ]
    if nodes:
        more = f", and {len(nodes) - _MOST_NODES} more" * (len(nodes) > _MOST_NODES)
        lines.append(f"nodes: {', '.join(nodes[:_MOST_NODES])}{more}".replace("\n", " "))
    return [
        str(entry["number"]),
        "-" if entry["share_of_time"] is None else f"{entry['share_of_time']:.1%}",
        duration(entry["microseconds"]),
        str(entry["calls"]),
        _roofline(entry),
        "yes" if entry["tuned"] else "no",
        "\n".join(lines),
    ]
