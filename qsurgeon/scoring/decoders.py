"""From a detector's outputs to boxes in input pixels. Each drops hopeless cells first, to stay cheap."""

from collections.abc import Callable
from functools import cache
from math import ceil
from typing import NamedTuple

import numpy as np

from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Array
from qsurgeon.graph.runtime import Tensors
from qsurgeon.scoring.tasks import TaskSpec

Size = tuple[int, int]
"""The input's height and width."""

LEAST_SCORE = 0.001
MOST_BOXES = 100
STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32), (8, 16))


class Detections(NamedTuple):
    boxes: Array
    """N x 4: left, top, right and bottom."""
    scores: Array
    classes: Array
    keypoints: Array | None = None
    """N x K x 3: x, y and visibility."""
    class_count: int | None = None
    """How many classes the model has, where the outputs show it."""

    def take(self, rows: Array) -> "Detections":
        keypoints = None if self.keypoints is None else self.keypoints[rows]
        return Detections(
            self.boxes[rows], self.scores[rows], self.classes[rows], keypoints, self.class_count
        )


class Misfit(Exception):
    """Raised with the form that a decoder expected."""


def detect(outputs: Tensors, size: Size, task: TaskSpec, iou: float) -> Detections:
    """The best boxes of the first image in the batch, best first."""
    with np.errstate(over="ignore", invalid="ignore"):
        if callable(task.decoder):
            found = _from_function(task.decoder(outputs, size))
        else:
            try:
                found = DECODERS[str(task.decoder)](outputs, size, task)
            except Misfit as form:
                shapes = {name: value.shape for name, value in outputs.items()}
                raise Refused(
                    f"The decoder '{task.decoder}' expects {form}, but the outputs are {shapes}. "
                    "Check the task's decoder, outputs, classes and keypoints."
                ) from None
    rows = np.flatnonzero((found.scores > LEAST_SCORE) & np.isfinite(found.boxes).all(1))
    found = found.take(rows[np.argsort(-found.scores[rows], kind="stable")[:1500]])
    if task.normalized:
        scale = np.array([size[1], size[0], 1], np.float32)
        keypoints = None if found.keypoints is None else found.keypoints * scale
        found = found._replace(boxes=found.boxes * np.tile(scale[:2], 2), keypoints=keypoints)
    return found.take(
        np.arange(len(found.scores))[:MOST_BOXES] if task.decoder == "nms" else _nms(found, iou)
    )


def _nms(found: Detections, iou: float) -> Array:
    import cv2

    boxes = np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]]).astype(np.float64)
    scores, classes = found.scores.astype(np.float32), found.classes.astype(np.int32)
    # A box is only suppressed by better ones, and the cost is quadratic, so try the best few first.
    for count in (200, 500, len(boxes)):
        kept = cv2.dnn.NMSBoxesBatched(boxes[:count], scores[:count], classes[:count], 0, iou)  # type: ignore[arg-type]
        if len(kept) >= MOST_BOXES or count >= len(boxes):
            break
    return np.array(kept, np.intp)[:MOST_BOXES]


def _from_function(result: tuple[Array, ...]) -> Detections:
    try:
        boxes, scores, classes, keypoints, count = Detections(*result)  # type: ignore[arg-type]
        scores = np.asarray(scores, np.float32).reshape(-1)
        boxes, classes = np.reshape(boxes, (len(scores), 4)), np.reshape(classes, len(scores)).astype(int)
    except (TypeError, ValueError) as error:
        raise Refused(
            f"The decoder must return N x 4 boxes, N scores, N classes and perhaps keypoints: {error}."
        ) from error
    return Detections(boxes, scores, classes, None if keypoints is None else np.asarray(keypoints), count)


def _table(outputs: Tensors, form: str) -> Array:
    """The first output that has rows and columns for each image."""
    for value in outputs.values():
        if value.ndim == 3:
            return value[0]
    raise Misfit(form)


def _class_count(columns: int, task: TaskSpec) -> int:
    """How many of the columns after the box are scores. Mask coefficients and the like may follow."""
    spare = columns - 3 * task.keypoint_count
    count = task.class_count or spare
    if not 0 < count <= spare:
        raise Misfit(f"room for {max(count, 1)} class score(s) and {task.keypoint_count} keypoints")
    return count


