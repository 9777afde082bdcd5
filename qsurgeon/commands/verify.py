"""`qsurgeon verify`: compare two models of any kind, or check one .tflite against itself."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from onnx import ModelProto

from qsurgeon.commands.given import with_options
from qsurgeon.commands.job import Options, input_files
from qsurgeon.commands.result import Result
from qsurgeon.data.sources import open_samples
from qsurgeon.data.subsets import spread
from qsurgeon.diagnosis.differences import OutputDifference, error_sums, output_differences
from qsurgeon.diagnosis.kernels import OperatorCheck, check_operators
from qsurgeon.diagnosis.pairing import LAYOUTS, match
from qsurgeon.diagnosis.subjects import Subject, is_tflite, open_subject
from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Array
from qsurgeon.graph.reading import Source
from qsurgeon.graph.runtime import Tensors, noise
from qsurgeon.recipe import RecipeSource, Settings
from qsurgeon.scoring.judge import Judge
from qsurgeon.tflite.inner import Inspector

RECOMPUTED = 4
"""On how many samples operators are recomputed, and how many are made up if none are given."""


@dataclass
class Agreement(Result):
    """How far two models are apart on the same samples."""

    command = "verify"

    a: str
    b: str
    samples: int
    metric: str
    scores: tuple[float, float]
    outputs: list[OutputDifference]
    max_drop: float | None
    notes: list[str]
    warnings: list[str]
    inputs: Sequence[Path] = ()

    @property
    def failures(self) -> list[str]:
        drop = self.scores[0] - self.scores[1]
        if self.max_drop is None or drop <= self.max_drop:
            return []
        return [f"'{self.b}' is {drop:.2f} {self.metric} below '{self.a}'; --max-drop is {self.max_drop:g}."]

    def to_json(self) -> dict[str, Any]:
        return {
            **{key: getattr(self, key) for key in ("a", "b", "samples", "metric", "notes", "warnings")},
            "float": self.scores[0],
            "score": self.scores[1],
            "outputs": list(map(asdict, self.outputs)),
        }


@dataclass
class Audit(Result):
    """Whether one .tflite is full-integer, and whether its operators compute what they should."""

    command = "verify"

    a: str
    samples: int
    float_tensors: list[str]
    float_operators: dict[str, int]
    """How many operators of each kind read or write a float tensor."""
    operators: list[OperatorCheck]
    notes: list[str]
    inspector: Inspector = field(repr=False)
    """Gives any inner tensor, raw or dequantized, with its scales."""
    inputs: Sequence[Path] = ()

    @property
    def full_integer(self) -> bool:
        return not self.float_tensors

    @property
    def failures(self) -> list[str]:
        found = [
            f"{check.code} '{check.tensor}' is up to {check.max_steps} steps from its recomputed value."
            for check in self.operators
            if check.max_steps > 1
        ]
        if not self.full_integer:
            listed = ", ".join(f"{count} {code}" for code, count in self.float_operators.items())
            found.append(
                f"'{self.a}' is not full-integer: {len(self.float_tensors)} float tensors, at {listed}."
            )
        return found

    def to_json(self) -> dict[str, Any]:
        keys = ("a", "samples", "full_integer", "float_tensors", "float_operators", "notes")
        found = {key: getattr(self, key) for key in keys}
        return {**found, "b": None, "operators": list(map(asdict, self.operators)), "warnings": []}


def verify(
    a: Source,
    b: Source | None = None,
    *,
    recipe: RecipeSource = (),
    pairs: Sequence[str] = (),
    layout: str | None = None,
    output: str | Path | None = None,
    **options: Unpack[Options],
) -> Agreement | Audit:
    """Compare `b` with `a`. Each is a float or QDQ ONNX model, a .tflite file or a folder from `apply`.

    Without `b`, audit the .tflite `a`. The samples are those of `eval`, or else of `calib`; the recipe
    gives only their preprocessing and the task. `pairs` of "A_NAME=B_NAME", and a `layout` of "nhwc" or
    "onnx", answer what names and shapes leave open.
    """
    if layout not in (None, *LAYOUTS):
        raise Refused(f"There is no layout '{layout}'. Use one of: {', '.join(LAYOUTS)}.")
    sources = [a] if b is None else [a, b]
    if not all(isinstance(source, str | PathLike | ModelProto) for source in sources):
        raise Refused("verify takes paths or ModelProtos. Save anything else, and give its path.")
    inputs = [path for source in sources for path in input_files(source, recipe)]
    Agreement.check_output(output, inputs)
    given, data = with_options(recipe, options)
    settings = given.settings
    # A .tflite has fixed sizes, so it goes first and an ONNX model with open ones can follow it.
    opened: dict[int, Subject] = {}
    for index in sorted(range(len(sources)), key=lambda index: not is_tflite(sources[index])):
        like = next(iter(opened.values()), None)
        # An audit must also open a file that XNNPACK rejects, to show what is wrong with it.
        opened[index] = open_subject(sources[index], settings.input_shape, like, xnnpack=b is not None)
    result = (
        _audit(opened[0], settings, data)
        if b is None
        else _compare(opened[0], opened[1], settings, data, pairs, layout)
    )
    result.inputs = inputs
    if output is not None:
        result.save(output)
    return result


def _samples(
    subject: Subject, settings: Settings, data: dict[str, Any]
) -> tuple[Sequence[Tensors], list[str]]:
    source = data["calib"] if data["eval"] is None else data["eval"]
    if source is not None:
        return open_samples(source, subject.graph, settings.input), []
    note = "Without --eval the inputs are random noise, which shows bugs but says nothing of accuracy."
    return [noise(subject.graph, seed) for seed in range(RECOMPUTED)], [note]


def _audit(subject: Subject, settings: Settings, data: dict[str, Any]) -> Audit:
    if subject.content is None:
        raise Refused(
            f"'{subject.name}' is not a .tflite file, so it can only be compared. Give a second model."
        )
    inspector = Inspector(subject.content)
    program, (samples, notes) = inspector.program, _samples(subject, settings, data)
    floats = {tensor: tensor.name for tensor in program.tensors() if np.issubdtype(tensor.dtype, np.floating)}
    codes = Counter(op.code for op in program.operators if floats.keys() & {*op.inputs, *op.outputs})
    if (
        floats
        and floats.keys() <= {*program.inputs.values(), *program.outputs.values()}
        and codes.keys() <= {"QUANTIZE", "DEQUANTIZE"}
    ):
        notes.append("Only the inputs and outputs are float; everything between them is integer.")
    chosen = spread(samples, RECOMPUTED)
    checks = check_operators(inspector, chosen)
    return Audit(
        subject.name, len(chosen), list(floats.values()), dict(codes.most_common()), checks, notes, inspector
    )


def _compare(
    a: Subject, b: Subject, settings: Settings, data: dict[str, Any], pairs: Sequence[str], layout: str | None
) -> Agreement:
    matching = match(a, b, pairs, layout)
    # Samples and tasks are in ONNX's layouts, so they go by the side that keeps those.
    lead = b if a.foreign and not b.foreign else a
    samples, notes = _samples(lead, settings, data)
    first, second = matching.runners(like_first=lead is a)
    found: dict[int, tuple[Array, Tensors]] = {}

    def watch(index: int, expected: Tensors, measure: Callable[[Tensors], Tensors]) -> None:
        actual = second(samples[index])
        found[index] = error_sums(matching, expected, actual, index), measure(actual)

    judge = Judge(first, samples, settings.task, data["labels"], watch)
    sums, records = zip(*(found[index] for index in range(len(samples))), strict=True)
    differences = output_differences(matching, sums)
    scores = judge.float_score.value, judge.total(records).value
    warnings = [f"The output '{name}' has no partner, and is not compared." for name in matching.unpaired]
    return Agreement(
        a.name, b.name, len(samples), judge.metric, scores, differences, settings.max_drop, notes,
        warnings + judge.warnings,
    )  # fmt: skip
