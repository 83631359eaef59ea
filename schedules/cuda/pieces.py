"""Products and convolutions of float32 on Hopper's tensor cores, at float32's precision.

    a = a1 + a2 + a3  exactly, in bfloat16;    a * b = a1 b1 + a1 b2 + a2 b1 + a1 b3 + a2 b2 + a3 b1

What that leaves out is under 2^-23 of the product. The right operand is cut by a kernel of its own,
once if it is constant, and the left one in registers.
"""

import functools
from typing import ClassVar, Self

from tvmops.core.dims.size import divides
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Kernel, buffer
from tvmops.ir.narrow import code_of
from tvmops.ir.products import is_invariant
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.scalar import select
from tvmops.schedules.cuda.contraction import CudaContraction
from tvmops.schedules.cuda.operands import Operand, flat_product
from tvmops.schedules.cuda.tiled_product import BYTES_PER_CYCLE, LAUNCH_CYCLES
from tvmops.schedules.cuda.warpgroup_product import WarpgroupProduct
from tvmops.schedules.cuda.work import WARP, WorkStruct, ceil_div, elements, names_of
from tvmops.schedules.template import Knobs, Machine, Phase

_PACK_COLUMNS, _PACK_WORDS = 8, 384
"""As in cutting.cuh."""
_OCTET, _CUTTING_THREADS = 8, 256


class Pieces(WarpgroupProduct):
    name = "pieces"
    instead_of = CudaContraction
    depth = 32
    tiles: ClassVar = {
        "128x128/64x128": 290,
        "128x96/64x96": 280,
        "128x64/64x64": 250,
        "128x32/64x32": 150,
        "64x128/64x128": 240,
        "64x64/64x64": 180,
        "64x32/64x32": 100,
    }

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        """Narrow weights are left out, since cutting them would widen them."""
        product = flat_product(kernel.stages[-1], turns_images=True)
        if product is None or product.lhs.value.dtype != "float32":
            return None
        if _cost_of_cutting(product.lhs) < _cost_of_cutting(product.rhs):
            product = product.transposed
        right = product.rhs.value
        narrow = any(load.dtype != "float32" for load in find(right, "load"))
        if code_of(right) or (narrow and is_invariant(right)):
            return None
        return cls(kernel, machine, product)

    @property
    def fetched(self) -> list[Operand]:
        return [] if self.lhs.boxes else [self.lhs]

    def right_bytes(self, columns: int) -> int:
        return columns // _PACK_COLUMNS * _PACK_WORDS * 4

    def packing(self) -> list[Phase]:
        rhs, packs, (batch, slices, groups) = self.rhs, self._packs, self._pack_axes
        count = ix.extent_of(self._pack_axes)
        work = WorkStruct(
            "cutting",
            self.machine,
            THREADS=_CUTTING_THREADS,
            PACKS=count,
            SLICES=slices.extent,
            GROUPS=groups.extent,
            N=rhs.side.extent,
            K=rhs.depth.extent,
            READS_DEEP=rhs.reads_deep,
        )
        octet = ix.axis("octet", slices.extent * self.depth // _OCTET)
        axes = {"batch": batch, "column": rhs.side, "octet": octet}
        with work.method("read", f"float (&values)[{_OCTET}]", **axes) as body:
            body.assign(names_of(elements("values", _OCTET, "float32")), self._octet(octet))
        self._add_place(work, "place", "uint32 *&pack")
        return [*super().packing(), work.finish(packs, ceil_div(count, _CUTTING_THREADS // WARP))]

    def packing_cycles(self) -> float:
        cutting = LAUNCH_CYCLES + 10 * self.rhs.typical_size / BYTES_PER_CYCLE
        return super().packing_cycles() + (0 if self._packs.invariant else cutting)

    def add_operands(self, work: WorkStruct, knobs: Knobs) -> None:
        lhs = self.lhs
        axes = {"batch": lhs.batch, "row": lhs.side, "depth": lhs.depth}
        with work.method("lhs_value", "float &value", **axes) as body:
            body.assign(["value"], [lhs.value])
        self._add_place(work, "packs", "const uint32 *&pack")

    def _add_place(self, work: WorkStruct, name: str, declared: str) -> None:
        axes = self._pack_axes
        offset = ix.flatten(axes, [axis.extent for axis in axes]) * _PACK_WORDS
        with work.method(name, declared, **dict(zip(("batch", "slice", "group"), axes))) as body:
            body.lines.append(f"pack = {body.address(self._packs, offset)};")

    def _octet(self, octet: Expr) -> list[Expr]:
        """Eight neighbouring depths, with zeros past the last."""
        rhs, length = self.rhs, self.rhs.depth.extent
        places = reads = [octet * _OCTET + n for n in range(_OCTET)]
        if divides(_OCTET, length):
            reads = [ix.inside(octet, length // _OCTET) * _OCTET + n for n in range(_OCTET)]
        values = (substitute(rhs.value, {rhs.depth: ix.inside(at, length)}) for at in reads)
        return [select(place < length, value, 0) for place, value in zip(places, values)]

    @functools.cached_property
    def _pack_axes(self) -> tuple[Expr, Expr, Expr]:
        rhs = self.rhs
        return (
            rhs.batch if rhs.batch in rhs.value.axes else ix.index(0),
            ix.axis("slice", ceil_div(rhs.depth.extent, self.depth)),
            ix.axis("group", ceil_div(rhs.side.extent, _PACK_COLUMNS)),
        )

    @functools.cached_property
    def _packs(self) -> Tensor:
        words = ix.extent_of(self._pack_axes) * _PACK_WORDS
        once = is_invariant(self.rhs.value) and not any(a.dims for a in self._pack_axes)
        return buffer(f"{self.stage.out.name}_pieces", words, "uint32", once)


def _cost_of_cutting(operand: Operand) -> int:
    return 0 if is_invariant(operand.value) else operand.typical_size
