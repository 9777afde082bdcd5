"""A rough latency, for deciding whether an extra operator or channel is worth its time.

The units are nanoseconds of XNNPACK's int8 kernels on one x86 core; only their ratios matter.
"""

import numpy as np

from qsurgeon.graph.ir import Graph, Node
from qsurgeon.graph.layers import Layer
from qsurgeon.graph.ops import MOVES, Gate, gates, is_depthwise

DENSE_TAP, DEPTHWISE_TAP = 0.025, 0.1
MUL_ELEMENT, ELEMENT = 0.24, 0.12
SCALED_GATE = 2 * MUL_ELEMENT
"""What a per-channel scale adds to each element of a SiLU, which is otherwise one table look-up."""


def _alone(graph: Graph, node: Node) -> float:
    size = float(np.prod(graph.shape(node.output)))
    if layer := Layer.of(graph, node):
        taps = layer.weight[0].size / (np.prod(node.attrs["strides"]) if node.op == "ConvTranspose" else 1)
        return size * (ELEMENT + taps * (DEPTHWISE_TAP if is_depthwise(graph, node) else DENSE_TAP))
    if node.op in (*MOVES, "Concat", "Relu", "Clip", "Min"):
        return 0
    return size * (MUL_ELEMENT if node.op == "Mul" else ELEMENT)


def node_times(graph: Graph) -> dict[Node, float]:
    times = {node: _alone(graph, node) for node in graph.nodes()}
    for gate in gates(graph):
        if not _is_scaled(graph, gate):  # XNNPACK makes one table of a function of one value
            times |= dict.fromkeys(gate.nodes, 0) | {
                gate.product: ELEMENT * float(np.prod(graph.shape(gate.source)))
            }
    return times


def total_time(graph: Graph) -> float:
    return sum(node_times(graph).values())


def equalizing_time(graph: Graph) -> float:
    """What per-channel scales add to SiLUs. HardSwish has a Mul anyway, and beats TFLite's own kernel."""
    scaled = [gate for gate in gates(graph) if gate.kind == "silu" and _is_scaled(graph, gate)]
    return SCALED_GATE * sum(float(np.prod(graph.shape(gate.source))) for gate in scaled)


def _is_scaled(graph: Graph, gate: Gate) -> bool:
    return any(pair[1].size > 1 for node in gate.nodes if (pair := graph.with_constant(node)))
