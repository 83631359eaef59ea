"""TE in a form that passes can take apart: immutable, interned expressions over tensors."""

import tvmops.ir.expr  # noqa: F401  (it must load first: see its last lines)
from tvmops.core.imports import import_without_torch

import_without_torch("tvm")
