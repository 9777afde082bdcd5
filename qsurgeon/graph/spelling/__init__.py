"""One spelling for everything, as `graph.ops` describes it."""

from collections.abc import Callable, Mapping

from qsurgeon.graph.ir import Graph, Node
from qsurgeon.graph.spelling import arithmetic, layers, merging, shapes

Rule = Callable[[Graph, Node], object]
RESPELLED = {
    "BatchNormalization": "Mul and Add, folded into the layer before it where there is one.",
    "CastLike": "Cast.",
    **dict.fromkeys(("Celu", "Selu"), "Elu, Relu, Mul and Add."),
    "Dropout": "Nothing, outside training.",
    "Erf": "Gelu, as part of the pattern that exporters write for it.",
    **dict.fromkeys(("Flatten", "Squeeze", "Unsqueeze"), "Reshape."),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), "ReduceMean or ReduceMax."),
    **dict.fromkeys(
        ("GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization"),
        "ReduceMean, Sub, Mul, Add and RSQRT.",
    ),
    **dict.fromkeys(("HardSigmoid", "HardSwish"), "Mul, Add and Clip."),
    **dict.fromkeys(("LpNormalization", "ReduceL2"), "Mul, ReduceSum and Sqrt or RSQRT, for the 2-norm."),
    **dict.fromkeys(("ReduceL1", "ReduceSumSquare"), "Abs or Mul, and ReduceSum."),
    **dict.fromkeys(("Mean", "Sum"), "Add."),
    **dict.fromkeys(("Mish", "Swish"), "A product with a gate made from Sigmoid. So does Tanh of Softplus."),
    "Einsum": "Transpose, Reshape and MatMul, for two operands with no repeated or summed-alone index.",
    "ScatterND": "Slice and Concat, if constant indices fill one block.",
    **dict.fromkeys(
        ("Shape", "Size"), "A constant, as does everything that is computed from shapes and constants alone."
    ),
    "LRN": "Mul, AveragePool and RSQRT, for `beta` 0.5 or 0.75.",
    "Softplus": "Relu, Abs, Exp and Log.",
    "Upsample": "Resize.",
}
"""The operators that no body holds after intake, and what each becomes."""


def respell(graph: Graph) -> None:
    # A rule may write operators that a later stage respells.
    for rules in (arithmetic.COMPOSITE | layers.COMPOSITE, layers.RULES, shapes.RULES, arithmetic.RULES):
        _sweep(graph, rules)
    merge(graph)
    merge(graph)  # what the first sweep respelled


def merge(graph: Graph) -> None:
    """Fold constant arithmetic into layers, and drop moves that undo each other."""
    _sweep(graph, merging.RULES)


def _sweep(graph: Graph, rules: Mapping[str, Rule]) -> None:
    for site in graph.nodes(*rules):
        node = graph.producer(site.output, site.op)
        # Shapes that depend on the data occur only in the tail, which needs no particular spelling.
        if node and all(graph.types[name].static for name in (*node.reads, *node.outputs) if name):
            rules[node.op](graph, node)
            graph.prune()
