import numpy as np
import pytest
from helpers import load, samples_for

from qsurgeon.data.statistics import calibrate
from qsurgeon.graph.grids import assign_grids
from qsurgeon.graph.ir import ints
from qsurgeon.graph.layers import layers
from qsurgeon.graph.runtime import Session
from qsurgeon.tflite.convert import convert
from qsurgeon.tflite.run import TfliteRunner
from qsurgeon.training.backend import tf
from qsurgeon.training.lesson import Untrainable
from qsurgeon.training.network import as_values, forward
from qsurgeon.training.operators import channels_first
from qsurgeon.training.weights import on_grid

CONSTANTS = {
    "dense": (6, 4, 3, 3), "point": (6, 4, 1, 1), "deep": (4, 1, 3, 3), "double": (8, 1, 3, 3),
    "halves": (6, 2, 3, 3), "matrix": (5, 4), "slope": (4, 1, 1), "row": (10,),
    "twice": np.float32([1, 1, 2, 2]), "odd": np.float32([1, 1, 1.7, 0.6]), "sizes": ints(1, 4, 11, 7),
    "one": ints(1), "three": ints(3), "sides": ints(2, 3), "parts": ints(1, 3), "back": ints(-1),
    "far": ints(-100), "pads": ints(0, 0, 1, 2, 0, 0, 2, 1), "flat": ints(1, 4, 80), "order": ints(3, 0, -1),
    "repeats": ints(1, 2, 1, 1), "five": ints(1, 2, 2, 8, 10), "wide": ints(1, 4, 8, 10),
}  # fmt: skip
BODIES = [
    "y = Conv<pads=[1,1,1,1]>(x, dense)",
    "y = Conv<pads=[1,1,1,1], strides=[2,2]>(x, dense)",
    "y = Conv<pads=[0,2,1,0], strides=[1,2]>(x, dense)",
    "y = Conv<pads=[2,2,2,2], dilations=[2,2]>(x, dense)",
    "y = Conv<pads=[1,2,3,2], dilations=[2,3], strides=[2,2]>(x, dense)",
    "y = Conv(x, point)",
    "y = Conv<pads=[1,0,0,1]>(x, point)",
    "y = Conv<strides=[2,2]>(x, point)",
    "y = Conv<group=4, pads=[1,1,1,1]>(x, deep)",
    "y = Conv<group=4, pads=[2,2,2,2], dilations=[2,2]>(x, deep)",
    "y = Conv<group=4, pads=[1,1,1,1], strides=[2,2]>(x, double)",
    "y = Conv<group=4, strides=[1,2]>(x, deep)",
    "y = Conv<group=2>(x, halves)",
    "a = Conv(x, point) y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(a, dense)",
    "a = Conv(x, point) y = ConvTranspose<strides=[2,2], group=2>(a, halves)",
    "y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)",
    "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)",
    "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
    "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], count_include_pad=1, ceil_mode=1>(x)",
    'y = Resize<mode="nearest">(x, , twice)',
    'y = Resize<mode="linear">(x, , odd)',
    'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , sizes)',
    "a = GlobalAveragePool(x) b = Flatten(a) y = Gemm<transB=1>(b, matrix)",
    "a = GlobalMaxPool(x) b = HardSigmoid(a) y = Mul(x, b)",
    "a = ReduceSum<keepdims=0>(x, three) y = Softmax<axis=1>(a)",
    "a = ReduceMin<keepdims=0>(x, sides) y = Tanh(a)",
    "a = Softmax<axis=1>(x) y = Log(a)",
    "a = Mish(x) b = Gelu(a) c = Elu<alpha=0.5>(b) d = LeakyRelu(c) y = PRelu(d, slope)",
    "a = Add(x, row) b = Exp(x) c = Div(a, b) d = Sub(c, x) e = Abs(d) f = Neg(x) y = Max(e, f)",
    "a, b = Split<axis=1>(x, parts) y = Concat<axis=1>(b, x, a)",
    "y = Slice(x, back, far, three, back)",
    "y = Pad(x, pads)",
    'y = Pad<mode="reflect">(x, pads)',
    "a = Reshape(x, flat) b = Transpose<perm=[0,2,1]>(a) y = MatMul(a, b)",
    "a = Transpose<perm=[0,1,3,2]>(x) y = MatMul(x, a)",
    "a = Reshape(x, five) b = Transpose<perm=[0,2,1,3,4]>(a) y = Reshape(b, wide)",
    "a = Gather<axis=1>(x, order) y = Tile(a, repeats)",
    'a = SpaceToDepth<blocksize=2>(x) y = DepthToSpace<blocksize=2, mode="CRD">(a)',
    "y = DepthToSpace<blocksize=2>(x)",
]


def model_of(body):
    used = {name: value for name, value in CONSTANTS.items() if f" {name}" in body}
    return load(f"g (float[1,4,8,10] x) => (float[] y) {{ {body} }}", **used)


@pytest.mark.parametrize("body", BODIES)
def test_values_equal_onnx_runtimes_and_have_a_gradient(body):
    model = model_of(body)
    (sample,) = samples_for(model, 1)
    feed = as_values(sample)
    with tf.GradientTape() as tape:
        tape.watch(feed)
        found = forward(model.body, feed)["y"]
        loss = tf.nn.l2_loss(found)
    np.testing.assert_allclose(channels_first(found), Session(model.body)(sample)["y"], rtol=1e-4, atol=2e-5)
    gradient = tf.convert_to_tensor(tape.gradient(loss, feed["x"])).numpy()
    assert np.isfinite(gradient).all() and gradient.any()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Sin(x)", "Sin .* no gradient"),
        ("y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)", "dilated"),
    ],
)
def test_an_operator_that_cannot_be_trained_is_named(body, reason):
    model = model_of(body)
    with pytest.raises(Untrainable, match=reason):
        forward(model.body, as_values(samples_for(model, 1)[0]))


def test_simulated_rounding_is_the_int8_files():
    model = model_of("a = Conv<group=4>(x, deep) b = Relu(a) y = Conv(b, point)")
    samples = samples_for(model)
    calibrate(model, samples)
    grids = assign_grids(model.body, model.ranges)
    rounded = {each.node.output: (on_grid(each.weight, True), each.bias) for each in layers(model.body)}
    found = channels_first(forward(model.body, as_values(samples[0]), rounded, grids)["y"])
    steps = np.abs(found - TfliteRunner(convert(model))(samples[0])["y"]) / grids["y"].scale
    assert steps.max() < 1.01 and np.mean(steps > 0.5) < 0.05
