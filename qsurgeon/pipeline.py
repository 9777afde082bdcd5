"""Runs passes, checks them, and converts the model after any of them. Shared prefixes run once."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from qsurgeon.changes import check_outputs, unchanged_tensors
from qsurgeon.data.statistics import calibrate
from qsurgeon.errors import CheckFailed, QsurgeonError, Refused
from qsurgeon.graph.intake import Intake
from qsurgeon.graph.model import Model
from qsurgeon.graph.runtime import Session, Tensors, noise
from qsurgeon.passes import Context, Outcome, Pass, find
from qsurgeon.progress import advance
from qsurgeon.tflite.convert import INTEGER_FORMATS, check_lowering, convert
from qsurgeon.tflite.prepare import prepare
from qsurgeon.tflite.targets import TARGETS

TUNING = ("equalize_channels", "clip_ranges", "widen_channels", "refit_weights")
"""They fit the graph, as it stands, to 8-bit activations. So they come last, and serve no other format."""
NO_DATA = "it needs calibration samples"


@dataclass(eq=False)
class Step:
    """The model after a pass, or with no pass yet."""

    model: Model
    rewrite: Pass | None = None
    outcome: Outcome = field(default_factory=Outcome)
    parent: Step | None = None
    teacher: Model | None = None
    """The model before the first approximate pass; None while every pass has been exact."""
    skipped: str | None = None
    """Why the pass did not run. The model is then the parent's."""
    changed: bool = False
    """Whether the pass edited the graph, or may have chosen ranges."""
    seconds: float = 0.0
    settled: frozenset[str] = frozenset()
    """The tensors whose range the parent had when the pass ran. Each was kept or dropped then."""
    unchanged: set[str] | None = None
    """The tensors that hold what they held in the parent; found when first needed."""


class _Key(NamedTuple):
    """All that a step depends on."""

    parent: Step
    kind: type[Pass]
    options: str
    per_channel: bool
    skipped: str | None