def _keypoints(rows: Array, task: TaskSpec) -> Array | None:
    count = task.keypoint_count
    return rows[:, -3 * count :].reshape(-1, count, 3) if count else None


def _best(boxes: Array, scores: Array, keypoints: Array | None = None) -> Detections:
    classes = scores.argmax(1)
    return Detections(boxes, scores[np.arange(len(scores)), classes], classes, keypoints, scores.shape[1])


def corners(boxes: Array) -> Array:
    """From centre and size."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2])


def _strides(size: Size, count: float) -> tuple[int, ...]:
    """The usual strides that give an input `count` cells; none if there are no such."""
    fitting = (c for c in STRIDES if sum(ceil(size[0] / s) * ceil(size[1] / s) for s in c) == count)
    return next(fitting, ())


@cache
def _grid(size: Size, count: int) -> Array:
    """The column, row and stride of each of `count` cells."""
    if not (strides := _strides(size, count)):
        raise Misfit(f"one row per cell of a {size[0]}x{size[1]} input at strides such as {STRIDES[0]}")
    cells = [(x, y, s) for s in strides for y in range(ceil(size[0] / s)) for x in range(ceil(size[1] / s))]
    return np.array(cells, np.float32)


def _is_turned(table: Array, size: Size) -> bool:
    """Whether the cells are the columns. A cell has one anchor or three."""
    down, across = (any(_strides(size, count / anchors) for anchors in (1, 3)) for count in table.shape)
    return table.shape[1] > len(table) and (across if down != across else table.shape[1] > 1000)


def _with_objectness(
    outputs: Tensors, size: Size, task: TaskSpec, boxes: Callable[[Array, Array], Array]
) -> Detections:
    form = "an output of [batch, cells, 4 + 1 + classes]"
    table = _table(outputs, form)
    if _is_turned(table, size):
        raise Misfit(form)
    count = _class_count(table.shape[1] - 5, task)
    live = np.flatnonzero(table[:, 4] > LEAST_SCORE)
    rows = table[live]
    found = _best(corners(boxes(rows, live)), rows[:, 5 : 5 + count], _keypoints(rows, task))
    return found._replace(scores=found.scores * rows[:, 4])


def yolov5(outputs: Tensors, size: Size, task: TaskSpec) -> Detections:
    return _with_objectness(outputs, size, task, lambda rows, _: rows)


def yolox(outputs: Tensors, size: Size, task: TaskSpec) -> Detections:
    def boxes(rows: Array, live: Array) -> Array:
        grid = _grid(size, len(_table(outputs, "")))[live]
        return np.hstack([rows[:, :2] + grid[:, :2], np.exp(rows[:, 2:4])]) * grid[:, 2:]

    return _with_objectness(outputs, size, task, boxes)


def _scored_rows(table: Array, task: TaskSpec) -> Detections:
    count = _class_count(table.shape[1] - 4, task)
    rows = table[np.flatnonzero(table[:, 4 : 4 + count].max(1) > LEAST_SCORE)]
    return _best(rows[:, :4], rows[:, 4 : 4 + count], _keypoints(rows, task))


def yolov8(outputs: Tensors, size: Size, task: TaskSpec) -> Detections:
    form = "an output of [batch, 4 + classes, cells]"
    table = _table(outputs, form).T
    if _is_turned(table, size):  # some exporters transpose it
        table = table.T
    found = _scored_rows(table, task)
    return found._replace(boxes=corners(found.boxes))


def xyxy(outputs: Tensors, size: Size, task: TaskSpec) -> Detections:
    form = "[batch, cells, 4 + classes], or boxes [batch, cells, 4] and scores [batch, cells, classes]"
    if len(outputs) == 1:
        return _scored_rows(_table(outputs, form), task)
    tables = [value[0].reshape(value.shape[1], -1) for value in outputs.values() if value.ndim > 1]
    if len(tables) == 2:
        boxes, scores = sorted(tables, key=lambda table: table.shape[1] != 4)
        scores = scores if len(scores) == len(boxes) else scores.T
        if boxes.shape[1] == 4 and len(scores) == len(boxes):
            return _scored_rows(np.hstack([boxes, scores]), task)
    raise Misfit(form)


def nanodet(outputs: Tensors, size: Size, task: TaskSpec) -> Detections:
    tables = [value[0] for value in outputs.values() if value.ndim == 3]
    levels = sorted(tables, key=len, reverse=True)  # stable, so a level's scores stay before its distances
    if len(tables) == 1:
        scores, bins = tables[0][:, :-32], tables[0][:, -32:]
    elif tables and [len(t) for t in levels[0::2]] == [len(t) for t in levels[1::2]]:
        scores, bins = np.vstack(levels[0::2]), np.vstack(levels[1::2])
    else:
        scores = bins = np.empty((0, 0))
    if not scores.size or bins.shape[1] % 4:
        raise Misfit("[batch, cells, classes + 32], or each level's scores and then its distance bins")
    grid = _grid(size, len(scores))
    odds = bins.reshape(-1, bins.shape[1] // 4)
    odds = np.exp(np.minimum(odds, 80))
    steps = np.arange(odds.shape[1], dtype=np.float32)
    sides = ((odds @ steps) / (odds @ np.ones_like(steps))).reshape(-1, 4)
    centres = grid[:, :2] + (0 if len(tables) == 1 else 0.5)  # NanoDet-Plus, with one output, has no offset
    return _best(np.hstack([centres - sides[:, :2], centres + sides[:, 2:]]) * grid[:, 2:], scores)


def nms(outputs: Tensors, size: Size, task: TaskSpec) -> Detections:
    """Final boxes, as one table or as separate boxes, scores and classes."""
    form = "rows of (x1, y1, x2, y2, score, class), or those as separate outputs"
    tables = {
        n: v for n, v in outputs.items() if v.ndim in (2, 3) and v.shape[-1] >= 4 and v.dtype.kind == "f"
    }
    if not tables:
        raise Misfit(form)
    name = min(tables, key=lambda n: (-tables[n].ndim, tables[n].shape[-1] > 7, tables[n].shape[-1]))
    batched = tables[name].ndim == 3
    table = tables[name][0] if batched else tables[name]
    lists = {
        key: (value[0] if batched else value).reshape(-1)
        for key, value in outputs.items()
        if value.shape in (tables[name].shape[:-1], (*tables[name].shape[:-1], 1))
        and "num" not in key.lower()
    }
    if table.shape[1] == 7 and not batched:  # (image, x1, y1, x2, y2, class, score)
        table = table[table[:, 0] == 0]
        return Detections(table[:, 1:5], table[:, 6], table[:, 5].astype(int))
    labels = [
        k for k, v in lists.items() if v.dtype.kind != "f" or "class" in k.lower() or "label" in k.lower()
    ]
    columns = [*table.T[4:6], *(v for k, v in lists.items() if k not in labels), *(lists[k] for k in labels)]
    if not columns or columns[0].dtype.kind != "f":
        raise Misfit(form)
    classes = columns[1].astype(int) if len(columns) > 1 else np.zeros(len(table), int)
    count = task.keypoint_count
    points = [v[0] if batched else v for v in outputs.values() if count and v.shape[-2:] == (count, 3)]
    if count and not points and table.shape[1] < 6 + 3 * count:
        raise Misfit(f"{count} keypoints after each row's class, or as an output of [..., {count}, 3]")
    return Detections(table[:, :4], columns[0], classes, points[0] if points else _keypoints(table, task))


DECODERS = {decoder.__name__: decoder for decoder in (yolox, yolov5, yolov8, nanodet, xyxy, nms)}


def box_iou(a: Array, b: Array, crowd: Array | bool = False) -> Array:
    """Of boxes that broadcast together. Where `b` is a crowd, the share of `a` that lies in it."""
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    both = np.maximum(width, 0) * np.maximum(height, 0)
    return both / np.maximum(area(a) + np.where(crowd, 0, area(b) - both), 1e-12)


def area(boxes: Array) -> Array:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
