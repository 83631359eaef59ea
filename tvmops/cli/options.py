"""The arguments that all subcommands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tvmops.work.options import GraphOptions as GraphOptions

NO_FLAGS = GraphOptions()

Name = Annotated[
    str, Argument(metavar="WORK", help="A built-in operator, file.py:name, or model.onnx.")
]
Target = Annotated[
    str, Option(help="llvm for this CPU, llvm:<cpu>, cuda, cuda:<arch> or cuda-sim.")
]
Threads = Annotated[int | None, Option(help="By default, the usable cores.")]
Logs = Annotated[
    Path | None, Option(help="The folder of tuning records: else $TVMOPS_LOGS, else ./tuning_logs.")
]
Winograd = Annotated[bool, Option(help="Whether convolutions may use Winograd's algorithm.")]
Seed = Annotated[int, Option(min=0, help="Of random inputs and of the search.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document instead of a table.")]
Inputs = Annotated[
    list[str] | None,
    Option("--input", help="Inputs as FILE.npz, FILE.npy or NAME=FILE.npy. By default, random."),
]


def with_graph_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Shows Typer the fields of `GraphOptions` in place of the command's parameter `flags`."""
    own, fields = (inspect.signature(each).parameters for each in (command, GraphOptions))
    if "flags" not in own:
        return command

    @functools.wraps(command)
    def flat(**given: Any) -> Any:
        flags = GraphOptions(*map(given.pop, fields))
        return command(flags=flags, **given)

    parameters: list[inspect.Parameter] = []
    for name, parameter in own.items():
        parameters += fields.values() if name == "flags" else [parameter]
    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return flat
