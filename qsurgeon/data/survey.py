"""What is wrong with a calibration set, in plain words."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qsurgeon.data.samples import Samples
from qsurgeon.graph.ir import Array
from qsurgeon.graph.runtime import Tensors

FEW = 16
LOOKED_AT = 32


class Summary(NamedTuple):
    low: float
    high: float
    mean: float
    spread: float


def survey(calib: Sequence[Tensors], evaluation: Sequence[Tensors] | None = None) -> list[str]:
    """Warnings about samples that are few, repeated, noise, or unlike or shared with the evaluation set."""
    calib = Samples.of(calib)
    if not calib:
        return []
    warnings = _too_few(calib, "calibration", "Its ranges may not hold for other inputs.")
    warnings += _wrong_scale(calib)
    if _is_noise(calib):
        warnings.append(
            "The calibration samples look like random noise: neighbouring pixels are unrelated. Ranges and "
            "scores from them say nothing about accuracy on real images. Calibrate on real ones."
        )
    if evaluation:
        evaluation = Samples.of(evaluation)
        warnings += _too_few(evaluation, "evaluation", "Scores from it say little about accuracy.")
        warnings += _unlike(calib, evaluation)
        if shared := {e.digest for e in calib.entries} & {e.digest for e in evaluation.entries}:
            warnings.append(
                f"{len(shared)} of the {evaluation.distinct} distinct evaluation samples are also "
                "calibration samples, which flatters the scores. Keep the two sets apart."
            )
    return warnings


def _too_few(samples: Samples, role: str, effect: str) -> list[str]:
    count = samples.distinct
    if count >= FEW and count > 0.75 * len(samples):
        return []
    repeats = f" among {len(samples)}; the rest are repeats" if count < len(samples) else ""
    advice = f"{effect} Use 100 or more different ones." if count < FEW else "Repeats only cost time."
    return [f"The {role} set has only {count} distinct sample{'s' * (count != 1)}{repeats}. {advice}"]


def _wrong_scale(samples: Samples) -> list[str]:
    """Other libraries count pixels in 0..1 or multiply by a scale. Agreement would not show the mistake."""
    spec = samples.spec
    if not (spec and np.max(spec.std) < 1):
        return []
    if np.max(spec.std) < 0.02:
        fix = f"std: {np.round(np.divide(1, spec.std), 3).tolist()}"
    else:
        mean, std = (np.round(np.multiply(value, 255), 3).tolist() for value in (spec.mean, spec.std))
        fix = f"mean: {mean}, std: {std}"
    return [f"input.std is below 1, but it divides pixels that are in 0..255. Did you mean {{{fix}}}?"]


def _is_noise(samples: Samples) -> bool:
    canvas = samples.canvas
    if canvas is None or min(canvas.size) < 8:
        return False

    def likeness(tensor: Array) -> float:
        plane = canvas.picture(tensor, None)[..., 0].astype(np.float32)
        return 1 - np.square(np.diff(plane)).mean() / (2 * plane.var()) if plane.var() else 1.0

    return bool(np.median([likeness(feed[canvas.name]) for feed in samples.at_most(5)]) < 0.2)


def _summarize(samples: Samples) -> dict[str, Summary]:
    rows: dict[str, list[tuple[float, ...]]] = {name: [] for name in samples.shapes}
    for feed in samples.at_most(LOOKED_AT):
        for name, value in feed.items():
            some = value.reshape(-1)[:: 7 if value.size > 4096 else 1].astype(np.float64)
            rows[name].append((some.min(), some.max(), some.mean(), np.square(some).mean()))
    result = {}
    for name, table in rows.items():
        low, high, mean, square = np.transpose(table)
        spread = np.sqrt(max(square.mean() - mean.mean() ** 2, 0))
        result[name] = Summary(low.min(), high.max(), mean.mean(), spread)
    return result


def _unlike(calib: Samples, evaluation: Samples) -> list[str]:
    warnings, theirs = [], _summarize(evaluation)
    for name, a in _summarize(calib).items():
        b = theirs[name]
        narrow, wide = sorted((a.spread, b.spread))
        if wide > 2.5 * narrow or abs(a.mean - b.mean) > 1.2 * wide:
            warnings.append(
                f"Input '{name}' spans {a.low:.3g}..{a.high:.3g} (mean {a.mean:.3g}) in the calibration set "
                f"but {b.low:.3g}..{b.high:.3g} (mean {b.mean:.3g}) in the evaluation set, so the int8 "
                "ranges will not fit. Preprocess both in the same way."
            )
    return warnings
