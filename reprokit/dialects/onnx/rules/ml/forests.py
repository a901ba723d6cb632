"""The two ways in which ONNX spells an ensemble of trees, read into one form and checked."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from reprokit.errors import ProgramError

# A branch is the set of outcomes for which it takes its true side.
BELOW, EQUAL, ABOVE, MISSING = 1, 2, 4, 8
_OUTCOMES = {
    "BRANCH_LEQ": BELOW | EQUAL,
    "BRANCH_LT": BELOW,
    "BRANCH_GTE": ABOVE | EQUAL,
    "BRANCH_GT": ABOVE,
    "BRANCH_EQ": EQUAL,
    "BRANCH_NEQ": BELOW | ABOVE | MISSING,
    "BRANCH_MEMBER": 0,
}
"""In the order in which TreeEnsemble numbers them."""
_MEMBER = list(_OUTCOMES).index("BRANCH_MEMBER")


class Forest(NamedTuple):
    """Nodes are numbered across all trees. A leaf is a node whose two children are itself."""

    roots: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    outcomes: np.ndarray
    children: np.ndarray
    """For each node, where to go if its test is false, and where if it is true."""
    leaves: np.ndarray
    """With `targets` and `weights`: what each leaf adds to which target. A leaf may add to several."""
    targets: np.ndarray
    weights: np.ndarray
    sets: Mapping[int, np.ndarray] = {}
    """For each node that tests for membership, the values that pass."""

    def levels(self, roots: np.ndarray) -> list[np.ndarray]:
        """The nodes at each depth below these roots."""
        is_leaf, levels = (self.children == np.arange(len(self.children))[:, None]).all(axis=1), [roots]
        while len(branches := levels[-1][~is_leaf[levels[-1]]]):
            if len(levels) > len(self.children):
                raise ProgramError("One of its trees has a cycle.")
            levels.append(np.unique(self.children[branches]))
        return levels


def floats(attributes: Mapping[str, Any], name: str) -> np.ndarray:
    """A list of floats, which may be given as a tensor in order to hold float64."""
    tensor = attributes.get(f"{name}_as_tensor")
    return np.array(attributes.get(name, ()), np.float32) if tensor is None else tensor.reshape(-1)


def _columns(attributes: Mapping[str, Any], count: int, *names: str) -> list[np.ndarray]:
    columns = [np.array(attributes.get(name, ()), np.int64).reshape(-1) for name in names]
    for name, own in zip(names, columns, strict=True):
        if len(own) != count:
            raise ProgramError(f"Its {name} has {len(own)} elements, where {count} are needed.")
    return columns


def _within(positions: np.ndarray, limit: Any, name: str) -> np.ndarray:
    if ((positions < 0) | (positions >= limit)).any():
        raise ProgramError(f"One of its {name} is out of range.")
    return positions


def _outcomes(attributes: Mapping[str, Any], modes: np.ndarray) -> np.ndarray:
    outcomes = np.array(list(_OUTCOMES.values()), np.int32)[_within(modes, len(_OUTCOMES), "nodes_modes")]
    if attributes.get("nodes_missing_value_tracks_true"):
        outcomes[_columns(attributes, len(modes), "nodes_missing_value_tracks_true")[0] == 1] |= MISSING
    return outcomes


def _finder(trees: np.ndarray, ids: np.ndarray) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """From ids of trees and of nodes in them, to the positions of those nodes."""
    distinct_trees, distinct_ids = np.unique(trees), np.unique(ids)

    def keys_of(own_trees: np.ndarray, own_ids: np.ndarray) -> np.ndarray:
        return distinct_trees.searchsorted(own_trees) * len(distinct_ids) + distinct_ids.searchsorted(own_ids)

    keys, places = np.unique(keys_of(trees, ids), return_index=True)
    if len(keys) < len(ids):
        raise ProgramError("Two of its nodes have the same ids.")

    def find(own_trees: np.ndarray, own_ids: np.ndarray) -> np.ndarray:
        if len(own_ids) and not len(keys):
            raise ProgramError(f"Its tree {own_trees[0]} has no node {own_ids[0]}.")
        found = places.take(keys.searchsorted(keys_of(own_trees, own_ids)), mode="clip")
        for place in np.flatnonzero((trees[found] != own_trees) | (ids[found] != own_ids)):
            raise ProgramError(f"Its tree {own_trees[place]} has no node {own_ids[place]}.")
        return found

    return find


def forest_by_ids(attributes: Mapping[str, Any], prefix: str) -> Forest:
    """TreeEnsembleClassifier and TreeEnsembleRegressor name a node by its tree's id and its own."""
    thresholds, weights = floats(attributes, "nodes_values"), floats(attributes, f"{prefix}_weights")
    numbers = {name: number for number, name in enumerate(list(_OUTCOMES)[:_MEMBER])} | {"LEAF": -1}
    named = attributes.get("nodes_modes", ())
    if unknown := set(named) - numbers.keys():
        raise ProgramError(f"{min(map(repr, unknown))} is not a mode of a node.")
    trees, ids, features, if_false, if_true, modes = _columns(
        {**attributes, "nodes_modes": list(map(numbers.get, named))},
        len(thresholds),
        *(f"nodes_{name}" for name in ("treeids", "nodeids", "featureids", "falsenodeids", "truenodeids", "modes")),
    )
    find = _finder(trees, ids)
    is_leaf = modes < 0
    children = np.stack([find(trees, np.where(is_leaf, ids, side)) for side in (if_false, if_true)], axis=1)
    *leaves, targets = _columns(attributes, len(weights), f"{prefix}_treeids", f"{prefix}_nodeids", f"{prefix}_ids")
    roots = np.sort(np.unique(trees, return_index=True)[1])
    outcomes = _outcomes(attributes, np.maximum(modes, 0))
    return Forest(
        roots, np.where(is_leaf, 0, features), thresholds, outcomes, children, find(*leaves), targets, weights
    )


