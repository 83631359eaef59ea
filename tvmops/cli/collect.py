"""`tvmops collect`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from tvmops.cli import options
from tvmops.cli.output import print_json, print_table


def collect(
    file: Annotated[Path, Argument(metavar="RESULTS", help="What a bundle's run.py wrote.")],
    markdown: Annotated[bool, Option("--markdown", help="Print the table as Markdown.")] = False,
    logs: options.Logs = None,
    json: options.Json = False,
) -> None:
    """Store a bundle's winners as tuning records, and show its checks and its benchmark."""
    from tvmops.bundle import table
    from tvmops.bundle.results import read_results
    from tvmops.records.log import store

    results = read_results(file.expanduser())
    header, records = results.header, results.records()
    files = {str(store(record, logs)) for record in records}
    faults = [step for step in results.steps if step.outcome != "passed"]
    passed = Counter(s.kind for s in results.steps if s.outcome == "passed" and s.candidate >= 0)
    complete, rows = sum(step.complete for step in results.steps), table.rows(results)
    if json:
        about = {"header": header, "complete": complete, "passed": passed, "records": len(records)}
        print_json({**about, "faults": faults, "benchmark": rows})
    elif markdown:
        print(table.as_markdown(rows))
    else:
        if rows:
            print_table(table.HEADINGS, map(table.cells, rows))
        for step in faults:
            print(f"{step.name}{f' with {step.knobs}' if step.knobs else ''}: {step.detail}")
        print(
            f"On {header.device}: {complete} of {header.jobs} jobs are complete; "
            f"{passed.total()} programs were right, and {len(faults)} were not."
        )
        if header.simulated:
            print("This was a simulation, so there are no times and no records.")
        for log in files:
            print(f"{len(records)} records for {header.target} are in {log}")
    if faults:
        raise Exit(1)
