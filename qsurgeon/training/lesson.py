"""What is to be learnt: which tensors of the student must match the teacher's, and on what size of input."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from onnx.shape_inference import InferenceError

from qsurgeon.fitting.heads import Head, find_heads
from qsurgeon.graph.ir import Graph
from qsurgeon.graph.layers import layers
from qsurgeon.graph.model import Model
from qsurgeon.graph.runtime import RUNTIME_ERRORS, Session, Tensors, deviation, noise
from qsurgeon.training.augment import sole_canvas
from qsurgeon.training.sizes import with_input_shapes

FEATURES = 24
CROP = 256
CROP_STEP = 64  # the largest stride in common use


class Untrainable(Exception):
    """Why a model cannot be trained."""


@dataclass(frozen=True)
class Lesson:
    student: Graph
    teacher: Graph
    """Both end at the heads."""
    heads: list[Head]
    features: list[str]
    """Inner tensors that hold the same thing in both, up to a scale and shift of each channel."""

    @classmethod
    def of(cls, student: Model, teacher: Model, sample: Tensors) -> Lesson:
        ours, theirs = student.whole(), teacher.whole()
        heads = [replace(head, name=_as_handed_over(theirs, head.name)) for head in find_heads(teacher)]
        names = [head.name for head in heads]
        if not names or not _same_decode(ours, theirs, names, sample):
            raise Untrainable(
                "its last layers no longer give what the original's gave; "
                "put distill straight after the pass that loses accuracy"
            )
        ours, theirs = ours.extract(names), theirs.extract(names)
        if not layers(ours):
            raise Untrainable("it has no layer to train")
        return cls(ours, theirs, heads, _features(ours, theirs))

    def cropped(self) -> Lesson:
        """The same on smaller pictures, for more steps in the same time, where the graphs allow it."""
        canvas = sole_canvas(self.student)
        if not canvas or any(len(self.student.shape(head.name)) != 4 for head in self.heads):
            return self
        # A third of the side keeps room for the large objects of a large input.
        size = [min(side, max(CROP, side // 3 // CROP_STEP * CROP_STEP)) for side in canvas.size]
        shape = (*canvas.shape[:-2], *size) if canvas.planar else (*canvas.shape[:-3], *size, canvas.channels)
        if shape == canvas.shape:
            return self
        try:
            student, teacher = (
                with_input_shapes(g, {canvas.name: shape}) for g in (self.student, self.teacher)
            )
            for graph in (student, teacher):
                Session(graph)(noise(graph))
        except (InferenceError, *RUNTIME_ERRORS):
            return self
        return replace(self, student=student, teacher=teacher)


def _as_handed_over(graph: Graph, name: str) -> str:
    """A head that leaves the body channels-last is taken from the tail, where any scale has been undone."""
    out = graph.sole_consumer(name, "Transpose")
    back = graph.sole_consumer(out.output, "Transpose") if out else None
    return back.output if out and back and list(np.argsort(out.attrs["perm"])) == back.attrs["perm"] else name


def _same_decode(student: Graph, teacher: Graph, heads: list[str], sample: Tensors) -> bool:
    """Whether the student would give the teacher's outputs if it had the teacher's heads."""
    if not set(heads) <= _shared(student, teacher):
        return False
    wanted = Session(teacher, [*heads, *teacher.outputs], optimize=False)(sample)
    rest = student.extract(student.outputs, [*heads, *student.inputs])
    found = Session(rest, optimize=False)(sample | wanted)
    return all(deviation(wanted[name], value) < 1e-2 for name, value in found.items())


def _shared(student: Graph, teacher: Graph) -> set[str]:
    names = set(student.activations()) & set(teacher.activations())
    return {name for name in names if student.types[name] == teacher.types[name]}


def _features(student: Graph, teacher: Graph) -> list[str]:
    """Evenly spaced inputs of dense layers. The first few are large, and hardly differ."""
    shared = _shared(student, teacher) - set(student.inputs)
    read = dict.fromkeys(layer.node.inputs[0] for layer in layers(student) if layer.groups == 1)
    names = [name for name in read if name in shared and not student.producer(name, "Concat")]
    names = names[len(names) // 8 :]
    return names[::-1][:: max(1, round(len(names) / FEATURES))]
