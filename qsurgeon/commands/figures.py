"""The pictures in the page of `apply`: errors and channel ranges before and after, and predictions."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from qsurgeon.commands.job import Job
from qsurgeon.data.subsets import spread
from qsurgeon.diagnosis.channels import channel_ranges
from qsurgeon.diagnosis.errors import mean_square
from qsurgeon.graph.ir import Array
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import LEARNED
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.pipeline import Pipeline
from qsurgeon.progress import track
from qsurgeon.scoring.decoders import Detections
from qsurgeon.scoring.judge import Judge, Runner
from qsurgeon.scoring.precision import CONFIDENT
from qsurgeon.tflite.inner import Trace

TONES = {"no passes": "before", "result": "after"}
TRACED_SAMPLES = 3
WORST_TENSORS = 3
PICTURES = 3
PICTURE_SIDE = 300
MOST_BOXES = 20


class LayerInput(NamedTuple):
    tensor: str
    error: float
    step: float
    """Both as shares of the float tensor's root mean square."""


def errors_and_channels(job: Job, models: Mapping[str, Model]) -> dict[str, Any]:
    """For calibrated models by label. The worst tensors are those with the coarsest steps in the first."""
    traced = {label: _layer_inputs(model, job.pipeline) for label, model in models.items()}
    errors = [
        {"label": label, "tone": TONES[label], "points": [(row.tensor, row.error) for row in rows]}
        for label, rows in traced.items()
    ]
    everywhere = set.intersection(*(set(model.body.activations()) for model in models.values()))
    ranked = sorted(next(iter(traced.values())), key=lambda row: -row.step)
    worst = [row.tensor for row in ranked if row.tensor in everywhere][:WORST_TENSORS]
    ranges = {
        label: channel_ranges(model.body, worst, job.pipeline.samples) for label, model in models.items()
    }
    channels = [
        {"tensor": name, "label": label, "tone": TONES[label], "low": low.tolist(), "high": high.tolist()}
        for name in worst
        for label, found in ranges.items()
        for low, high in [found[name]]
    ]
    caption = "The error in each learned layer's input, against the same model in float."
    return {"errors": errors, "errors_caption": caption, "channels": channels}


def _layer_inputs(model: Model, pipeline: Pipeline) -> list[LayerInput]:
    """Only what the layers read: elsewhere a range may clip, on purpose, what nothing depends on."""
    trace = Trace(model, format=pipeline.format, target=pipeline.target)
    values = trace.program.values
    read = dict.fromkeys(layer.inputs[0] for layer in model.body.nodes(*LEARNED))
    if not (names := [name for name in read if name in values]):
        return []
    floats = Session(model.body, names)

    def energies(sample: Tensors) -> list[tuple[float, float]]:
        expected, actual = floats(sample), trace(sample, names)
        return [(mean_square(expected[n]), mean_square(actual[n] - expected[n])) for n in names]

    samples = spread(pipeline.samples, TRACED_SAMPLES)
    found = np.sqrt(np.mean([energies(s) for s in track(samples, "Tracing errors", len(samples))], axis=0))
    return [
        LayerInput(name, error / signal, values[name].tensor.scale / signal)
        for name, (signal, error) in zip(names, found.tolist(), strict=True)
        if signal
    ]


def predictions(judge: Judge, runners: Mapping[str, Runner]) -> list[dict[str, Any]]:
    """A few evaluation images with what each runner predicts. The first runner is the float model."""
    rows: list[dict[str, Any]] = []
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
        panels: list[dict[str, Any]] = [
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
