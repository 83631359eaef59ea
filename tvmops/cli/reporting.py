"""`--report`, which `tune`, `bench` and `check` share."""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tvmops.core.errors import BadFile, BadValue, Unavailable
from tvmops.core.files import write_whole
from tvmops.core.imports import import_without_torch
from tvmops.work.options import GraphOptions

if TYPE_CHECKING:
    from tvmops.compiler.profiling import KernelProfile
    from tvmops.core.roofline import Peaks
    from tvmops.harness.report import Result
    from tvmops.tune.results import TuneResult

ReportPath = Annotated[
    Path | None, Option("--report", metavar="FILE.html", help="Also write the results as a page.")
]


@dataclass(frozen=True)
class Page:
    """A page that is still to be written, about the work of this name."""

    path: Path
    work: str

    def of_tuning(self, result: "TuneResult", here: bool = True) -> None:
        """`here` says that this machine ran the trials, so that its roof is theirs."""
        from tvmops.core.roofline import measure_peaks
        from tvmops.reports.pages import tune_page

        roofed = here and result.target.startswith("llvm")
        self._write(tune_page(self.work, result, measure_peaks(result.threads) if roofed else None))

    def of_bench(
        self, result: dict[str, Any], profiles: Sequence["KernelProfile"], peaks: "Peaks | None"
    ) -> None:
        from tvmops.reports.pages import bench_page

        self._write(bench_page(self.work, result, profiles, peaks))

    def of_checks(self, results: Sequence["Result"]) -> None:
        from tvmops.reports.pages import check_page

        self._write(check_page(self.work, results))

    def of_comparison(self, target: str, comparison: object, causes: dict[str, str]) -> None:
        from tvmops.reports.pages import versus_page

        self._write(versus_page(self.work, target, comparison, causes))

    def _write(self, html: str) -> None:
        print(f"The report is in {write_whole(self.path, html.encode())}", file=sys.stderr)


def planned_page(path: Path | None, work: str, flags: GraphOptions) -> Page | None:
    """Fails now, and not after the work, if the page could not be written."""
    if path is None:
        return None
    # So that a forgotten file name does not cost the model that follows the flag.
    if path.suffix.lower() not in (".html", ".htm"):
        raise BadValue(f"--report takes a file that ends in .html, not {str(path)!r}")
    path = path.expanduser().absolute()
    try:
        nearest = next(folder for folder in path.parents if folder.exists())
        tempfile.TemporaryDirectory(dir=nearest, prefix=".draft-").cleanup()
        is_folder = path.is_dir()
    except OSError as error:
        raise BadFile(f"cannot write {path}: {error.strerror}; choose another --report") from error
    if is_folder:
        raise BadFile(f"cannot write {path}: it is a folder; choose another --report")
    import_without_torch("tvm")
    try:
        import_without_torch("tvmops.reports.pages")
    except ImportError as error:
        raise Unavailable(
            f"--report cannot draw ({error}); pip install matplotlib jinja2"
        ) from None
    details = ", ".join([*(flags.shapes or ()), *["backward"] * flags.backward])
    return Page(path, f"{work} ({details})" if details else work)
