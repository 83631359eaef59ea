"""The same expressions and tensors at other sizes: numbers, or other `Dim`s.

Each part is built anew, so it is simplified with what is now known.
"""

from tvmops.core.dims.size import Values, at
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor, postorder, topological
from tvmops.ir.rankings import as_count, lift_sort
from tvmops.ir.rewrite import construct
from tvmops.ir.scalar import Reduction, load


class Resizing:
    """It remembers what it has done, so tensors that share sources still do."""

    def __init__(self, values: Values) -> None:
        self._values, self._tensors = values, dict[Tensor, Tensor]()

    def tensor(self, root: Tensor) -> Tensor:
        done = self._tensors
        for tensor in topological([root], lambda t: () if t in done else t.sources):
            if tensor in done:
                continue
            shape = at(tensor.shape, self._values)
            if tensor.body is None:
                done[tensor] = Tensor.leaf(tensor.name, shape, tensor.dtype, tensor.invariant)
            else:
                done[tensor] = Tensor.computed(shape, self.expression(tensor.body))
        return done[root]

    def expression(self, root: Expr) -> Expr:
        root, done = as_count(root), dict[Expr, Expr]()
        for part in postorder([root]):
            done[part] = self._rebuilt(part, tuple(done[arg] for arg in part.args))
        return lift_sort(done[root])

    def _rebuilt(self, part: Expr, args: tuple[Expr, ...]) -> Expr:
        if part.op == "load":
            return load(self.tensor(part.value), args)
        if not part.dims and args == part.args:
            return part
        value = at(part.value, self._values)
        match part.op:
            case "size":
                return ix.index(value)
            case "axis":
                return ix.axis(*value)
            case "quotient" | "residue" if value == 0:
                return ix.index(0)  # only what has no elements divides by an empty extent
            case "reduce":
                old = Reduction.of(part)
                rank, count = len(old.axes), len(old.sources)
                parts = [args[rank + n * count : rank + (n + 1) * count] for n in range(3)]
                new = Reduction(old.kind, args[:rank], parts[0], parts[1], parts[2], old.which)
                empty = at(old.length, self._values) == 0
                return new.identities[old.which] if empty else new.build()
        return construct(part.op, part.dtype, args, value)
