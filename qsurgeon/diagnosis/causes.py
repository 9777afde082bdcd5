"""Why a place loses precision, in plain words, and the pass that fixes it."""

from typing import NamedTuple

import numpy as np

from qsurgeon.diagnosis.places import Place
from qsurgeon.fitting.saturation import needed
from qsurgeon.graph.grids import fixed_grid
from qsurgeon.graph.ir import Graph, Node
from qsurgeon.graph.kinds import Kinds, width
from qsurgeon.graph.ops import LEARNED, clamp_bounds

UNEVEN = 3.0
"""Channels are uneven if those that matter span this many times less than the tensor."""
WASTEFUL = 1.4
NOISY = 3.0
"""A layer's weights are to blame if it makes this many times the error of rounding its result."""
RARE = 60
"""A range is set by outliers if it is this many times the root mean square."""
DECODE_FIX = "Add detach_decode to the recipe"


class Cause(NamedTuple):
    kind: str
    text: str
    """What follows the place's name in a sentence."""


FIXES = {
    "unlike values": ("detach_decode", f"{DECODE_FIX}, or split_concat and normalize_boxes to stay in int8."),
    "coarse boxes": ("detach_decode", f"{DECODE_FIX}, which computes the coordinates in float."),
    "int8 decode": ("detach_decode", f"{DECODE_FIX}."),
    "uneven channels": ("equalize_channels", "Add equalize_channels to the recipe."),
    "dead channels": ("equalize_channels", "Add equalize_channels to the recipe."),
    "negative tail": ("clip_ranges", "Add clip_ranges to the recipe."),
    "outliers": ("clip_ranges", "Add clip_ranges to the recipe."),
    "weight error": ("refit_weights", "Add equalize_channels and refit_weights to the recipe."),
    "saturation": (None, "Calibrate on more samples, and on ones like those it will see."),
    "rounding": ("refit_weights", "refit_weights makes up for part of it; the int16 format removes it."),
}
"""For each kind of cause, the pass and the advice."""


def unlike_text(kinds: Kinds, step: float) -> str:
    narrow = min(kinds.ranges, key=width)
    spans = " with ".join(f"{low:.3g}..{high:.3g}" for low, high in kinds.ranges)
    steps, part = width(narrow) / step, f"{narrow.low:.3g}..{narrow.high:.3g}"
    effect = f"every value in {part} becomes 0" if steps < 0.5 else f"{part} gets {steps:.2g} of 255 steps"
    return f"joins values of {spans}. One int8 step is {step:.3g}, so {effect}."


def find_cause(graph: Graph, place: Place) -> Cause:
    """The cause that explains most of the place's error."""
    span, step, maker = place.span, place.step, graph.producer(place.tensor)
    extent, floor = f"spans {span.low:.3g}..{span.high:.3g}", float(needed(graph, place.tensor)[0].min())
    if place.kinds:
        return Cause(
            "unlike values" if place.in_decode else "uneven channels", unlike_text(place.kinds, step)
        )
    # A grid that ends where the next operator is flat clips on purpose.
    if place.clipped > 0.5 and not np.isclose(span.low, floor, rtol=0.2):
        return Cause("saturation", f"{extent}, and most of its error is from values beyond that.")
    if place.in_decode:
        return Cause("int8 decode", f"is part of the decode, and is rounded to steps of {step:.3g}.")
    excess = place.local.local * place.local.signal / (step / 12**0.5)
    if excess > NOISY and place.clipped < 0.5 and layer_of(graph, place):
        return Cause(
            "weight error", f"has coarse weights: it makes {excess:.1f} times the error of rounding."
        )
    if maker is None or not fixed_grid(maker.op):
        widths = np.maximum(place.high, 0) - np.clip(place.low, min(floor, 0), 0)
        weights = (place.influence if place.influence.any() else 1) * (widths > 0)
        # The geometric mean, so that the few wide channels do not hide the many narrow ones.
        typical = np.exp(np.average(np.log(widths + 1e-30), weights=weights)) if weights.any() else np.inf
        if maker and widths.max() > UNEVEN * typical:
            share = f"about {typical / step:.2g} of its 255 steps"
            return Cause("uneven channels", f"{extent}, but the channels that matter get {share}.")
        if -np.inf < floor < 0 and width(span) > WASTEFUL * (max(span.high, 0) - floor):
            waste = f"{(floor - span.low) / width(span):.0%} of its steps lie below {floor:.2g}"
            return Cause("negative tail", f"{extent}, but {waste}, where the activation after it is flat.")
        if width(span) > RARE * place.local.signal > 0:
            return Cause(
                "outliers", f"{extent} for a few rare values; a typical one is {place.local.signal:.2g}."
            )
    return Cause("rounding", f"{extent} and is rounded to steps of {step:.3g}, with no single fault.")


def layer_of(graph: Graph, place: Place) -> Node | None:
    """The layer with weights that makes the place's largest error, perhaps through a fused activation."""
    node = graph.producer(place.local.tensor)
    if node and clamp_bounds(graph, node):
        node = graph.producer(node.inputs[0])
    return node if node and node.op in LEARNED else None
