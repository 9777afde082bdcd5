"""Conv, ConvTranspose and Gemm seen alike, so that code which edits weights is written once."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from qsurgeon.graph.ir import Array, Graph, Node
from qsurgeon.graph.ops import LEARNED


@dataclass(frozen=True)
class Layer:
    node: Node
    weight: Array
    """[output channels, input channels of one group, taps]."""
    bias: Array
    groups: int

    @classmethod
    def of(cls, graph: Graph, node: Node) -> Layer | None:
        """None unless the node is a layer with constant weights, as intake spells it."""
        weight, bias = graph.value(node, 1), graph.value(node, 2)
        if node.op not in LEARNED or weight is None or bias is None or weight.ndim not in (2, 4):
            return None
        groups = node.attrs.get("group", 1)
        if node.op == "ConvTranspose":
            weight = _swap(weight, groups)
        return cls(node, weight.reshape(*weight.shape[:2], -1), bias, groups)

    def with_values(self, weight: Array, bias: Array) -> Layer:
        return replace(self, weight=weight.reshape(self.weight.shape), bias=bias)

    def spread(self, per_input: Array) -> Array:
        """One number per input channel, shaped to broadcast over `weight`."""
        return np.repeat(per_input.reshape(self.groups, -1, 1), len(self.weight) // self.groups, axis=0)

    @property
    def sees_padding(self) -> bool:
        """Whether some outputs miss some taps, so that a constant added to the input is not a bias."""
        return self.node.op == "ConvTranspose" or any(self.node.attrs.get("pads", ()))

    def store(self, graph: Graph) -> Node:
        """Put these values in the graph, as new constants."""
        weight = self.weight.reshape(*self.weight.shape[:2], *self.node.attrs.get("kernel_shape", ()))
        if self.node.op == "ConvTranspose":
            weight = _swap(weight, self.groups)
        node = graph.producer(self.node.output) or self.node
        return graph.update(node, {1: weight, 2: self.bias})


def _swap(weight: Array, groups: int) -> Array:
    """Exchange the input and output channels within each group."""
    first, second, *kernel = weight.shape
    grouped = weight.reshape(groups, first // groups, second, *kernel).swapaxes(1, 2)
    return grouped.reshape(groups * second, first // groups, *kernel)


def layers(graph: Graph) -> list[Layer]:
    return [layer for node in graph.nodes(*LEARNED) if (layer := Layer.of(graph, node))]
