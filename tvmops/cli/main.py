"""Dispatches to a subcommand, and turns errors into one line and an exit status.

Subcommands import TVM only when they run, so that `--help` answers at once.
"""

import io
import sys
import warnings
from typing import Annotated, NoReturn

import typer

import tvmops
from tvmops.cli.bench import bench
from tvmops.cli.bundle import bundle
from tvmops.cli.check import check
from tvmops.cli.collect import collect
from tvmops.cli.doctor import doctor
from tvmops.cli.explain import explain
from tvmops.cli.export import export, manifest
from tvmops.cli.logs import logs_app
from tvmops.cli.operators import operators
from tvmops.cli.options import with_graph_options
from tvmops.cli.run import run
from tvmops.cli.tune import tune
from tvmops.core.errors import CheckFailed, Error, TuningFailed
from tvmops.core.files import NO_WORKING_FOLDER, has_working_folder
from tvmops.core.wording import abridged

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for _command in (tune, run, export, manifest, check, bench, explain, bundle, collect):
    app.command()(with_graph_options(_command))
app.command("ops")(operators)
app.command()(doctor)
app.add_typer(logs_app, name="logs")


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Tune and run TE operators and ONNX models as native code."""
    if version or context.invoked_subcommand is None:
        print(f"tvmops {tvmops.__version__}" if version else context.get_help())
        raise typer.Exit


def main() -> NoReturn:
    warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(prog_name="tvmops", standalone_mode=False) or 0
    except Error as error:
        status = 1 if isinstance(error, TuningFailed | CheckFailed) else 2
        _say(f"error: {error}")
    except OSError as error:
        status = 2
        lost = isinstance(error, FileNotFoundError) and not has_working_folder()
        _say(f"error: {NO_WORKING_FOLDER if lost else error}")
    except MemoryError:
        status = 2
        _say("error: the work does not fit into this machine's free memory; use smaller shapes")
    except typer.TyperException as error:
        status = 2
        _say(f"error: {error.format_message()}")
    except typer.Abort:
        status = 130
    sys.exit(status)


def _say(message: str) -> None:
    print("tvmops:", " ".join(abridged(message).split("\n")), file=sys.stderr)
