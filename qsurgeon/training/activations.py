"""Finding activations, and the scale and shift with which another best stands in for each.

f(z)  ~  c * g(a * z + b) + d        for each channel, over the values that z really takes
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from qsurgeon.fitting.attention import Attention
from qsurgeon.graph.ir import Array, Graph, Node, scalar
from qsurgeon.graph.ops import gates, per_channel
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.graph.spelling.arithmetic import hard_sigmoid
from qsurgeon.parallel import imap
from qsurgeon.progress import track
from qsurgeon.training.sizes import with_input_shapes

Replacement = Literal["relu", "relu6", "hardswish"]
Kind = Literal["silu", "hardswish", "mish", "gelu", "leakyrelu"]
KINDS: tuple[Kind, ...] = get_args(Kind)

BINS = 161
_STRETCH = 14.0  # bins lie evenly in asinh(z): 0.07 apart at zero, and out to 150
CENTRES = np.sinh((np.arange(BINS) - BINS // 2) / _STRETCH)
MOST_SAMPLES, MOST_POSITIONS = 48, 512
_GAINS, _SHIFTS = (
    grid.ravel() for grid in np.meshgrid(2 ** (np.arange(-48, 17) / 16), np.arange(-20, 41) / 10)
)


@dataclass(frozen=True)
class Site:
    """One activation: what it reads, and its nodes in running order."""

    kind: str
    source: str
    nodes: tuple[Node, ...]

    @property
    def output(self) -> str:
        return self.nodes[-1].output

    def __str__(self) -> str:
        return f"{self.kind} '{self.nodes[-1].name or self.output}'"


def find_sites(graph: Graph) -> list[Site]:
    """Every SiLU, HardSwish, Mish, GELU and LeakyReLU, in running order."""
    products = {gate.product: gate for gate in gates(graph) if gate.kind != "other"}
    sites = []
    for node in graph.nodes():
        if gate := products.get(node):
            sites.append(Site(gate.kind, gate.source, (*gate.nodes, node)))
        elif node.op in ("Gelu", "LeakyRelu"):
            sites.append(Site(node.op.lower(), node.inputs[0], (node,)))
    return [site for site in sites if _same_everywhere(graph, site)]


def _same_everywhere(graph: Graph, site: Site) -> bool:
    """Whether the site is one function for each channel, at every position."""
    shape = graph.shape(site.source)
    constants = [graph.constants[n] for node in site.nodes for n in node.reads if n in graph.constants]
    return len(shape) > 1 and all(per_channel(value, shape) is not None for value in constants)


def define(graph: Graph, output: str, to: Replacement, z: str) -> None:
    """Make `output` the activation `to` of `z`, spelled as intake would."""
    if to == "relu":
        graph.define(output, "Relu", [z])
    elif to == "relu6":
        graph.define(output, "Clip", [z, scalar(0), scalar(6)])
    else:
        graph.define(output, "Mul", [z, hard_sigmoid(graph, z, graph.fresh(f"{output}/gate"))])


def evaluate(to: Replacement, z: Array) -> Array:
    if to == "hardswish":
        return z * np.clip(z / 6 + 0.5, 0, 1)
    return np.clip(z, 0, 6 if to == "relu6" else None)


def curves(graph: Graph, site: Site) -> Array:
    """The site's activation at the centre of each bin: [channels, bins]."""
    _, channels, *rest = graph.shape(site.source)
    shape = (BINS, channels, *(1 for _ in rest))
    alone = with_input_shapes(graph.extract([site.output], [site.source]), {site.source: shape})
    z = np.repeat(CENTRES.astype(np.float32), channels).reshape(shape)
    return Session(alone)({site.source: z})[site.output].reshape(BINS, channels).T.astype(np.float64)


def is_exact(graph: Graph, site: Site, to: Replacement) -> bool:
    return np.allclose(curves(graph, site), evaluate(to, CENTRES), rtol=1e-6, atol=1e-7)


def histograms(
    graph: Graph, sites: Sequence[Site], samples: Sequence[Tensors], attention: Attention
) -> dict[Site, Array]:
    """The share of each channel's values that falls in each bin, where it matters: [channels, bins]."""
    session, chosen = Session(graph, [site.source for site in sites]), attention.best(MOST_SAMPLES)

    def count(index: int) -> list[Array]:
        values = session(samples[index])
        return [_count(values[site.source], attention, index) for site in sites]

    totals = [np.zeros((graph.shape(site.source)[1], BINS)) for site in sites]
    for counts in track(imap(count, chosen), "Measuring activations", len(chosen)):
        for total, counted in zip(totals, counts, strict=True):
            total += counted
    # A trace of every ordinary value keeps the fit sane for a channel that these samples never woke.
    prior = 2e-5 * (np.abs(CENTRES) < 5)
    return {site: total / len(chosen) + prior for site, total in zip(sites, totals, strict=True)}


def _count(z: Array, attention: Attention, sample: int) -> Array:
    rows = np.moveaxis(z, 1, 0).reshape(z.shape[1], -1)
    grid = (len(z), *z.shape[2:]) if z.ndim == 4 else (rows.shape[1], 1, 1)
    rows = rows[:, attention.positions(sample, grid, min(rows.shape[1], MOST_POSITIONS))]
    bins = np.clip(np.arcsinh(rows) * _STRETCH + (BINS / 2), 0, BINS - 1).astype(np.intp)
    bins += np.arange(len(rows))[:, None] * BINS
    return np.bincount(bins.ravel(), minlength=len(rows) * BINS).reshape(-1, BINS) / rows.shape[1]


@dataclass(frozen=True)
class Fit:
    """One number a channel. `error` is the mean square that the stand-in misses by."""

    a: Array
    b: Array
    c: Array
    error: Array


def fit(to: Replacement, curve: Array, shares: Array, freedom: Array, c: Array | None = None) -> Fit:
    """The best stand-in, for a given `c` if there is one. `freedom`, 0..1, is how far `d` may leave 0."""
    gains, shifts = (_GAINS, _SHIFTS) if to != "relu" else (np.ones(161), np.arange(-60, 101) / 20)
    candidates = evaluate(to, CENTRES[:, None] * gains + shifts)
    shares, freedom = shares / shares.sum(1, keepdims=True), freedom[:, None]
    mean, means = (shares * curve).sum(1, keepdims=True), shares @ candidates
    wanted = (shares * curve**2).sum(1, keepdims=True) - freedom * mean**2
    cross = (shares * curve) @ candidates - freedom * mean * means
    power = shares @ candidates**2 - freedom * means**2
    # ReLU lets any factor through, so its `c` is free even when one is given: `a` and `b` make up the rest.
    factors = np.clip(cross / (power + 1e-12), 1 / 16, 8) if c is None or to == "relu" else c[:, None]
    errors = wanted - 2 * factors * cross + factors**2 * power
    best = errors.argmin(1)
    chosen = np.arange(len(best)), best
    found = np.broadcast_to(factors, errors.shape)[chosen]
    c = found if c is None else c
    return Fit(gains[best] * found / c, shifts[best] * found / c, c, np.maximum(errors[chosen], 0))
