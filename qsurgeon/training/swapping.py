"""Putting fitted stand-ins in the place of activations."""

from collections.abc import Mapping, Sequence

import numpy as np

from qsurgeon.data.subsets import spread
from qsurgeon.fitting.channels import PINNED, Channels, trace
from qsurgeon.fitting.layerwise import refit
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.layers import Layer
from qsurgeon.graph.ops import along_channels
from qsurgeon.graph.runtime import Tensors
from qsurgeon.graph.spelling import merge
from qsurgeon.training.activations import (
    CENTRES,
    Replacement,
    Site,
    curves,
    define,
    evaluate,
    fit,
    histograms,
)

MOST_SAMPLES = 32


def can_scale(graph: Graph, site: Site) -> bool:
    """Whether a scale and shift of the site's input would fold into the layer that makes it."""
    maker = graph.producer(site.source)
    private = set(graph.consumers(site.source)) <= set(site.nodes) and site.source not in graph.outputs
    return bool(maker and Layer.of(graph, maker)) and private


class Swapper:
    """Measures a graph's sites once, then swaps any of them."""

    def __init__(
        self, graph: Graph, sites: Sequence[Site], to: Replacement, samples: Sequence[Tensors]
    ) -> None:
        self._graph, self._to, self._samples = graph, to, samples
        self._shares = histograms(graph, sites, spread(samples, MOST_SAMPLES))

    def errors(self, site: Site) -> Array:
        """The mean square by which the swap would miss, in each channel."""
        curve, shares = curves(self._graph, site), self._shares[site]
        if can_scale(self._graph, site):
            return fit(self._to, curve, shares).error
        return (shares * (curve - evaluate(self._to, CENTRES)) ** 2).sum(1)

    def swap(self, sites: Sequence[Site]) -> Graph:
        """A copy of the graph with these sites swapped and its layers refitted."""
        student = self._graph.copy()
        _replace(student, {site: self._shares[site] for site in sites}, self._to)
        refit(student, self._graph, self._samples)
        merge(student)
        return student


def _replace(graph: Graph, shares: Mapping[Site, Array], to: Replacement) -> None:
    """Swap the sites whose histograms are given, and fold each `c` into the layers that read them.

    `a` and `b` stay a Mul and an Add, so that every layer's output still means what it did and can be
    refitted against the original. That refit also finds `d`, as part of each reader's bias.
    """
    sites = [site for site in shares if can_scale(graph, site)]
    shapes = {site: curves(graph, site) for site in sites}
    for site in shares:
        define(
            graph, site.output, "relu" if site in shapes else to, site.source
        )  # ReLU can be traced through
    graph.prune()
    channels = trace(graph)
    variables = {site: _variables(graph, channels, site) for site in sites}
    # A reader's bias can absorb `d` only if nothing on the way stops the channel.
    centred = {site: PINNED not in variables[site] and site.output not in graph.outputs for site in sites}
    scales = np.ones(channels.count)
    if to != "relu":
        # Channels that are added must share one `c`: the geometric mean of those that they would like.
        logs, counts = np.zeros(channels.count), np.zeros(channels.count)
        for site in sites:
            np.add.at(
                logs, variables[site], np.log(fit(to, shapes[site], shares[site], None, centred[site]).c)
            )
            np.add.at(counts, variables[site], 1)
        scales = np.exp(logs / np.maximum(counts, 1))
        scales[_fixed(graph, channels, sites)] = 1
    for layer in channels.layers:
        if ((read := scales[channels.of_input(layer)]) != 1).any():
            layer.with_values(layer.weight * layer.spread(read), layer.bias).store(graph)
    for site in sites:
        found = fit(to, shapes[site], shares[site], scales[variables[site]], centred[site])
        a, b = (along_channels(values, len(graph.shape(site.source))) for values in (found.a, found.b))
        scaled = graph.add("Mul", [site.source, a], f"{site.source}/scaled")
        define(graph, site.output, to, graph.add("Add", [scaled, b], f"{site.source}/fitted"))
    graph.prune()


def _variables(graph: Graph, channels: Channels, site: Site) -> Array:
    return np.broadcast_to(channels.variables[site.output].ravel(), graph.shape(site.output)[1])


def _fixed(graph: Graph, channels: Channels, sites: Sequence[Site]) -> Array:
    """The variables that an output, or anything but a swapped activation, has a say in."""
    swapped = {site.source for site in sites}
    names = [layer.node.output for layer in channels.layers if layer.node.output not in swapped]
    names += [*graph.outputs, *(g.source for g in channels.gates), *(c.output for c in channels.ceilings)]
    return np.concatenate([[PINNED], *(channels.variables[name].ravel() for name in names)])
