"""Rewrite a model, convert it, and score each pass."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack, get_args

from qsurgeon.commands.accounts import Entry, account, change, readings, score_of, try_measure
from qsurgeon.commands.artifacts import Artifact, interface, onnx_bytes, versions
from qsurgeon.commands.job import Job, Options, input_files, open_job
from qsurgeon.commands.result import Result
from qsurgeon.data.sources import open_samples
from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Array
from qsurgeon.graph.model import Model
from qsurgeon.graph.reading import Source
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.pipeline import Step
from qsurgeon.recipe import Format, RecipeSource
from qsurgeon.scoring.judge import Runner
from qsurgeon.tflite.convert import INTEGER_FORMATS
from qsurgeon.tflite.fallback import TargetCheck, check_target
from qsurgeon.tflite.qdq import to_qdq
from qsurgeon.tflite.run import deployed, operator_counts

QDQ = "model-qdq.onnx"


@dataclass(repr=False)
class Applied(Result):
    """What `apply` made. `report` has the content of report.json."""

    command = "apply"
    reserved = ("model.tflite", "tail.onnx", "tail.tflite", "model.onnx")

    job: Job
    steps: list[Step]
    """The model with no passes, then after each."""
    artifacts: dict[str, Artifact]
    """By format. The first is model.tflite."""
    findings: dict[str, Any]
    extras: dict[str, bytes] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.inputs = self.job.inputs

    def __repr__(self) -> str:
        scores = "".join(f", {key}={self.findings[key]}" for key in ("float", "baseline", "final"))
        return f"Applied({self.job.name!r}{scores})"

    @property
    def model(self) -> Model:
        """The rewritten model: its body, tail and ranges."""
        return self.steps[-1].model

    @property
    def tflite(self) -> bytes | None:
        """The content of model.tflite; None if there were no samples to convert with."""
        return self.artifacts[self.job.pipeline.format].content

    def run(self, sample: Array | Tensors | str | Path) -> Tensors:
        """The original model's outputs, by name, from model.tflite and then the tail."""
        return self._runner(open_samples([sample], self.model.body, self.job.recipe.settings.input)[0])

    @cached_property
    def _runner(self) -> Runner:
        if self.tflite is None:
            raise Refused(
                "The model was not converted, so there is no file to run. Give calibration samples."
            )
        return deployed(self.tflite, self.model)

    @property
    def failures(self) -> list[str]:
        found, limit = self.findings, self.job.recipe.settings.max_drop
        failures = []
        if found["total"]["clear"] and found["total"]["gain"] < 0:
            failures.append(
                f"The result, {found['final']:.2f}, is clearly worse than {found['baseline']:.2f} with no "
                "passes. Remove the passes whose gain is negative."
            )
        if limit is not None and (drop := found["float"] - found["final"]) > limit:
            failures.append(f"The result is {drop:.2f} points below float; --max-drop allows {limit:g}.")
        if error := found["target"]["error"]:
            failures.append(f"The toolchain of {found['target']['target']} rejected the file: {error}")
        return failures

    def to_json(self) -> dict[str, Any]:
        return self.findings

    def files(self) -> dict[str, bytes]:
        main = self.artifacts[self.job.pipeline.format]
        # model.onnx has the same outputs as model.tflite.
        graph = self.model.body if main.tail_name else self.model.whole()
        files = {name: data for made in self.artifacts.values() for name, data in made.files().items()}
        return {**files, "model.onnx": onnx_bytes(graph, self.model.metadata), **self.extras}

    def figures(self) -> dict[str, Any]:
        job, pipeline = self.job, self.job.pipeline
        if job.judge is None or self.tflite is None:
            return {}
        # OpenCV and the tracer load only for a run that scored.
        from qsurgeon.commands import figures

        models = {}
        runners: dict[str, Runner] = {"float": pipeline.reference}
        if self.findings["baseline"] is not None and any(step.changed for step in self.steps):
            models["no passes"] = pipeline.baseline.model
            runners["no passes"] = deployed(pipeline.convert(pipeline.baseline), pipeline.baseline.model)
        models["result"], runners["result"] = self.model, self._runner
        traced = figures.errors_and_channels(job, models) if pipeline.format in INTEGER_FORMATS else {}
        return {**traced, "predictions": figures.predictions(job.judge, runners)}

    def manifest(self) -> dict[str, Any]:
        pipeline, spec = self.job.pipeline, self.job.recipe.settings.input
        main, *others = self.artifacts
        return {
            "format": main,
            "io": pipeline.io,
            "target": pipeline.target,
            **self.artifacts[main].describe(),
            "formats": {name: self.artifacts[name].describe() for name in others},
            "preprocessing": spec.model_dump(mode="json") if spec else None,
            "recipe": self.job.recipe.to_dict(),
            "calibration_samples": len(pipeline.samples),
            "source": {"name": self.job.name, "sha256": pipeline.intake.sha256}
            | interface(pipeline.intake.original),
            "versions": versions(),
        }


