"""The way from the ONNX file to int8, one stage at a time, so that each loss is put down to its stage."""

from collections.abc import Callable
from dataclasses import dataclass

from qsurgeon.diagnosis.findings import Finding
from qsurgeon.errors import CheckFailed
from qsurgeon.graph.model import Model
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.scoring.judge import Judge
from qsurgeon.tflite.convert import check_lowering, convert
from qsurgeon.tflite.run import deployed


@dataclass(frozen=True)
class Stage:
    name: str
    score: float


def score_stages(model: Model, judge: Judge, format: str, target: str) -> list[Stage]:
    """`model` is calibrated. Every stage after the second is a real .tflite."""

    def file(format: str) -> Callable[[Tensors], Tensors]:
        return deployed(convert(model, format=format, target=target), model)

    stages = [Stage("original ONNX", judge.float_score.value)]
    stages.append(
        Stage("normalised ONNX", judge.score(Session(model.whole()), "Scoring normalised ONNX").value)
    )
    for name, form in (
        ("float TFLite", "float32"),
        ("int8 weights only", "weights"),
        (f"full {format}", format),
    ):
        stages.append(Stage(name, judge.score(file(form), f"Scoring {name}").value))
    return stages


def conversion_findings(model: Model, sample: Tensors, target: str) -> list[Finding]:
    """A difference that is there before anything is quantized."""
    try:
        check_lowering(model, sample, target)
    except CheckFailed as error:
        advice = "This is a conversion bug, not quantization loss. `qsurgeon cut` can narrow it to one node."
        return [Finding("conversion", f"{error} {advice}", alarm=True)]
    return []
