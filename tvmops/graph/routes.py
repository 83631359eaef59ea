"""What a module here needs from those that build on it. The package's `__init__` fills it in."""

from collections.abc import Callable
from typing import Any

run_eagerly: Callable[..., Any]
"""Compiles a graph of one node, and runs it on arrays."""

run_once: Callable[..., Any]
"""Traces and compiles a function, and calls it with the arguments that follow."""

load_operators: Callable[[], object]
"""Makes sure that the built-in operators are registered."""

built_in: Callable[[], dict[str, Any]]
"""The built-in operators by name."""

storing: Callable[[], Any]
showing: Callable[[], Any]
"""The modules behind a graph's methods to save and to show it."""
