"""Large pools as chains of small ones.

A maximum over a + b - 1 cells is a maximum over b of maxima over a. Where windows are made of whole
f x f tiles, the tiles can be pooled first, and that holds for averages too.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from qsurgeon.graph.ir import Node
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import POOLS
from qsurgeon.passes.base import Declined, SitePass

LARGEST = 3


class Window(NamedTuple):
    """A pool along one axis."""

    kernel: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0


class Chain(NamedTuple):
    pool: Node
    stages: list[dict[str, Any]]


@dataclass(frozen=True)
class DecomposePools(SitePass[Chain]):
    """Replace a large pool with a chain of pools of at most 3x3, which accelerators prefer.

    Pools of one tensor share their chain. A max pool stays exact in int8 too, so expect speed from
    this pass, not accuracy. An average pool is split only where its windows are whole tiles.

        MaxPool 7x7  ->  MaxPool 3x3 -> MaxPool 3x3 -> MaxPool 3x3
    """

    keeps_ranges = True

    def sites(self, model: Model) -> Iterable[Node]:
        large = [pool for pool in model.body.nodes(*POOLS) if max(pool.attrs["kernel_shape"]) > LARGEST]
        # Short chains first, so that longer ones continue them.
        return sorted(large, key=lambda pool: max(pool.attrs["kernel_shape"]))

    def plan(self, model: Model, node: Node) -> Chain:
        attrs = node.attrs
        if len(attrs["kernel_shape"]) != 2:
            raise Declined("it is not 2-D")
        if any(node.outputs[1:]):
            raise Declined("it also returns indices")
        if max(attrs["dilations"]) > 1:
            raise Declined("it is dilated")
        axes = []
        sizes, counts = model.body.shape(node.inputs[0])[2:], model.body.shape(node.output)[2:]
        for axis, (size, count) in enumerate(zip(sizes, counts, strict=True)):
            kernel, before = attrs["kernel_shape"][axis], attrs["pads"][axis]
            # A lone window has no stride to speak of.
            stride = attrs["strides"][axis] if count > 1 else kernel
            # The padding that the last window really reaches, with or without ceil_mode.
            after = max(0, (count - 1) * stride + kernel - before - size)
            axes.append(_factorize(Window(kernel, stride, before, after), node.op))
        stages = []
        for rows, columns in zip_longest(*axes, fillvalue=Window()):
            kernel, stride, before, after = map(list, zip(rows, columns, strict=True))
            stages.append(
                {**attrs, "kernel_shape": kernel, "strides": stride, "pads": before + after, "ceil_mode": 0}
            )
        return Chain(node, stages)

    def rewrite(self, model: Model, plan: Chain) -> None:
        body, pool = model.body, plan.pool
        tensor = pool.inputs[0]
        for stage in plan.stages:
            if twin := next((n for n in body.consumers(tensor) if (n.op, n.attrs) == (pool.op, stage)), None):
                tensor = twin.output
            elif stage is plan.stages[-1]:
                tensor = body.define(pool.output, pool.op, [tensor], **stage)
            else:
                tensor = body.add(pool.op, [tensor], f"{pool.output}/stage", **stage)
        if tensor != pool.output:
            body.redirect(pool.output, tensor)


def _factorize(window: Window, op: str) -> list[Window]:
    kernel, stride, before, after = window
    stages = []
    for tile in (2, 3):
        while kernel > LARGEST and kernel % tile == stride % tile == before == after == 0:
            stages.append(Window(tile, tile))
            kernel, stride = kernel // tile, stride // tile
    if op == "AveragePool" and (kernel > LARGEST or (before or after)):
        raise Declined("its windows are not whole 2x2 or 3x3 tiles, so a chain would weigh cells unevenly")
    while kernel > LARGEST:
        left = kernel // 2
        stage = Window(LARGEST, 1, -(-before // left), -(-after // left))
        stages.append(stage)
        kernel, before, after = kernel - 2, before - stage.before, after - stage.after
    return [*stages, Window(kernel, stride, before, after)]
