"""One spelling for everything, as `graph.ops` describes it."""

from collections.abc import Callable, Mapping

from qsurgeon.graph.ir import Graph, Node
from qsurgeon.graph.spelling import arithmetic, layers, merging, shapes

Rule = Callable[[Graph, Node], object]


def respell(graph: Graph) -> None:
    # A rule may write operators that a later stage respells.
    for rules in (arithmetic.COMPOSITE, layers.RULES, shapes.RULES, arithmetic.RULES):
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
