"""Converters for ensembles of decision trees. Items descend all trees, a level in a round."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume
from tvmops.core.errors import BadValue, Unsupported
from tvmops.core.limits import require_memory
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.ml.domain import (
    DOMAIN,
    TRANSFORMS,
    as_items,
    classes_of,
    transformed,
)
from tvmops.frontends.onnx.operators.ml.tree_classes import Tally, decided
from tvmops.frontends.onnx.operators.operands import as_type, table
from tvmops.graph.control_flow import scan
from tvmops.runtime.arrays import Array

_MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
_HOLDS = np.array([list(row) for row in ("<=..", "<...", ".=>.", "..>.", ".=..", "<.>?", ".=..")])
"""For each mode, if its test holds of a feature below, at or above the split, and of a NaN."""
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_NO_VOTE = {"MIN": np.inf, "MAX": -np.inf}


@dataclass(frozen=True)
class _Forest:
    """Tables with a row for each node.

    Attributes:
        successors: the next node in each of the four cases of `_HOLDS`. A leaf leads to itself.
        members: for a test of membership, the values that count as being at the split.
    """

    roots: Array
    features: Array
    splits: Array
    successors: Array
    members: Array | None = None


def _successors(modes: Any, if_true: Any, if_false: Any, missing_is_true: Any) -> Array:
    holds = _HOLDS[np.asarray(modes, "int64")] != "."
    holds[:, 3] |= np.asarray(missing_is_true or False, bool)
    return np.where(holds, np.asarray(if_true)[:, None], np.asarray(if_false)[:, None])


def _depth(forest: _Forest, inner: Array) -> int:
    level = forest.roots
    for depth in range(len(inner) + 1):
        if not (level := level[inner[level]]).size:
            return depth
        level = np.unique(forest.successors[level])
    raise BadValue("a branch of one of its trees leads back to an earlier node")


def _leaves(x: Any, forest: _Forest, inner: Array) -> Any:
    """The leaf at which each item ends in each tree. `inner` marks the nodes that branch."""
    dtype = "float64" if "float64" in (x.dtype, forest.splits.dtype.name) else "float32"
    x = as_items(x, dtype)
    if forest.features.min() < 0 or not assume(int(forest.features.max()) + 1, "<=", x.shape[1]):
        raise BadValue(f"its trees read features that are not among the {x.shape[1]} of its input")
    features, successors = table(forest.features, "int32"), table(forest.successors, "int32")

    def descend(nodes: Any, _: None) -> tuple[Any, None]:
        value = ops.gather(x, ops.take(features, nodes), axis=1)
        split = ops.take(table(forest.splits, dtype), nodes)
        reached = value >= split
        if forest.members is not None:
            members = ops.take(table(forest.members, dtype), nodes, axis=0)
            reached = reached | ops.any(value[..., None] == members, axis=-1)
        case = ops.where(ops.isnan(value), 3, reached.astype("int32") + (value > split))
        return ops.take(successors, 4 * nodes + case), None

    roots = ops.broadcast_to(table(forest.roots, "int32"), shape=(len(x), len(forest.roots)))
    depth = _depth(forest, inner)
    return scan(descend, roots, length=depth)[0] if depth else roots


def _votes(
    shape: tuple[int, int], voters: Any, targets: Any, weights: Array, aggregate: str = "SUM"
) -> Array:
    """Node `voters[n]` gives `weights[n]` to `targets[n]`. `shape` counts nodes and targets."""
    if aggregate not in _AGGREGATES:
        raise BadValue(f"aggregate_function must be one of {', '.join(_AGGREGATES)}")
    if not 0 <= min(targets) <= max(targets) < shape[1]:
        raise BadValue(f"a leaf votes for a target that is not among the {shape[1]}")
    require_memory(16 * shape[0] * shape[1], "the table of votes")
    votes = np.full(shape, _NO_VOTE.get(aggregate, 0), weights.dtype)
    combine: Any = {"MIN": np.minimum, "MAX": np.maximum}.get(aggregate, np.add)
    combine.at(votes, (np.asarray(voters), np.asarray(targets)), weights)
    return votes


def _scores(leaves: Any, votes: Array, aggregate: str) -> Any:
    cast = ops.take(table(votes, dtypes.arithmetic(votes.dtype.name)), leaves, axis=0)
    if aggregate not in _NO_VOTE:
        return cast.sum(1) if aggregate == "SUM" else cast.mean(1)
    extreme = cast.min(1) if aggregate == "MIN" else cast.max(1)
    return ops.where(extreme == _NO_VOTE[aggregate], 0, extreme)


def _member_table(modes: Array, values: Array | None, nodes: int) -> Array | None:
    """Each set in `values` ends with a NaN, which also fills up the rows, as it equals nothing."""
    testing = np.flatnonzero(modes == _MODES.index("MEMBER"))
    if not testing.size:
        return None
    listed = np.empty(0) if values is None else values.astype("float64")
    sets = np.split(listed, np.flatnonzero(np.isnan(listed[:-1])) + 1)
    if len(sets) != len(testing):
        raise BadValue(f"it has {len(testing)} tests of membership, but {len(sets)} sets")
    width = max(map(len, sets))
    require_memory(16 * nodes * width, "the table of members")
    members = np.full((nodes, width), np.nan)
    for node, each in zip(testing, sets):
        members[node, : len(each)] = each
    return members


@converts("TreeEnsemble", domain=DOMAIN)
def _tree_ensemble(
    site: Site,
    *,
    leaf_targetids: Any,
    leaf_weights: Array,
    nodes_falseleafs: Any,
    nodes_falsenodeids: Any,
    nodes_featureids: Any,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Any,
    nodes_truenodeids: Any,
    tree_roots: Any,
    n_targets: int,
    aggregate_function: int = 1,
    membership_values: Array | None = None,
    nodes_hitrates: Any = None,
    nodes_missing_value_tracks_true: Any = None,
    post_transform: int = 0,
) -> Any:
    """The leaves are numbered after the inner nodes. Hit rates are only a hint for speed."""
    count, ends = len(nodes_featureids), np.arange(len(leaf_targetids)) + len(nodes_featureids)
    branches = []
    for ids, is_leaf in (
        (nodes_truenodeids, nodes_trueleafs),
        (nodes_falsenodeids, nodes_falseleafs),
        (tree_roots, 0),
    ):
        if min(ids) < 0 or (np.array(ids) >= np.where(is_leaf, len(ends), count)).any():
            raise BadValue("a branch of one of its trees leads to no node")
        branches.append(np.array(ids) + np.where(is_leaf, count, 0))
    if min(aggregate_function, post_transform) < 0:
        raise BadValue("aggregate_function and post_transform cannot be negative")
    steps = _successors(nodes_modes, branches[0], branches[1], nodes_missing_value_tracks_true)
    splits = np.where(nodes_modes == _MODES.index("MEMBER"), np.nan, nodes_splits)
    forest = _Forest(
        branches[2],
        np.pad(nodes_featureids, (0, len(ends))),
        np.pad(splits, (0, len(ends))),
        np.concatenate([steps, np.repeat(ends[:, None], 4, 1)]),
        _member_table(nodes_modes, membership_values, count + len(ends)),
    )
    shape = (count + len(ends), n_targets)
    leaves = _leaves(site[0], forest, np.arange(shape[0]) < count)
    aggregate = _AGGREGATES[aggregate_function]
    votes = _votes(shape, ends, leaf_targetids, leaf_weights, aggregate)
    scores = _scores(leaves, votes, aggregate)
    return as_type(transformed(scores, list(TRANSFORMS)[post_transform]), site[0].dtype)


def _floats(listed: Any, tensor: Array | None) -> Array:
    return np.array(listed or (), "float32") if tensor is None else tensor


def _numbered(x: Any, given: dict[str, Any], prefix: str) -> tuple[Any, list[int], Array]:
    """The leaves that the items reach, and each vote's node and weight.

    This is for the older operators, which name a node by its tree and its number in that.
    """
    trees, numbers = given["nodes_treeids"], given["nodes_nodeids"]
    rows = {name: row for row, name in enumerate(zip(trees, numbers, strict=True))}
    inner = np.array(given["nodes_modes"]) != "LEAF"
    names = [mode.removeprefix("BRANCH_") for mode in given["nodes_modes"]]
    if unknown := set(names) - {*_MODES[:-1], "LEAF"}:
        raise Unsupported(f"the mode {min(unknown)} of a node is not supported")
    if_true, if_false = (
        [rows[trees[row], ids[row]] if inner[row] else row for row in range(len(trees))]
        for ids in (given["nodes_truenodeids"], given["nodes_falsenodeids"])
    )
    modes = [0 if name == "LEAF" else _MODES.index(name) for name in names]
    forest = _Forest(
        np.unique(trees, return_index=True)[1],
        np.where(inner, given["nodes_featureids"], 0),
        _floats(given["nodes_values"], given["nodes_values_as_tensor"]),
        _successors(modes, if_true, if_false, given["nodes_missing_value_tracks_true"]),
    )
    voters = [rows[name] for name in zip(given[f"{prefix}_treeids"], given[f"{prefix}_nodeids"])]
    weights = _floats(given[f"{prefix}_weights"], given[f"{prefix}_weights_as_tensor"])
    return _leaves(x, forest, inner), voters, weights


@converts("TreeEnsembleRegressor", domain=DOMAIN)
def _tree_ensemble_regressor(
    site: Site,
    *,
    n_targets: int,
    nodes_falsenodeids: Any,
    nodes_featureids: Any,
    nodes_modes: Any,
    nodes_nodeids: Any,
    nodes_treeids: Any,
    nodes_truenodeids: Any,
    target_ids: Any,
    target_nodeids: Any,
    target_treeids: Any,
    aggregate_function: str = "SUM",
    base_values: Any = None,
    base_values_as_tensor: Any = None,
    nodes_hitrates: Any = None,
    nodes_hitrates_as_tensor: Any = None,
    nodes_missing_value_tracks_true: Any = None,
    nodes_values: Any = None,
    nodes_values_as_tensor: Any = None,
    post_transform: str = "NONE",
    target_weights: Any = None,
    target_weights_as_tensor: Any = None,
) -> Any:
    leaves, voters, weights = _numbered(site[0], locals(), "target")
    shape, base = (len(nodes_treeids), n_targets), _floats(base_values, base_values_as_tensor)
    votes = _votes(shape, voters, target_ids, weights, aggregate_function)
    scores = _scores(leaves, votes, aggregate_function)
    if base.size not in (0, n_targets):
        raise Unsupported(f"it has {base.size} base values for {n_targets} scores")
    scores = scores + table(base, base.dtype.name) if base.size else scores
    return transformed(as_type(scores, "float32"), post_transform)


@converts("TreeEnsembleClassifier", domain=DOMAIN)
def _tree_ensemble_classifier(
    site: Site,
    *,
    class_ids: Any,
    class_nodeids: Any,
    class_treeids: Any,
    nodes_falsenodeids: Any,
    nodes_featureids: Any,
    nodes_modes: Any,
    nodes_nodeids: Any,
    nodes_treeids: Any,
    nodes_truenodeids: Any,
    base_values: Any = None,
    base_values_as_tensor: Any = None,
    class_weights: Any = None,
    class_weights_as_tensor: Any = None,
    classlabels_int64s: Any = None,
    classlabels_strings: Any = None,
    nodes_hitrates: Any = None,
    nodes_hitrates_as_tensor: Any = None,
    nodes_missing_value_tracks_true: Any = None,
    nodes_values: Any = None,
    nodes_values_as_tensor: Any = None,
    post_transform: str = "NONE",
) -> Any:
    """Votes are added in float64, so that a forest's tie stays one in any order of adding."""
    leaves, voters, weights = _numbered(site[0], locals(), "class")
    classes = classes_of(classlabels_int64s, classlabels_strings)
    if len(classes) < 2:
        raise Unsupported("it needs two classes or more")
    shape = (len(nodes_treeids), len(classes))
    votes = _votes(shape, voters, class_ids, weights)
    has_vote = _votes(shape, voters, class_ids, np.ones(len(voters), bool))
    dtype = dtypes.arithmetic(weights.dtype.name)
    tally = Tally(
        sums=as_type(ops.take(table(votes, dtype), leaves, axis=0), "float64").sum(1),
        voted=_voted(leaves, has_vote, nodes_treeids, np.array(nodes_modes) == "LEAF"),
        ids=set(class_ids),
        positive=bool((weights >= 0).all()),
        opposite=not votes.sum(1).any(),
        dtype=dtype,
    )
    base = _floats(base_values, base_values_as_tensor)
    return decided(site, tally, classes, base, post_transform)


def _voted(leaves: Any, has_vote: Array, trees: Any, is_leaf: Array) -> list[Any]:
    """`Tally.voted`. A class that all leaves of some tree vote for always has a vote."""
    numbers = np.unique(trees, return_inverse=True)[1]
    unanimous = np.ones((numbers.max() + 1, has_vote.shape[1]), bool)
    np.logical_and.at(unanimous, numbers[is_leaf], has_vote[is_leaf])
    always, ever = unanimous.max(0).tolist(), has_vote.max(0).tolist()
    found = ops.any(ops.take(table(has_vote, "bool"), leaves, axis=0), axis=1)
    return [sure or (ever[n] and found[:, n : n + 1]) for n, sure in enumerate(always)]
