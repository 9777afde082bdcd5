"""How an ONNX tensor lies in a TFLite tensor's memory.

Reshape and Transpose only change this description. Data moves when an operator needs a particular
order, and then once, by a transpose of the lowest rank that does it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np

from qsurgeon.graph.ir import Array, Shape

Order = tuple[int, ...]
"""ONNX axes, from the slowest in memory to the fastest."""
NHWC = (0, 2, 3, 1)


class Run(NamedTuple):
    """One of the nested loops that visit the elements."""

    size: int
    stride: int


class Layout(NamedTuple):
    shape: Shape
    runs: tuple[Run, ...]
    """The loops over memory, outermost first, that give the elements in ONNX's order. As few as can be."""

    @classmethod
    def of(cls, shape: Shape, order: Order | None = None) -> Layout:
        """A tensor whose axes are stored in `order`, by default ONNX's own."""
        order = tuple(range(len(shape))) if order is None else order
        strides = {axis: prod(shape[a] for a in order[i + 1 :]) for i, axis in enumerate(order)}
        return cls(shape, _merged(Run(size, strides[axis]) for axis, size in enumerate(shape)))

    @property
    def plain(self) -> bool:
        """Whether memory is in ONNX's order already."""
        return len(self.runs) <= 1

    def axes(self) -> list[list[Run]] | None:
        """The loops that make up each axis; None if a Reshape cut across them."""
        pending, axes = list(self.runs[::-1]), []
        for left in self.shape:
            runs = []
            while left > 1:
                run = pending.pop()
                if run.size > left and run.size % left == 0:
                    pending.append(Run(run.size // left, run.stride))
                    run = Run(left, run.stride * run.size // left)
                if left % run.size:
                    return None
                runs.append(run)
                left //= run.size
            axes.append(runs)
        return axes

    def transposed(self, order: Order) -> Layout | None:
        if order == tuple(range(len(order))):
            return self
        if (axes := self.axes()) is None:
            return None
        return Layout(tuple(self.shape[a] for a in order), _merged(run for a in order for run in axes[a]))

    def as_transpose(self) -> tuple[Shape, Order]:
        """The shape in which to see memory, and the transpose of that which is in ONNX's order."""
        stored = sorted(self.runs, key=lambda run: -run.stride)
        return tuple(run.size for run in stored), tuple(stored.index(run) for run in self.runs)

    def read(self, stored: Array) -> Array:
        shape, order = self.as_transpose()
        return stored.reshape(shape).transpose(order).reshape(self.shape)

    def cheapest_order(self, stored: Shape) -> Order:
        """The order of axes that is nearest to the way they lie in a tensor of shape `stored`."""
        own = tuple(range(len(self.shape)))
        usual = [NHWC, own] if len(own) == 4 else [own]
        free = [order for order in usual if (view := self.transposed(order)) and view.plain]
        if free:
            return min(free, key=lambda order: tuple(self.shape[a] for a in order) != stored)
        if (axes := self.axes()) is None:
            return own
        return tuple(sorted(own, key=lambda a: -min((run.stride for run in axes[a]), default=np.inf)))


def _merged(runs: Iterable[Run]) -> tuple[Run, ...]:
    merged: list[Run] = []
    for run in runs:
        if merged and merged[-1].stride == run.size * run.stride:
            merged[-1] = Run(merged[-1].size * run.size, run.stride)
        elif run.size > 1:
            merged.append(run)
    return tuple(merged)


class Frame(NamedTuple):
    """The axes in which an operator sees its tensors: ONNX's, in some order, neighbours perhaps merged."""

    order: Order
    groups: tuple[Order, ...]
    """The ONNX axes behind each TFLite axis."""

    @classmethod
    def of(cls, order: Order, roles: Mapping[int, Hashable] | None = None) -> Frame:
        """Above rank 4, neighbours with equal `roles` merge, and axes without a role vanish."""
        if len(order) <= 4 or roles is None:
            return cls(order, tuple((axis,) for axis in order))
        groups = tuple(tuple(g) for _, g in groupby((a for a in order if a in roles), roles.__getitem__))
        return cls(order, groups if len(groups) >= 4 else ((), *groups))  # accelerators want a batch of 1

    def shape(self, shape: Sequence[int]) -> Shape:
        return tuple(prod(shape[axis] for axis in group) for group in self.groups)

    def axis(self, axis: int) -> int:
        return next(index for index, group in enumerate(self.groups) if axis in group)

    def spread(self, values: Mapping[int, int], default: int) -> list[int]:
        """One number for each TFLite axis, from those of some ONNX axes that were not merged."""
        placed = {self.axis(axis): value for axis, value in values.items()}
        return [placed.get(index, default) for index in range(len(self.groups))]


CHANNELS_LAST = Frame.of(NHWC)
