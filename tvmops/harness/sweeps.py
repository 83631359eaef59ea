"""Times an operator over a range of shapes."""

import csv
import json
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

import numpy as np

from tvmops.core.errors import BadValue, Error
from tvmops.core.spec import Shape
from tvmops.graph.op import Op
from tvmops.harness.executor import Executor
from tvmops.harness.inputs.samples import as_op
from tvmops.harness.running.names import one_of

_FIXED = {
    1: ((64,), (4096,), (262144,)),
    2: ((8, 8), (64, 64), (512, 512)),
    3: ((4, 4, 4), (16, 16, 16), (64, 64, 64)),
}
_BATCH_AND_CHANNELS = 1, 8

Row = dict[str, Any]


def sweep(
    op: Op | str,
    shapes: Sequence[Any] | None = None,
    attrs: Mapping[str, Any] | None = None,
    *,
    ranks: Sequence[int] = (1, 2, 3),
    random: int = 0,
    count: int = 20,
    format: str = "table",
    file: TextIO | None = None,
    seed: int = 0,
    **options: Any,
) -> list[Row]:
    """Print the median time of each direction on each shape, and give the rows.

    Args:
        shapes: each as an `Executor` takes it. By default they are fixed ones of each of `ranks`,
            or `random` ones of each. Where the operator needs them, a batch and channels go first.
        format: "table", "csv" or "json".
        options: of the `Executor`.
    """
    op, style = as_op(op), one_of("format", format, list(_PRINTERS))
    if not ranks or not set(ranks) <= set(_FIXED):
        raise BadValue(f"ranks must be among 1, 2 and 3, not {ranks!r}")
    errors: list[Error] = []

    def executors() -> Iterator[Executor]:
        for given in shapes or ():
            yield Executor(op, given, attrs, seed=seed, **options)
        for shape in _shapes(ranks, random, seed) if shapes is None else ():
            for whole in (shape, (*_BATCH_AND_CHANNELS, *shape)):
                try:
                    executor = Executor(op, [whole], attrs, seed=seed, **options)
                except BadValue as error:
                    errors.append(error)
                    continue
                yield executor
                break

    if not (rows := [_timed(executor, count) for executor in executors()]):
        raise errors[0] if errors else BadValue("there is no shape to time")
    _PRINTERS[style](rows, file or sys.stdout)
    return rows


def _shapes(ranks: Sequence[int], random: int, seed: int) -> Iterator[Shape]:
    rng = np.random.default_rng(seed)
    for rank in ranks:
        # Sizes are spread evenly on a logarithmic scale.
        drawn = _FIXED[rank][-1][0] ** rng.uniform(0.3, 1, (random, rank))
        yield from [tuple(map(int, row)) for row in drawn] or _FIXED[rank]


def _timed(executor: Executor, count: int) -> Row:
    if executor.runner.simulated:
        raise BadValue(f"{executor.runner.target} is simulated here, and cannot be timed")
    executor.run(count)
    medians = {
        f"{direction}_us": round(statistics.median(times) * 1e6, 3) if times else None
        for direction, times in executor.timings.items()
    }
    inputs = " ".join(str(spec) for spec in executor.specs if spec)
    return {"operator": executor.op.name, "inputs": inputs, "calls": count, **medians}


def _print_table(rows: list[Row], file: TextIO) -> None:
    lines = [list(rows[0]), *(["-" if v is None else str(v) for v in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        cells = [(c.ljust if n < 2 else c.rjust)(w) for n, (c, w) in enumerate(zip(line, widths))]
        print("  ".join(cells), file=file)


def _print_csv(rows: list[Row], file: TextIO) -> None:
    writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    for row in rows:
        # A spreadsheet would run a name that starts like a formula.
        quote = "'" * row["operator"].startswith(("=", "+", "-", "@", "\t", "\r"))
        writer.writerow(row | {"operator": quote + row["operator"]})


def _print_json(rows: list[Row], file: TextIO) -> None:
    print(json.dumps(rows, indent=2), file=file)


_PRINTERS = {"table": _print_table, "csv": _print_csv, "json": _print_json}
