"""Putting fitted stand-ins in the place of activations."""

from collections.abc import Mapping, Sequence

import numpy as np

from qsurgeon.fitting.attention import Attention
from qsurgeon.fitting.channels import PINNED, Channels, trace
from qsurgeon.fitting.layerwise import refit
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.layers import Layer
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import along_channels
from qsurgeon.graph.runtime import Tensors
from qsurgeon.graph.spelling import merge
from qsurgeon.training.activations import (
    CENTRES,
    Fit,
    Replacement,
    Site,
    curves,
    define,
    evaluate,
    fit,
    histograms,
)

BORDER_WEIGHT = 3  # errors at the border have one sign, so neighbouring taps add up


def can_scale(graph: Graph, site: Site) -> bool:
    """Whether a scale and shift of the site's input would fold into the layer that makes it."""
    maker = graph.producer(site.source)
    private = set(graph.consumers(site.source)) <= set(site.nodes) and site.source not in graph.outputs
    return bool(maker and Layer.of(graph, maker)) and private


class Swapper:
    """Measures a graph's sites once, then swaps any of them."""

    def __init__(
        self, model: Model, sites: Sequence[Site], to: Replacement, samples: Sequence[Tensors]
    ) -> None:
        self._graph, self._to, self._samples = model.body, to, samples
        self.attention = Attention.measure(model, samples)
        self._shares = histograms(model.body, sites, samples, self.attention)

    def errors(self, site: Site) -> Array:
        """The mean square by which the swap would miss, in each channel."""
        curve, shares = curves(self._graph, site), self._shares[site]
        if can_scale(self._graph, site):
            return fit(self._to, curve, shares, np.ones(len(curve))).error
        return (shares * (curve - evaluate(self._to, CENTRES)) ** 2).sum(1)

    def swap(self, sites: Sequence[Site]) -> Graph:
        """A copy of the graph with these sites swapped and its layers refitted."""
        student = self._graph.copy()
        _replace(student, {site: self._shares[site] for site in sites}, self._to)
        refit(student, self._graph, self._samples, attention=self.attention)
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
        # Channels can be traced through ReLU, so it stands in until the fit is known.
        define(graph, site.output, "relu" if site in shapes else to, site.source)
    graph.prune()
    channels = trace(graph)
    variables = {site: _variables(graph, channels, site) for site in sites}
    freedom, scales = _freedom(graph, channels), np.ones(channels.count)

    def best(site: Site, c: Array | None = None) -> Fit:
        return fit(to, shapes[site], shares[site], freedom[variables[site]], c)

    if to != "relu":
        # Channels that are added must share one `c`: the geometric mean of those that they would like.
        logs, counts = np.zeros(channels.count), np.zeros(channels.count)
        for site in sites:
            np.add.at(logs, variables[site], np.log(best(site).c))
            np.add.at(counts, variables[site], 1)
        scales = np.exp(logs / np.maximum(counts, 1))
        scales[_fixed(graph, channels, sites)] = 1
    for layer in channels.layers:
        if ((read := scales[channels.of_input(layer)]) != 1).any():
            layer.with_values(layer.weight * layer.spread(read), layer.bias).store(graph)
    for site in sites:
        found = best(site, scales[variables[site]])
        a, b = (along_channels(values, len(graph.shape(site.source))) for values in (found.a, found.b))
        scaled = graph.add("Mul", [site.source, a], f"{site.source}/scaled")
        define(graph, site.output, to, graph.add("Add", [scaled, b], f"{site.source}/fitted"))
    graph.prune()


def _variables(graph: Graph, channels: Channels, site: Site) -> Array:
    return np.broadcast_to(channels.variables[site.output].ravel(), graph.shape(site.output)[1])


def _freedom(graph: Graph, channels: Channels) -> Array:
    """For each variable, how far a reader's bias can stand for `d`: not where the reader sees padding."""
    padding = np.zeros(channels.count)
    for layer in channels.layers:
        if any(pads := layer.node.attrs.get("pads", ())):
            sides = np.add(pads[:2], pads[2:])
            share = np.sum(sides / (sides + graph.shape(layer.node.inputs[0])[2:])) / 3
            np.maximum.at(padding, channels.of_input(layer), share)
    freedom = 1 / (1 + BORDER_WEIGHT * padding)
    freedom[np.concatenate([[PINNED], *(channels.variables[name].ravel() for name in graph.outputs)])] = 0
    return freedom


def _fixed(graph: Graph, channels: Channels, sites: Sequence[Site]) -> Array:
    """The variables that an output, or anything but a swapped activation, has a say in."""
    swapped = {site.source for site in sites}
    names = [layer.node.output for layer in channels.layers if layer.node.output not in swapped]
    names += [*graph.outputs, *(g.source for g in channels.gates), *(c.output for c in channels.ceilings)]
    return np.concatenate([[PINNED], *(channels.variables[name].ravel() for name in names)])
