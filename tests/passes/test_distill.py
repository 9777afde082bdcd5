import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers import load, samples_for

from qsurgeon.data.statistics import calibrate
from qsurgeon.graph.layers import layers
from qsurgeon.graph.runtime import Session
from qsurgeon.passes.base import Context
from qsurgeon.passes.detach_decode import DetachDecode
from qsurgeon.passes.distill import Distill
from qsurgeon.passes.equalize_channels import EqualizeChannels
from qsurgeon.passes.swap_activations import SwapActivations
from qsurgeon.progress import listening
from qsurgeon.tflite.convert import convert
from qsurgeon.tflite.run import deployed


def detector(middle="Identity"):
    model = load(
        f"""g (float[1,3,16,16] x) => (float[] y) {{
            z = Conv<pads=[1,1,1,1]>(x, w1)  g = Sigmoid(z)  a = Mul(z, g)  m = {middle}(a)
            h = Conv(m, w2, b2)
            y = Sigmoid(h)
        }}""",
        w1=(8, 3, 3, 3), w2=(4, 8, 1, 1), b2=np.array([0.0, 0, -3, -3]),
    )  # fmt: skip
    DetachDecode().run(model, Context())
    return model


def classifier():
    return load(
        """g (float[1,6] x) => (float[] y) {
            z = Gemm<transB=1>(x, w1)  a = Gelu(z)  y = Gemm<transB=1>(a, w2)
        }""",
        w1=(16, 6), w2=(5, 16),
    )  # fmt: skip


def damaged(teacher, count=16):
    student = teacher.copy()
    SwapActivations(to="relu", fit=False).run(student, Context())
    return student, Context(samples_for(teacher, count), teacher=teacher)


def error(teacher, run):
    reference = Session(teacher.whole())
    return np.linalg.norm([reference(s)["y"] - run(s)["y"] for s in samples_for(teacher, 16, seed=9)])


@pytest.mark.parametrize("build", [detector, classifier])
def test_training_recovers_a_swap_on_unseen_samples(build):
    teacher = build()
    student, context = damaged(teacher, 32)
    before = error(teacher, Session(student.whole()))
    calibrate(student, context.samples)
    seen = []
    with listening(lambda label, done, total: seen.append((label, done / total))):
        outcome = Distill(steps=400).run(student, context)
    assert error(teacher, Session(student.whole())) < 0.7 * before
    assert len(outcome.matched) == 2 and "Trained 400 steps" in outcome.notes[0]
    assert not student.ranges
    assert ("Distilling", 0.5) in seen and seen[-1] == ("Distilling", 1)


def test_a_count_of_steps_gives_the_same_weights_every_time():
    results = []
    for _ in range(2):
        student, context = damaged(detector())
        assert Distill(steps=25).run(student, context).matched
        results.append([layer.weight.tobytes() for layer in layers(student.body)])
    assert results[0] == results[1]


def test_a_spent_time_budget_ends_after_one_step():
    outcome = Distill(minutes=1e-6).run(*damaged(classifier()))
    assert " 1 " in str(outcome.notes or outcome.declined)


def test_quantized_training_keeps_the_ranges_and_helps_the_int8_file():
    teacher = detector()
    student, context = damaged(teacher)
    EqualizeChannels().run(student, context)  # rescales the heads, which the tail undoes
    calibrate(student, context.samples)
    ranges, before = dict(student.ranges), error(teacher, deployed(convert(student), student))
    Distill(steps=100, quantize=True).run(student, context)
    assert student.ranges == ranges
    assert error(teacher, deployed(convert(student), student)) < 0.7 * before


def reason(student, context):
    nodes = student.body.nodes()
    outcome = Distill(steps=8).run(student, context)
    assert not outcome.matched and student.body.nodes() == nodes
    return outcome.declined[0][1]


def test_reasons_for_declining():
    student, context = damaged(detector())
    assert "equals the original" in reason(student, replace(context, teacher=None))
    assert "4 distinct" in reason(student, replace(context, samples=context.samples[:2] * 8))
    assert "Sin" in reason(*damaged(detector("Sin")))
    assert "none of 8 training steps helped" in reason(context.teacher.copy(), context)
    student.tail.define("y", "Tanh", ["h"])
    assert "no longer give" in reason(student, context)


@pytest.mark.parametrize("options", [{"minutes": 0}, {"minutes": float("inf")}, {"steps": 0}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Distill(**options)


def test_tensorflow_is_imported_only_for_training_and_quietly():
    script = (
        "import sys, qsurgeon.passes.distill, qsurgeon.passes.swap_activations\n"
        "assert 'tensorflow' not in sys.modules\n"
        "from qsurgeon.training.backend import tf\n"
        "tf.function(lambda: tf.ones(2) + 1, autograph=False)()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
