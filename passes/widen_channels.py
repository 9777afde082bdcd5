"""A few channels, mostly in the first layers, cause much of the rounding error at the outputs. Two copies
of a channel, a quarter of a step above and below it, round at different points: their mean is as good as
one more bit."""

import heapq
from dataclasses import dataclass, field

import numpy as np

from qsurgeon.data.statistics import calibrate
from qsurgeon.fitting.latency import equalizing_time, node_times, total_time
from qsurgeon.fitting.survey import current_spreads
from qsurgeon.fitting.widening import FIXED, dense, repeat, strand_costs, strands
from qsurgeon.graph.grids import assign_grids, fused_clamp
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.layers import layers
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import is_depthwise
from qsurgeon.passes.base import Context, Outcome, Pass

# Kernels work on this many channels at once, so fewer cost as much.
DENSE_TILE, DEPTHWISE_TILE = 8, 16
MOST_COPIES = 8
SIZE_PRICE = 0.5  # late layers take little time but most of the file, so their copies are priced by size
LEAST_GAIN = 0.03  # harm removed per unit of added latency: a healthy model is left as it is


@dataclass(frozen=True)
class WidenChannels(Pass):
    """Repeat the channels whose rounding does most harm, so that their errors average out.

    It spends latency on accuracy, and only where the error is worth it. The float outputs move by a
    small fraction of an int8 step. It belongs after `clip_ranges` and before `refit_weights`.

        Conv -> Relu -> Conv  becomes  Conv with (c - step/4, c + step/4) -> Relu -> Conv with (w/2, w/2)
    """

    exact = False
    needs_data = True
    keeps_ranges = True

    latency: float = field(
        default=0.12,
        metadata={
            "help": "The estimated share of latency to add at most, the Muls of equalize_channels included."
        },
    )

    def __post_init__(self) -> None:
        if not 0 <= self.latency <= 10:
            raise ValueError("latency must be between 0 and 10")

    def run(self, model: Model, context: Context) -> Outcome:
        body, ids = model.body, strands(model.body)
        spreads = current_spreads(model, context.samples, context.cache)
        calibrate(model, context.samples)
        grids = assign_grids(body, model.ranges)
        sources = {
            node: (fused_clamp(body, node) or node).output for node in body.nodes() if dense(body, node)
        }
        count = 1 + max(int(numbers.max()) for numbers in ids.values())
        # A dense layer's own rounding falls with the square of the copies; later errors only average.
        harm = np.zeros((2, count))
        for name, spread in spreads.items():
            if spread.sensitivity is not None and spread.sensitivity.size == len(ids[name]):
                noise = spread.sensitivity.ravel() * grids[name].scale ** 2 / 12
                np.add.at(harm[int(name in sources.values())], ids[name], noise)
        spent = equalizing_time(body)
        total = max(total_time(body) - spent, 1)
        times = strand_costs(body, ids, count, node_times(body)) / total
        weights = {layer.node: layer.weight.size for layer in layers(body)}
        sizes = strand_costs(body, ids, count, weights) / max(sum(weights.values()), 1)
        costs = np.maximum(times, SIZE_PRICE * sizes)
        copies = _allocate(_bundles(body, ids), harm, costs, self.latency - spent / total)
        outcome = Outcome()
        for node in sources:
            if extra := (copies[ids[node.output]] - 1).sum():
                outcome.matched.append(
                    f"{node}: {len(ids[node.output])} channels to {len(ids[node.output]) + extra}"
                )
        if not outcome.matched:
            return Outcome(declined=[("the model", "no channel's error is worth the latency that is left")])
        repeat(model, ids, copies, {node.output: grids[name].scale for node, name in sources.items()})
        outcome.notes.append(
            f"By estimate, this removes {1 - _harm(harm, copies).sum() / harm.sum():.0%} of the activations' "
            f"squared error for {np.dot(copies - 1, times):.0%} more latency and "
            f"{np.dot(copies - 1, sizes):.0%} more weights."
        )
        return outcome


def _harm(harm: Array, copies: Array) -> Array:
    return harm[0] / copies + harm[1] / copies**2


def _bundles(body: Graph, ids: dict[str, Array]) -> list[tuple[Array, int]]:
    """The strands of each dense layer, and how many channels to add to it at a time."""
    depthwise = {
        n for node in body.nodes("Conv") if is_depthwise(body, node) for n in ids[node.output].tolist()
    }
    bundles, seen = [], {FIXED}
    for node in body.nodes():
        if dense(body, node) and (own := set(ids[node.output].tolist()) - seen):
            bundles.append((np.array(sorted(own)), DEPTHWISE_TILE if own & depthwise else DENSE_TILE))
            seen |= own
    return bundles


def _allocate(bundles: list[tuple[Array, int]], harm: Array, times: Array, budget: float) -> Array:
    """Add a tile at a time, each where it removes most harm for its time."""
    copies = np.ones(len(times), int)

    def offer(index: int) -> tuple[float, int, float, list[int]]:
        members, tile = bundles[index]
        levels = copies[members] + np.arange(tile)[:, None]
        gains = (_harm(harm[:, members], levels) - _harm(harm[:, members], levels + 1)) * (
            levels < MOST_COPIES
        )
        best = np.argsort(-gains, axis=None, kind="stable")[: tile - copies[members].sum() % tile]
        chosen = members[best % len(members)]
        time = times[chosen].sum() + 1e-12
        return -gains.ravel()[best].sum() / time, index, time, chosen.tolist()

    offers = sorted(map(offer, range(len(bundles))))
    while offers and -offers[0][0] > LEAST_GAIN:
        _, index, time, chosen = heapq.heappop(offers)
        if time <= budget:
            budget -= time
            np.add.at(copies, chosen, 1)
            heapq.heappush(offers, offer(index))
    return copies
