"""An observed range is set by its single largest value and by values that nothing downstream can tell
apart. Every other value pays for them with a coarser step."""

from dataclasses import dataclass

import numpy as np

from qsurgeon.data.subsets import spread
from qsurgeon.fitting.clipping import best_range, completed, pixel_range
from qsurgeon.fitting.sharing import joined
from qsurgeon.fitting.survey import current_spreads
from qsurgeon.graph.grids import grid_owners
from qsurgeon.graph.ir import Graph
from qsurgeon.graph.model import Model, Range, hull
from qsurgeon.passes.base import Context, Outcome, Pass

APART = 0.4  # below this share of the joined range, a finer step is worth rounding twice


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
        body = model.body
        spreads = current_spreads(model, context.samples, context.cache)
        ranges = {name: spread.whole() for name, spread in spreads.items()}
        for unit in _units(body, ranges):
            ranges.update(dict.fromkeys(unit, best_range([spreads[name] for name in unit])))
        for name in body.inputs:
            seen = spreads[name].seen()
            images = [sample[name] for sample in spread(context.samples, 2)]
            ranges[name] = pixel_range(images, seen) or seen
        outcome = Outcome()
        for name, span in ranges.items():
            if name not in model.ranges or not np.allclose(model.ranges[name], span, rtol=1e-3):
                outcome.matched.append(f"'{name}': {span.low:.3g}..{span.high:.3g}")
        model.ranges = completed(body, ranges)
        return outcome


def _units(body: Graph, ranges: dict[str, Range]) -> list[list[str]]:
    """The sets of tensors that get one range. A join's input stays apart if that is worth requantizing."""
    groups, owners, members = joined(body), grid_owners(body), dict[str, list[str]]()
    for name in ranges:
        members.setdefault(groups.root(name), []).append(name)
    units = []
    for group in members.values():
        low, high = hull(*(ranges[name] for name in group))
        apart = [n for n in group if owners[n] == n and np.ptp(ranges[n]) < APART * (high - low)]
        units += [[name for name in group if name not in apart], *([name] for name in apart)]
    return [unit for unit in units if unit]
