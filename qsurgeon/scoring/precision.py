"""COCO's average precision for boxes and keypoints, over overlaps of 0.5 to 0.95 and all sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qsurgeon.data.labels import BODY_SHARE
from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Array
from qsurgeon.graph.runtime import Tensors
from qsurgeon.scoring.decoders import Detections, Size, area, box_iou, detect
from qsurgeon.scoring.metrics import Metric, chosen
from qsurgeon.scoring.tasks import TaskSpec

OVERLAPS = np.linspace(0.5, 0.95, 10).tolist()
RECALLS = np.linspace(0, 1, 101)
CONFIDENT = 0.3
"""The float model's boxes above this score stand in for labels."""
MOST_POSES = 20
COCO_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
HIT, EXCUSED = 1, 2


@dataclass(frozen=True)
class AveragePrecision(Metric):
    task: TaskSpec
    size: Size
    labelled: bool

    def predict(self, outputs: Tensors) -> Detections:
        iou = self.task.iou or (0.65 if self.labelled else 0.5)
        found = detect(chosen(outputs, self.task), self.size, self.task, iou)
        if self.task.kind != "pose":
            return found
        if found.keypoints is None or found.keypoints.shape[1:] != (self.task.keypoint_count, 3):
            raise Refused(
                f"Pose needs {self.task.keypoint_count} keypoints of (x, y, visibility) for each box, which "
                "the decoder did not give. Check task.decoder and task.keypoints."
            )
        return found.take(np.arange(len(found.scores))[:MOST_POSES])

    def expect(self, outputs: Tensors) -> Tensors:
        found = self.predict(outputs)
        found = found.take(found.scores > CONFIDENT)
        truth = {"boxes": found.boxes, "classes": found.classes, "crowd": np.zeros(len(found.boxes), bool)}
        if found.keypoints is not None:
            points = np.dstack([found.keypoints[..., :2], found.keypoints[..., 2] > 0.5])
            truth |= {"keypoints": points, "areas": area(found.boxes) * BODY_SHARE, "gain": np.ones(2)}
        return truth

    def measure(self, outputs: Tensors, truth: Tensors, position: int) -> Tensors:
        found, crowd = self.predict(outputs), truth["crowd"]
        if self.task.kind == "pose" and found.keypoints is not None:
            overlap = self._similarity(found.keypoints, truth)
            ignored = crowd | ~truth["keypoints"][..., 2].any(1)
        else:
            overlap = box_iou(found.boxes[:, None].astype(np.float64), truth["boxes"][None], crowd)
            ignored = crowd
        outcome = match(overlap * (found.classes[:, None] == truth["classes"]), ignored, crowd)
        # Agreement has one curve for all classes, since a class that is seen once or twice is all noise.
        keep = int(self.labelled)
        return {
            "scores": found.scores.astype(np.float32),
            "classes": found.classes.astype(np.int32) * keep,
            "outcome": outcome,
            "wanted": truth["classes"][~ignored].astype(np.int32) * keep,
        }

    def _similarity(self, keypoints: Array, truth: Tensors) -> Array:
        """Object keypoint similarity, in the original image's pixels."""
        count = self.task.keypoint_count
        sigmas = np.array(self.task.sigmas or (COCO_SIGMAS if count == 17 else [1 / count] * count))
        points, wanted = keypoints[:, None, :, :2], truth["keypoints"]
        shown = wanted[..., 2] > 0
        blank = shown.sum(1, keepdims=True) == 0
        # An object with no labelled keypoint excuses any pose within a box three times its size.
        low, high = truth["boxes"][:, None, :2], truth["boxes"][:, None, 2:]
        nearest = np.where(blank[..., None], points.clip(2 * low - high, 2 * high - low), wanted[..., :2])
        distance = np.square((points - nearest) / truth["gain"]).sum(-1)
        closeness = np.exp(-distance / (8 * sigmas**2 * (truth["areas"][:, None] + 1e-12)))
        return (closeness * (shown | blank)).sum(-1) / (shown | blank).sum(-1)

    def total(self, records: Sequence[Tensors], weights: Array) -> Array:
        scores, classes, outcome, wanted = (
            np.concatenate([record[key] for record in records])
            for key in ("scores", "classes", "outcome", "wanted")
        )
        image, owner = (
            np.repeat(np.arange(len(records)), [len(record[key]) for record in records])
            for key in ("scores", "wanted")
        )
        order = np.argsort(-scores, kind="stable")
        classes, outcome, image = classes[order], outcome[order], image[order]
        summed, present = np.zeros(len(weights)), np.zeros(len(weights))
        for label in np.unique(wanted):
            objects = weights[:, owner[wanted == label]].sum(1, dtype=np.float64)
            rows = np.flatnonzero(classes == label)
            step = max(1, 4_000_000 // (len(rows) + 1))  # resamples at a time, to bound memory
            for start in range(0, len(weights), step):
                some = slice(start, start + step)
                summed[some] += _precision(outcome[rows], image[rows], weights[some], objects[some])
            present += objects > 0
        return 100 * summed / np.maximum(present, 1)


def match(overlap: Array, ignored: Array, crowd: Array) -> Array:
    """For each box (best first) and each threshold: `HIT`, `EXCUSED` by an ignored object, or 0."""
    outcome = np.zeros((len(overlap), len(OVERLAPS)), np.uint8)
    rows, columns = np.nonzero(overlap >= OVERLAPS[0])
    values = overlap[rows, columns]
    order = np.lexsort((-columns, -values, ignored[columns], rows))
    pairs = list(zip(rows[order].tolist(), columns[order].tolist(), values[order].tolist(), strict=True))
    verdicts, reusable = np.where(ignored, EXCUSED, HIT).tolist(), crowd.tolist()
    for level, least in enumerate(OVERLAPS):
        pairs = [pair for pair in pairs if pair[2] >= least]
        taken, done = set(), -1
        for row, column, _ in pairs:
            if row != done and (column not in taken or reusable[column]):
                outcome[row, level], done = verdicts[column], row
                taken.add(column)
    return outcome


def _precision(outcome: Array, image: Array, weights: Array, objects: Array) -> Array:
    """One class's AP for each row of image weights. The curve only matters where a box matched."""
    matched = np.flatnonzero(outcome.any(1))
    result = np.zeros(len(weights))
    if not len(matched):
        return result
    seen = np.cumsum(weights[:, image[: matched[-1] + 1]], 1)[:, matched]
    weights = weights[:, image[matched]]
    for verdicts in outcome[matched].T:
        hits, excused = np.flatnonzero(verdicts == HIT), np.flatnonzero(verdicts == EXCUSED)
        right, tried = np.cumsum(weights[:, hits], 1, np.float64), seen[:, hits]
        if len(excused):
            before = np.cumsum(np.pad(weights[:, excused], ((0, 0), (1, 0))), 1)
            tried = tried - before[:, np.searchsorted(excused, hits)]
        best = np.maximum.accumulate((right / np.maximum(tried, 1))[:, ::-1], 1)[:, ::-1]
        reached = np.searchsorted(RECALLS, right / np.maximum(objects, 1)[:, None], "right")
        result += (best * np.diff(reached, axis=1, prepend=0)).sum(1)
    return result / (len(RECALLS) * len(OVERLAPS))
