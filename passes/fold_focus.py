"""Space-to-depth folded into the Conv that reads it.

If channel k of the Conv's input is `x[c, b*i + dy, b*j + dx]`, its tap (u, v) reads `x` at offset
(b*u + dy, b*v + dx). So the Conv can read `x` itself, with kernel, stride and padding b times as large.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qsurgeon.graph.ir import Array, Graph, Node
from qsurgeon.graph.model import Model
from qsurgeon.graph.origins import carry, moved, mover, numbered, origins
from qsurgeon.passes.base import Declined, SitePass


class Focus(NamedTuple):
    conv: Node
    source: str
    block: Array
    taps: tuple[Array, ...]
    """For each input channel of the Conv: its channel in the source, and its row and column in a block."""


@dataclass(frozen=True)
class FoldFocus(SitePass[Focus]):
    """Fold a Focus layer, or any other spelling of space-to-depth, into the Conv after it.

    The strided Slices are slow on a CPU and missing from some accelerators.

        4 strided Slices -> Concat -> Conv 3x3  ->  Conv 6x6, stride 2
    """

    keeps_ranges = True

    def sites(self, model: Model) -> Iterable[Node]:
        return (conv for conv in model.body.nodes("Conv") if _unblocked(model.body, conv.inputs[0]))

    def plan(self, model: Model, node: Node) -> Focus:
        body, stacked = model.body, node.inputs[0]
        if node.attrs["group"] > 1:
            raise Declined("it is grouped")
        if body.value(node, 1) is None:
            raise Declined("its weights are computed")
        if max(node.attrs["dilations"]) > 1:
            raise Declined("it is dilated")
        source = _unblocked(body, stacked)
        assert source
        block = np.array(body.shape(source)[2:]) // body.shape(stacked)[2:]
        ids = numbered(body.shape(source))
        found = carry(body, stacked, {source: ids})
        _, *taps = np.unravel_index(found[0, :, 0, 0], ids.shape)
        for channel, (c, row, column) in enumerate(zip(*taps, strict=True)):
            expected = ids[:, c, row :: block[0], column :: block[1]]
            if not np.array_equal(found[:, channel], expected):
                raise Declined("its input is not a regular space-to-depth")
        return Focus(node, source, block, tuple(taps))

    def rewrite(self, model: Model, plan: Focus) -> None:
        body, conv, block = model.body, plan.conv, plan.block
        small = body.constants[conv.inputs[1]]
        kernel = (block * small.shape[2:]).tolist()
        weight = np.zeros((len(small), body.shape(plan.source)[1], *kernel), np.float32)
        for channel, (c, row, column) in enumerate(zip(*plan.taps, strict=True)):
            weight[:, c, row :: block[0], column :: block[1]] += small[:, channel]
        body.update(
            conv,
            {0: plan.source, 1: weight},
            kernel_shape=kernel,
            strides=(block * conv.attrs["strides"]).tolist(),
            pads=(np.tile(block, 2) * conv.attrs["pads"]).tolist(),
        )


def _unblocked(graph: Graph, stacked: str) -> str | None:
    """The nearest image that `stacked` is wholly made of, with a whole multiple of its height and width."""
    if len(graph.shape(stacked)) != 4:
        return None
    batch, channels, height, width = graph.shape(stacked)
    tensor = stacked
    while node := mover(graph, tensor):
        tensor = moved(node)[0]
        if len(graph.shape(tensor)) == 4:
            n, c, h, w = graph.shape(tensor)
            fits = n == batch and c < channels and h % height == w % width == 0 and h * w > height * width
            if fits and origins(graph, stacked, [tensor]) == [tensor]:
                return tensor
    return None
