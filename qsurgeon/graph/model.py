"""The thing that passes rewrite: a body, a tail and the body's ranges."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from qsurgeon.graph.ir import Array, Graph, Node


class Range(NamedTuple):
    low: float
    high: float


def hull(*parts: Range | Array) -> Range:
    """The smallest range that holds these ranges and values."""
    return Range(float(min(map(np.min, parts))), float(max(map(np.max, parts))))


@dataclass
class Model:
    """`tail(body(x))` always has the original model's output names, shapes and meaning."""

    body: Graph
    """Becomes full-int8 TFLite."""
    tail: Graph
    """Stays in float. Its inputs are the body's outputs. It changes only through `move_to_tail`."""
    ranges: dict[str, Range] = field(default_factory=dict)
    """What each body tensor's int8 grid must span: observed, unless a pass chose better."""
    metadata: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, body: Graph, metadata: dict[str, str] | None = None) -> Model:
        """A model whose tail is empty."""
        return cls(body, body.extract(body.outputs, inputs=body.outputs), {}, metadata or {})

    def copy(self) -> Model:
        return replace(self, body=self.body.copy(), tail=self.tail.copy(), ranges=dict(self.ranges))

    @property
    def has_tail(self) -> bool:
        return bool(self.tail.nodes()) or self.tail.outputs != self.body.outputs

    def whole(self) -> Graph:
        """Body and tail as one graph, with the original outputs."""
        graph = self.body.copy()
        for node in self.tail.nodes():
            graph.adopt(node, self.tail)
        for name in self.tail.constants.keys() & self.tail.outputs:
            graph.constants[name] = self.tail.constants[name]
        graph.outputs = self.tail.outputs
        return graph

    def rename(self, tensor: str, hint: str) -> str:
        """`Graph.rename` in the body. The range goes with the tensor."""
        new = self.body.rename(tensor, hint)
        if tensor in self.ranges:
            self.ranges[new] = self.ranges.pop(tensor)
        return new

    def move_to_tail(self, nodes: Iterable[Node]) -> None:
        """Move a suffix of the body to the tail. The tensors it reads become outputs of the body.

        To change an output, build the new one and the nodes that turn it back, then move those.
        """
        body, moved = self.body, set(nodes)
        order = [node for node in body.nodes() if node in moved]
        for node in order:
            if any(user not in moved for name in node.outputs for user in body.consumers(name)):
                raise ValueError(f"{node} cannot move to the tail: the body still reads its output")
        made = {name for node in order for name in node.outputs}
        read = [n for node in order for n in node.reads if n not in made and n not in body.constants]
        for node in order:
            self.tail.adopt(node, body)
            body.remove(node)
        body.outputs = dict.fromkeys([*(name for name in body.outputs if name not in made), *read])
        self.tail.inputs = list(body.outputs)
        body.prune()
