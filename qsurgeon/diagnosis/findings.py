"""From places and their causes to findings, the most harmful first."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qsurgeon.diagnosis.causes import FIXES, Cause, find_cause, layer_of, unlike_text
from qsurgeon.diagnosis.errors import ErrorMeter
from qsurgeon.diagnosis.harm import measure_harm
from qsurgeon.diagnosis.places import UNLIKE, Place, maker_of
from qsurgeon.graph.decode import decode_nodes
from qsurgeon.graph.intervals import estimate
from qsurgeon.graph.ir import Graph, Node
from qsurgeon.graph.kinds import estimated_ranges, find_kinds, width
from qsurgeon.graph.model import Model, hull
from qsurgeon.graph.origins import origins
from qsurgeon.graph.pixels import find_coordinates, image_of
from qsurgeon.graph.runtime import Tensors

ALARM = 3.0
"""The points of fidelity from which a finding is an alarm."""
NEGLIGIBLE = 0.1
DEAD_SHARE = 0.05
MEASURED = 8
"""How many places of the learned part have their harm measured one by one; half as many of the decode."""


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    alarm: bool
    place: str | None = None
    """The node where it is worst."""
    fix: str | None = None
    """The pass that repairs it."""
    harm: float | None = None
    """The points of fidelity lost to these tensors' errors alone; None if not measured."""
    tensors: tuple[str, ...] = ()
    """Worst first."""


@dataclass(frozen=True)
class RankedPlace:
    place: str
    tensor: str
    cause: str
    harm: float
    """The points of fidelity lost to this place's error alone."""


def _finding(
    kind: str, place: str, text: str, tensors: Sequence[str], harm: float | None, alarm: bool
) -> Finding:
    fix, advice = FIXES[kind]
    return Finding(kind, f"{place} {text} {advice}", alarm, place, fix, harm, tuple(tensors))


def after_passes(finding: Finding, passes: Collection[str]) -> Finding:
    """The finding without advice to add a pass that has already run."""
    if finding.fix not in passes:
        return finding
    left = f"{finding.fix} has already run; the int16 format has finer steps."
    return replace(finding, message=finding.message.removesuffix(FIXES[finding.kind][1]) + left, fix=None)


