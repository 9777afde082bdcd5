"""The pictures in the page of `apply`: errors and channel ranges before and after, and predictions."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from qsurgeon.commands.job import Job
from qsurgeon.data.subsets import spread
from qsurgeon.diagnosis.channels import channel_ranges
from qsurgeon.diagnosis.errors import TensorError, profile
from qsurgeon.graph.ir import Array
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import LEARNED
from qsurgeon.scoring.decoders import Detections
from qsurgeon.scoring.judge import Judge, Runner
from qsurgeon.scoring.precision import CONFIDENT

TONES = {"no passes": "before", "result": "after"}
TRACED_SAMPLES = 4
WORST_TENSORS = 3
PICTURES = 3
PICTURE_SIDE = 300
MOST_BOXES = 20


def errors_and_channels(job: Job, models: Mapping[str, Model]) -> dict[str, Any]:
    """For calibrated models by label. The worst tensors are those of the first."""
    pipeline = job.pipeline
    samples = spread(pipeline.samples, TRACED_SAMPLES)
    profiles = {
        label: profile(model, samples, format=pipeline.format, target=pipeline.target)
        for label, model in models.items()
    }
    # One tensor for each grid, since those that share a grid share their fault.
    ranked = sorted(next(iter(profiles.values())), key=lambda row: row.local)
    by_grid = sorted({row.step: row for row in ranked}.values(), key=lambda row: -row.local)
    worst = [row.tensor for row in by_grid[:WORST_TENSORS]]
    ranges = {
        label: channel_ranges(
            models[label].body, [r.tensor for r in rows if r.tensor in worst], pipeline.samples
        )
        for label, rows in profiles.items()
    }
    errors = [
        {"label": label, "tone": TONES[label], "points": _into_layers(models[label], rows)}
        for label, rows in profiles.items()
    ]
    channels = [
        {"tensor": name, "label": label, "tone": TONES[label], "low": low.tolist(), "high": high.tolist()}
        for name in worst
        for label, found in ranges.items()
        if name in found
        for low, high in [found[name]]
    ]
    # Pairs first, so that each stays on one row of the page.
    channels.sort(key=lambda entry: any(entry["tensor"] not in found for found in ranges.values()))
    caption = "The error in each learned layer's input, against the same model in float."
    return {"errors": errors, "errors_caption": caption, "channels": channels}


def _into_layers(model: Model, rows: Sequence[TensorError]) -> list[tuple[str, float]]:
    """The error in what the layers read. Elsewhere a range may clip, on purpose, what nothing depends on."""
    read = {layer.inputs[0] for layer in model.body.nodes(*LEARNED)}
    return [(row.tensor, row.accumulated) for row in rows if row.tensor in read]


def predictions(judge: Judge, runners: Mapping[str, Runner]) -> list[dict[str, Any]]:
    """A few evaluation images with what each runner predicts. The first runner is the float model."""
    rows = []
    count, reference = len(judge.samples), next(iter(runners.values()))
    for index in range(0, count, max(1, count // (4 * PICTURES))):
        picture, expected = judge.samples.picture(index), judge.predictions(reference, index)
        if picture is None or expected is None or len(rows) == PICTURES:
            break
        if isinstance(expected, Detections) and not (expected.scores > CONFIDENT).any():
            continue
        zoom = PICTURE_SIDE / max(picture.shape[:2])
        width, height = (max(1, round(side * zoom)) for side in picture.shape[1::-1])
        shown = cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)
        panels = [
            {"label": label, "boxes": [], "mask": None}
            | _panel(judge.predictions(runner, index), zoom, judge.class_names)
            for label, runner in runners.items()
        ]
        rows.append(
            {"image": _uri(shown[..., ::-1], "jpeg"), "width": width, "height": height, "panels": panels}
        )
    return rows


def _panel(found: Detections | Array, zoom: float, names: Sequence[str]) -> dict[str, Any]:
    def name(kind: int) -> str:
        return names[kind] if 0 <= kind < len(names) else f"class {kind}"

    if isinstance(found, Detections):
        sure = found.take(found.scores > CONFIDENT)
        boxes = []
        for index, (left, top, right, bottom) in enumerate(np.rint(sure.boxes[:MOST_BOXES] * zoom).tolist()):
            kind = int(sure.classes[index])
            points = [] if sure.keypoints is None else np.rint(sure.keypoints[index, :, :2] * zoom).tolist()
            place = {"x": left, "y": top, "width": max(right - left, 0), "height": max(bottom - top, 0)}
            boxes.append(
                {**place, "kind": kind, "text": f"{name(kind)} {sure.scores[index]:.2f}", "points": points}
            )
        return {"boxes": boxes, "text": f"{len(sure.scores)} above {CONFIDENT}"}
    if found.ndim == 1:
        return {
            "text": ", ".join(f"{name(k)} ({found[k]:.3g})" for k in np.argsort(-found, kind="stable")[:3])
        }
    hues = (found.astype(np.int64) * 97 % 256).astype(np.uint8)
    overlay = np.dstack([cv2.applyColorMap(hues, cv2.COLORMAP_HSV), (found > 0).astype(np.uint8) * 140])
    small = cv2.resize(overlay, (PICTURE_SIDE, PICTURE_SIDE), interpolation=cv2.INTER_NEAREST)
    return {"mask": _uri(small, "png"), "text": f"{(found > 0).mean():.0%} foreground"}


def _uri(image: Array, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(cv2.imencode(f'.{kind}', image)[1].data).decode()}"
