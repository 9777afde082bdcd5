"""Running a graph piece by piece on many samples, so that a layer can change before it is reached."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from qsurgeon.graph.grids import Grid
from qsurgeon.graph.ir import Array, Graph, Node, TensorType, scalar
from qsurgeon.graph.ops import MOVES
from qsurgeon.graph.runtime import Session, Tensors


class Stream:
    """A position in a graph. With grids, each tensor is rounded as in int8, and held as integers."""

    def __init__(self, graph: Graph, grids: Mapping[str, Grid] | None = None) -> None:
        self.graph, self.grids = graph, grids or {}
        self._held = list(graph.inputs)
        self._done: set[str] = set()

    def start(self, sample: Tensors) -> Tensors:
        return {n: self.grids[n].quantize(sample[n]) if n in self.grids else sample[n] for n in self._held}

    def advance(self, target: str) -> Callable[[Tensors], Tensors]:
        """Move on until `target` is known. The result takes one sample's state to the new position."""
        given = self._held
        nodes = self._move(target)
        held, results = self._held, [name for name in self._held if name not in given]
        if not results:
            return lambda state: {name: state[name] for name in held}
        read = {name for node in nodes for name in node.reads}
        part = self.graph.extract(results, [name for name in given if name in read])
        session = Session(self._rounding(part), optimize=False)
        return lambda state: {name: value for name, value in (state | session(state)).items() if name in held}

    def peak_bytes(self, targets: Iterable[str]) -> int:
        """Move through these targets, and return the most that one sample's state would hold in float."""
        peak = 0
        for target in targets:
            self._move(target)
            peak = max(peak, 4 * sum(int(np.prod(self.graph.shape(name))) for name in self._held))
        return peak

    def _move(self, target: str) -> list[Node]:
        nodes = self.graph.ancestors([target], self._held)
        made = [name for node in nodes for name in node.outputs]
        self._done.update(made)
        self._held = [
            name
            for name in (*self._held, *made)
            if name == target or any(user.output not in self._done for user in self.graph.consumers(name))
        ]
        return nodes

    def _rounding(self, part: Graph) -> Graph:
        """The same graph, with every tensor that has a grid as its integers, under its own name."""
        result = Graph(part.opset)
        result.types, result.constants = dict(part.types), dict(part.constants)
        real: dict[str, str] = {}

        def dequantize(name: str, grid: Grid) -> list[Array]:
            parameters = [scalar(grid.scale), np.array(grid.zero, np.int8)]
            result.types[name] = TensorType(part.shape(name), np.dtype(np.int8))
            real[name] = result.add("DequantizeLinear", [name, *parameters], f"{name}:real")
            return parameters

        for name in part.inputs:
            result.add_input(name, part.types[name])
            if name in self.grids:
                dequantize(name, self.grids[name])
        for node in part.nodes():
            if (
                node.op in (*MOVES, "MaxPool", "Cast") and node.inputs[0] in real
            ):  # these work on the integers
                result.put(
                    node if node.op != "Cast" else Node("Identity", node.inputs, node.outputs), infer=False
                )
                for name in node.outputs:
                    dequantize(name, self.grids[name])
                continue
            raw = tuple(result.fresh(f"{name}:raw") if name in self.grids else name for name in node.outputs)
            result.types.update(zip(raw, (part.types[name] for name in node.outputs), strict=True))
            result.put(
                replace(node, inputs=tuple(real.get(n, n) for n in node.inputs), outputs=raw), infer=False
            )
            for name, value in zip(node.outputs, raw, strict=True):
                if name in self.grids:
                    result.define(name, "QuantizeLinear", [value, *dequantize(name, self.grids[name])])
        result.outputs = part.outputs
        return result
