"""`tvmops logs list`, `verify`, `merge` and `prune`."""

import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option, Typer

from tvmops.cli import options
from tvmops.cli.output import duration, print_json, print_table
from tvmops.core.errors import BadFile, BadValue

if TYPE_CHECKING:
    from tvmops.graph.graph import Graph
    from tvmops.logs.entries import LogFinding, LogLine
    from tvmops.records.record import Record

logs_app = Typer(help="List, verify, merge and prune tuning records.", rich_markup_mode=None)

_MOST_ROWS = 1000
_WORK = "The operator, file.py:name or model.onnx of records that do not store their kernel."
_Work = Annotated[str | None, Argument(metavar="[WORK]", help=_WORK)]
_Target = Annotated[str | None, Option(help="Only this target's records, such as llvm or cuda.")]
_Shipped = Annotated[bool, Option("--shipped", help="The records that come with tvmops instead.")]
_DryRun = Annotated[bool, Option("--dry-run", help="Show what would change, and change nothing.")]


@logs_app.callback(invoke_without_command=True)
def _help(context: Context) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help())


@logs_app.command("list")
def list_records(
    logs: options.Logs = None,
    target: _Target = None,
    shipped: _Shipped = False,
    json: options.Json = False,
) -> None:
    """Show the records, and the lines that are not records."""
    from tvmops.logs.entries import LogFinding, log_entries, unreadable

    folder = _folder(logs, shipped)
    entries = log_entries(folder, _target_name(target))
    _show(folder, [LogFinding(e, "listed") if e.record else unreadable(e) for e in entries], json)