def apply(
    recipe: RecipeSource,
    model: Source,
    *,
    output: str | Path | None = None,
    score: bool = True,
    ablate: bool = False,
    formats: bool = False,
    qdq: bool = False,
    **options: Unpack[Options],
) -> Applied:
    """Rewrite `model` with the recipe's passes, convert it to TFLite, and score each pass.

    The recipe is a file, the name of a built-in one, or a list of passes. Nothing is written unless
    `output` is given. `ablate` also scores the recipe without each pass; `formats` also makes every other
    format and the QDQ export; `qdq` makes that export alone.
    """
    Applied.check_output(output, input_files(model, recipe))
    job = open_job(model, recipe, score=score, **options)
    pipeline = job.pipeline
    _check_request(job, ablate=ablate, qdq=qdq)
    # First, so that the passes find its statistics.
    baseline = try_measure(job, pipeline.baseline, "with no passes", check=True)
    steps = pipeline.rewrite(job.recipe.passes)
    content = pipeline.convert(steps[-1], check=True) if pipeline.can_convert() else None
    final = job.measure(steps[-1], content=content) if job.judge and content else None
    findings = {
        **job.describe(),
        "recipe": job.recipe.name,
        "format": pipeline.format,
        "baseline": readings(baseline)["score"],
        "final": readings(final)["score"],
        "parts": {
            name: {"baseline": baseline.score.parts.get(name) if baseline else None, "final": value}
            for name, value in (final.score.parts if final else {}).items()
        },
        "total": change(job, score_of(final), score_of(baseline)),
        "from_float": change(job, score_of(final), job.judge.float_score if job.judge else None),
        "baseline_size": readings(baseline)["size"],
        "baseline_latency_ms": readings(baseline)["latency_ms"],
        "size": len(content) if content else None,
        "latency_ms": readings(final)["latency_ms"],
        "operators": operator_counts(content) if content else None,
        "passes": account(job, steps, baseline, ablate=ablate),
        "target": _check_target(job, steps[-1].model, content),
        "formats": [],
    }
    result = Applied(job, steps, {pipeline.format: Artifact(steps[-1].model, content, pipeline.io)}, findings)
    if formats:
        findings["formats"] = [_add_format(result, name) for name in get_args(Format)]
    if qdq or (formats and len(pipeline.samples)):
        findings["formats"].append(_add_qdq(result))
    if output is not None:
        result.save(output)
    return result


def _check_request(job: Job, *, ablate: bool, qdq: bool) -> None:
    scoring = {"--max-drop": job.recipe.settings.max_drop is not None, "--ablate": ablate}
    for flag, asked in scoring.items():
        if asked and not (job.judge and job.pipeline.can_convert()):
            raise Refused(
                f"{flag} needs scores. Give --calib with several samples, and leave out --no-score."
            )
    if qdq and not len(job.pipeline.samples):
        raise Refused("--qdq needs ranges. Give calibration samples with --calib.")


def _check_target(job: Job, model: Model, content: bytes | None) -> Entry:
    pipeline = job.pipeline
    if content is None:
        return TargetCheck(pipeline.target, "There is no file to check.", []).to_json()
    target, probe = pipeline.target, pipeline.probe
    return check_target(model, target, format=pipeline.format, io=pipeline.io, sample=probe).to_json()


def _add_format(result: Applied, format: str) -> Entry:
    """Each format gets its own run of the passes, since some of them serve one kind of grid."""
    job, pipeline = result.job, result.job.pipeline
    entry = {"format": format, "file": None, **readings(None), **change(job, None, None)}
    try:
        step = pipeline.rewrite(job.recipe.passes, format)[-1]
        if format not in result.artifacts:
            content = pipeline.convert(step, format, check=True)
            shared = onnx_bytes(step.model.tail) == onnx_bytes(result.model.tail)
            suffix = f"-{format}"
            result.artifacts[format] = Artifact(
                step.model, content, pipeline.io, suffix, "" if shared else suffix
            )
        made = result.artifacts[format]
        if made.content and job.judge:
            measured = job.measure(step, format, made.content)
            entry |= readings(measured) | change(job, measured.score, job.judge.float_score)
    except Refused as error:
        job.warnings.append(f"The {format} format could not be made. {error}")
        return entry
    return entry | ({"file": made.name, "size": len(made.content)} if made.content else {})


def _add_qdq(result: Applied) -> Entry:
    job, pipeline = result.job, result.job.pipeline
    format = pipeline.format if INTEGER_FORMATS.get(pipeline.format) == 8 else "int8"
    step = pipeline.rewrite(job.recipe.passes, format)[-1]
    proto = to_qdq(pipeline.calibrated(step), per_channel=format == "int8")
    result.extras[QDQ] = proto.SerializeToString()
    score = job.judge.score(Session(proto), "Scoring the QDQ export") if job.judge else None
    return {
        "format": "QDQ ONNX",
        "file": QDQ,
        "score": score.value if score else None,
        "size": len(result.extras[QDQ]),
        "latency_ms": None,
        **change(job, score, job.judge.float_score if job.judge else None),
    }
