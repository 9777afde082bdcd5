"""One output for each kind of value.

A Concat gives all its parts one int8 scale, so scores beside boxes in pixels round to zero. Each kind is
collected from before the Concats instead, and the tail joins the kinds again in float.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from qsurgeon.data.statistics import calibrate
from qsurgeon.graph.intervals import after_layers
from qsurgeon.graph.ir import Graph
from qsurgeon.graph.kinds import Kinds, estimated_ranges, find_kinds
from qsurgeon.graph.model import Model, Range
from qsurgeon.graph.origins import fetch, free_from_split, join, mover, origins, passengers, whole
from qsurgeon.passes.base import Context, Outcome, Pass


@dataclass(frozen=True)
class SplitConcat(Pass):
    """Turn an output that joins unlike values into one output for each kind, each with its own scale.

    It looks through Reshape, Transpose, nested and per-level Concats, and in-place assignments. Kinds
    are told apart by their observed ranges or, without data, by the operators that make them.

        Concat(boxes, scores) -> output  ->  boxes -> output, scores -> output
    """

    keeps_ranges = True

    ratio: float = field(
        default=2.0,
        metadata={"help": "Split where sharing a scale makes a kind's step this many times coarser."},
    )

    def __post_init__(self) -> None:
        if not self.ratio > 1:
            raise ValueError("ratio must be above 1")

    def run(self, model: Model, context: Context) -> Outcome:
        body, outcome = model.body, Outcome()
        readers = [node for node in after_layers(body) if not mover(body, node.output)]
        outcome.matched += _bypass_concats(body, [name for node in readers for name in body.variables(node)])
        for scatter in after_layers(body):
            if scatter.op == "ScatterND":
                reason = "its indices overlap or depend on the data, so it is not a Concat of Slices"
                outcome.declined.append((str(scatter), reason))
        pending = [name for name in body.outputs if len(origins(body, name)) > 1]
        if pending and context.samples:
            calibrate(model, context.samples)
        ranges = model.ranges if context.samples or not pending else estimated_ranges(body)
        while pending:
            pending += self._split(model, pending.pop(0), ranges, outcome)
        outcome.matched += _bypass_concats(body, body.outputs)
        return outcome

    def _split(self, model: Model, output: str, ranges: Mapping[str, Range], outcome: Outcome) -> list[str]:
        """Split one output. Returns the new outputs that may still hold unlike values."""
        body = model.body
        moves = body.ancestors([output], origins(body, output))
        site = str(next(node for node in reversed(moves) if node.op == "Concat"))
        kinds = find_kinds(body, output, ranges, self.ratio)
        if kinds is None:
            outcome.declined.append((site, "its parts are alike, so they can share a scale"))
            return []
        if body.consumers(output):
            outcome.declined.append((site, f"the body also reads '{output}'"))
            return []
        box, axis, old = whole(body.shape(output)), kinds.axis, {*body.types}
        parts = [fetch(body, output, (*box[:axis], indices, *box[axis + 1 :])) for indices in kinds.indices]
        if any(passengers(body, part) for part in parts):
            body.prune()
            outcome.declined.append((site, "a Reshape or Gather mixes its parts beyond recovery"))
            return []
        for index, part in enumerate(parts):
            if part not in old and part not in body.constants:
                parts[index] = body.rename(part, f"{output}/{index}")
        _rejoin_in_tail(model, output, parts, kinds)
        spans = ", ".join(f"{low:.3g}..{high:.3g}" for low, high in kinds.ranges)
        outcome.matched.append(f"{site}: {len(parts)} outputs ({spans})")
        return [p for p in parts if len(origins(body, p)) > 1 and find_kinds(body, p, ranges, self.ratio)]


def _rejoin_in_tail(model: Model, output: str, parts: list[str], kinds: Kinds) -> None:
    body, place = model.body, np.argsort(np.concatenate(kinds.indices))
    free_from_split(body, output)
    if (np.diff(place) == 1).all():
        body.define(output, "Concat", parts, axis=kinds.axis)
    else:
        joined = join(body, parts, kinds.axis, f"{output}/by_kind")
        body.define(output, "Gather", [joined, place.astype(np.int64)], axis=kinds.axis)
    body.prune()
    model.move_to_tail(body.ancestors([output], parts))


def _bypass_concats(graph: Graph, tensors: Iterable[str]) -> list[str]:
    """Where the decode joins values only to cut them apart again, take them from before the join."""
    matched = []
    for name in dict.fromkeys(tensors):
        if len(origins(graph, name)) > 1 and (others := passengers(graph, name)):
            direct = fetch(graph, name, whole(graph.shape(name)))
            if len(passengers(graph, direct)) < len(others):
                matched.append(f"{graph.producer(name)}: no longer shares a scale with values it drops")
                free_from_split(graph, name)
                graph.redirect(name, direct)
            graph.prune()
    return matched
