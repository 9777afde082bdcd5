"""Which channels can be rescaled, and which must be rescaled together.

Every output channel of a layer gets a variable. It follows the channel through each operator `f` with
`f(x / s) = f(x) / s`, until layers absorb it in their weights or the tail undoes it. Channels that are
added share a variable. One that meets any other operator is pinned: it shares variable 0, which is 1.
"""

from dataclasses import dataclass, field

import numpy as np

from qsurgeon.fitting.sharing import Partition
from qsurgeon.graph.elements import REARRANGING, compress, rearrange
from qsurgeon.graph.ir import Array, Graph, Node
from qsurgeon.graph.layers import Layer
from qsurgeon.graph.ops import POOLS, REDUCTIONS, Gate, along_channels, clamp_bounds, gates, is_learned

PINNED = 0
HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu", "Abs", "Neg", "Resize", "Pad", *POOLS, *REDUCTIONS)
MOST_CHANNELS = 16384  # a tensor with more distinct positions has been mixed beyond channels


@dataclass
class Channels:
    variables: dict[str, Array] = field(default_factory=dict)
    """For each tensor, the variable of each element, in an array that broadcasts to it."""
    count: int = 1
    layers: list[Layer] = field(default_factory=list)
    gates: list[Gate] = field(default_factory=list)
    """Activations that a scale can cross if their gate is given the unscaled value."""
    ceilings: list[Node] = field(default_factory=list)
    """ReLU6 and its kin, whose upper bound must be scaled with each channel."""
    blockers: dict[Node, str] = field(default_factory=dict)
    """The nodes that pinned something, and why."""

    def of_input(self, layer: Layer) -> Array:
        count = layer.weight.shape[1] * layer.groups
        return np.broadcast_to(self.variables[layer.node.inputs[0]].ravel(), count)


def trace(graph: Graph) -> Channels:
    return _Tracer(graph).run()


class _Tracer:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.found, self.sets = graph, Channels(), Partition[int]()
        self.ids = self.found.variables

    def run(self) -> Channels:
        graph, found = self.graph, self.found
        products = {gate.product: gate for gate in gates(graph)}
        inside = {node for gate in products.values() for node in gate.nodes}
        for name in graph.inputs:
            self.fix(name)
        for node in graph.nodes():
            if node in products:
                found.gates.append(products[node])
                self.ids[node.output] = self.ids[products[node].source]
            elif node in inside or not self.carry(node):
                for name in () if node in inside else graph.variables(node):
                    self.pin(name, node, f"a scale cannot pass through {node.op}")
                for name in node.outputs:
                    self.fix(name)
        roots = np.array([self.sets.root(variable) for variable in range(found.count)])
        roots[roots == roots[PINNED]] = PINNED
        distinct, numbers = np.unique(roots, return_inverse=True)
        found.variables = {name: numbers[ids] for name, ids in self.ids.items()}
        found.count = len(distinct)
        return found

    def fix(self, name: str) -> None:
        self.ids[name] = np.zeros((1,) * len(self.graph.shape(name)), np.int32)

    def pin(self, name: str, node: Node, reason: str) -> None:
        if self.ids[name].any():
            self.found.blockers.setdefault(node, reason)
            for variable in np.unique(self.ids[name]).tolist():
                self.sets.join(PINNED, variable)

    def carry(self, node: Node) -> bool:
        graph = self.graph
        if is_learned(graph, node) and (layer := Layer.of(graph, node)):
            return self.absorb(layer)
        sources = [self.ids[name] for name in graph.variables(node)]
        if not any(ids.any() for ids in sources):
            return False
        if node.op in REARRANGING:
            moved = rearrange(graph, node, {n: self.ids.get(n, np.zeros((), np.int32)) for n in node.inputs})
            results = [compress(ids) for ids in moved or ()]
        else:
            ids = self.elementwise(node, sources)
            results = [] if ids is None else [ids]
        if not results or any(ids.size > MOST_CHANNELS for ids in results):
            return False
        self.ids.update(zip(node.outputs, results, strict=True))
        return True

    def absorb(self, layer: Layer) -> bool:
        node, found = layer.node, self.found
        ids = self.ids[node.inputs[0]]
        if ids.size != ids.shape[1]:
            self.pin(node.inputs[0], node, "the channels of its input are mixed with positions")
            self.fix(node.inputs[0])
        fresh = np.arange(found.count, found.count + len(layer.bias), dtype=np.int32)
        self.ids[node.output] = along_channels(fresh, ids.ndim)
        found.count += len(fresh)
        found.layers.append(layer)
        return True

    def elementwise(self, node: Node, sources: list[Array]) -> Array | None:
        graph, shape = self.graph, self.graph.shape(node.output)
        if node.op == "Mul":
            # As in squeeze-excite: the scale follows the one factor that has any.
            scaled = [ids for ids in sources if ids.any()]
            return _with_rank(scaled[0], len(shape)) if len(scaled) == 1 else None
        if node.op in ("Add", "Sub", "Max", "Min") and len(sources) == len(node.inputs) == 2:
            first, second = np.broadcast_arrays(*sources)
            for pair in set(zip(first.ravel().tolist(), second.ravel().tolist(), strict=True)):
                self.sets.join(*pair)
            return _with_rank(np.array(first), len(shape))
        if graph.variables(node) != [node.inputs[0]]:
            return None
        bounds = clamp_bounds(graph, node)
        if node.op == "Clip" and bounds == (0, 6):
            self.found.ceilings.append(node)
            return sources[0]
        return self.same_channels(node, sources[0]) if node.op in HOMOGENEOUS else None

    def same_channels(self, node: Node, ids: Array) -> Array | None:
        """The variables after an operator that mixes values only along axes where they are all alike."""
        before, after = self.graph.shape(node.inputs[0]), self.graph.shape(node.output)
        varying = {axis for axis, size in enumerate(ids.shape) if size > 1}
        if node.op in REDUCTIONS:
            axes = self.graph.constants[node.inputs[1]].tolist()
            return (
                None
                if varying & set(axes)
                else ids
                if len(after) == len(before)
                else ids.squeeze(tuple(axes))
            )
        if node.op in ("Resize", "Pad", *POOLS):
            fill = self.graph.value(node, 2) if node.op == "Pad" else node.attrs.get("extrapolation_value")
            return None if fill or varying - {1} or before[:2] != after[:2] else ids
        return ids


def _with_rank(ids: Array, rank: int) -> Array:
    return ids.reshape((1,) * (rank - ids.ndim) + ids.shape)