def _sets(attributes: Mapping[str, Any], nodes: np.ndarray) -> dict[int, np.ndarray]:
    """Each set ends with a NaN."""
    values = attributes.get("membership_values", np.empty(0)).reshape(-1)
    parts = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    sets = [part[~np.isnan(part)] for part in parts if part.size]
    if len(sets) != len(nodes):
        raise ProgramError(f"Its membership_values hold {len(sets)} sets for {len(nodes)} nodes.")
    return dict(zip(nodes.tolist(), sets, strict=True))


def forest_by_positions(attributes: Mapping[str, Any]) -> Forest:
    """TreeEnsemble lists its branches and its leaves apart. Here the leaves are numbered after the branches."""
    thresholds, weights = attributes["nodes_splits"].reshape(-1), attributes["leaf_weights"].reshape(-1)
    count = len(thresholds)
    features, modes = _columns(attributes, count, "nodes_featureids", "nodes_modes")
    sides = []
    for side in ("false", "true"):
        places, is_leaf = _columns(attributes, count, f"nodes_{side}nodeids", f"nodes_{side}leafs")
        limits = np.where(is_leaf, len(weights), count)
        sides.append(_within(places, limits, f"nodes_{side}nodeids") + np.where(is_leaf, count, 0))
    if ((sides[0] == np.arange(count)) | (sides[1] == np.arange(count))).any():
        raise ProgramError("One of its trees has a cycle.")
    leaves = np.arange(count, count + len(weights))
    return Forest(
        _within(np.array(attributes["tree_roots"], np.int64), count, "tree_roots"),
        features=np.pad(features, (0, len(leaves))),
        thresholds=np.pad(thresholds, (0, len(leaves))),
        outcomes=np.pad(_outcomes(attributes, modes), (0, len(leaves))),
        children=np.stack([np.concatenate([side, leaves]) for side in sides], axis=1),
        leaves=leaves,
        targets=_columns(attributes, len(weights), "leaf_targetids")[0],
        weights=weights,
        sets=_sets(attributes, np.flatnonzero(modes == _MEMBER)),
    )
