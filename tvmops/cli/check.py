"""`tvmops check`."""

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tvmops.cli import options
from tvmops.cli.output import print_json, print_table
from tvmops.cli.reporting import ReportPath, planned_page
from tvmops.core.errors import BadValue, Unavailable
from tvmops.core.imports import import_without_torch
from tvmops.work.options import Attrs, Constants, Dims, GraphOptions, OutputNames, Shapes

if TYPE_CHECKING:
    from tvmops.harness.report import Result
    from tvmops.harness.running.runners import TargetRunner

_WORK = "An operator, file.py, file.py:name, model.onnx or file.golden; by default all operators."
_CELLS = {"passed": "ok", "failed": "FAILED", "skipped": "skipped"}
_MOST_FAILURES = 10


def check(
    name: Annotated[str | None, Argument(metavar="WORK", help=_WORK)] = None,
    target: Annotated[
        list[str] | None, Option(help="llvm, llvm:<cpu>, avx2, aarch64, cuda or all. Repeat it.")
    ] = None,
    shape: Shapes = None,
    dim: Dims = None,
    constant: Constants = None,
    output_name: OutputNames = None,
    dtype: Annotated[
        list[str] | None, Option(help="The dtypes to check in; or with --shape, of each input.")
    ] = None,
    attr: Attrs = None,
    sample: Annotated[int | None, Option(min=0, help="Only this sample, counted from 0.")] = None,
    only: Annotated[
        list[str] | None, Option(help="forward, backward, arrays, leaks or sizes.")
    ] = None,
    schedule: Annotated[
        list[str] | None, Option(help="tuned, default, unscheduled or sampled; by default all.")
    ] = None,
    full: Annotated[bool, Option("--full", help="Cross every dtype, schedule and kind.")] = False,
    backward: Annotated[bool, Option("--backward", help="Check a model's gradient.")] = False,
    inputs: options.Inputs = None,
    operator: Annotated[
        str | None, Option("--op", help="For a golden of your own operator: its file.py:name.")
    ] = None,
    vs: Annotated[
        str | None, Option(help="onnxruntime: compare a model with it, and not with float64.")
    ] = None,
    threads: Annotated[int | None, Option(help="By default, one and several.")] = None,
    logs: options.Logs = None,
    seed: options.Seed = 0,
    report_path: ReportPath = None,
    json: options.Json = False,
) -> int:
    """Check operators or a model against float64, on each target."""
    flags = GraphOptions(shape, dim, dtype, attr, backward, constant, output_name)
    page = planned_page(report_path, name or "all operators", flags)
    golden = name if name and name.lower().endswith(".golden") else None
    if operator and not golden:
        raise BadValue(
            f"--op is for a .golden file; to check the operator: tvmops check {operator}"
        )
    import_without_torch("tvm")
    if vs is not None:
        from tvmops.cli.versus import check_versus

        if any(
            (dtype, attr, sample is not None, only, schedule, full, backward, (target or [])[1:])
        ):
            raise BadValue(
                "--vs runs a model forwards on one target; it goes with --shape, --dim, --input, "
                "--constant, --output-name, --target, --threads, --logs, --seed, --report and "
                "--json"
            )
        settings = {"target": (target or ["llvm"])[0], "threads": threads, "logs": logs}
        return check_versus(vs, name, flags, inputs, seed, json, page, **settings)
    from tvmops.harness.operators import operator_results
    from tvmops.harness.report import Report
    from tvmops.harness.running.runners import runners_for
    from tvmops.work.loading import refuse_output_names
    from tvmops.work.operators import named_operators, samples_given

    runners = runners_for(target or ["llvm"], schedule, threads, seed, logs)
    results: list[Result] = []
    # What a user's file prints must not end up in the JSON document.
    with contextlib.redirect_stdout(sys.stderr):
        if golden:
            refuse_output_names(flags, golden)
            results += _of_golden(golden, operator, [group[0] for group in runners])
        elif name is not None and (operators := named_operators(name)) == []:
            if sample is not None or only:
                raise BadValue("--sample and --only are for operators")
            results += _of_graph(name, flags, inputs, runners, seed)
        else:
            operators = named_operators(name) if name is None else operators
            refuse_output_names(flags, name or "an operator")
            if dim or constant:
                raise BadValue(
                    "--dim and --constant are for models; an operator takes --shape, and its "
                    "check 'sizes' opens every axis"
                )
            if inputs:
                raise BadValue("--input is for models; an operator's inputs are drawn from --seed")
            if len(operators) > 1 and (shape or attr or sample is not None):
                raise BadValue("--shape, --attr and --sample need one operator to be named")
            for n, op in enumerate(operators, 1):
                samples, dtypes = samples_given(op, flags, sample)
                if len(operators) > 1:
                    print(f"[{n}/{len(operators)}] {op.name}", flush=True)
                    dtypes = dtypes and [each for each in dtypes if each in op.dtypes]
                if dtypes != []:
                    checks = only or (["backward"] if backward else None)
                    results += operator_results(op, runners, samples, dtypes, checks, seed, full)
    report = Report(tuple(results))
    if json:
        print_json({"passed": report.passed, "results": report.results})
    else:
        _print(results, [group[0].target for group in runners])
    if page:
        from tvmops.reports.pages import check_page

        page.write(check_page(page.work, results))
    if not report.passed and not report.failures:
        raise Unavailable(f"nothing was checked{f': {results[0].detail}' if results else ''}")
    return int(not report.passed)


