"""What this layer needs from those above it. The package's `__init__` fills it in."""

from collections.abc import Callable
from typing import Any

run_eagerly: Callable[..., Any]
"""Compiles a graph of one node, and runs it on arrays."""

run_once: Callable[..., Any]
"""Traces and compiles a function, and calls it with the arguments that follow."""

load_operators: Callable[[], object]
"""Makes sure that the built-in operators are registered."""