class Pipeline:
    def __init__(
        self,
        intake: Intake,
        samples: Sequence[Tensors] = (),
        *,
        format: str = "int8",
        io: str = "int8",
        target: str = "litert",
    ) -> None:
        self.intake, self.samples = intake, samples
        self.format, self.io, self.target = format, io, target
        model = intake.model.copy()
        self.notes = [*intake.notes, *prepare(model)]
        self.baseline = Step(model)
        self.probe = samples[0] if len(samples) else noise(model.body)
        self._steps: dict[_Key, Step] = {}
        self._cache: dict[str, Any] = {}

    @cached_property
    def reference(self) -> Session:
        """The original model in float."""
        return Session(self.intake.original)

    def can_convert(self, format: str | None = None) -> bool:
        return len(self.samples) > 0 or (format or self.format) not in INTEGER_FORMATS

    def with_target(self, passes: Iterable[Pass]) -> list[Pass]:
        """The passes, and those that the target needs besides."""
        passes = list(passes)
        names = [rewrite.name for rewrite in passes]
        needed = [find(name)() for name in TARGETS[self.target].passes if name not in names]
        place = next((index for index, name in enumerate(names) if name in TUNING), len(names))
        return [*passes[:place], *needed, *passes[place:]]

    def rewrite(self, passes: Iterable[Pass], format: str | None = None) -> list[Step]:
        """The baseline, then the model after each pass."""
        steps = [self.baseline]
        for rewrite in self.with_target(passes):
            steps.append(self.extend(steps[-1], rewrite, format))
        return steps

    def extend(self, parent: Step, rewrite: Pass, format: str | None = None) -> Step:
        """The model after one more pass."""
        key = self._key(parent, rewrite, format or self.format)
        if key not in self._steps:
            self._steps[key] = (
                Step(parent.model, rewrite, parent=parent, teacher=parent.teacher, skipped=key.skipped)
                if key.skipped
                else self._run(parent, rewrite, key.per_channel)
            )
        return self._steps[key]

    def outcome(self, passes: Iterable[Pass]) -> Step:
        """The last step that changes anything. Recipes that differ by an idle pass thus share all work."""
        step = self.baseline
        for rewrite in self.with_target(passes):
            after = self.extend(step, rewrite)
            step = after if after.changed else step
        return step

    def keep_only(self, recipes: Iterable[Iterable[Pass]]) -> None:
        """Free the models that the `outcome` of none of these recipes begins with."""
        kept = {}
        for passes in recipes:
            step = self.baseline
            for rewrite in self.with_target(passes):
                if (key := self._key(step, rewrite, self.format)) not in self._steps:
                    break
                after = kept[key] = self._steps[key]
                step = after if after.changed else step
        self._steps = kept

    def calibrated(self, step: Step) -> Model:
        """The step's model with a range for every tensor. Only those not known yet are observed."""
        if not len(self.samples):
            raise Refused("Integer activations need calibration samples. Give some with --calib.")
        self._inherit(step)
        calibrate(step.model, self.samples)
        return step.model

    def convert(self, step: Step, format: str | None = None, *, check: bool = False) -> bytes:
        """The step's .tflite. With `check`, its float form is compared with ONNX Runtime meanwhile."""
        format = format or self.format
        with ThreadPoolExecutor(1) as pool:
            checked = (
                pool.submit(check_lowering, step.model.copy(), self.probe, self.target) if check else None
            )
            model = self.calibrated(step) if format in INTEGER_FORMATS else step.model
            if checked:
                checked.result()
        return convert(model, format=format, io=self.io, target=self.target)

    def _key(self, parent: Step, rewrite: Pass, format: str) -> _Key:
        skipped = NO_DATA if rewrite.needs_data and not len(self.samples) else None
        if rewrite.name in TUNING and INTEGER_FORMATS.get(format) != 8:
            skipped = f"it serves 8-bit activations, which the {format} format does not have"
        return _Key(parent, type(rewrite), repr(vars(rewrite)), format != "int8-per-tensor", skipped)

    def _run(self, parent: Step, rewrite: Pass, per_channel: bool) -> Step:
        culprit, start = f"The pass {rewrite.name}", time.perf_counter()
        advance(rewrite.name, 0, 1)
        self._inherit(parent)
        model = parent.model.copy()
        try:
            outcome = rewrite.run(model, Context(self.samples, per_channel, parent.teacher, self._cache))
            model.body.prune()
            model.tail.prune()
        except (QsurgeonError, MemoryError):
            raise
        except Exception as error:
            raise CheckFailed(f"{culprit} stopped with {error!r}. Leave it out of the recipe.") from error
        if not isinstance(outcome, Outcome):
            raise CheckFailed(f"{culprit} returned {outcome!r:.80}. Its run method must return an Outcome.")
        rewired = check_outputs(parent.model, model, self.probe, culprit, exact=rewrite.exact)
        teacher = parent.teacher or (parent.model if rewired and not rewrite.exact else None)
        step = Step(model, rewrite, outcome, parent, teacher, settled=frozenset(parent.model.ranges))
        moved = model.body.outputs != parent.model.body.outputs
        step.changed = rewired or moved or model.ranges != parent.model.ranges
        if model.ranges:
            valid = set(model.body.activations()) if rewrite.keeps_ranges else self._unchanged(step, parent)
            model.ranges = {name: span for name, span in model.ranges.items() if name in valid}
        step.seconds = time.perf_counter() - start
        advance(rewrite.name, 1, 1)
        return step

    def _inherit(self, step: Step) -> None:
        """Take the ranges that still hold from earlier steps, which may have been calibrated since."""
        if parent := step.parent:
            self._inherit(parent)
            ranges = step.model.ranges
            if late := parent.model.ranges.keys() - ranges.keys() - step.settled:
                valid = late & self._unchanged(step, parent)
                ranges.update({name: span for name, span in parent.model.ranges.items() if name in valid})

    def _unchanged(self, step: Step, parent: Step) -> set[str]:
        if step.unchanged is None:
            step.unchanged = unchanged_tensors(parent.model.body, step.model.body, self.probe)
        return step.unchanged
