"""The options that make a graph of the work that a command names."""

from dataclasses import astuple, dataclass
from typing import Annotated

from typer import Option

Shapes = Annotated[
    list[str] | None,
    Option("--shape", help="An input's shape, as 128x768 or input_ids=1x128. Repeat for each."),
]
Dims = Annotated[
    list[str] | None,
    Option("--dim", help="A named dimension, fixed or left open: batch=1,sequence=1..512."),
]
Constants = Annotated[
    list[str] | None,
    Option("--constant", help="Fix a model's input, as rate=16000 or table=file.npy. Repeat it."),
]
OutputNames = Annotated[
    list[str] | None,
    Option("--output-name", help="A value inside a model, in place of its outputs. Repeat it."),
]
Dtypes = Annotated[
    list[str] | None,
    Option("--dtype", help="The dtype of an operator's inputs: one for all, or one for each."),
]
Attrs = Annotated[list[str] | None, Option("--attr", help="An operator's attribute, as stride=2.")]


@dataclass(frozen=True)
class GraphOptions:
    """As they were typed. It is true if any was given."""

    shapes: Shapes = None
    dims: Dims = None
    dtypes: Dtypes = None
    attrs: Attrs = None
    backward: Annotated[bool, Option("--backward", help="Work on the gradient instead.")] = False
    constants: Constants = None
    output_names: OutputNames = None

    def __bool__(self) -> bool:
        return any(astuple(self))
