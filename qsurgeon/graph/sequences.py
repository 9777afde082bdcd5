"""Lists of tensors, as PyTorch exports `split`, `unbind` and `stack`, resolved into plain operators."""

from collections.abc import Generator, Iterator

import numpy as np

from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Array, Graph, Node, ints

Sequences = dict[str, list[str]]
"""The tensors in each sequence."""
SEQUENCE_MAKERS = ("SequenceEmpty", "SequenceConstruct", "SplitToSequence")


def unrolled(node: Node, graph: Graph, sequences: Sequences) -> Iterator[Node]:
    """The nodes to put in place of one that makes or reads a sequence. Each must be added as it comes."""
    items, axis = sequences.get(node.inputs[0], []) if node.inputs else [], node.attrs.get("axis", 0)
    match node.op:
        case "SequenceEmpty" | "SequenceConstruct":
            sequences[node.output] = list(node.inputs)
        case "Identity":
            sequences[node.output] = items
        case "SequenceInsert":
            place = _position(node, graph, 2, len(items))
            sequences[node.output] = [*items[:place], node.inputs[1], *items[place:]]
        case "SequenceLength":
            graph.set_constant(node.output, np.array(len(items), np.int64))
        case "SequenceAt" if -len(items) <= (place := _position(node, graph, 1, 0)) < len(items):
            yield Node("Identity", (items[place],), node.outputs, name=node.name)
        case "SplitToSequence" if graph.types[node.inputs[0]].static and len(graph.variables(node)) <= 1:
            sizes = _sizes(graph.value(node, 1), graph.shape(node.inputs[0])[axis])
            parts = [graph.fresh(f"{node.output}/{index}") for index in range(len(sizes))]
            inputs = (node.inputs[0], graph.add_constant(f"{node.output}:sizes", sizes))
            yield Node("Split", inputs, tuple(parts), {"axis": axis}, node.name)
            if graph.value(node, 1) is None and not node.attrs.get("keepdims", 1):
                parts = yield from _along("Squeeze", parts, axis, graph)
            sequences[node.output] = parts
        case "ConcatFromSequence":
            if node.attrs.get("new_axis"):
                items = yield from _along("Unsqueeze", items, axis, graph)
            yield Node("Concat", tuple(items), node.outputs, {"axis": axis}, node.name)
        case _:
            raise _refusal(node)


def _refusal(node: Node) -> Refused:
    return Refused(
        f"{node} uses a sequence in a way that is not fixed in advance. Export the model by tracing."
    )


def _position(node: Node, graph: Graph, index: int, default: int) -> int:
    if not any(node.inputs[index:]):
        return default
    if (value := graph.value(node, index)) is None:
        raise _refusal(node)
    return int(value.item())


def _sizes(split: Array | None, total: int) -> Array:
    if split is not None and split.ndim:
        return split.astype(np.int64)
    return np.diff(ints(*range(0, total, 1 if split is None else int(split)), total))


def _along(op: str, tensors: list[str], axis: int, graph: Graph) -> Generator[Node, None, list[str]]:
    results = []
    for name in tensors:
        results.append(result := graph.fresh(f"{name}/{op.lower()}"))
        yield Node(op, (name, graph.add_constant(f"{result}:1", ints(axis))), (result,), name=result)
    return results
