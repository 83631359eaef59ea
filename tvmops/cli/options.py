"""The arguments that all subcommands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Name = Annotated[
    str, Argument(metavar="WORK", help="A built-in operator, file.py:name, or model.onnx.")
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", help="An input's shape, as 128x768 or input_ids=1x128. Repeat for each."),
]
Dims = Annotated[
    list[str] | None,
    Option("--dim", help="A model's named dimension, as batch=1 or batch=1,sequence=128."),
]
Dtypes = Annotated[
    list[str] | None,
    Option("--dtype", help="The dtype of an operator's inputs: one for all, or one for each."),
]
Attrs = Annotated[list[str] | None, Option("--attr", help="An operator's attribute, as stride=2.")]
Backward = Annotated[bool, Option("--backward", help="Work on the gradient instead.")]
Target = Annotated[str, Option(help="llvm for this CPU, llvm:<cpu>, cuda or cuda:<arch>.")]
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
