"""All channels of a tensor share one int8 step, which the largest of them sets. Dividing each channel
by its own scale `s`, and multiplying the weights that read it by `s`, gives every channel the whole grid.

ReLU, pools and the like do not mind the scale. A gated activation `a = z * g(z)` does, so its gate gets
the true value back: `a / s = z' * g(z' * s)` with `z' = z / s`. That costs SiLU one Mul.
"""

from dataclasses import dataclass, field

import numpy as np

from qsurgeon.fitting.balance import Balance
from qsurgeon.fitting.channels import PINNED, Channels, trace
from qsurgeon.fitting.rescaling import costs_a_node, rescale
from qsurgeon.fitting.saturation import needed
from qsurgeon.fitting.sharing import Partition
from qsurgeon.fitting.survey import Survey, pose, survey
from qsurgeon.graph.grids import fixed_grid, grid_owners
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.layers import Layer
from qsurgeon.graph.model import Model, Range
from qsurgeon.graph.ops import MOVES, Gate
from qsurgeon.passes.base import Context, Outcome, Pass

# Multiply-adds that take as long as one element of an elementwise operator, in XNNPACK's int8 kernels.
DENSE_PER_ELEMENT, DEPTHWISE_PER_ELEMENT = 8, 2


@dataclass(frozen=True)
class EqualizeChannels(Pass):
    """Rescale channels so that each uses its tensor's int8 grid as well as it can.

    The scales minimise the harm that rounding activations and weights does to the outputs. They are
    carried across Concat, Add, Split, shuffles, pools, Resize and squeeze-excite, and into the tail.

        Conv -> z * Sigmoid(z) -> Conv  becomes  Conv / s -> z * Sigmoid(z * s) -> Conv * s
    """

    needs_data = True
    keeps_ranges = True

    price: float = field(
        default=1.0, metadata={"help": "Percent of the error that an extra Mul must remove per percent of latency."}
    )

    def __post_init__(self) -> None:
        if not self.price >= 0:
            raise ValueError("price must be 0 or more")

    def run(self, model: Model, context: Context) -> Outcome:
        body, channels = model.body, trace(model.body)
        outcome = Outcome(declined=[(str(node), reason) for node, reason in channels.blockers.items()])
        if channels.count == 1:
            return outcome
        found = survey(model, channels, context.samples)
        balance = pose(model, channels, found, context.per_channel)
        free = np.arange(channels.count) != PINNED
        scales = balance.solve(free)
        for variables, gates in self._not_worth_a_node(body, channels, balance, scales):
            free[variables] = False
            outcome.declined += [(str(gate.product), "the gain would not pay for an extra Mul") for gate in gates]
        scales = balance.solve(free, scales)
        _respect_ceilings(channels, found, scales, free)
        for variables, _ in _sites(channels, channels.gates):
            if free[variables].any():
                scales[variables] = _on_lattice(scales[variables], keep_one=not free[variables].all())
        before, after = (balance.harm(s).sum() for s in (np.ones_like(scales), scales))
        nodes = len(body.nodes("Mul"))
        origins = rescale(model, channels, scales, found.offsets)
        model.ranges = _ranges(body, channels, found, scales, origins)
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
        gain = (balance.harm(balance.solve(free, best)) - least) / least.sum()
        work = _work(body)
        return [
            (variables, gates)
            for variables, gates in sites
            if gain[variables].sum() < self.price * sum(np.prod(body.shape(gate.source)) for gate in gates) / work
        ]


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


def _work(body: Graph) -> float:
    """A rough latency, in elements of an elementwise operator."""
    total = 0.0
    for node in body.nodes():
        size = 0 if node.op in MOVES else float(np.prod(body.shape(node.output)))
        if layer := Layer.of(body, node):
            rate = DEPTHWISE_PER_ELEMENT if layer.weight.shape[1] == 1 else DENSE_PER_ELEMENT
            size *= 1 + layer.weight[0].size / rate
        total += size
    return total


def _on_lattice(scales: Array, keep_one: bool) -> Array:
    """Round up to multiples of one step, so that the gate's constant quantizes without error."""
    step = 1 / max(np.floor(255 / scales.max()), 1) if keep_one else scales.max() / 255
    return np.ceil(scales / step - 1e-6).clip(1, 255) * step


def _respect_ceilings(channels: Channels, found: Survey, scales: Array, free: Array) -> None:
    """Keep each ReLU6's scaled bound above the grid, so that in int8 the grid does the clipping."""
    for clip in channels.ceilings:
        variables = channels.variables[clip.output]
        top = (found.observed[clip.output][1] / scales[variables]).max()
        movable = variables[free[variables]]
        scales[movable] = np.minimum(scales[movable], 6 / max(top, 1e-9))


def _ranges(
    body: Graph, channels: Channels, found: Survey, scales: Array, origins: dict[str, str]
) -> dict[str, Range]:
    """The new ranges, which follow from the channels' own without another run over the samples."""
    ranges: dict[str, Range] = {}
    owners = grid_owners(body, merge=False)
    for name in dict.fromkeys(owners.values()):
        node, origin = body.producer(name), origins.get(name, name)
        if node and (grid := fixed_grid(node.op)):
            ranges[name] = grid.span
        elif node and node.op == "Concat":
            parts = [body.constants[n] if n in body.constants else ranges[owners[n]] for n in node.inputs]
            ranges[name] = Range(float(min(map(np.min, parts))), float(max(map(np.max, parts))))
        else:
            unscaled = node and origin in node.inputs  # a gate's input, which has its old values back
            scale = 1 if unscaled else scales[channels.variables[origin]]
            low, high = (end / scale for end in found.observed[origin])
            least, most = needed(body, name)
            ranges[name] = Range(float(max(low.min(), least.min())), float(min(high.max(), most.max())))
    return ranges
