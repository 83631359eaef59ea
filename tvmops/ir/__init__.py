"""TE in a form that passes can take apart: immutable, interned expressions over tensors."""

from tvmops.core.imports import import_without_torch
from tvmops.ir import index, printing, scalar
from tvmops.ir.expr import Builders

Builders.call, Builders.load = scalar.call, scalar.load
Builders.output_axes, Builders.show = index.output_axes, printing.show
import_without_torch("tvm")
