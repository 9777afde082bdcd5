"""Which tensor of one model is which of another, and in what layout. What is unclear is asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from qsurgeon.diagnosis.subjects import Subject
from qsurgeon.errors import Refused, suggestion
from qsurgeon.graph.ir import Array, Shape
from qsurgeon.graph.runtime import Tensors, noise
from qsurgeon.scoring.judge import Runner

LAYOUTS = ("onnx", "nhwc")


class Pair(NamedTuple):
    first: str
    second: str
    order: tuple[int, ...]
    """The first's axes, leaving out those of size 1, in the order that the second stores them."""
    shapes: tuple[Shape, Shape]

    @property
    def moved(self) -> bool:
        return list(self.order) != sorted(self.order)

    def flipped(self) -> "Pair":
        return Pair(self.second, self.first, tuple(np.argsort(self.order).tolist()), self.shapes[::-1])

    def carry(self, values: Array) -> Array:
        """The first's values as the second has them. Any of data-dependent size stay as they are."""
        if values.shape != self.shapes[0] or values.size != prod(self.shapes[1]):
            return values
        return values.squeeze().transpose(self.order).reshape(self.shapes[1])


@dataclass(frozen=True)
class Matching:
    first: Subject
    second: Subject
    inputs: list[Pair]
    outputs: list[Pair]
    unpaired: list[str]

    def runners(self, like_first: bool) -> tuple[Runner, Runner]:
        """Both models' paired outputs, with the names and layouts of one of them."""
        lead, other = (self.first, self.second) if like_first else (self.second, self.first)
        inputs, outputs = (
            [p if like_first else p.flipped() for p in side] for side in (self.inputs, self.outputs)
        )

        def run_lead(feed: Tensors) -> Tensors:
            found = lead.run(feed)
            return {pair.first: found[pair.first] for pair in outputs}

        def run_other(feed: Tensors) -> Tensors:
            found = other.run({pair.second: pair.carry(feed[pair.first]) for pair in inputs})
            return {pair.first: pair.flipped().carry(found[pair.second]) for pair in outputs}

        return (run_lead, run_other) if like_first else (run_other, run_lead)


def match(first: Subject, second: Subject, pairs: Sequence[str], layout: str | None) -> Matching:
    """Pair the inputs and the outputs. `pairs` and `layout` are the user's answers, if any."""
    ours, theirs = ({n: v.shape for n, v in side.run(noise(side.graph)).items()} for side in (first, second))
    told = _parse_pairs(pairs, [*first.inputs, *ours], [*second.inputs, *theirs])
    layout = layout or (None if first.foreign != second.foreign else "onnx")
    # Which way a converter moves the channels depends on which side it made.
    flip = first.foreign and not second.foreign
    inputs = _pair_up("input", first.inputs, second.inputs, told, layout, flip)
    if not len(inputs) == len(first.inputs) == len(second.inputs):
        raise Refused(
            f"'{first.name}' takes {first.inputs}, but '{second.name}' takes {second.inputs}. "
            "Compare models with the same inputs; --input-shape sets an open size."
        )
    outputs = _pair_up("output", ours, theirs, told, layout, flip)
    if not outputs:
        raise Refused(
            f"'{first.name}' gives {ours}, but '{second.name}' gives {theirs}: no output fits another. "
            "If one has a tail, give its whole folder; `qsurgeon cut` ends an ONNX model earlier."
        )
    unpaired = [name for name in ours if all(pair.first != name for pair in outputs)]
    unpaired += [name for name in theirs if all(pair.second != name for pair in outputs)]
    return Matching(first, second, inputs, outputs, unpaired)


def _parse_pairs(pairs: Sequence[str], first: Sequence[str], second: Sequence[str]) -> dict[str, str]:
    """`A_NAME=B_NAME` strings as a mapping. A name may itself hold an equals sign."""
    valid = {f"{a}={b}": (a, b) for a in first for b in second}
    for pair in pairs:
        if pair not in valid:
            raise Refused(
                f"--pair '{pair}' must be A_NAME=B_NAME, with one of {list(first)} and one of {list(second)}."
                + suggestion(pair, valid)
            )
    return dict(valid[pair] for pair in pairs)


def _pair_up(
    kind: str,
    first: Mapping[str, Shape],
    second: Mapping[str, Shape],
    told: Mapping[str, str],
    layout: str | None,
    flip: bool,
) -> list[Pair]:
    """Pair tensors as `told`, then by name, then by shape where only one fits. Some may stay unpaired.

    `layout` settles a shape that fits both as it is and with the channels moved; None has it asked.
    """
    chosen = {a: b for a, b in told.items() if a in first and b in second}
    for a in first:
        if a in second and a not in chosen and a not in chosen.values():
            chosen[a] = a
    free = [b for b in second if b not in chosen.values()]
    fits = {a: [b for b in free if _orders(first[a], second[b])] for a in first if a not in chosen}
    for a, candidates in fits.items():
        rivals = [other for other in fits if set(fits[other]) & set(candidates)]
        if len(candidates) > 1 or len(rivals) > 1:
            raise Refused(
                f"The {kind}s {rivals} of the first model and {candidates} of the second have no names in "
                f"common, and their shapes do not tell them apart. Say which is which, as in "
                f"--pair '{a}={candidates[0]}'."
            )
        if candidates:
            chosen[a] = candidates[0]
    names = [(a, chosen[a]) for a in first if a in chosen]
    if flip:
        return [_pair(kind, b, a, (second[b], first[a]), layout).flipped() for a, b in names]
    return [_pair(kind, a, b, (first[a], second[b]), layout) for a, b in names]


def _pair(kind: str, a: str, b: str, shapes: tuple[Shape, Shape], layout: str | None) -> Pair:
    orders = _orders(*shapes)
    if not orders and (kind == "input" or len(shapes[0]) != len(shapes[1])):
        raise Refused(
            f"The {kind} '{a}' has shape {shapes[0]}, but '{b}' has {shapes[1]}. They cannot be paired."
        )
    if len(orders) > 1 and list(orders[0]) == sorted(orders[0]) and layout != "onnx":
        if layout is None:
            raise Refused(
                f"The {kind} '{b}' has shape {shapes[1]}, which fits '{a}' with the channels first or last. "
                "Give --layout nhwc if the converter moved them, or --layout onnx if it did not."
            )
        orders = orders[1:]
    return Pair(a, b, orders[0] if orders else (), shapes)


def _orders(first: Shape, second: Shape) -> list[tuple[int, ...]]:
    """The distinct ways in which a converter may have laid `first` out to get `second`."""
    same = tuple(range(len(first)))
    orders = [same, (0, *same[2:], 1), (0, same[-1], *same[1:-1])] if len(first) > 2 else [same]
    # Axes of size 1 may come and go without moving an element.
    long = [axis for axis in same if first[axis] != 1]
    squeezed = dict.fromkeys(tuple(long.index(axis) for axis in order if axis in long) for order in orders)
    wanted = [size for size in second if size != 1]
    return [order for order in squeezed if [first[long[axis]] for axis in order] == wanted]
