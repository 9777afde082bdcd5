"""What a metric is, and those that are a ratio of sums: top-1, mIoU and a user's own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qsurgeon.data.labels import IGNORED
from qsurgeon.errors import Refused, suggestion
from qsurgeon.graph.ir import Array
from qsurgeon.graph.runtime import Tensors
from qsurgeon.scoring.decoders import Size
from qsurgeon.scoring.tasks import TaskSpec


class Metric(ABC):
    """Each sample is measured once. A bootstrap resample only weighs those records differently."""

    @abstractmethod
    def expect(self, outputs: Tensors) -> Tensors:
        """What to measure against when there are no labels, from the float model's outputs."""

    @abstractmethod
    def measure(self, outputs: Tensors, truth: Tensors, position: int) -> Tensors:
        """One sample's record, which must be small."""

    @abstractmethod
    def total(self, records: Sequence[Tensors], weights: Array) -> Array:
        """The score in 0..100 for each row of sample weights."""

    def parts(self, records: Sequence[Tensors]) -> dict[str, float]:
        return {}

    def predict(self, outputs: Tensors) -> Any:
        return None


class Mean(Metric):
    def total(self, records: Sequence[Tensors], weights: Array) -> Array:
        values = np.array([record["value"] for record in records], np.float64)
        return (weights * values).sum(1) / weights.sum(1)


@dataclass(frozen=True)
class Custom(Mean):
    function: Callable[..., float]

    def expect(self, outputs: Tensors) -> Tensors:
        return outputs

    def measure(self, outputs: Tensors, truth: Tensors, position: int) -> Tensors:
        value = np.asarray(self.function(outputs, truth, position))
        if value.size != 1 or value.dtype.kind not in "fiub" or not np.isfinite(value).all():
            raise Refused(f"The metric gave {value!r} for sample {position}. It must give one finite number.")
        return {"value": value.reshape(())}


def chosen(outputs: Tensors, task: TaskSpec) -> Tensors:
    for name in task.outputs or ():
        if name not in outputs:
            raise Refused(f"task.outputs names '{name}', which is not an output.{suggestion(name, outputs)}")
    return {name: outputs[name] for name in task.outputs} if task.outputs else outputs


def channel_axis(shape: tuple[int, ...], size: Size = (1, 1)) -> int:
    """Of a 4-D output: 1 or 3, whichever leaves a map shaped more like the input."""
    return 1 if _skew(shape[2:], size) <= _skew(shape[1:3], size) else 3


def _skew(sides: tuple[int, ...], size: Size) -> float:
    """How far a map's aspect ratio is from the input's, as a logarithm."""
    return float(abs(np.log(sides[0] / sides[1] * size[1] / size[0])))


@dataclass(frozen=True)
class Classes(Metric):
    """A metric of classes, which come from the first output unless the task has a function for them."""

    task: TaskSpec
    size: Size
    logit: bool
    """Whether a lone score is a logit rather than a probability."""

    def decoded(self, outputs: Tensors) -> Array | None:
        decoder = self.task.decoder
        return np.asarray(decoder(chosen(outputs, self.task), self.size)) if callable(decoder) else None


class Top1(Classes, Mean):
    def predict(self, outputs: Tensors) -> Array:
        if (scores := self.decoded(outputs)) is not None:
            return scores.reshape(-1)
        name, value = next(iter(chosen(outputs, self.task).items()))
        scores = value[0] if value.ndim > 1 else value
        if scores.size != max(scores.shape, default=1) or value.dtype.kind != "f":
            raise Refused(
                f"Classification needs a score per class, but '{name}' is {value.dtype} {value.shape}. "
                "Check task.kind, or name the right output in task.outputs."
            )
        scores = scores.reshape(-1)
        return scores if len(scores) > 1 else np.append((0 if self.logit else 1) - scores, scores)

    def expect(self, outputs: Tensors) -> Tensors:
        return {"class": np.array(self.predict(outputs).argmax())}

    def measure(self, outputs: Tensors, truth: Tensors, position: int) -> Tensors:
        return {"value": np.array(100 * (self.predict(outputs).argmax() == truth["class"]))}


@dataclass(frozen=True)
class MeanIou(Classes):
    numbered: bool = False
    """Whether a lone map holds class numbers although it is float."""

    def class_count(self, outputs: Tensors) -> int | None:
        """None where the output holds class numbers, which do not show it."""
        planes = self._planes(outputs)
        return None if self._holds_numbers(planes) else max(len(planes), 2)

    def predict(self, outputs: Tensors) -> Array:
        """The class of each input pixel."""
        import cv2

        planes = self._planes(outputs)
        if self._holds_numbers(planes):
            classes = np.rint(planes[0]).clip(0)
        else:
            classes = planes.argmax(0) if len(planes) > 1 else planes[0] > (0 if self.logit else 0.5)
        return cv2.resize(classes.astype(np.uint16), self.size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)

    def _holds_numbers(self, planes: Array) -> bool:
        return len(planes) == 1 and (self.numbered or planes.dtype.kind != "f" or callable(self.task.decoder))

    def _planes(self, outputs: Tensors) -> Array:
        """The first image's maps, as channels, rows and columns."""
        value = self.decoded(outputs)
        if value is not None:
            source, planes = "the decoder gave", value[None]
        else:
            source, value = "the first output is", next(iter(chosen(outputs, self.task).values()))
            if value.ndim == 4:
                planes = np.moveaxis(value, channel_axis(value.shape, self.size), 1)[0]
            else:
                planes = value[:1] if value.ndim == 3 else value[None]
        # A detector's table of cells is not shaped at all like the picture.
        if planes.ndim != 3 or min(planes.shape[1:]) < 2 or _skew(planes.shape[1:], self.size) > np.log(8):
            raise Refused(
                f"Segmentation needs a map of scores or classes, but {source} {value.shape}. "
                "Check task.kind, or name the right output in task.outputs."
            )
        return planes

    def expect(self, outputs: Tensors) -> Tensors:
        return {"mask": self.predict(outputs)}

    def measure(self, outputs: Tensors, truth: Tensors, position: int) -> Tensors:
        counted = truth["mask"] != IGNORED
        found, wanted = self.predict(outputs)[counted], truth["mask"][counted]
        count = int(max(found.max(initial=0), wanted.max(initial=0))) + 1
        both, a, b = (np.bincount(x, minlength=count) for x in (found[found == wanted], found, wanted))
        return {"both": both, "either": a + b - both}

    def total(self, records: Sequence[Tensors], weights: Array) -> Array:
        count = max(len(record["both"]) for record in records)
        both, either = (
            weights @ np.array([np.pad(r[key], (0, count - len(r[key]))) for r in records], np.float64)
            for key in ("both", "either")
        )
        return 100 * (both / np.maximum(either, 1)).sum(1) / np.maximum((either > 0).sum(1), 1)
