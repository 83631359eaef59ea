"""One call of a custom operator as text, so that PyTorch's caches hold nothing of one process."""

import ast
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

Positions = tuple[int, ...]


class Transform(NamedTuple):
    """What is made of a function, or of the transform before.

    Attributes:
        kind: a "vjp" for the `inputs`, after which come the gradients of the `outputs`; or a
            "vmap", in which the `inputs` and all results have one more first axis.
    """

    kind: str
    inputs: Positions
    outputs: Positions = ()


class Half(NamedTuple):
    """One of the two graphs of `split_vjp`, for the gradients of the inputs `wanted`.

    Both must come from one trace, whatever sizes are seen between them. That has the `shapes` as
    its typical ones, and the `fixed` axes as numbers.

    Attributes:
        seeded: the outputs whose gradients the backward half takes.
        saved: the shape, as data, and the dtype of each value that goes from one to the other.
    """

    is_backward: bool
    wanted: Positions
    seeded: Positions
    shapes: tuple[tuple[int, ...], ...]
    fixed: tuple[tuple[int, int], ...]
    saved: tuple[tuple[list[Any], str], ...]


class CustomCall(NamedTuple):
    """`present` tells for each tensor of the function whether it is given."""

    present: list[bool]
    attrs: dict[str, Any]
    transforms: tuple[Transform, ...] = ()
    half: Half | None = None

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> "CustomCall":
        present, attrs, transforms, half = parse_literal(text)
        own = tuple(Transform(*each) for each in transforms)
        return CustomCall(present, attrs, own, half and Half(*half))

    def text(self) -> str:
        transforms, half = tuple(map(tuple, self.transforms)), self.half and tuple(self.half)
        return repr((self.present, self.attrs, transforms, half))

    def forward_half(self) -> "CustomCall":
        return self._replace(half=self.half and self.half._replace(is_backward=False))

    def then(self, kind: str, inputs: Iterable[int], outputs: Iterable[int] = ()) -> "CustomCall":
        last = Transform(kind, tuple(inputs), tuple(outputs))
        return self._replace(transforms=(*self.transforms, last))


class _NamedFloats(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node


@functools.lru_cache(maxsize=1024)
def parse_literal(text: str) -> Any:
    """The inverse of `repr` for literals, and for infinities and NaN, which are none."""
    return ast.literal_eval(_NamedFloats().visit(ast.parse(text, mode="eval")))
