"""From a command's arguments to a pipeline and a judge."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict, Unpack

from qsurgeon.commands.given import with_options
from qsurgeon.data.images import InputSpec
from qsurgeon.data.samples import Samples, hold_back
from qsurgeon.data.sources import Source as SampleSource
from qsurgeon.data.sources import open_samples
from qsurgeon.data.survey import survey
from qsurgeon.graph.intake import intake
from qsurgeon.graph.normalising import normalised_twice
from qsurgeon.graph.reading import Source
from qsurgeon.pipeline import Pipeline, Step
from qsurgeon.recipe import Recipe, RecipeSource
from qsurgeon.scoring.judge import Judge
from qsurgeon.scoring.score import Score
from qsurgeon.scoring.tasks import TaskSpec
from qsurgeon.tflite.run import deployed, latency, operator_counts

InputShape = str | Sequence[int] | Sequence[str] | Mapping[str, Sequence[int]]


class Options(TypedDict, total=False):
    """What the commands share. Each one that is not None overrides the recipe."""

    calib: SampleSource | None
    eval: SampleSource | None
    labels: str | PathLike[str] | None
    input_shape: InputShape | None
    input: InputSpec | Mapping[str, Any] | None
    task: TaskSpec | Mapping[str, Any] | None
    io: str | None
    target: str | None
    format: str | None
    max_drop: float | None


@dataclass(frozen=True)
class Measurement:
    """What running one real .tflite showed."""

    score: Score
    size: int
    latency: float
    """Milliseconds on one thread."""
    operators: dict[str, int]


@dataclass
class Job:
    name: str
    """The model's file name."""
    recipe: Recipe
    pipeline: Pipeline
    inputs: list[Path]
    """The files that were read, which no output may replace."""
    evaluation: Samples | None = None
    judge: Judge | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    held_back: bool = False
    """Whether the evaluation samples were taken out of the calibration set."""
    _by_step: dict[tuple[Step, str], Measurement] = field(default_factory=dict, repr=False)
    _by_file: dict[tuple[Any, ...], Measurement] = field(default_factory=dict, repr=False)

    def describe(self) -> dict[str, Any]:
        """The head of a report."""
        samples = {
            "calibration": len(self.pipeline.samples),
            "evaluation": len(self.evaluation or ()),
            "held_back": self.held_back,
        }
        metric = self.judge.metric if self.judge else None
        return {
            "model": self.name,
            "metric": metric,
            "float": self.judge.float_score.value if self.judge else None,
            "samples": samples,
            "notes": self.notes,
            "warnings": self.warnings,
        }

    def measure(self, step: Step, format: str | None = None, content: bytes | None = None) -> Measurement:
        """Convert the step, unless its `content` is given, and score the file. No file is scored twice."""
        assert self.judge, "measuring needs a job that scores"
        key = step, format or self.pipeline.format
        if key not in self._by_step:
            content = content or self.pipeline.convert(step, format)
            file = hashlib.sha256(content).digest(), *step.model.tail.nodes()
            if file not in self._by_file:
                label = f"Scoring {step.rewrite.name if step.rewrite else 'the baseline'}"
                score = self.judge.score(deployed(content, step.model), label)
                self._by_file[file] = Measurement(
                    score, len(content), latency(content), operator_counts(content)
                )
            self._by_step[key] = self._by_file[file]
        return self._by_step[key]


def model_name(model: Source) -> str:
    return Path(model).name if isinstance(model, str | PathLike) else model.graph.name or "model"


def input_files(model: Source, recipe: RecipeSource = ()) -> list[Path]:
    """The model and the recipe, where they are files."""
    return [Path(given) for given in (model, recipe) if isinstance(given, str | PathLike)]


def open_job(
    model: Source, recipe: RecipeSource = (), *, score: bool = True, **options: Unpack[Options]
) -> Job:
    """Read and check everything that the user gave, before any long work.

    With `score`, the job gets a judge if there are samples: those of `eval`, or else some of `calib`,
    which are then not used for calibration.
    """
    inputs = input_files(model, recipe)
    recipe, data = with_options(recipe, options)
    settings = recipe.settings
    taken = intake(model, settings.input_shape)

    def opened(key: str) -> Samples | None:
        return None if data[key] is None else open_samples(data[key], taken.model.body, settings.input)

    calib, evaluation = opened("calib"), opened("eval") if score else None
    warnings = survey(calib, evaluation) + normalised_twice(taken.model.body, calib) if calib else []
    notes = []
    held_back = False
    if score and calib and not evaluation:
        if held_back := calib.distinct > 1:
            total = len(calib)
            calib, evaluation = hold_back(calib)
            notes.append(
                f"{len(evaluation)} of the {total} calibration samples were held back for scoring. "
                "Give --eval to calibrate on all of them."
            )
        else:
            notes.append("One distinct sample leaves none to score on. Add samples, or give --eval.")
    pipeline = Pipeline(taken, calib or (), format=settings.format, io=settings.io, target=settings.target)
    labels = data["labels"] and Path(data["labels"])
    judge = Judge(pipeline.reference, evaluation, settings.task, labels) if evaluation else None
    if judge:
        warnings += judge.warnings
    elif score and labels:
        warnings.append("The labels were not used, as there are no samples to score on. Give --eval.")
    name = model_name(model)
    return Job(name, recipe, pipeline, inputs, evaluation, judge, pipeline.notes + notes, warnings, held_back)
