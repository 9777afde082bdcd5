"""Where the integer model rounds, and which of those places end up on one grid."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from qsurgeon.graph.grids import JOINS, fixed_grid, grid_owners
from qsurgeon.graph.ir import Graph

T = TypeVar("T", bound=Hashable)


class Partition(Generic[T]):
    """Union-find. The root of a set is the root of the first argument of `join`."""

    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def root(self, item: T) -> T:
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = item = self._parents.get(parent, parent)
        return item

    def join(self, first: T, second: T) -> None:
        self._parents[self.root(second)] = self.root(first)


def rounded(graph: Graph) -> list[str]:
    """The tensors that are computed afresh and rounded to a grid that is free to choose."""
    owners = grid_owners(graph, merge=False)
    makers = {name: graph.producer(name) for name, owner in owners.items() if name == owner}
    return [n for n, node in makers.items() if not node or not (fixed_grid(node.op) or node.op == "Concat")]


def joined(graph: Graph) -> Partition[str]:
    """Tensors that must be on one grid if no join is to requantize an input."""
    owners, groups = grid_owners(graph, merge=False), Partition[str]()
    for node in graph.nodes(*JOINS):
        for name in graph.variables(node):
            maker = graph.producer(owners[name])
            if maker and not fixed_grid(maker.op):
                groups.join(node.output, owners[name])
    return groups
