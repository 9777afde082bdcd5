"""`qsurgeon diagnose`: where int8 breaks a model, why, and which pass repairs it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Unpack

from qsurgeon.commands.given import with_options
from qsurgeon.commands.job import Job, Options, open_job
from qsurgeon.commands.result import Result
from qsurgeon.data.samples import Samples
from qsurgeon.data.sources import open_samples
from qsurgeon.data.subsets import spread
from qsurgeon.data.survey import survey
from qsurgeon.diagnosis.errors import ErrorMeter, TensorError
from qsurgeon.diagnosis.findings import (
    Finding,
    RankedPlace,
    after_passes,
    measured_findings,
    structural_findings,
)
from qsurgeon.diagnosis.places import Place, examine
from qsurgeon.diagnosis.stages import Stage, conversion_findings, score_stages
from qsurgeon.errors import Refused
from qsurgeon.graph.reading import Source
from qsurgeon.recipe import RecipeSource
from qsurgeon.scoring.judge import Judge
from qsurgeon.tflite.convert import INTEGER_FORMATS

SCORED = 64
"""The most samples that each stage is scored on."""
TRACED = (6, 24)
TRACED_VALUES = 200e6
"""Errors are traced on as many samples, within `TRACED`, as have this many activation values together."""
SHOWN = 4
"""For how many of the worst places the channel ranges are reported."""


@dataclass
class Diagnosis(Result):
    command = "diagnose"

    head: dict[str, Any]
    findings: list[Finding]
    """Alarms first, and among those the most harmful."""
    stages: list[Stage] = field(default_factory=list)
    places: list[RankedPlace] = field(default_factory=list)
    """The places whose harm was measured one by one, worst first."""
    tensors: list[TensorError] = field(default_factory=list)
    """In running order."""
    worst: list[Place] = field(default_factory=list, repr=False)
    inputs: Sequence[Path] = ()

    @property
    def alarms(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.alarm]

    @property
    def failures(self) -> list[str]:
        return [finding.message for finding in self.findings if finding.kind == "conversion"]

    def to_json(self) -> dict[str, Any]:
        return {
            **self.head,
            "findings": [{**asdict(finding), "tensors": list(finding.tensors)} for finding in self.findings],
            **{key: list(map(asdict, getattr(self, key))) for key in ("stages", "places", "tensors")},
            "channels": [
                {
                    "tensor": place.tensor,
                    "step": place.step,
                    "low": place.low.tolist(),
                    "high": place.high.tolist(),
                }
                for place in self.worst
            ],
        }


def diagnose(
    model: Source, recipe: RecipeSource = (), *, output: str | Path | None = None, **options: Unpack[Options]
) -> Diagnosis:
    """Find where int8 harms the model's outputs, after the recipe's passes if it has any.

    Without calibration samples, only what the structure shows is reported.
    """
    recipe_given, data = with_options(recipe, options)
    if recipe_given.settings.format not in INTEGER_FORMATS:
        raise Refused(f"diagnose explains integer activations. Use one of: {', '.join(INTEGER_FORMATS)}.")
    job = open_job(model, recipe, score=False, **options)
    Diagnosis.check_output(output, job.inputs)
    pipeline = job.pipeline
    if len(pipeline.samples):
        result = _measure(job, data)
    else:
        rewritten = pipeline.rewrite(job.recipe.passes)[-1].model
        job.notes.append(
            "Without --calib, only the structure is examined. Uneven channels need data to show."
        )
        findings = conversion_findings(rewritten, pipeline.probe, pipeline.target)
        result = Diagnosis(
            job.describe(), findings + structural_findings(pipeline.intake.original, rewritten.body)
        )
    ran = {
        step.rewrite.name for step in pipeline.rewrite(job.recipe.passes) if step.rewrite and not step.skipped
    }
    result.findings, result.inputs = [after_passes(finding, ran) for finding in result.findings], job.inputs
    if output is not None:
        result.save(output)
    return result


def _measure(job: Job, data: dict[str, Any]) -> Diagnosis:
    pipeline, settings = job.pipeline, job.recipe.settings
    calib, given = Samples.of(pipeline.samples), None
    if data["eval"] is None:
        job.notes.append("Without --eval, errors and scores are measured on calibration samples.")
    else:
        given = open_samples(data["eval"], pipeline.baseline.model.body, settings.input)
    doubts = [Finding("calibration", warning, alarm=True) for warning in survey(calib, given)]
    job.evaluation = samples = (given or calib).at_most(SCORED)
    job.judge = Judge(pipeline.reference, samples, settings.task, data["labels"])
    job.warnings = job.judge.warnings
    model = pipeline.calibrated(pipeline.rewrite(job.recipe.passes)[-1])
    bugs = conversion_findings(model, pipeline.probe, pipeline.target)
    stages = score_stages(model, job.judge, pipeline.format, pipeline.target)
    meter = ErrorMeter(model, pipeline.format, pipeline.target)
    traced = spread(samples, max(TRACED[0], min(TRACED[1], int(TRACED_VALUES / meter.values))))
    tensors, places = examine(model, meter, traced, calib)
    found, ranked = measured_findings(pipeline.intake.original, model, meter, places, traced)
    findings = sorted([*bugs, *found, *doubts], key=lambda finding: not finding.alarm)
    by_name = {place.tensor: place for place in places}
    return Diagnosis(
        job.describe(), findings, stages, ranked, tensors, [by_name[p.tensor] for p in ranked[:SHOWN]]
    )
