"""Grouped Convs as dense ones.

A grouped Conv is a dense Conv whose weights are zero between groups. With a 1x1 Conv P right after it,
the pair is one dense Conv with weights `P @ W` and bias `P @ b + p`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

from qsurgeon.graph.ir import Graph, Node
from qsurgeon.graph.model import Model
from qsurgeon.passes.base import Context, Declined, Outcome, SitePass

CONVS = ("Conv", "ConvTranspose")


class Dense(NamedTuple):
    conv: Node
    pointwise: Node | None


@dataclass(frozen=True)
class DensifyDepthwise(SitePass[Dense]):
    """Make depthwise and grouped Convs dense, for accelerators that run dense Convs better.

    The 1x1 Conv after one is merged into it where nothing lies between them. The arithmetic and the
    file grow; the report says by how much.

        Conv 3x3, group C -> Conv 1x1  ->  Conv 3x3
    """

    keeps_ranges = True

    max_megabytes: float = field(
        default=4.0, metadata={"help": "Leave a Conv alone if its dense int8 weights would be larger."}
    )

    def __post_init__(self) -> None:
        if not self.max_megabytes > 0:
            raise ValueError("max_megabytes must be above 0")

    def run(self, model: Model, context: Context) -> Outcome:
        macs, size = _cost(model.body)
        outcome = super().run(model, context)
        if outcome.matched:
            dense_macs, dense_size = _cost(model.body)
            outcome.notes.append(
                f"Convolutions go from {macs:,} to {dense_macs:,} MACs ({dense_macs / macs:.1f}x), and their "
                f"int8 weights from {size:,} to {dense_size:,} bytes ({dense_size / size:.1f}x)."
            )
        return outcome

    def sites(self, model: Model) -> Iterable[Node]:
        return (conv for conv in model.body.nodes(*CONVS) if conv.attrs["group"] > 1)

    def plan(self, model: Model, node: Node) -> Dense:
        body = model.body
        if body.variables(node) != [node.inputs[0]]:
            raise Declined("its weights are computed")
        after = body.sole_consumer(node.output, "Conv") if node.op == "Conv" else None
        pointwise = after if after and _is_pointwise(body, after) else None
        channels = body.shape(node.inputs[0])[1] * body.shape((pointwise or node).output)[1]
        megabytes = channels * prod(node.attrs["kernel_shape"]) / 1e6
        if megabytes > self.max_megabytes:
            raise Declined(f"its dense weights would take {megabytes:.3g} MB, more than max_megabytes")
        return Dense(node, pointwise)

    def rewrite(self, model: Model, plan: Dense) -> None:
        body, (conv, pointwise) = model.body, plan
        weight, bias = (body.constants[name] for name in conv.inputs[1:])
        groups = conv.attrs["group"]
        blocks = weight.reshape(groups, -1, *weight.shape[1:])
        if pointwise:
            mix, offset = (body.constants[name].astype(np.float64) for name in pointwise.inputs[1:])
            mix = mix.reshape(len(mix), -1)
            bias = mix @ bias + offset
            dense = np.einsum("pgo,goi...->pgi...", mix.reshape(len(mix), groups, -1), blocks)
        else:
            dense = np.einsum("gh,goi...->gohi...", np.eye(groups, dtype=np.float32), blocks)
        dense = dense.reshape(-1, groups * weight.shape[1], *weight.shape[2:])
        attrs = {**conv.attrs, "group": 1}
        body.define((pointwise or conv).output, conv.op, [conv.inputs[0], dense, bias], **attrs)


def _is_pointwise(graph: Graph, conv: Node) -> bool:
    attrs = conv.attrs
    plain = max(*attrs["kernel_shape"], *attrs["strides"], attrs["group"]) == 1 and not any(attrs["pads"])
    return plain and graph.variables(conv) == [conv.inputs[0]]


def _cost(graph: Graph) -> tuple[int, int]:
    """The multiply-accumulates and the weights of all convolutions."""
    macs = size = 0
    for conv in graph.nodes(*CONVS):
        weights = prod(graph.shape(conv.inputs[1]))
        batch, _, *positions = graph.shape(conv.output if conv.op == "Conv" else conv.inputs[0])
        macs, size = macs + weights * batch * prod(positions), size + weights
    return macs, size
