"""One call of a custom operator as text, so that PyTorch's caches hold nothing of one process."""

import ast
from typing import Any, NamedTuple


class CustomCall(NamedTuple):
    """
    Attributes:
        present: for each tensor of the function, whether it is given.
        derivatives: for each one taken, in order, the positions of the inputs that it is taken
            for, and of the outputs that have a gradient. Those gradients follow the inputs.
    """

    present: list[bool]
    attrs: dict[str, Any]
    derivatives: list[tuple[list[int], list[int]]]

    @staticmethod
    def parse(text: str) -> "CustomCall":
        return CustomCall(*parse_literal(text))

    def text(self) -> str:
        return repr(tuple(self))

    def derivative(self, inputs: list[int], outputs: list[int]) -> "CustomCall":
        return self._replace(derivatives=[*self.derivatives, (inputs, outputs)])


class _NamedFloats(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node


def parse_literal(text: str) -> Any:
    """The inverse of `repr` for literals, and for infinities and NaN, which are none."""
    return ast.literal_eval(_NamedFloats().visit(ast.parse(text, mode="eval")))