def measured_findings(
    original: Graph, model: Model, meter: ErrorMeter, places: list[Place], samples: Sequence[Tensors]
) -> tuple[list[Finding], list[RankedPlace]]:
    body = model.body
    causes = {place.tensor: find_cause(body, place) for place in places}
    places = _blame_inputs(body, places, causes)
    # Several places may each lose everything, and this order breaks the tie: the last join comes first.
    decode = [place for place in reversed(places) if place.in_decode]
    learned = sorted((place for place in places if not place.in_decode), key=lambda place: -place.estimate)
    # Each join of unlike values is a finding of its own. Other causes recur along the network.
    groups: dict[tuple[str, str], list[Place]] = {}
    for place in (*decode, *learned):
        kind = causes[place.tensor].kind
        groups.setdefault((kind, place.tensor if kind == "unlike values" else ""), []).append(place)
    singles = [*(group[0] for group in groups.values()), *learned[:MEASURED]]
    singles += sorted(decode, key=lambda place: -place.local.local)[: MEASURED // 2]
    trials = {("", place.tensor): place.members for place in singles}
    trials |= {key: [name for place in group for name in place.members] for key, group in groups.items()}
    harms = {key: round(harm, 2) for key, harm in measure_harm(model, meter, samples, trials).items()}
    alone = {p.tensor: harms["", p.tensor] for p in (*decode, *learned) if ("", p.tensor) in harms}
    findings = []
    for key in sorted((key for key in groups if harms[key] >= NEGLIGIBLE), key=lambda key: -harms[key]):
        tensors = sorted((place.tensor for place in groups[key]), key=lambda tensor: -alone.get(tensor, -1))
        (kind, text), harm = causes[tensors[0]], harms[key]
        cost = f"It is the worst of {len(tensors)} such tensors, which cost" if tensors[1:] else "That costs"
        text = f"{text} {cost} {harm:.1f} points of fidelity."
        findings.append(
            _finding(kind, maker_of(original, body, tensors[0]), text, tensors, harm, harm >= ALARM)
        )
    ranked = [
        RankedPlace(maker_of(original, body, tensor), tensor, causes[tensor].kind, harm)
        for tensor, harm in sorted(alone.items(), key=lambda item: -item[1])
    ]
    steps = {name: meter.steps[name] for name in body.outputs if name in meter.steps}
    return [
        *findings,
        *_coarse_boxes(original, body, steps),
        *_dead_channels(original, body, learned),
    ], ranked


def _blame_inputs(body: Graph, places: list[Place], causes: dict[str, Cause]) -> list[Place]:
    """A wide input channel has small weights, which round away. Count that error where it is caused."""
    kept = {place.tensor: place for place in places}
    owners = {name: place.tensor for place in places for name in place.members}
    for place in places:
        layer = layer_of(body, place) if causes[place.tensor].kind == "weight error" else None
        source = kept.get(owners.get(layer.inputs[0], "")) if layer else None
        if source and causes[source.tensor].kind == "uneven channels":
            members, estimate = source.members + place.members, source.estimate + place.estimate
            kept[source.tensor] = replace(source, members=members, estimate=estimate)
            del kept[place.tensor]
    return list(kept.values())


def structural_findings(original: Graph, body: Graph) -> list[Finding]:
    """What shows without data. Its numbers are estimates from the operators and constants."""
    ranges, findings = estimated_ranges(body), []
    nested: set[Node] = set()
    for node in reversed(decode_nodes(body)):
        if node.op != "Concat" or node in nested:
            continue
        if kinds := find_kinds(body, node.output, ranges, UNLIKE):
            nested.update(body.ancestors([node.output], origins(body, node.output)))
            step = width(hull(*kinds.ranges)) / 255
            lost = min(map(width, kinds.ranges)) < 16 * step
            text = f"{unlike_text(kinds, step)} These ranges are estimates."
            place = maker_of(original, body, node.output)
            findings.append(_finding("unlike values", place, text, [node.output], None, lost))
    findings.sort(key=lambda finding: not finding.alarm)
    return findings + _coarse_boxes(
        original, body, {name: width(ranges[name]) / 255 for name in body.outputs}
    )


def _coarse_boxes(original: Graph, body: Graph, steps: dict[str, float]) -> list[Finding]:
    image, findings = image_of(body), []
    intervals = estimate(body)
    for name, step in steps.items():
        if image and step >= 1 and find_coordinates(body, name, image, intervals[name]):
            text = f"outputs coordinates in pixels, which int8 moves in steps of about {step:.2g} pixels."
            findings.append(
                _finding("coarse boxes", maker_of(original, body, name), text, [name], None, step >= 2)
            )
    return findings


def _dead_channels(original: Graph, body: Graph, places: list[Place]) -> list[Finding]:
    """Channels that carry something in float and are a constant zero in int8."""
    dead = {}
    for place in places:
        peaks = np.maximum(place.high, -place.low)
        count = int(np.count_nonzero((peaks > 0) & (peaks < place.step / 2)))
        if count >= DEAD_SHARE * len(peaks):
            dead[place.tensor] = count, len(peaks)
    if not dead:
        return []
    tensors = sorted(dead, key=lambda tensor: -dead[tensor][0] / dead[tensor][1])
    total = sum(count for count, _ in dead.values())
    text = "has {} of {} channels that never reach half a step, and so are always 0 in int8.".format(
        *dead[tensors[0]]
    )
    text += f" There are {total} such channels in {len(dead)} tensors." if len(dead) > 1 else ""
    return [_finding("dead channels", maker_of(original, body, tensors[0]), text, tensors, None, False)]
