"""`tvmops bundle`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tvmops.cli import options
from tvmops.cli.output import print_json
from tvmops.core.errors import BadValue, Unsupported


def bundle(
    output: Annotated[Path, Option("--output", "-o", help="The new folder to write.")],
    name: Annotated[str | None, Argument(metavar="WORK", help="As for tune.")] = None,
    standard: Annotated[
        bool, Option("--standard", help="Instead of WORK: all checks, and the benchmark.")
    ] = False,
    only: Annotated[str, Option(help="The part of --standard to take, as 'bench matmul'.")] = "",
    flags: options.GraphOptions = options.NO_FLAGS,
    trials: Annotated[int, Option(min=0, max=1000, help="Candidates for each kernel.")] = 16,
    after: Annotated[
        list[Path] | None, Option(help="Results of an earlier bundle, to learn from.")
    ] = None,
    benchmark: Annotated[bool, Option(help="Whether to time the whole work too.")] = True,
    target: options.Target = "cuda",
    threads: options.Threads = None,
    logs: options.Logs = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Build candidates and checks into a folder, to be run on a machine without the compiler."""
    from tvmops.bundle.planning import Workload
    from tvmops.bundle.results import past_trials
    from tvmops.bundle.standard import standard_tasks
    from tvmops.bundle.writing import SearchOptions, workload_tasks, write_bundle
    from tvmops.core.limits import resolve_threads
    from tvmops.core.targets import resolve_target
    from tvmops.graph.resizing import at_typical_sizes, decided_dims, input_dims
    from tvmops.schedules.template import Machine
    from tvmops.work.loading import load_work

    if standard == (name is not None):
        raise BadValue("name the work to bundle, or give --standard, but not both")
    if (only and not standard) or (standard and flags):
        raise BadValue(
            "--only is for --standard; --shape, --dim, --dtype, --attr, --output-name and "
            "--backward are not"
        )
    resolved = resolve_target(target)
    machine = Machine(resolved, resolved.threads(resolve_threads(threads)))
    past = past_trials(after or [], resolved.name, machine.threads)
    search = SearchOptions(trials, seed, logs, past, benchmark)
    if name is None:
        tasks = standard_tasks(machine, only, search)
    else:
        work = load_work(name, flags)
        typed = filter(None, ([name], flags.shapes, flags.dims, flags.dtypes, flags.attrs))
        label = " ".join(map(" ".join, typed))
        label += (
            "".join(f", {value}" for value in flags.output_names or ())
            + ", backward" * flags.backward
        )
        if decided := decided_dims(work.graph):
            raise Unsupported(f"a bundle has fixed sizes, but the data decides {decided[0].name!r}")
        graph = at_typical_sizes(work.graph) if input_dims(work.graph) else work.graph
        tasks = workload_tasks([Workload.of(label, graph, work.op, work.attrs)], machine, search)
    written = write_bundle(output.expanduser(), machine, tasks, _report)
    if json:
        print_json(written)
        return
    print(
        f"{written.folder} holds {written.jobs} jobs with {written.candidates} candidates for "
        f"{written.target}, in {written.bytes / 2**20:.1f} MiB.\n"
        "On the other machine, run its run.py. Then give its results.jsonl to tvmops collect."
    )


def _report(done: int, total: int) -> None:
    if 10 * done // total > 10 * (done - 1) // total:
        print(f"{done / total:4.0%} built", file=sys.stderr, flush=True)
