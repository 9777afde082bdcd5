"""The original model can label any picture, so a rewritten one can learn from it with no labels.

Pictures are made up from the calibration samples, and the loss compares heads and inner features.
"""

import time
from dataclasses import dataclass, field
from math import ceil

from qsurgeon.data.samples import Samples, hold_back
from qsurgeon.data.statistics import calibrate
from qsurgeon.fitting.attention import Attention
from qsurgeon.graph.grids import assign_grids
from qsurgeon.graph.model import Model
from qsurgeon.passes.base import Context, Outcome, Pass
from qsurgeon.training.lesson import Lesson, Untrainable

FEWEST_SAMPLES = 4
FEWEST_HELD, MOST_HELD = 8, 32


@dataclass(frozen=True)
class Distill(Pass):
    """Train the rewritten body to behave like the original, with TensorFlow and no labels.

    It learns from augmented calibration samples, and keeps the checkpoint that does best on samples it
    held back. Put it after a pass that loses accuracy, such as swap_activations.
    """

    exact = False
    needs_data = True
    keeps_ranges = True

    minutes: float = field(default=5.0, metadata={"help": "How long the pass may take."})
    steps: int | None = field(
        default=None, metadata={"help": "Train this many steps instead, for a result that can be repeated."}
    )
    quantize: bool = field(
        default=False, metadata={"help": "Train through int8 rounding, on the ranges chosen so far."}
    )

    def __post_init__(self) -> None:
        if not 0 < self.minutes < float("inf"):
            raise ValueError("minutes must be a number above 0")
        if self.steps is not None and self.steps < 1:
            raise ValueError("steps must be 1 or more")

    def run(self, model: Model, context: Context) -> Outcome:
        try:
            return self._train(model, context, time.monotonic() + 60 * self.minutes)
        except Untrainable as reason:
            return Outcome(declined=[("the model", str(reason))])

    def _train(self, model: Model, context: Context, deadline: float) -> Outcome:
        if context.teacher is None and not self.quantize:
            raise Untrainable("it still equals the original; set `quantize: true` to train through rounding")
        samples = Samples.of(context.samples)
        if samples.distinct < FEWEST_SAMPLES:
            raise Untrainable(f"training takes at least {FEWEST_SAMPLES} distinct calibration samples")
        teacher = context.teacher or model
        lesson = Lesson.of(model, teacher, samples[0])
        fitting, held = _split(samples)
        grids = None
        if self.quantize:
            calibrate(model, samples)
            grids = assign_grids(model.body, model.ranges)

        from qsurgeon.training.trainer import Trainer  # TensorFlow takes seconds to import

        trainer = Trainer(lesson, fitting, Attention.measure(teacher, fitting), grids, context.per_channel)
        first, best = trainer.train(held, deadline, self.steps)
        if not best.layers:
            raise Untrainable(f"none of {trainer.steps} training steps helped on the held-back samples")
        for layer in best.layers:
            layer.store(model.body)
        if not self.quantize:
            model.ranges.clear()
        note = (
            f"Trained {trainer.steps} steps on the {trainer.device} and kept step {best.step}. The loss on "
            f"held-back samples went from {first:.3g} to {best.loss:.3g}."
        )
        return Outcome([str(layer.node) for layer in best.layers], notes=[note])


def _split(samples: Samples) -> tuple[Samples, Samples]:
    """Samples to train on, and a few to judge on. Every picture counts, so fewer are held back than usual."""
    held = hold_back(samples)[1]
    held = held[:: ceil(len(held) / min(max(len(samples) // 16, FEWEST_HELD), MOST_HELD))]
    taken = {entry.digest for entry in held.entries}
    return samples.subset(i for i, entry in enumerate(samples.entries) if entry.digest not in taken), held
