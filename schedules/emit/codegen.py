"""Has TVM's LLVM back end turn phases into machine code."""

from collections.abc import Mapping
from typing import Any

import tvm

from tvmops.core.targets import Target

# LLVM would unroll and vectorise what the templates have left alone on purpose, at twice the cost.
_LLVM_OPTIONS = [
    "-unroll-runtime=0",
    "-unroll-allow-partial=0",
    "-unroll-full-max-count=0",
    "-vectorize-loops=0",
]


def generate(functions: Mapping[str, Any], target: Target) -> Any:
    """A TVM module that exports each function under its name, with the C calling convention."""
    options = {**target.to_tvm().export(), "opt-level": 2, "cl-opt": _LLVM_OPTIONS}
    llvm = tvm.target.Target(options)
    attributes = {"target": llvm.with_host(llvm)}
    module = tvm.IRModule(
        {name: f.with_attr({**attributes, "global_symbol": name}) for name, f in functions.items()}
    )
    return tvm.target.codegen.build_module(module, llvm)
