"""Making a body one that can be full-int8."""

from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Node
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import is_learned
from qsurgeon.tflite.lower import obstacles, refusal
from qsurgeon.tflite.targets import find_target

OTHER_LAYERS = ("DeformConv", "GRU", "LSTM", "RNN")
"""They have trained weights too, and no lowering."""


def prepare(model: Model) -> list[str]:
    """Move whatever cannot be int8, and all that follows it, to the tail. Returns notes on what moved.

    The tail holds no learned layer, so a node that has one after it is refused.
    """
    body = model.body
    problems = obstacles(body, find_target("litert"), bits=8)
    layers = [node for node in body.nodes() if node.op in OTHER_LAYERS or is_learned(body, node)]
    backbone = set(body.ancestors(name for layer in layers for name in layer.outputs))
    if stuck := {node: reason for node, reason in problems.items() if node in backbone}:
        raise refusal(
            stuck,
            "cannot be int8, and cannot move to the float tail because they are learned layers or feed some",
            "Replace them in the exported model, or keep the part before them with `qsurgeon cut`.",
        )
    suffix: dict[Node, None] = {}
    notes = []
    for node in body.nodes():
        follows = any(body.producer(name) in suffix for name in node.reads)
        if follows or node in problems:
            suffix[node] = None
        if node in problems and not follows:
            notes.append(f"{node} and what follows it run in the float tail: {problems[node]}.")
    _move_constant_outputs(model)
    model.move_to_tail(suffix)
    if not body.outputs:
        raise Refused("No output of the model depends on its inputs, so there is nothing to convert.")
    return notes


def _move_constant_outputs(model: Model) -> None:
    body = model.body
    for name in body.outputs:
        if name in body.constants:
            model.tail.set_constant(name, body.constants[name])
    body.outputs = [name for name in body.outputs if name not in body.constants]
