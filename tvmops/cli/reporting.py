"""`--report`, which `tune`, `bench` and `check` share."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from tvmops.core.errors import BadFile, BadValue, Unavailable
from tvmops.core.files import write_whole
from tvmops.core.imports import import_without_torch
from tvmops.work.options import GraphOptions

ReportPath = Annotated[
    Path | None, Option("--report", metavar="FILE.html", help="Also write the results as a page.")
]


@dataclass(frozen=True)
class Page:
    """A page that is still to be written, about the work of this name."""

    path: Path
    work: str

    def write(self, html: str) -> None:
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
    details = ", ".join(
        [*(flags.shapes or ()), *(flags.output_names or ()), *["backward"] * flags.backward]
    )
    return Page(path, f"{work} ({details})" if details else work)
