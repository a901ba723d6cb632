"""Taking trees out of an ensemble, so that a reduction can find the few that fail."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reprokit.dialects.onnx.rules.ml.forests import forest_by_positions
from reprokit.ir.graph import Op
from reprokit.ops.traits import Traits


def _selected(attributes: Mapping[str, Any], prefix: str, kept: np.ndarray, count: int) -> dict[str, Any]:
    """Of the attributes with this prefix that have an element for each of `count` nodes or weights."""
    return {
        name: value.reshape(-1)[kept] if isinstance(value, np.ndarray) else tuple(value[i] for i in kept.tolist())
        for name, value in attributes.items()
        if name.startswith(prefix) and np.size(value) == count
    }


def _tree_ids(op: Op) -> list[int]:
    return list(dict.fromkeys(op.attributes.get("nodes_treeids", ())))


def _with_trees_by_id(op: Op, kept: Sequence[int]) -> Op:
    ids, attributes = _tree_ids(op), dict(op.attributes)
    # Some runtimes need the trees to be numbered without gaps.
    numbers = {ids[position]: number for number, position in enumerate(kept)}
    for prefix in ("nodes_", "class_", "target_"):
        owners = attributes.get(f"{prefix}treeids", ())
        if len(places := np.flatnonzero(np.isin(owners, list(numbers)))):
            attributes |= _selected(attributes, prefix, places, len(owners))
            attributes[f"{prefix}treeids"] = tuple(numbers[owner] for owner in attributes[f"{prefix}treeids"])
    return op._replace(attributes=attributes)


def _with_trees_by_position(op: Op, kept: Sequence[int]) -> Op:
    forest, count = forest_by_positions(op.attributes), op.attributes["nodes_splits"].size
    nodes = np.unique(np.concatenate(forest.levels(roots := forest.roots[list(kept)])))
    branches, leaves = nodes[nodes < count], nodes[nodes >= count]
    numbers = np.zeros(len(forest.children), np.int64)
    numbers[branches], numbers[leaves] = np.arange(len(branches)), np.arange(len(leaves))
    attributes = {name: value for name, value in op.attributes.items() if name != "membership_values"}
    attributes |= _selected(attributes, "nodes_", branches, count)
    attributes |= _selected(attributes, "leaf_", leaves - count, len(forest.leaves))
    attributes["tree_roots"] = tuple(numbers[roots].tolist())
    for side, children in zip(("false", "true"), forest.children[branches].T, strict=True):
        attributes[f"nodes_{side}nodeids"] = tuple(numbers[children].tolist())
    if sets := [np.append(forest.sets[node], np.nan) for node in branches.tolist() if node in forest.sets]:
        attributes["membership_values"] = np.concatenate(sets).astype(op.attributes["membership_values"].dtype)
    return op._replace(attributes=attributes)


TREES_BY_ID = Traits(member_count=lambda op: len(_tree_ids(op)), with_members=_with_trees_by_id)
TREES_BY_POSITION = Traits(
    member_count=lambda op: len(op.attributes.get("tree_roots", ())), with_members=_with_trees_by_position
)
