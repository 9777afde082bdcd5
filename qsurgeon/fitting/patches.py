"""A layer as a matrix product: the input values that meet its weights at chosen output positions."""

import numpy as np

from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.layers import Layer


class Patches:
    def __init__(self, graph: Graph, layer: Layer) -> None:
        node = layer.node
        # A Gemm is a 1x1 Conv over a batch of single pixels.
        batch, self._channels, *before = (*graph.shape(node.inputs[0]), 1, 1)[:4]
        self.grid = (batch, *(*graph.shape(node.output), 1, 1)[2:4])
        self.positions = int(np.prod(self.grid))
        attrs = {"kernel_shape": [1, 1], "strides": [1, 1], "dilations": [1, 1], "pads": [0, 0], **node.attrs}
        self._sources, self._width = [], before[1]
        for axis, size in enumerate(before):
            stride, pad = attrs["strides"][axis], attrs["pads"][axis]
            at = np.arange(self.grid[axis + 1])[:, None]
            taps = np.arange(attrs["kernel_shape"][axis]) * attrs["dilations"][axis]
            source = at * stride - pad + taps
            if node.op == "ConvTranspose":
                source, between = np.divmod(at + pad - taps, stride)
                source = np.where(between, -1, source)
            self._sources.append(np.where(source < size, source, -1))

    def inputs(self, x: Array, positions: Array, fill: float) -> Array:
        """[channels, taps, positions], with `fill` where a tap falls outside the input."""
        item, row, column = np.unravel_index(positions, self.grid)
        rows, columns = self._sources[0][row].T[:, None], self._sources[1][column].T[None]
        outside = ((rows < 0) | (columns < 0)).reshape(-1, len(positions))
        flat = _by_channel(x)
        index = (item * (flat.shape[1] // len(x)) + rows * self._width + columns).reshape(outside.shape)
        values = np.take(flat, np.where(outside, 0, index), axis=1)
        values[:, outside] = fill
        return values

    def outputs(self, y: Array, positions: Array) -> Array:
        """[channels, positions]."""
        return np.take(_by_channel(y), positions, axis=1)


def _by_channel(values: Array) -> Array:
    return values.swapaxes(0, 1).reshape(values.shape[1], -1)
