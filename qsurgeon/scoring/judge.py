"""Scoring any number of variants of one model on the same samples."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qsurgeon.data.box_labels import read_coco, read_yolo
from qsurgeon.data.class_labels import class_folder, read_classes
from qsurgeon.data.labels import Labels
from qsurgeon.data.mask_labels import read_masks
from qsurgeon.data.samples import Samples, digest_of
from qsurgeon.data.spool import Spool
from qsurgeon.data.subsets import spaced
from qsurgeon.errors import Refused
from qsurgeon.graph.runtime import Tensors
from qsurgeon.parallel import imap
from qsurgeon.progress import track
from qsurgeon.scoring.fidelity import Fidelity
from qsurgeon.scoring.metrics import Custom, MeanIou, Metric, Top1, chosen
from qsurgeon.scoring.precision import CONFIDENT, AveragePrecision
from qsurgeon.scoring.score import Difference, Score, difference, resamples
from qsurgeon.scoring.tasks import TaskSpec

Runner = Callable[[Tensors], Tensors]
"""Gives the original model's outputs, and may be called from several threads."""
Watch = Callable[[int, Tensors, Callable[[Tensors], Tensors]], None]
"""Is shown a sample's index, its float outputs, and the function that makes a record of other outputs."""

EXAMPLES = 8
NAMES = {"detection": "mAP", "pose": "keypoint AP", "classification": "top-1", "segmentation": "mIoU"}


@dataclass(frozen=True)
class Shard:
    """Some samples with all that it takes to measure them, on a machine that has none of the files."""

    metric: Metric
    samples: Samples
    truths: list[Tensors]

    def measure(self, runner: Runner) -> list[Tensors]:
        return [
            self.metric.measure(runner(feed), truth, entry.position)
            for feed, truth, entry in zip(self.samples, self.truths, self.samples.entries, strict=True)
        ]


