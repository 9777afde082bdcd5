"""Channel shuffles folded into weights.

Concats, shuffles and channel Slices only say which channel of which computed tensor stands where. A
Conv does not care where, if its weights are permuted to match. So each Conv gets its channels in the
order that is cheapest to collect: one contiguous run from each tensor that supplies some.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np

from qsurgeon.data.extents import follow
from qsurgeon.graph.ir import Graph, Node
from qsurgeon.graph.model import Model
from qsurgeon.graph.origins import carry, cut_out, free_from_split, mover, numbered, whole
from qsurgeon.graph.reordering import FixedOrder, Orders, reorder, reorder_at_source
from qsurgeon.passes.base import Context, Declined, Outcome, Pass

View = list[tuple[str, int]]
"""For each channel of a tensor, the tensor and the channel that it is a copy of."""


@dataclass(frozen=True)
class FoldShuffles(Pass):
    """Remove channel shuffles, and the Slices after them, by permuting the weights that read them.

    Channels that skip a ShuffleNet unit are then neither copied nor rounded again in it.

        Concat -> Reshape -> Transpose -> Reshape -> Slice -> Conv  ->  Slices -> Concat -> Conv
    """

    keeps_ranges = True

    def run(self, model: Model, context: Context) -> Outcome:
        outcome = Outcome()
        for region in _regions(model.body):
            shuffles = [str(_culprit(model.body, n, view)) for n, view in region.items() if _shuffles(view)]
            shuffles = list(dict.fromkeys(shuffles))
            # Whether an order is free shows only while changing it, so a copy takes the risk.
            trial = model.copy()
            try:
                _fold(trial, region)
            except (Declined, FixedOrder) as reason:
                outcome.declined += [(shuffle, str(reason)) for shuffle in shuffles]
            else:
                model.body, model.ranges = trial.body, trial.ranges
                outcome.matched += shuffles
        return outcome


def _step(graph: Graph, node: Node, tensor: str) -> View | None:
    """The tensor in terms of the nearest images before it, if it only picks channels from those."""
    shape = graph.shape(tensor)
    if len(shape) != 4 or not mover(graph, tensor):
        return None
    if node.op == "Concat":
        channels = [(name, c) for name in node.inputs for c in range(graph.shape(name)[1])]
        return channels if node.attrs["axis"] == 1 and graph.variables(node) == list(node.inputs) else None
    source = node.inputs[0]
    while (*graph.shape(source)[:1], *graph.shape(source)[2:]) != (shape[0], *shape[2:]):
        before = mover(graph, source)
        if not before or before.op == "Concat":
            return None
        source = before.inputs[0]
    ids = numbered(graph.shape(source))
    found = carry(graph, tensor, {source: ids})
    picked = found[0, :, 0, 0] // (shape[2] * shape[3]) % ids.shape[1]
    return [(source, int(c)) for c in picked] if np.array_equal(found, ids[:, picked]) else None


def _regions(graph: Graph) -> Iterator[dict[str, View]]:
    """Each connected set of steps that has a shuffle in it, in running order."""
    nodes = graph.nodes()
    steps = {name: view for node in nodes for name in node.outputs if (view := _step(graph, node, name))}
    groups: dict[str, set[str]] = {}
    for name, view in steps.items():
        group = {name}.union(*(groups.get(source, {source}) for source in _sources(view)))
        groups.update(dict.fromkeys(group, group))
    done: set[str] = set()
    for name, view in steps.items():
        if name not in done and _shuffles(view):
            done |= groups[name]
            yield {member: steps[member] for member in steps if member in groups[name]}


def _sources(view: View) -> list[str]:
    return list(dict.fromkeys(source for source, _ in view))


def _runs(view: View) -> list[tuple[str, list[int]]]:
    """The view as runs of consecutive channels of one tensor."""
    runs = groupby(enumerate(view), key=lambda item: (item[1][0], item[1][1] - item[0]))
    return [(source, [channel for _, (_, channel) in run]) for (source, _), run in runs]


def _shuffles(view: View) -> bool:
    return len(_sources(view)) == 1 and len(_runs(view)) > 1 and len(set(view)) == len(view)


def _culprit(graph: Graph, tensor: str, view: View) -> Node:
    """The node that a user would call the shuffle."""
    chain = graph.ancestors([tensor], _sources(view))
    return next((node for node in chain if node.op == "Transpose"), chain[-1])


def _fold(model: Model, region: dict[str, View]) -> None:
    graph = model.body
    views: dict[str, View] = {}
    inside: set[str] = set()
    for name, step in region.items():
        views[name] = [views[source][c] if source in views else (source, c) for source, c in step]
        inside.update(n for node in graph.ancestors([name], _sources(step)) for n in node.outputs)
    used = {
        name
        for name in inside
        if name in graph.outputs or any(user.output not in inside for user in graph.consumers(name))
    }
    if leaks := sorted(used - set(views)):
        raise Declined(f"'{leaks[0]}' is also used halfway through the shuffle")
    exits = {name: view for name, view in views.items() if name in used}
    for source in _sources([channel for view in exits.values() for channel in view]):
        exits = _gather_runs(model, source, exits, inside)
    for name, view in exits.items():
        rank = {source: index for index, source in enumerate(_sources(view))}
        order = sorted(range(len(view)), key=lambda i: (rank[view[i][0]], view[i][1]))
        if len(_runs(collected := [view[i] for i in order])) < len(_runs(view)):
            _permute_ranges(model, reorder(graph, name, np.array(order), inside))
            exits[name] = collected
    for name, view in exits.items():
        parts = []
        for source, channels in _runs(view):
            batch, _, *image = whole(graph.shape(source))
            parts.append(cut_out(graph, source, (batch, np.array(channels), *image)))
        free_from_split(graph, name)
        if len(parts) > 1:
            graph.define(name, "Concat", parts, axis=1)
        else:
            graph.redirect(name, parts[0])
    graph.prune()
    model.ranges = {name: span for name, span in model.ranges.items() if name not in inside}


def _permute_ranges(model: Model, orders: Orders) -> None:
    for name, order in orders.items():
        follow(model.body, model.ranges, name, partial(np.take, indices=order, axis=1, mode="clip"))


def _gather_runs(model: Model, source: str, exits: dict[str, View], inside: set[str]) -> dict[str, View]:
    """Where exits take scattered channels of `source`, reorder it so that they take runs."""
    takes = [sorted({c for name, c in view if name == source}) for view in exits.values()]
    if all(not taken or taken[-1] - taken[0] < len(taken) for taken in takes):
        return exits
    masks = [np.isin(np.arange(model.body.shape(source)[1]), taken) for taken in takes]
    order = np.lexsort(masks)
    _permute_ranges(model, reorder_at_source(model.body, source, order, inside))
    place = np.argsort(order).tolist()
    return {name: [(n, place[c] if n == source else c) for n, c in view] for name, view in exits.items()}
