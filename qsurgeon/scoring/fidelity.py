"""A score that needs no task: how much of the float model's signal survives, kind by kind.

A group of like channels keeps `1 - squared error / signal`. The groups are multiplied, so dead scores
give zero however well the boxes beside them are kept, and small losses add up as they do in accuracy.
Where an output says which cells hold something, the other channels count only in those cells.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from qsurgeon.graph.ir import Array
from qsurgeon.graph.runtime import Tensors
from qsurgeon.scoring.channels import Group, Kind, Layout, as_table, find_layout, sigmoid
from qsurgeon.scoring.decoders import Detections, Misfit, Size, area, box_iou, corners, nms
from qsurgeon.scoring.metrics import Metric
from qsurgeon.scoring.tasks import TaskSpec

CONFIDENT_CELLS = 128
PLAIN_VALUES = 65536
QUIET = 1e-4
"""The least signal of a sample's scores, so that an output which finds nothing is not judged on noise."""
POINT_TOLERANCE = 0.1
"""A keypoint is lost when it moves by this share of its box's side."""
POOLED = ("confidence", "scores", "boxes", "points")
"""These have one unit in every output, so a level that sees few objects counts for little."""
FINAL = TaskSpec(kind="detection", decoder="nms")
Sums = tuple[float, float]
"""Squared error and signal."""