class Judge:
    """Runs the float model once, and keeps on disk what each variant is then measured against."""

    metric: str
    """The name of what is measured."""
    float_score: Score
    fingerprint: str
    """Equal for two judges that give the same scores, unless the task holds a function."""

    def __init__(
        self,
        reference: Runner,
        samples: Sequence[Tensors],
        task: TaskSpec | None = None,
        labels: str | Path | None = None,
        watch: Watch | None = None,
    ) -> None:
        self.samples, self._watch = Samples.of(samples), watch
        self.warnings: list[str] = []
        if not self.samples:
            raise Refused("There are no samples to score on. Give some with --eval.")
        path = Path(labels) if labels else None
        if path and not path.exists():
            raise Refused(f"The labels '{path}' do not exist. Check the path.")
        self._weights = resamples(self.samples.groups)
        self._size = self.samples.canvas.size if self.samples.canvas else (1, 1)
        spread = spaced(len(self.samples), EXAMPLES)
        examples = dict(zip(spread, imap(lambda i: reference(self.samples[i]), spread), strict=True))
        self.task = task = _task_for(path, examples[0]) if path and not task else task
        self._metric = self._choose(task, path is not None, list(examples.values()))
        known = self._read_labels(task, path, examples[0]) if task else None
        declared = task.classes if task and isinstance(task.classes, tuple) else ()
        self.class_names: Sequence[str] = (known.names if known else ()) or declared
        self.metric = "fidelity" if task is None else NAMES.get(str(task.kind), "custom")
        if task and task.kind and not known:
            self.metric = f"agreement {self.metric}"
        records = self._run_float(reference, examples, known)
        if isinstance(self._metric, AveragePrecision) and not any(len(r["wanted"]) for r in records):
            if known:
                raise Refused(
                    f"'{path}' has no object to find in these samples. Check the labels and the task."
                )
            self.warnings.append(
                f"The float model finds nothing above {CONFIDENT} in these samples, so fidelity is reported "
                "in place of agreement. Check the preprocessing and the decoder."
            )
            self.metric, self._metric = "fidelity", Fidelity(list(examples.values()), self._size)
            records = self._run_float(reference, examples, None)
        self.float_score = self.total(records)
        if known:
            self.warnings += known.warnings + self._doubts(records)

    def score(self, runner: Runner, label: str = "Scoring") -> Score:
        def measure(index: int) -> Tensors:
            position = self.samples.entries[index].position
            return self._metric.measure(runner(self.samples[index]), self._truths[index], position)

        return self.total(list(track(imap(measure, range(len(self.samples))), label, len(self.samples))))

    def difference(self, after: Score, before: Score) -> Difference:
        return difference(after, before, self.samples.distinct)

    def predictions(self, runner: Runner, index: int) -> Any:
        """`Detections` in input pixels, a score per class, or a class per pixel; None without a task."""
        return self._metric.predict(runner(self.samples[index]))

    def shard(self, indices: range) -> Shard:
        return Shard(
            self._metric, self.samples.subset(indices).in_memory(), [self._truths[i] for i in indices]
        )

    def total(self, records: Sequence[Tensors]) -> Score:
        """The score of one record per sample, in order."""
        value, *resampled = self._metric.total(records, self._weights).tolist()
        return Score(value, self._metric.parts(records), tuple(resampled))

    def _choose(self, task: TaskSpec | None, labelled: bool, examples: list[Tensors]) -> Metric:
        if task is None:
            return Fidelity(examples, self._size)
        if task.metric:
            return Custom(task.metric)
        firsts = [next(iter(chosen(outputs, task).values())) for outputs in examples]
        logit = any(((value < 0) | (value > 1.001)).any() for value in firsts)
        if task.kind == "classification":
            return Top1(task, self._size, logit)
        if self.samples.canvas is None:
            raise Refused(
                f"The task '{task.kind}' needs an image input of 1 or 3 channels, and this model takes "
                f"{self.samples.shapes}. Remove the task to score by fidelity."
            )
        if task.kind == "segmentation":
            numbered = all(((value >= 0) & (value == np.rint(value))).all() for value in firsts)
            return MeanIou(task, self._size, logit, numbered and logit)
        return AveragePrecision(task, self._size, labelled)

    def _read_labels(self, task: TaskSpec, path: Path | None, outputs: Tensors) -> Labels | None:
        declared = task.classes if isinstance(task.classes, tuple) else None
        example = self._metric.predict(outputs)
        if task.kind == "classification":
            path = path or class_folder(self.samples, len(example))
        if path is None:
            return None
        if task.kind == "classification":
            return read_classes(path, self.samples, declared, len(example))
        if isinstance(self._metric, MeanIou):
            return read_masks(path, self.samples, self._metric.class_count(outputs))
        if task.kind is None:
            raise Refused("A metric function looks up its own labels, by position. Remove `labels`.")
        count = task.class_count or example.class_count
        keypoints = task.keypoint_count if task.kind == "pose" else 0
        if path.is_dir():
            return read_yolo(path, self.samples, count, keypoints, subset=task.class_count is not None)
        return read_coco(path, self.samples, declared, count, keypoints, ids=task.classes == "ids")

    def _run_float(
        self, reference: Runner, examples: dict[int, Tensors], known: Labels | None
    ) -> list[Tensors]:
        def run(index: int) -> tuple[Tensors, Tensors]:
            outputs = examples.get(index) or reference(self.samples[index])
            truth = known.truth(index) if known else self._metric.expect(outputs)

            def measure(found: Tensors) -> Tensors:
                return self._metric.measure(found, truth, self.samples.entries[index].position)

            if self._watch:
                self._watch(index, outputs, measure)
            return truth, measure(outputs)

        self._truths, records, count = Spool(), [], len(self.samples)
        state = hashlib.sha256(f"{self.metric} {self.task!r} {self.samples.digest}".encode())
        for truth, record in track(imap(run, range(count)), "Running the float model", count):
            self._truths.append(truth)
            records.append(record)
            state.update(digest_of(truth) if known else b"")
        self.fingerprint = state.hexdigest()
        return records

    def _doubts(self, records: list[Tensors]) -> list[str]:
        """Signs that the labels, the task or the preprocessing do not fit the model."""
        if isinstance(self._metric, AveragePrecision):
            found, wanted = (np.unique(np.hstack([r[key] for r in records])) for key in ("classes", "wanted"))
            if len(found) == 1 and len(wanted) > 2:
                return [
                    f"The model finds one class, but is scored on the labels' {len(wanted)}. "
                    "Name its class in the task, as in `classes: [person]`."
                ]
        if self.float_score.value < 2:
            return [
                f"The float model itself scores only {self.float_score.value:.2f} {self.metric}. "
                "Check the preprocessing, the decoder and the order of the classes."
            ]
        return []


def _task_for(labels: Path, outputs: Tensors) -> TaskSpec:
    """Labels with no task: only a classifier's outputs explain themselves."""
    value, *others = outputs.values()
    if others or value.ndim < 2 or value[0].size != value.shape[1] or labels.suffix.lower() == ".json":
        raise Refused(
            f"To use the labels '{labels}', the recipe must say what the outputs mean, as in "
            "`task: {kind: detection, decoder: yolov8}`. Without labels no task is needed."
        )
    return TaskSpec(kind="classification")
