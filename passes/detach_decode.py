"""The decode turns logits into boxes in pixels and joins them with scores. One int8 scale cannot
hold both, and it is a tiny share of the work, so it is better done in float."""

from dataclasses import dataclass

from qsurgeon.graph.decode import FEATURE_OPS, decode_nodes
from qsurgeon.graph.ir import Graph, Node, ints
from qsurgeon.graph.layers import Layer
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import TO_LAST, along_channels, hands_out, is_learned
from qsurgeon.passes.base import Context, Outcome, Pass

TO_FIRST = [0, 3, 1, 2]


@dataclass(frozen=True)
class DetachDecode(Pass):
    """End the body at the last learned layers, and move the decode to the float tail.

    Feature maps leave the body channels-last, as TFLite holds them, so no output is transposed.

        Conv -> Sigmoid -> Mul -> Concat  becomes  Conv | Sigmoid -> Mul -> Concat
    """

    keeps_ranges = True

    def run(self, model: Model, context: Context) -> Outcome:
        body = model.body
        if not any(is_learned(body, node) for node in body.nodes()):
            return Outcome(declined=[("the model", "it has no learned layer")])
        for node in decode_nodes(body):
            _spell_expectation(body, node)
        body.prune()
        decode = [node for node in decode_nodes(body) if not _is_detached_map(body, node)]
        model.move_to_tail(decode)
        maps = [name for name in body.outputs if _is_feature_map(body, name)]
        for name in maps:
            _emit_channels_last(model, name)
        if not decode and not maps:
            return Outcome(declined=[("the outputs", "they come straight from the last learned layers")])
        matched = [f"output '{name}'" for name in body.outputs]
        return Outcome(matched, notes=[f"{len(decode)} nodes moved to the tail."])


def _spell_expectation(body: Graph, node: Node) -> None:
    """Write a Conv over bin positions as the weighted sum it is, so that the tail holds no layer."""
    layer = Layer.of(body, node) if node.op == "Conv" else None
    if layer and not any(node.attrs["pads"]) and node.attrs["strides"] == [1, 1]:
        bins = body.add("Mul", [node.inputs[0], along_channels(layer.weight, 4)], f"{node.output}/bins")
        total = body.add("ReduceSum", [bins, ints(1)], f"{node.output}/sum", keepdims=1)
        body.define(node.output, "Add", [total, layer.bias])


def _is_feature_map(body: Graph, name: str) -> bool:
    node = body.producer(name)
    while node and node.op in (*FEATURE_OPS, "Add", "Mul", "Concat", "Resize"):
        node = body.producer(body.variables(node)[0])
    return node is not None and node.op in ("Conv", "ConvTranspose") and len(body.shape(name)) == 4


def _is_detached_map(body: Graph, node: Node) -> bool:
    """Whether the node already hands out a feature map channels-last."""
    return hands_out(body, node) and _is_feature_map(body, node.inputs[0])


def _emit_channels_last(model: Model, name: str) -> None:
    body = model.body
    inner = model.rename(name, f"{name}/nchw")
    last = body.add("Transpose", [inner], f"{name}/nhwc", perm=TO_LAST)
    model.move_to_tail([body.put(Node("Transpose", (last,), (name,), {"perm": TO_FIRST}, f"{name}/restore"))])
