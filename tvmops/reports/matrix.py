"""Arranges the results of checks in rows, with a column for each target."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tvmops.harness.report import Result, Status, status_of


@dataclass(frozen=True)
class Mark:
    """Some results of one check. `failure` is the number of the first that failed, from 1."""

    check: str
    status: Status
    counts: Counter[str]
    failure: int | None


@dataclass(frozen=True)
class Row:
    labels: tuple[str, ...]
    cells: list[list[Mark]]

    @property
    def failed(self) -> bool:
        return any(mark.failure for cell in self.cells for mark in cell)


@dataclass(frozen=True)
class Matrix:
    """A row for each check and schedule of one subject, or for each of `several` subjects."""

    several: bool
    targets: list[str]
    rows: list[Row]


def matrix_of(results: Sequence[Result]) -> Matrix:
    several = len({result.subject for result in results}) > 1
    failures = [result for result in results if result.status == "failed"]
    numbers = {result: number for number, result in enumerate(failures, 1)}
    # A target that cannot run has one result, with no schedule, which stands for its column.
    absent = {r.target: [r] for r in results if not r.schedule and r.status == "skipped"}
    targets = sorted(dict.fromkeys(result.target for result in results), key=absent.__contains__)
    found: dict[tuple[str, ...], dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if result.schedule or result.status != "skipped":
            labels = (result.subject,) if several else (result.check, result.schedule)
            found[labels][result.target].append(result)

    def marks(cell: list[Result]) -> list[Mark]:
        checks = {check: [r for r in cell if r.check == check] for check in (r.check for r in cell)}
        return [
            Mark(
                check,
                status_of(own),
                Counter(result.status for result in own),
                next((numbers[result] for result in own if result in numbers), None),
            )
            for check, own in checks.items()
        ]

    rows = [
        Row(labels, [marks(cells[target] or absent.get(target, [])) for target in targets])
        for labels, cells in found.items()
    ]
    # Among hundreds of operators, those that failed must not need looking for.
    rows.sort(key=lambda row: not row.failed if several else row.labels[0])
    return Matrix(several, targets, rows)
