"""Where a network's learned part ends and its decode begins."""

from qsurgeon.graph.ir import Graph, Node
from qsurgeon.graph.ops import POOLS, gates, is_learned

FEATURE_OPS = ("Relu", "Clip", "LeakyRelu", "PRelu", "Gelu", "Elu", "ReduceMean", *POOLS)


def decode_nodes(graph: Graph) -> list[Node]:
    """The nodes after the last learned layers and their activations, in running order."""
    nodes = graph.nodes()
    layers = [node for node in nodes if is_learned(graph, node)]
    # An input reaches the tail only through the body. That is worth it for one that only the decode
    # reads, such as the scale of the boxes, but whatever reads an image stays.
    seen = {name for node in graph.ancestors(layer.output for layer in layers) for name in node.reads}
    images = [name for name in graph.inputs if name in seen or not layers]
    fixed = [*layers, *(node for name in images for node in graph.consumers(name))]
    kept = set(graph.ancestors(name for node in fixed for name in node.outputs))
    activations = {gate.product: gate for gate in gates(graph)}
    for node in nodes:
        gate = activations.get(node)
        sources = [gate.source] if gate else graph.variables(node)
        feature = gate or node.op in FEATURE_OPS or (node.op == "Add" and len(sources) == 2)
        if feature and all(name in graph.inputs or graph.producer(name) in kept for name in sources):
            kept.update((node, *gate.nodes) if gate else (node,))
    return [node for node in nodes if node not in kept]


def head_tensors(graph: Graph) -> list[str]:
    """What the learned part hands to the decode, or outputs itself."""
    decode = decode_nodes(graph)
    made = {name for node in decode for name in node.outputs}
    wanted = [*(name for node in decode for name in node.reads), *graph.outputs]
    return [name for name in dict.fromkeys(wanted) if name not in made and name not in graph.constants]
