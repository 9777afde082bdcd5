"""A starter recipe for a model, with everything that the graph does not settle marked."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from qsurgeon.commands.job import InputShape, input_files, model_name
from qsurgeon.commands.result import save_described
from qsurgeon.data.images import Canvas
from qsurgeon.errors import Refused
from qsurgeon.graph.intake import intake
from qsurgeon.graph.ir import UNKNOWN, Graph, TensorType
from qsurgeon.graph.ops import ARITHMETIC
from qsurgeon.graph.reading import Source, read_model
from qsurgeon.graph.runtime import Session, Tensors, noise
from qsurgeon.output import FORMAT_VERSION
from qsurgeon.recipe import Recipe, load_recipe, summary
from qsurgeon.scoring.decoders import detect
from qsurgeon.scoring.tasks import DECODER_NAMES, TaskSpec

TRIAL_SIDE = 640
"""Stands in for an open height or width, only to learn the form of the outputs."""


class Setting(NamedTuple):
    key: str
    """With its section before a dot."""
    value: Any
    """None if there is not even a guess."""
    remark: str = ""
    sure: bool = False


@dataclass(frozen=True)
class Starter:
    name: str
    settings: list[Setting]

    @property
    def text(self) -> str:
        """The recipe as YAML."""
        lines = [
            f"# A recipe for {json.dumps(self.name)}. The model does not settle the lines marked CHECK.",
            "# `qsurgeon passes` lists the passes; `qsurgeon passes --schema` prints a schema for editors.",
            "passes:",
        ]
        default = load_recipe("default")
        for rewrite, step in zip(default.passes, default.to_dict()["passes"], strict=True):
            lines.append(f"  - {_written(step):<20} # {summary(type(rewrite))}")
        opened = None
        for key, value, remark, sure in self.settings:
            section, _, name = key.rpartition(".")
            if section != opened:
                lines += ["", f"{section}:"] if section else [""]
                opened = section
            entry = f"{'  ' * bool(section)}{'# ' * (value is None)}{name}: {_written(value)}"
            lines.append(f"{entry:<24} # {'' if sure else 'CHECK: '}{remark}" if remark else entry)
        lines += ["", "# Relative to this file; --calib, --eval and --labels override them."]
        return "\n".join([*lines, "# data: {calib: calib/, eval: val/, labels: val.json}", ""])

    def to_json(self) -> dict[str, Any]:
        settings = [setting._asdict() for setting in self.settings]
        return {"format_version": FORMAT_VERSION, "command": "init", "model": self.name, "settings": settings}


def init(
    model: Source, *, output: str | Path | None = None, input_shape: InputShape | None = None
) -> Starter:
    """Draft a recipe from the graph and its metadata.

    With `output`, write it there, and what was found to the same name with `.json` added.
    """
    proto = read_model(model)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    given = Recipe().override(input_shape=input_shape).settings.input_shape
    shapes, settings = (
        (given, [Setting("input_shape", given, sure=True)]) if given else _shapes(proto, metadata)
    )
    graph = intake(proto, shapes).original
    canvas = Canvas.of(graph) if len(graph.inputs) == 1 else None
    known = "ultralytics" in metadata.get("author", "").lower() and metadata.get("task") != "classify"
    if canvas:
        settings += _input(graph, canvas, known)
    else:
        settings.append(Setting("input", None, "the model takes no single image, so give arrays.", sure=True))
    settings += _task(graph, canvas, metadata, known)
    result = Starter(model_name(model), settings)
    if output is not None:
        save_described(output, result.text.encode(), result.to_json(), input_files(model))
    return result


def _written(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


def _numbers(metadata: Mapping[str, str], key: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,5}", metadata.get(key, ""))]


def _shapes(proto: onnx.ModelProto, metadata: Mapping[str, str]) -> tuple[dict[str, Any], list[Setting]]:
    """Shapes to examine the model at, and what the recipe should say about them."""
    weights = {tensor.name for tensor in proto.graph.initializer}
    inputs = [v for v in proto.graph.input if v.name not in weights and v.type.tensor_type.elem_type]
    shapes, settings = {}, []
    for value in inputs:
        declared = TensorType.from_proto(value.type).shape or ()
        open_axes = [axis for axis, size in enumerate(declared) if axis and size in (UNKNOWN, 0)]
        stated = _numbers(metadata, "imgsz")
        if len(declared) == 4 and len(open_axes) == 2:
            sides = dict(zip(open_axes, stated if len(stated) == 2 else [TRIAL_SIDE] * 2, strict=True))
            shapes[value.name] = [sides.get(axis, max(size, 1)) for axis, size in enumerate(declared)]
            shape = shapes[value.name] if len(inputs) == 1 else shapes
            if len(stated) == 2:
                settings = [Setting("input_shape", shape, "from the model's metadata.", sure=True)]
            else:
                remark = (
                    f"the model leaves its size open. Give the one you deploy, as in {json.dumps(shape)}."
                )
                settings = [Setting("input_shape", None, remark)]
        elif len(declared) == 4 and (declared[0] > 1 or max(declared) < 64) and not settings:
            remark = f"the model declares {list(declared)}. If that is a placeholder, give the real size."
            settings = [Setting("input_shape", None, remark)]
    return shapes, settings


def _input(graph: Graph, canvas: Canvas, known: bool) -> Iterator[Setting]:
    if known:
        yield Setting("input.resize", "letterbox", "as Ultralytics does, which the metadata names.", True)
        for key, value in (("pad", 114), ("color", "rgb"), ("mean", 0), ("std", 255)):
            yield Setting(f"input.{key}", value, sure=True)
        return
    yield Setting("input.resize", "stretch", "or letterbox, letterbox-corner or center-crop, as in training.")
    if canvas.channels == 3:
        yield Setting("input.color", "rgb", "or bgr. A graph does not show its colour order.")
    if canvas.dtype.kind != "f":
        return
    if all(node.op in ARITHMETIC for node in graph.consumers(canvas.name)):
        yield Setting("input.mean", 0, "the graph begins with arithmetic, so it may normalise by itself.")
        yield Setting("input.std", 1, "255 if the model takes 0..1.")
    else:
        yield Setting("input.mean", 0, "on the 0..255 scale. ImageNet's is [123.675, 116.28, 103.53].")
        yield Setting(
            "input.std", 255, "1 if the model takes raw pixels. ImageNet's is [58.395, 57.12, 57.375]."
        )


def _task(graph: Graph, canvas: Canvas | None, metadata: Mapping[str, str], known: bool) -> list[Setting]:
    outputs = Session(graph)(noise(graph))
    first = next(iter(outputs.values()))
    seen = f"judging by the output of {list(first.shape)}."
    if len(outputs) == 1 and first.ndim in (2, 4) and first[0].size == first.shape[1] > 1:
        return [Setting("task.kind", "classification", seen)]
    if (
        canvas
        and len(outputs) == 1
        and first.ndim == 4
        and canvas.size in (first.shape[1:3], first.shape[2:])
    ):
        return [Setting("task.kind", "segmentation", seen)]
    if canvas and (task := _detection(graph, outputs, canvas, metadata)):
        remarks = {"decoder": f"{seen} The decoders are {', '.join(DECODER_NAMES)}."}
        sure = known and task["decoder"] == "yolov8" and metadata.get("task") in ("detect", "pose")
        return [
            Setting(f"task.{k}", v, remarks.get(k, ""), sure or k not in remarks) for k, v in task.items()
        ]
    return [Setting("task", None, "the outputs fit no built-in task. Without one, fidelity is the score.")]


def _detection(
    graph: Graph, outputs: Tensors, canvas: Canvas, metadata: Mapping[str, str]
) -> dict[str, Any] | None:
    """The task whose decoder the outputs look like, provided that it accepts them."""
    tables = [value[0] for value in outputs.values() if value.ndim == 3]
    task: dict[str, Any] = {"kind": "detection"}
    if graph.nodes("NonMaxSuppression", "TopK"):
        task["decoder"] = "nms"
    elif len(tables) > 1:
        task["decoder"] = "xyxy" if len(tables) == 2 else "nanodet"
    elif not tables:
        return None
    elif tables[0].shape[0] < tables[0].shape[1]:
        task["decoder"] = "yolov8"
    else:
        in_pixels = np.nanmax(tables[0][:, :2]) > min(canvas.size) / 2
        task["decoder"] = "yolov5" if in_pixels else "yolox"
    if (keypoints := _numbers(metadata, "kpt_shape"))[1:] == [3]:
        task |= {"kind": "pose", "keypoints": keypoints[0]}
    # Mask coefficients or an angle follow the scores, so the width of a row does not give their number.
    if metadata.get("task") in ("segment", "obb"):
        task["classes"] = len(re.findall(r"\d+: ['\"]", metadata.get("names", ""))) or None
    try:
        detect(outputs, canvas.size, TaskSpec(**task), 0.5)
    except (Refused, ValueError):
        return None
    return task
