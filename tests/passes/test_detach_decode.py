import numpy as np
from helpers import load, ops
from hypothesis import given
from networks import chains, int8_error, network
from rewriting import declined, rewritten

from qsurgeon.data.statistics import calibrate
from qsurgeon.graph.grids import grid_owners
from qsurgeon.graph.runtime import noise
from qsurgeon.passes import DetachDecode
from qsurgeon.tflite.convert import convert
from qsurgeon.tflite.run import operator_counts


def detector():
    return load(
        """g (float[1,3,8,8] x) => (float[] y) {
            f = Conv(x, w)  r = Relu(f)
            b = Conv(r, wb)  bs = Sigmoid(b)  boxes = Mul(bs, pixels)
            s = Conv(r, ws)  scores = Sigmoid(s)
            y = Concat<axis=1>(boxes, scores) }""",
        w=(8, 3, 1, 1),
        wb=(4, 8, 1, 1),
        ws=(2, 8, 1, 1),
        pixels=np.float32(640),
    )


@given(chains)
def test_keeps_the_outputs(steps):
    rewritten(DetachDecode(), network(steps, outputs=("y", "t")))


def test_the_body_ends_at_the_last_layers_with_no_transpose():
    model, _ = rewritten(DetachDecode(), detector())
    assert [model.body.shape(name) for name in model.body.outputs] == [(1, 8, 8, 4), (1, 8, 8, 2)]
    assert "Conv" not in ops(model.tail)
    calibrate(model, [noise(model.body)])
    assert operator_counts(convert(model)) == {"CONV_2D": 3}


def test_boxes_in_pixels_no_longer_coarsen_the_output():
    model = detector()
    assert int8_error(model, rewritten(DetachDecode(), model)[0]) < int8_error(model, model)


def test_no_tensor_has_to_be_observed_again():
    model = detector()
    calibrate(model, [noise(model.body)])
    detached, _ = rewritten(DetachDecode(), model)
    assert set(grid_owners(detached.body).values()) <= detached.ranges.keys()


def test_a_last_activation_stays_in_the_body():
    model = load(
        "g (float[1,3,8,8] x) => (float[] y) { z = Conv(x, w)  s = Sigmoid(z)  a = Mul(z, s)  y = Exp(a) }",
        w=(4, 3, 1, 1),
    )
    assert ops(rewritten(DetachDecode(), model)[0].tail) == ["Transpose", "Exp"]


def test_a_conv_over_bin_positions_is_decode_and_leaves_no_layer_in_the_tail():
    model = load(
        "g (float[1,3,4,4] x) => (float[] y) { z = Conv(x, w)  p = Softmax<axis=1>(z)  y = Conv(p, bins) }",
        w=(16, 3, 1, 1),
        bins=np.arange(16.0).reshape(1, 16, 1, 1),
    )
    tail = ops(rewritten(DetachDecode(), model)[0].tail)
    assert "Softmax" in tail
    assert "Conv" not in tail


def test_what_reads_the_input_stays_in_the_body():
    model = load(
        "g (float[1,3,4,4] x) => (float[] y) { z = Conv(x, w)  s = Tanh(z)  d = Sub(x, s)  y = Exp(d) }",
        w=(3, 3, 1, 1),
    )
    assert "Sub" in ops(rewritten(DetachDecode(), model)[0].body)


def test_declines():
    classifier = load("g (float[1,4] x) => (float[] y) { y = MatMul(x, w) }", w=(4, 3))
    assert "straight from" in declined(DetachDecode(), classifier)
    assert "no learned layer" in declined(
        DetachDecode(), load("g (float[1,4] x) => (float[] y) { y = Exp(x) }")
    )
