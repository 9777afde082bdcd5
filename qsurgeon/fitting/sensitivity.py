"""How much an error in each tensor harms the outputs.

The heads are projected on a random direction, weighted by `heads.importance`, and the projection is
back-propagated. For an error `e` in a tensor with gradient `g`, the mean of `sum(g * e) ** 2` is then
the harm, to first order; for independent errors such as rounding it is `sum(g**2 * e**2)`. A harm of 1
is an output error as large as the signal.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from qsurgeon.fitting.gradient import backward, seed_name
from qsurgeon.fitting.heads import find_heads, importance
from qsurgeon.graph.model import Model
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.parallel import imap
from qsurgeon.progress import track

R = TypeVar("R")


class Probe:
    """Gives the values and gradients of some body tensors. Those in the decode have no gradient."""

    def __init__(self, model: Model, tensors: Iterable[str]) -> None:
        tensors = list(tensors)
        self.heads = find_heads(model)
        names = [head.name for head in self.heads]
        graph, gradients = backward(model.body, names)
        self._gradients = {name: gradients[name] for name in tensors if name in gradients}
        graph.outputs = dict.fromkeys(self._gradients.values())
        needed = {name for node in graph.nodes() for name in node.reads} | set(graph.outputs)
        graph.inputs = [name for name in graph.inputs if name in needed]
        kept = [name for name in graph.inputs if name not in map(seed_name, names)]
        self._forward = Session(model.body, [*tensors, *names, *kept])
        self._backward = Session(graph) if graph.outputs else None

    def __call__(self, sample: Tensors, seed: int = 0) -> tuple[Tensors, Tensors]:
        values, random = self._forward(sample), np.random.default_rng(seed)
        seeds = {
            seed_name(name): np.copysign(
                np.sqrt(cost), random.random(cost.shape, np.float32) - 0.5, order="C"
            )
            for name, cost in importance(self.heads, values).items()
        }
        found = self._backward(values | seeds) if self._backward else {}
        return values, {name: found[gradient] for name, gradient in self._gradients.items()}

    def map(
        self,
        reduce: Callable[[Tensors, Tensors], R],
        samples: Sequence[Tensors],
        chosen: Sequence[int],
        label: str,
    ) -> Iterator[R]:
        """`reduce(values, gradients)` on the chosen samples, each in a direction of its own."""
        found = imap(lambda turn: reduce(*self(samples[chosen[turn]], turn)), range(len(chosen)))
        return track(found, label, len(chosen))