class Fidelity(Metric):
    def __init__(self, examples: Sequence[Tensors], size: Size) -> None:
        """`examples` are the float outputs of a few samples."""
        first = examples[0]
        self.listed = _listed_outputs(examples)
        self.layouts: dict[str, Layout] = {}
        self.plain: list[str] = []
        self.names: list[tuple[str, Kind]] = []
        for name, value in first.items():
            steady = value.size and all(example[name].shape == value.shape for example in examples)
            if name in self.listed:
                continue
            if steady and value.dtype.kind == "f":
                self.layouts[name] = find_layout([example[name] for example in examples], size)
            else:
                self.plain.append(name)
        self.shapes = {name: first[name].shape for name in self.layouts}
        for name, layout in self.layouts.items():
            self.names += [(f"{name}{group}", group.kind) for group in layout.groups]
        for name in self.plain:
            kind: Kind = "values" if first[name].dtype.kind == "f" else "indices"
            self.names.append((f"{name} {kind}", kind))
        if self.listed:
            kinds: list[Kind] = ["confidence", "boxes"]
            self.names += [(f"{', '.join(self.listed)} {kind}", kind) for kind in kinds]
            self.extras = [name for name in self.listed if first[name].ndim > 3]
            self.names += [(f"{name} values", "values") for name in self.extras]

    def expect(self, outputs: Tensors) -> Tensors:
        truth = {f"whole/{name}": outputs[name] for name in (*self.plain, *self.listed)}
        # An output may turn out to vary in size after all; on those samples it is left out.
        tables = {
            name: as_table(outputs[name], layout.axis)
            for name, layout in self.layouts.items()
            if outputs[name].shape == self.shapes[name]
        }
        sure = {n: c for n, table in tables.items() if (c := self.layouts[n].confidence(table)) is not None}
        for name, table in tables.items():
            guide = sure.get(name, next((c for c in sure.values() if len(c) == len(table)), None))
            if guide is None:
                cells = np.arange(0, len(table), table.size // PLAIN_VALUES | 1)
                weights = np.ones(len(cells))
            else:
                cells = np.argpartition(-guide, min(CONFIDENT_CELLS, len(guide) - 1))[:CONFIDENT_CELLS]
                weights = np.square(guide[cells], dtype=np.float64)
            truth |= {f"cells/{name}": cells, f"weights/{name}": weights, f"rows/{name}": table[cells]}
        return truth | {f"confidence/{name}": value for name, value in sure.items()}

    def measure(self, outputs: Tensors, truth: Tensors, position: int) -> Tensors:
        with np.errstate(all="ignore"):
            sums = np.array(list(self._sums(outputs, truth)), np.float64).reshape(-1, 2)
        sums[~np.isfinite(sums[:, 1])] = 0  # the float model itself overflowed
        return {"sums": np.where(np.isfinite(sums), sums, sums[:, 1:])}

    def _sums(self, outputs: Tensors, truth: Tensors) -> Iterator[Sums]:
        for name, layout in self.layouts.items():
            if f"rows/{name}" not in truth or outputs[name].shape != self.shapes[name]:
                yield from [(0, 0) if f"rows/{name}" not in truth else (1, 1)] * len(layout.groups)
                continue
            table = as_table(outputs[name], layout.axis)
            rows = table[truth[f"cells/{name}"]]
            for group in layout.groups:
                if group.kind == "confidence":
                    wanted = truth[f"confidence/{name}"]
                    yield _energy(layout.confidence(table) - wanted), _energy(wanted) + QUIET
                else:
                    yield _compare(group, layout, rows, truth[f"rows/{name}"], truth[f"weights/{name}"])
        for name in self.plain:
            yield _compare_plain(outputs[name], truth[f"whole/{name}"])
        if self.listed:
            found = {name: outputs[name] for name in self.listed}
            yield from _compare_lists(found, {n: truth[f"whole/{n}"] for n in self.listed}, self.extras)

    def total(self, records: Sequence[Tensors], weights: Array) -> Array:
        sums = np.einsum("rs,sgk->rgk", weights, np.array([record["sums"] for record in records]))
        result = np.full(len(weights), 100.0)
        # A ranking is a second view of the same values, not a second loss.
        kinds = ["values" if kind == "ranking" else kind for _, kind in self.names]
        for kind in dict.fromkeys(kinds):
            some = sums[:, [own == kind for own in kinds]]
            kept = _kept(some.sum(1, keepdims=True) if kind in POOLED else some)
            result *= (kept ** (1 / kept.shape[1])).prod(1)
        return result

    def parts(self, records: Sequence[Tensors]) -> dict[str, float]:
        kept = _kept(np.sum([record["sums"] for record in records], 0))
        return {name: 100 * float(value) for (name, _), value in zip(self.names, kept, strict=True)}


def _kept(sums: Array) -> Array:
    return np.maximum(1 - sums[..., 0] / np.maximum(sums[..., 1], 1e-30), 0)


def _energy(x: Array, weights: Array | None = None) -> float:
    return float(np.square(x).sum(dtype=np.float64) if weights is None else np.square(x).sum(1) @ weights)


def _box_error(iou: Array, weights: Array) -> Sums:
    """A box is lost at an overlap of one half, as it is for mAP."""
    return float(np.square(np.minimum(2 * (1 - iou), 1)) @ weights), float(weights.sum()) + QUIET


def _compare(group: Group, layout: Layout, rows: Array, expected: Array, weights: Array) -> Sums:
    a, b = (table[:, group.channels].astype(np.float64) for table in (rows, expected))
    if group.kind == "boxes":
        iou = box_iou(a, b) if layout.corners else box_iou(corners(a), corners(b))
        return _box_error(np.where((a == b).all(1), 1, iou), weights)
    if group.kind == "points":
        boxes = expected[:, :4] if layout.corners else corners(expected)
        slip = np.square(a - b).mean(1) / (POINT_TOLERANCE**2 * np.abs(area(boxes)) + 1e-12)
        return float(np.minimum(slip, 1) @ weights), float(weights.sum()) + QUIET
    if group.kind == "values":
        signal = _energy(b - layout.centre[group.channels], weights) + 1e-3 * _energy(b, weights)
        return _energy(a - b, weights), signal
    if group.kind == "ranking":
        a, b = (np.exp(x - np.logaddexp.reduce(x, 1, keepdims=True)) - 1 / x.shape[1] for x in (a, b))
        return _energy(a - b), _energy(b)
    if layout.logits[group.channels[0]]:
        a, b = sigmoid(a), sigmoid(b)
    return _energy(a - b, weights), _energy(b, weights) + QUIET


def _compare_plain(found: Array, wanted: Array) -> Sums:
    """Element by element; what only one side has is wrong."""
    size = max(found.size, wanted.size)
    a, b = (np.pad(x.reshape(-1), (0, size - x.size)) for x in (found, wanted))
    if wanted.dtype.kind == "f":
        return _energy(a - b), _energy(b)
    # In a map of classes, the background that both agree on would drown the rest.
    return float(np.sum(a != b)), max(float(np.sum((a != 0) | (b != 0))), 1)


def _final(outputs: Tensors) -> Detections:
    return nms(outputs, (1, 1), FINAL)


def _listed_outputs(examples: Sequence[Tensors]) -> list[str]:
    """The outputs that list final detections, whose order and number mean nothing."""
    with suppress(Misfit):
        lists = [_final(example) for example in examples]
        scores, boxes = (np.concatenate([found[i] for found in lists]) for i in (1, 0))
        counts = [len(found.scores) for found in lists]
        ranked = all(map(_is_ranked, lists)) and any(len(np.unique(found.scores)) > 2 for found in lists)
        proper = ((scores >= 0) & (scores <= 1)).all() and (
            boxes[:, 2:] >= boxes[:, :2]
        ).sum() >= boxes.size * 0.45
        # Only the shapes show that a list varies or is empty: a row of 7 class scores also decodes to none.
        varying = {
            name
            for name, first in examples[0].items()
            if not first.size or any(example[name].shape != first.shape for example in examples)
        }
        if proper and (ranked or (varying and (len(set(counts)) > 1 or not counts[0]))):
            return [
                name
                for name, first in examples[0].items()
                if name in varying or counts[0] in first.shape[:2] or first.shape[-1:] == (7,)
            ]
    return []


def _is_ranked(found: Detections) -> bool:
    """Whether scores fall, at least within each run of one class."""
    same = np.diff(found.classes) == 0
    falling = np.diff(found.scores) <= 0
    return bool(falling.all() or (falling[same].all() and (np.diff(found.classes) >= 0).all()))


def _compare_lists(outputs: Tensors, expected: Tensors, extras: list[str]) -> Iterator[Sums]:
    from scipy.optimize import linear_sum_assignment

    found, wanted = _final(outputs), _final(expected)
    iou = np.nan_to_num(box_iou(found.boxes[:, None], wanted.boxes[None]))
    iou[(found.boxes[:, None] == wanted.boxes[None]).all(-1)] = 1
    iou *= (found.classes[:, None] == wanted.classes) & (iou >= 0.5)
    ours, theirs = linear_sum_assignment(iou * np.outer(found.scores, wanted.scores), maximize=True)
    paired = iou[ours, theirs] > 0
    ours, theirs = ours[paired], theirs[paired]
    # Squared, because the many weak boxes near the cut-off come and go without harm.
    a, b = np.square(found.scores), np.square(wanted.scores)
    missed = _energy(np.delete(a, ours)) + _energy(np.delete(b, theirs))
    yield _energy(a[ours] - b[theirs]) + missed, _energy(b) + QUIET
    yield _box_error(iou[ours, theirs], b[theirs])
    for name in extras:  # a mask or keypoints for each box
        x, y = (
            v[0] if v.shape[1] == len(d.scores) else v
            for v, d in ((outputs[name], found), (expected[name], wanted))
        )
        yield _compare_plain(x[ours], y[theirs])