def _of_golden(
    file: str, operator: str | None, runners: list["TargetRunner"]
) -> Iterator["Result"]:
    from tvmops.graph.registry import list_ops
    from tvmops.harness.snapshots.goldens import Golden
    from tvmops.work.operators import named_operators

    golden = Golden.load(file)
    if operator is None:
        if golden.op not in list_ops():
            raise BadValue(
                f"{file} is of the operator {golden.op!r}, which is not built in; "
                f"say where it is, as in --op my_ops.py:{golden.op}"
            )
        return golden.results(runners)
    found = named_operators(operator)
    found = found if len(found) == 1 else [op for op in found if op.name == golden.op]
    if not found:
        raise BadValue(
            f"--op {operator} does not name the operator {golden.op!r}; give file.py:name"
        )
    return golden.results(runners, found[0])


def _of_graph(
    name: str,
    flags: GraphOptions,
    files: list[str] | None,
    runners: Sequence[Sequence["TargetRunner"]],
    seed: int,
) -> Iterator["Result"]:
    from tvmops.harness.commands import command
    from tvmops.harness.graphs import checked_inputs, filled_inputs, graph_results
    from tvmops.work.inputs import inputs_for, read_inputs
    from tvmops.work.loading import load_work

    given = read_inputs(files)
    graph = load_work(name, flags, given).graph
    drawn = inputs_for(graph.inputs, given, seed)  # which refuses inputs too large for memory
    arrays = checked_inputs(graph, drawn if given else None, seed)
    fills = {} if given else filled_inputs(graph, arrays, seed)
    typed = flags.shapes, flags.dims, flags.dtypes, flags.attrs, flags.constants, files
    pairs = zip(("--shape", "--dim", "--dtype", "--attr", "--constant", "--input"), typed)
    words = [name, *(w for flag, texts in pairs for t in texts or () for w in (flag, t))]
    words += [w for value in flags.output_names or () for w in ("--output-name", value)]
    words += ["--backward"] * flags.backward
    direction = "backward" if flags.backward else "forward"
    repeat, sizes = functools.partial(command, words, seed=seed), None if given else seed
    return graph_results(name, graph, arrays, runners, None, direction, repeat, fills, sizes)


def _print(results: list["Result"], targets: list[str]) -> None:
    """A row for each check and schedule of one subject, or for each of several subjects."""
    from tvmops.harness.report import status_of

    several = len({result.subject for result in results}) > 1
    cells: dict[tuple[str, ...], dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if result.schedule:
            row = (result.subject,) if several else (result.subject, result.check, result.schedule)
            cells[row][result.target].append(result)
    absent = {result.target for result in results if not result.schedule}

    def cell(target: str, found: list["Result"]) -> str:
        return _CELLS[status_of(found)] if found or target in absent else "-"

    rows = [[*row, *(cell(t, found[t]) for t in targets)] for row, found in cells.items()]
    headings = ["work"] if several else ["work", "check", "schedule"]
    if rows:
        print_table([*headings, *targets], rows, left=len(headings) + len(targets))
    for reason in dict.fromkeys(
        f"{r.target}: {r.detail}" for r in results if r.status == "skipped"
    ):
        print(f"skipped {reason}")
    failures = [result for result in results if result.status == "failed"]
    for failure in failures[:_MOST_FAILURES]:
        print(f"\n{failure}")
    passed = sum(result.status == "passed" for result in results)
    print(f"\n{passed} check{'s' * (passed != 1)} passed, {len(failures)} failed")
