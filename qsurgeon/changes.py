"""What a pass changed: nothing in the outputs if it is exact, and which tensors' ranges still hold."""

import numpy as np

from qsurgeon.errors import CheckFailed
from qsurgeon.graph.intake import stable_outputs
from qsurgeon.graph.ir import Array, Graph, Node
from qsurgeon.graph.model import Model
from qsurgeon.graph.runtime import RUNTIME_ERRORS, Session, Tensors, check_against, deviation

# Well under one int8 step, and above the rounding that reordered sums cause.
SAME_VALUE = 5e-4
# How many bytes of inner tensors are compared at a time.
BATCH_BYTES = 256 << 20


def check_outputs(earlier: Model, model: Model, probe: Tensors, culprit: str, *, exact: bool) -> bool:
    """Raise `CheckFailed` unless the interface is the same and, for an exact pass, the values too.

    Returns whether any node was edited.
    """
    before, after = earlier.whole(), model.whole()
    joined = set(model.tail.inputs) == set(model.body.outputs)
    if not joined or (before.inputs, before.outputs) != (after.inputs, after.outputs):
        raise CheckFailed(
            f"{culprit} changed the model's inputs or outputs. Undo such a change with Model.move_to_tail."
        )
    if not _edited(before, after):
        return False
    stable = stable_outputs(before)
    # If a tensor that fed TopK or NMS is gone, only the outputs are left to compare.
    names = stable if stable and set(after.activations()).issuperset(stable) else list(before.outputs)
    actual = _run(after.extract(names), probe, culprit)
    for name in names:
        if before.types[name].static and actual[name].shape != before.shape(name):
            raise CheckFailed(f"{culprit} changed the shape of '{name}' to {actual[name].shape}.")
    if exact:
        check_against(before.extract(names), probe, actual, culprit)
        if picked := [name for name in before.outputs if name not in names]:
            # From identical inputs, so that rounding cannot reorder them.
            given, feed = dict.fromkeys([*after.inputs, *names]), probe | actual
            rest = _run(after.extract(picked, given), feed, culprit)
            check_against(before.extract(picked, given), feed, rest, culprit)
    return True


def _run(graph: Graph, feed: Tensors, culprit: str) -> Tensors:
    try:
        return Session(graph, optimize=False)(feed)
    except (*RUNTIME_ERRORS, KeyError) as error:
        raise CheckFailed(f"{culprit} left a graph that cannot run: {error}") from error


def unchanged_tensors(before: Graph, after: Graph, probe: Tensors) -> set[str]:
    """The tensors of `after` that hold what they held in `before`.

    A node that was not edited gives the same result from the same inputs, so only the results of
    edited nodes are run and compared.
    """
    earlier = set(before.activations())
    touched = _edited(before, after)
    doubtful = [
        name
        for node in touched
        for name in node.outputs
        if name in earlier and before.types[name] == after.types[name]
    ]
    same = set(after.inputs)
    for names in _batches(after, doubtful):
        old, new = (Session(graph, names)(probe) for graph in (before, after))
        same.update(name for name in names if _alike(old[name], new[name]))
    for node in after.nodes():
        if node not in touched and same.issuperset(after.variables(node)):
            same.update(node.outputs)
    return same


def _edited(before: Graph, after: Graph) -> dict[Node, None]:
    """The nodes that are new, or read a constant that is. Both are immutable, so identity tells."""
    return {
        node: None
        for node in after.nodes()
        if not before.holds(node)
        or any(after.constants.get(name) is not before.constants.get(name) for name in node.reads)
    }


def _alike(old: Array, new: Array) -> bool:
    # A tensor that is all zero on the probe says nothing about what it holds on other samples.
    return bool(np.any(old)) and deviation(old, new) <= SAME_VALUE


def _batches(graph: Graph, names: list[str]) -> list[list[str]]:
    batches: dict[int, list[str]] = {}
    total = 0
    for name in names:
        total += 4 * int(np.prod(graph.shape(name)))
        batches.setdefault(total // BATCH_BYTES, []).append(name)
    return list(batches.values())
