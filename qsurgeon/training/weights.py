"""The layers being trained: from a graph to the optimizer's matrices, and back."""

from collections.abc import Sequence

import numpy as np

from qsurgeon.fitting.patches import Patches
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.layers import Layer, layers
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.parallel import imap
from qsurgeon.training.backend import Tensor, tf
from qsurgeon.training.network import Parameters
from qsurgeon.training.optimizer import Block, whitening

MOST_POSITIONS = 256
MOST_COLUMNS = 640  # a wider layer is cut into parts, each whitened alone and with its own share of the bias


class Weights:
    def __init__(self, graph: Graph, samples: Sequence[Tensors]) -> None:
        self._layers = layers(graph)
        moments = _moments(graph, self._layers, samples)
        self._blocks = [
            _blocks(layer, found, Patches(graph, layer).positions, len(samples))
            for layer, found in zip(self._layers, moments, strict=True)
        ]
        self.blocks = [block for blocks in self._blocks for block in blocks]

    def __len__(self) -> int:
        return len(self._layers)

    def parameters(self) -> Parameters:
        found = {}
        for layer, blocks in zip(self._layers, self._blocks, strict=True):
            weights, biases = zip(*(tf.split(block.value, [-1, 1], 2) for block in blocks), strict=True)
            weight = tf.reshape(tf.concat(weights, 2), layer.weight.shape)
            found[layer.node.output] = weight, tf.reshape(tf.add_n(biases), [-1])
        return found

    def snapshot(self) -> list[Layer]:
        return [
            layer.with_values(weight.numpy(), bias.numpy())
            for layer, (weight, bias) in zip(self._layers, self.parameters().values(), strict=True)
        ]


def on_grid(weight: Tensor, per_channel: bool) -> Tensor:
    """A layer's weight rounded to int8, with the gradient passed straight on."""
    step = tf.reduce_max(tf.abs(weight), (1, 2) if per_channel else None, keepdims=True) / 127 + 1e-30
    return weight + tf.stop_gradient(tf.round(weight / step) * step - weight)


def _parts(columns: Array) -> list[Array]:
    return np.array_split(columns, -(-columns.shape[2] // MOST_COLUMNS), 2)


def _moments(graph: Graph, trained: Sequence[Layer], samples: Sequence[Tensors]) -> list[list[Array]]:
    """For each part of each layer, the second moments of what it reads, with a constant 1 as last entry."""
    session = Session(graph, [layer.node.inputs[0] for layer in trained])
    readers = [Patches(graph, layer) for layer in trained]
    totals: list[list[Array]] = []
    for values in imap(session, samples):
        found = []
        for layer, patches in zip(trained, readers, strict=True):
            positions = np.arange(0, patches.positions, patches.positions // MOST_POSITIONS | 1)
            x = patches.inputs(values[layer.node.inputs[0]], positions, 0)
            x = x.reshape(layer.groups, -1, len(positions)).mT.astype(np.float64)
            parts = [np.pad(part, ((0, 0), (0, 0), (0, 1)), constant_values=1) for part in _parts(x)]
            found.append([part.mT @ part / (len(positions) * len(samples)) for part in parts])
        for earlier, later in zip(totals, found, strict=False):
            for total, moment in zip(earlier, later, strict=True):
                total += moment
        totals = totals or found
    return totals


def _blocks(layer: Layer, moments: list[Array], positions: int, samples: int) -> list[Block]:
    parts = _parts(layer.weight.reshape(layer.groups, len(layer.bias) // layer.groups, -1))
    bias = layer.bias.reshape(layer.groups, -1, 1) / len(parts)
    # A layer with few positions for its width, as after a global pool, would learn each batch by heart.
    caution = min(np.sqrt(4 * positions / layer.weight[0].size), 1)
    blocks = []
    for part, moment in zip(parts, moments, strict=True):
        value = np.concatenate([part, bias], 2)
        mean = (value * moment[:, -1:]).sum(2)
        variance = np.maximum((value @ moment * value).sum(2) - mean**2, 0)
        spread = np.sqrt(variance + 0.05 * np.median(variance) + 1e-12)
        blocks.append(
            Block(value, caution * spread, whitening(moment, min(positions, MOST_POSITIONS) * samples))
        )
    return blocks
