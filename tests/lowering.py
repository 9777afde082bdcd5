"""Converting small graphs, with the checks that every conversion must pass."""

import numpy as np
from helpers import samples_for

from qsurgeon.data.statistics import calibrate
from qsurgeon.graph.runtime import Session, check_equal
from qsurgeon.tflite.convert import check_lowering, convert
from qsurgeon.tflite.flatbuffer import read_program
from qsurgeon.tflite.qdq import to_qdq
from qsurgeon.tflite.run import TfliteRunner, operator_counts


def calibrated(model, count=4):
    samples = samples_for(model, count)
    calibrate(model, samples)
    return samples[0]


def converted(model, target="litert", steps=2):
    """The int8 file's operator counts, once it has been checked.

    In float it must match ONNX Runtime. In int8 it must be within `steps` of ONNX Runtime's run of the QDQ
    export, with and without XNNPACK, and hold no float tensor.
    """
    feed = calibrated(model)
    check_lowering(model, feed, target)
    in_float = TfliteRunner(convert(model, format="float32", target=target))(feed)
    check_equal(Session(model.body)(feed), in_float, "Float TFLite", tolerance=2e-4)
    content = convert(model, target=target)
    assert not [tensor.name for tensor in read_program(content)[1] if tensor.dtype.kind == "f"]
    simulated = Session(to_qdq(model), optimize=False)(feed)
    for kernels in ("xnnpack", "builtin"):
        runner = TfliteRunner(content, kernels=kernels)
        for name, values in runner(feed).items():
            assert values.shape == simulated[name].shape
            assert np.abs(values - simulated[name]).max() <= (steps + 0.01) * runner.outputs[name].scale
    return operator_counts(content)


def one(shape, body, outputs="y"):
    """The text of a graph whose input is `x`."""
    declared = ", ".join(f"float[] {name}" for name in outputs.split())
    return f"g (float{list(shape)} x) => ({declared}) {{ {body} }}"
