"""Training a student to behave like its teacher, within a budget of time or steps."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from qsurgeon.fitting.attention import Attention
from qsurgeon.graph.grids import Grid
from qsurgeon.graph.layers import Layer
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.parallel import imap
from qsurgeon.progress import advance
from qsurgeon.training.augment import Augmenter
from qsurgeon.training.backend import Tensor, tf
from qsurgeon.training.lesson import Lesson
from qsurgeon.training.loss import FeatureLoss, OutputLoss
from qsurgeon.training.network import as_values, forward
from qsurgeon.training.optimizer import Optimizer
from qsurgeon.training.weights import Weights, on_grid

BATCH = 4
SURVEYED = 32
FEATURE_WEIGHT = 24.0  # inner tensors give a much steadier gradient than the few confident cells
RATE = 0.04
WARM_UP = 20
DECAY = 0.8  # the share of the budget over which the step size falls to zero
WHOLE_PICTURES = 0.15  # the share, at the end, that is not cropped: crops have too much border
CHECKS = 8


@dataclass(frozen=True)
class Checkpoint:
    step: int
    loss: float
    """At the heads, on the held-back samples."""
    layers: list[Layer]


class Trainer:
    def __init__(
        self,
        lesson: Lesson,
        samples: Sequence[Tensors],
        attention: Attention,
        grids: Mapping[str, Grid] | None = None,
        per_channel: bool = True,
    ) -> None:
        """With `grids`, the student's activations and weights are rounded as in the int8 model."""
        self._whole, self._small = lesson, lesson.cropped()
        self._grids, self._per_channel = grids, per_channel
        small, self._augmenter = self._small, Augmenter(lesson.student, samples, attention)
        seen = [self._augmenter.draw((0, index), small.student) for index in range(SURVEYED)]
        self._weights = Weights(small.student, seen)
        self._outputs = OutputLoss(lesson.heads, [as_values(v) for v in imap(Session(small.teacher), seen)])
        self._features = FeatureLoss(small, seen)
        self._blocks = [*self._weights.blocks, *self._features.blocks]
        self._optimizer = Optimizer(self._blocks)
        self._gradient = tf.function(self._differentiate, autograph=False)
        self._measure = tf.function(partial(self._losses, lesson), autograph=False)

    @property
    def device(self) -> str:
        """Where TensorFlow put the weights: "GPU" if it sees one, else "CPU"."""
        return str(tf.DeviceSpec.from_string(self._blocks[0].value.device).device_type)

    @property
    def steps(self) -> int:
        return self._optimizer.count

    def train(self, held: Sequence[Tensors], deadline: float, steps: int | None) -> tuple[float, Checkpoint]:
        """The loss at the start, and the best checkpoint. `steps`, if given, replaces the deadline."""
        first, inner = self.losses(held)
        best = Checkpoint(0, first, [])
        # The noise that steps add must stay below the error that is left, and every layer adds some.
        rate = RATE * np.sqrt(min(inner or first, 1) / len(self._weights))
        start, done, checked = time.monotonic(), 0.0, 0
        while done < 1:
            advance("Distilling", int(100 * done), 100)
            self.step(rate * min(1, (1 - done) / DECAY), whole=done > 1 - WHOLE_PICTURES)
            done = self.steps / steps if steps else (time.monotonic() - start) / max(deadline - start, 1e-9)
            if int(done * CHECKS) > checked:
                checked = int(done * CHECKS)
                if (loss := self.losses(held)[0]) < best.loss:
                    best = Checkpoint(self.steps, loss, self._weights.snapshot())
        advance("Distilling", 100, 100)
        return first, best

    def losses(self, samples: Sequence[Tensors]) -> list[float]:
        """The mean loss at the heads, and inside."""
        return np.mean(list(imap(self._measure, samples)), 0).tolist()

    def step(self, rate: float, whole: bool) -> None:
        whole = whole and self._small is not self._whole
        student, number = (self._whole if whole else self._small).student, self.steps + 1

        def gradient(index: int) -> Tensor:
            return self._gradient(self._augmenter.draw((number, index), student), whole)

        gradients = list(imap(gradient, range(BATCH // 2 if whole else BATCH)))
        self._optimizer.step(gradients, rate * min(1, number / WARM_UP))

    def _losses(self, lesson: Lesson, sample: Tensors) -> tuple[Tensor, Tensor]:
        feed, parameters = as_values(sample), self._weights.parameters()
        if self._grids:
            parameters = {
                name: (on_grid(w, self._per_channel), bias) for name, (w, bias) in parameters.items()
            }
        ours, theirs = forward(lesson.student, feed, parameters, self._grids), forward(lesson.teacher, feed)
        return self._outputs(ours, theirs), self._features(ours, theirs)

    def _differentiate(self, sample: Tensors, whole: bool) -> Tensor:
        with tf.GradientTape() as tape:
            outputs, features = self._losses(self._whole if whole else self._small, sample)
            loss = outputs + FEATURE_WEIGHT * features
        found = tape.gradient(loss, [block.value for block in self._blocks], unconnected_gradients="zero")
        return tf.concat([tf.reshape(gradient, [-1]) for gradient in found], 0)