@logs_app.command()
@options.with_graph_options
def verify(
    name: _Work = None,
    flags: options.GraphOptions = options.NO_FLAGS,
    logs: options.Logs = None,
    target: _Target = None,
    shipped: _Shipped = False,
    json: options.Json = False,
) -> None:
    """Rebuild each record, and check its output against float64."""
    from tvmops.logs.entries import log_entries

    folder = _folder(logs, shipped)
    if not (entries := log_entries(folder, _target_name(target))):
        raise BadFile(f"{folder} has no records{f' for {target}' if target else ''} to verify")
    from tvmops.logs import verifying

    findings = []
    for finding in verifying.verify(entries, _graphs(name, flags)):
        findings.append(finding)
        if len(findings) % max(10, len(entries) // 20) == 0:
            print(f"{len(findings)} of {len(entries)} lines", file=sys.stderr, flush=True)
    _show(folder, findings, json)
    outcomes = {finding.outcome for finding in findings}
    if outcomes.intersection(verifying.FAULTS) or "passed" not in outcomes:
        raise Exit(1)


@logs_app.command()
@options.with_graph_options
def merge(
    sources: Annotated[
        list[Path] | None, Argument(metavar="[SOURCE]...", help="Files or folders of records.")
    ] = None,
    work: Annotated[str | None, Option(help=_WORK)] = None,
    flags: options.GraphOptions = options.NO_FLAGS,
    logs: options.Logs = None,
    target: _Target = None,
    dry_run: _DryRun = False,
    json: options.Json = False,
) -> None:
    """Add other logs' records to this one. Where two disagree, measure and keep the faster."""
    from tvmops.logs.entries import amend, log_entries, source_entries

    folder, only = _folder(logs, must_exist=not sources), _target_name(target)
    others = [entry for source in sources or () for entry in source_entries(source, only)]
    own = log_entries(folder, only)
    from tvmops.logs import merging

    merged = merging.merge(own, others, _graphs(work, flags))
    if not dry_run:
        amend(own, merged.dropped, merged.added, folder)
    unsettled = any(finding.outcome == "unsettled" for finding in merged.findings)
    note = "All unsettled records are kept; a compile takes the one whose stored time is least."
    _show(folder, merged.findings, json, "Nothing was changed." if dry_run else note * unsettled)
    if unsettled:
        raise Exit(1)


@logs_app.command()
@options.with_graph_options
def prune(
    name: _Work = None,
    flags: options.GraphOptions = options.NO_FLAGS,
    logs: options.Logs = None,
    target: _Target = None,
    dry_run: _DryRun = False,
    json: options.Json = False,
) -> None:
    """Drop the lines that are superseded, inapplicable or damaged."""
    from tvmops.logs.entries import amend, log_entries

    folder = _folder(logs)
    entries = log_entries(folder, _target_name(target))
    from tvmops.logs.pruning import useless

    findings = useless(entries, _graphs(name, flags))
    if not dry_run:
        amend(entries, [finding.entry for finding in findings], [], folder)
    done = "would be dropped" if dry_run else "dropped"
    _show(folder, findings, json, f"{len(findings)} of {len(entries)} lines {done}.")


def _folder(logs: Path | None, shipped: bool = False, must_exist: bool = True) -> Path:
    from tvmops.records import log

    if shipped and logs:
        raise BadValue(f"give either --shipped or --logs {logs}, not both")
    folder = log.SHIPPED if shipped else log.logs_folder(logs)
    if logs and must_exist and not folder.exists():
        raise BadFile(f"{folder}: there is no such folder")
    if (folder / "records.jsonl").exists():
        raise BadFile(f"{folder} is the folder of one target; give --logs {folder.parent}")
    return folder


def _target_name(target: str | None) -> str | None:
    from tvmops.core.targets import resolve_target

    return None if target is None else resolve_target(target).tuned_as


def _graphs(name: str | None, flags: options.GraphOptions) -> list["Graph"]:
    if name is None:
        if flags:
            raise BadValue(
                "--shape, --dim, --dtype, --attr, --output-name and --backward need the work's name"
            )
        return []
    if any(Path(name).glob("*/records.jsonl")) or name.lower().endswith(".jsonl"):
        raise BadValue(f"{name} is not a model or an operator; name the folder of logs with --logs")
    from tvmops.work.loading import load_work

    return [load_work(name, flags).graph]


def _show(folder: Path, findings: list["LogFinding"], json: bool, note: str = "") -> None:
    counts = Counter(finding.outcome for finding in findings)
    if json:
        print_json({"logs": str(folder), "counts": counts, "lines": list(map(_fields, findings))})
        return
    # If some must be left out, it is those that need no attention.
    dull = ("listed", "passed", "added", "present") if len(findings) > _MOST_ROWS else ()
    shown = sorted(findings, key=lambda finding: finding.outcome in dull)[:_MOST_ROWS]
    rows = [[_place(f.entry, folder), f.outcome, f.detail, *_cells(f.entry)] for f in shown]
    headings = ["line", "outcome", "why", "kernel", "target", "template", "threads", "time"]
    if set(counts) == {"listed"}:
        headings, *rows = ([row[0], *row[3:]] for row in (headings, *rows))
    if rows:
        print_table(headings, rows, left=len(headings) - 2)
    if len(shown) < len(findings):
        print(f"{len(findings) - len(shown)} more lines are not shown; --json has them all.")
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    print(f"{folder}: {summary or 'nothing'}. {note}".strip())


def _place(entry: "LogLine", folder: Path) -> str:
    return entry.place.removeprefix(f"{folder}/")


def _cells(entry: "LogLine") -> list[str]:
    if (record := entry.record) is None:
        return [repr(entry.text[:40])[2:-1], "", "", "", ""]
    about = record.workload + _choices(record), record.target, record.template, str(record.threads)
    return [*about, duration(record.microseconds)]


def _choices(record: "Record") -> str:
    """Only a plan needs the compiler imported."""
    from tvmops.records.record import PLAN

    if record.template != PLAN:
        return ""
    from tvmops.compiler.plan_records import plan_staleness
    from tvmops.compiler.planning.choices import Choices

    return "" if plan_staleness(record) else f": {Choices(**record.knobs)}"


def _fields(finding: "LogFinding") -> dict[str, Any]:
    """`text` is the whole line if it is not a record, so that what is pruned can be put back."""
    import msgspec

    entry, record = finding.entry, finding.entry.record
    return {
        "file": str(entry.file),
        "line": entry.line,
        "outcome": finding.outcome,
        "detail": finding.detail,
        "record": record and msgspec.structs.replace(record, kernel=msgspec.UNSET),
        "text": None if record else entry.text.decode(errors="backslashreplace"),
    }
