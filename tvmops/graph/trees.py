"""Arrays inside tuples, lists and dicts."""

from collections.abc import Callable, Iterable
from typing import Any

from tvmops.graph.graph import Value
from tvmops.runtime.arrays import is_array


def map_arrays(tree: Any, change: Callable[[Any], Any], everything: bool = False) -> Any:
    if isinstance(tree, tuple | list):
        items = [map_arrays(item, change, everything) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        return {name: map_arrays(item, change, everything) for name, item in tree.items()}
    return (
        change(tree)
        if is_array(tree) or isinstance(tree, Value) or (everything and tree is not None)
        else tree
    )


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_arrays(tree, found.append, everything=True)
    return found


def shaped_like(tree: Any, values: Iterable[Any]) -> Any:
    each = iter(values)
    return map_arrays(tree, lambda _: next(each), everything=True)


def matching_leaves(model: Any, tree: Any) -> list[Any] | None:
    """The leaves of `tree` in the order of the model's, or None if it is arranged otherwise."""
    if isinstance(model, dict) and isinstance(tree, dict) and model.keys() == tree.keys():
        parts = [matching_leaves(model[name], tree[name]) for name in model]
    elif isinstance(model, tuple | list) and isinstance(tree, tuple | list):
        parts = [*map(matching_leaves, model, tree)] if len(model) == len(tree) else [None]
    elif any(part is None or isinstance(part, tuple | list | dict) for part in (model, tree)):
        return [] if model is tree else None
    else:
        return [tree]
    if any(part is None for part in parts):
        return None
    return [leaf for part in parts for leaf in part or ()]


def outline(tree: Any) -> str:
    """Such as `(_, {'h': _})`."""
    return repr(map_arrays(tree, lambda _: ..., everything=True)).replace("Ellipsis", "_")
