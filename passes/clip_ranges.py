"""An observed range is set by its single largest value and by values that nothing downstream can tell
apart. Every other value pays for them with a coarser step."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qsurgeon.data.statistics import calibrate
from qsurgeon.data.subsets import spread
from qsurgeon.fitting.clipping import best_range, measure, pixel_range
from qsurgeon.fitting.heads import Head, find_heads
from qsurgeon.fitting.saturation import needed
from qsurgeon.fitting.sensitivity import Probe
from qsurgeon.fitting.sharing import joined, rounded
from qsurgeon.graph.grids import grid_owners
from qsurgeon.graph.ir import Graph
from qsurgeon.graph.model import Model, Range
from qsurgeon.graph.ops import gates
from qsurgeon.passes.base import Context, Outcome, Pass


@dataclass(frozen=True)
class ClipRanges(Pass):
    """Choose each tensor's range by its effect on the outputs. The graph does not change.

    What the next operator ignores is dropped, and large values are clipped only where the finer step
    gains more than they lose. The top of a score logit is never cut. Tensors that share a scale are
    judged as one, and an image input gets the scale on which its pixels are exact.
    """

    needs_data = True
    keeps_ranges = True

    def run(self, model: Model, context: Context) -> Outcome:
        body, ranges, outcome = model.body, model.ranges, Outcome()
        calibrate(model, context.samples, merge=False)
        before, names = dict(ranges), rounded(body)
        for name in names:
            least, most = needed(body, name)
            ranges[name] = Range(*np.clip(ranges[name], least.min(), most.max()).tolist())
        for name in body.inputs:
            images = [sample[name] for sample in spread(context.samples, 2)]
            ranges[name] = pixel_range(images, ranges[name]) or ranges[name]
        heads = {head.name: head for head in find_heads(model)}
        for name in heads.keys() & names:
            ranges[name] = _head_range(heads[name], ranges[name])
        outcome.declined += [(f"'{name}'", "it is an output of the learned part") for name in heads]
        units = _units(body, ranges, names)
        ranges.update({name: _union(ranges[n] for n in unit) for unit in units for name in unit})
        activations = gates(body)
        kept = {*heads, *body.inputs, *(node.output for gate in activations for node in gate.nodes)}
        open_units = [unit for unit in units if kept.isdisjoint(unit)]
        # A gradient cannot see what clipping does across the dip of a gated activation.
        one_sided = {name for gate in activations for name in (gate.source, gate.product.output)}
        probe = Probe(model, [name for unit in open_units for name in unit])
        harms = measure(probe, ranges, one_sided, context.samples)
        for unit in open_units:
            if all(name in harms for name in unit):
                ranges.update(dict.fromkeys(unit, best_range(ranges[unit[0]], [harms[name] for name in unit])))
        owners = grid_owners(body, merge=False)
        for join in body.nodes("Concat"):
            parts = (body.constants[n] if n in body.constants else ranges[owners[n]] for n in join.inputs)
            ranges[join.output] = _union(parts)
        for name in names:
            if not np.allclose(before[name], ranges[name], rtol=1e-3):
                outcome.matched.append("'{}': {:.3g}..{:.3g} to {:.3g}..{:.3g}".format(name, *before[name], *ranges[name]))
        return outcome


def _head_range(head: Head, span: Range) -> Range:
    """Drop the far negative tail of logits that only a Sigmoid reads."""
    if not head.squashed.all():
        return span
    low, _ = head.bounds(*(np.full(len(head.gain), end) for end in span))
    return Range(max(span.low, float(low.min())), span.high)


def _union(parts: Iterable[Iterable[float]]) -> Range:
    ends = [end(part) for part in parts for end in (np.min, np.max)]
    return Range(float(min(ends)), float(max(ends)))


def _units(body: Graph, ranges: dict[str, Range], names: list[str]) -> list[list[str]]:
    """The sets of tensors that get one range. A join's input stays apart if that is worth requantizing."""
    groups, owners, members = joined(body), grid_owners(body), dict[str, list[str]]()
    for name in names:
        members.setdefault(groups.root(name), []).append(name)
    units = []
    for group in members.values():
        low, high = _union(ranges[name] for name in group)
        apart = [n for n in group if owners[n] == n and np.ptp(ranges[n]) < 0.4 * (high - low)]
        units += [[name for name in group if name not in apart], *([name] for name in apart)]
    return [unit for unit in units if unit]
