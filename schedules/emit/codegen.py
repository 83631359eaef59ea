"""Has TVM's LLVM back end turn phases into machine code."""

from collections.abc import Mapping
from typing import Any

import tvm

from tvmops.core.targets import Cpu


def generate(functions: Mapping[str, Any], target: Cpu) -> Any:
    """A TVM module that exports each function under its name, with the C calling convention.

    None of TVM's passes run: the functions are already flat and vectorised.
    """
    options = {**target.to_tvm().export(), "opt-level": 2}
    llvm = tvm.target.Target(options)
    attributes = {"target": llvm.with_host(llvm)}
    module = tvm.IRModule(
        {name: f.with_attr({**attributes, "global_symbol": name}) for name, f in functions.items()}
    )
    return tvm.target.codegen.build_module(module, llvm)
