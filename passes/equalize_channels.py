"""All channels of a tensor share one int8 step, which the largest of them sets. Dividing each channel
by its own scale `s`, and multiplying the weights that read it by `s`, gives every channel the whole grid.

ReLU, pools and the like do not mind the scale. A gated activation `a = z * g(z)` does, so its gate gets
the true value back: `a / s = z' * g(z' * s)` with `z' = z / s`. That costs SiLU one Mul.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from qsurgeon.fitting.balance import Balance
from qsurgeon.fitting.channels import PINNED, Channels, trace
from qsurgeon.fitting.clipping import completed
from qsurgeon.fitting.latency import SCALED_GATE, total_time
from qsurgeon.fitting.posing import pose
from qsurgeon.fitting.rescaling import carry_offsets, costs_a_node, rescale, shiftable
from qsurgeon.fitting.saturation import needed
from qsurgeon.fitting.sharing import Partition, rounded
from qsurgeon.fitting.survey import remember, survey
from qsurgeon.fitting.tails import Spread, Tail
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import Gate
from qsurgeon.passes.base import Context, Outcome, Pass

PRICE = 1.0  # an extra Mul must remove this many percent of the squared error per percent of latency


@dataclass(frozen=True)
class EqualizeChannels(Pass):
    """Rescale channels so that each uses its tensor's int8 grid as well as it can.

    The scales minimise the harm that rounding activations and weights does to the outputs. They are
    carried across Concat, Add, Split, shuffles, pools, Resize and squeeze-excite, and into the tail.

        Conv -> z * Sigmoid(z) -> Conv  becomes  Conv / s -> z * Sigmoid(z * s) -> Conv * s
    """

    needs_data = True
    keeps_ranges = True

    latency: float = field(
        default=0.15, metadata={"help": "The estimated share of latency that extra Mul nodes may add."}
    )

    def __post_init__(self) -> None:
        if not self.latency >= 0:
            raise ValueError("latency must be 0 or more")

    def run(self, model: Model, context: Context) -> Outcome:
        body, channels = model.body, trace(model.body)
        outcome = Outcome(declined=[(str(node), reason) for node, reason in channels.blockers.items()])
        if channels.count == 1:
            return outcome
        found = survey(model, channels, context.samples)
        offsets = _offsets(body, channels, found.spreads)
        spreads = {name: spread.mapped(offsets.get(name, 0), 1) for name, spread in found.spreads.items()}
        balance = pose(body, channels, spreads, found, context.per_channel)
        free = np.arange(channels.count) != PINNED
        scales = balance.solve(free)
        for variables, gates in self._not_worth_a_node(body, channels, balance, scales):
            free[variables] = False
            outcome.declined += [
                (str(gate.product), "other sites gain more for the latency of an extra Mul") for gate in gates
            ]
        scales = balance.solve(free, scales)
        _respect_ceilings(channels, spreads, scales, free)
        for variables, _ in _sites(channels, channels.gates):
            if free[variables].any():
                scales[variables] = _on_lattice(scales[variables], keep_one=not free[variables].all())
        before, after = (balance.harm(s).sum() for s in (np.ones_like(scales), scales))
        nodes = len(body.nodes("Mul"))
        origins = rescale(model, channels, scales, offsets)
        spreads = _rescaled(body, channels, spreads, scales, origins)
        model.ranges = completed(body, {name: spread.whole() for name, spread in spreads.items()})
        remember(context.cache, body, spreads, found.attention)
        for layer in channels.layers:
            if ((own := scales[channels.variables[layer.node.output]]) != 1).any():
                outcome.matched.append(f"{layer.node}: scales span {own.max() / own.min():.3g}x")
        outcome.notes.append(
            f"Added {len(body.nodes('Mul')) - nodes} Mul nodes. The expected rounding error at the outputs "
            f"went from {before**0.5:.1%} to {after**0.5:.1%} of the signal."
        )
        return outcome

    def _not_worth_a_node(
        self, body: Graph, channels: Channels, balance: Balance, best: Array
    ) -> list[tuple[Array, list[Gate]]]:
        sites = _sites(channels, [gate for gate in channels.gates if costs_a_node(body, gate)])
        if not sites:
            return []
        free = np.ones(channels.count, bool)
        free[np.concatenate([[PINNED], *(variables for variables, _ in sites)])] = False
        least = balance.harm(best)
        gain = (balance.harm(balance.solve(free, best)) - least) / (least.sum() + 1e-30)
        sizes = [sum(np.prod(body.shape(gate.source)) for gate in gates) for _, gates in sites]
        times = np.array(sizes) * SCALED_GATE / total_time(body)
        worth = [gain[variables].sum() for variables, _ in sites] / times
        budget, declined = self.latency, []
        for index in np.argsort(-worth, kind="stable"):
            if worth[index] > PRICE and times[index] <= budget:
                budget -= times[index]
            else:
                declined.append(sites[index])
        return declined


def _sites(channels: Channels, gates: list[Gate]) -> list[tuple[Array, list[Gate]]]:
    """The gates that share variables, as residual connections make them, and those variables."""
    sets, first = Partition[int](), dict[int, int]()
    for index, gate in enumerate(gates):
        for variable in set(channels.variables[gate.source].ravel().tolist()) - {PINNED}:
            sets.join(first.setdefault(variable, index), index)
    members: dict[int, list[Gate]] = {}
    for index, gate in enumerate(gates):
        if channels.variables[gate.source].any():
            members.setdefault(sets.root(index), []).append(gate)
    return [
        (np.unique(np.concatenate([channels.variables[gate.source].ravel() for gate in site])), site)
        for site in members.values()
    ]


def _on_lattice(scales: Array, keep_one: bool) -> Array:
    """Round up to multiples of one step, so that the gate's constant quantizes without error."""
    step = 1 / max(np.floor(255 / scales.max()), 1) if keep_one else scales.max() / 255
    return np.ceil(scales / step - 1e-6).clip(1, 255) * step


def _respect_ceilings(channels: Channels, spreads: Mapping[str, Spread], scales: Array, free: Array) -> None:
    """Keep each ReLU6's scaled bound above the grid, so that in int8 the grid does the clipping."""
    for clip in channels.ceilings:
        variables = channels.variables[clip.output]
        top = spreads[clip.output].mapped(0, scales[variables]).whole().high
        movable = variables[free[variables]]
        scales[movable] = np.minimum(scales[movable], 6 / max(top, 1e-9))


def _offsets(body: Graph, channels: Channels, spreads: Mapping[str, Spread]) -> dict[str, Array]:
    """Centre the output of each layer whose readers can make an offset good."""
    movable = shiftable(body) & spreads.keys()
    outputs = [layer.node.output for layer in channels.layers if layer.node.output in movable]
    return carry_offsets(body, {name: np.mean(spreads[name].limits(), axis=0) for name in outputs})


def _rescaled(
    body: Graph, channels: Channels, spreads: Mapping[str, Spread], scales: Array, origins: Mapping[str, str]
) -> dict[str, Spread]:
    """The new tensors' spreads, which follow from the old without another run over the samples."""
    found = {}
    for name in rounded(body):
        node, origin = body.producer(name), origins.get(name, name)
        spread = spreads[origin]
        if node and origin in node.inputs:  # a gate's input, which has its old values back
            least, most = needed(body, name)
            low, high = np.clip(spread.whole(), least.min(), most.max())
            found[name] = Spread(Tail.ending(np.array(-low)), Tail.ending(np.array(high)))
        else:
            found[name] = spread.mapped(0, scales[channels.variables[origin]])
    return found
