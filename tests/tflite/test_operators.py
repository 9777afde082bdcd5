import itertools

import numpy as np
import pytest
from helpers import load
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lowering import calibrated, converted, one

from qsurgeon.errors import Refused
from qsurgeon.graph.ir import ints, scalar
from qsurgeon.graph.model import Range
from qsurgeon.tflite.convert import build, convert
from qsurgeon.tflite.run import TfliteRunner
from qsurgeon.tflite.targets import TARGETS

IMAGE = (1, 4, 6, 8)
TO_NHWC = "y = Transpose<perm=[0,2,3,1]>(t)"
targets = st.sampled_from(sorted(TARGETS))


def some(low, high, count):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


def image_op(shape, node, **constants):
    """The node makes `t`, which leaves channels-last and so needs no transpose."""
    return load(one(shape, f"{node} {TO_NHWC}"), **constants)


@pytest.mark.parametrize(
    ("size", "attributes", "pads"),
    [
        (8, "strides=[2,2], pads=[1,1,1,1]", 1),
        (9, "strides=[2,2], pads=[1,1,1,1]", 0),
        (8, "strides=[2,2], pads=[0,0,1,1]", 0),
        (8, 'strides=[2,2], auto_pad="SAME_UPPER"', 0),
        (8, 'strides=[2,2], auto_pad="SAME_LOWER"', 1),
        (8, "pads=[1,1,1,1]", 0),
        (8, "pads=[2,1,0,1]", 1),
        (8, "pads=[2,2,2,2], dilations=[2,2]", 0),
    ],
)
def test_conv_pads_only_where_same_disagrees(size, attributes, pads):
    counts = converted(image_op((1, 8, size, size), f"t = Conv<{attributes}>(x, w)", w=(4, 8, 3, 3)))
    assert counts == {"CONV_2D": 1} | ({"PAD": 1} if pads else {})


@pytest.mark.parametrize(
    ("before", "after", "group", "code"),
    [(8, 4, 4, "CONV_2D"), (8, 8, 2, "CONV_2D"), (4, 8, 4, "DEPTHWISE_CONV_2D"), (1, 4, 1, "CONV_2D")],
)
def test_grouped_and_depthwise_are_told_apart(before, after, group, code):
    model = image_op((1, before, 6, 6), f"t = Conv<group={group}>(x, w)", w=(after, before // group, 3, 3))
    assert converted(model) == {code: 1}


@settings(max_examples=60)
@given(
    some(3, 9, 2),
    some(1, 4, 2),
    some(1, 3, 2),
    some(1, 2, 2),
    some(0, 2, 4),
    some(1, 3, 3),
    st.booleans(),
    targets,
)
def test_any_convolution(size, kernel, strides, dilations, pads, channels, transposed, target):
    group, before, after = channels
    attributes = f"group={group}, strides={strides}, dilations={dilations}, pads={pads}"
    reach = (np.array(kernel) - 1) * dilations + 1
    if transposed:
        extra = [(stride + pads[0]) % stride for stride in strides]
        assume(((np.array(size) - 1) * strides + reach > np.add(pads[:2], pads[2:])).all())
        node, weight = (
            f"ConvTranspose<{attributes}, output_padding={extra}>",
            (group * before, after, *kernel),
        )
    else:
        assume((np.array(size) >= reach).all())
        node, weight = f"Conv<{attributes}>", (group * after, before, *kernel)
    text = one((1 + pads[1] % 2, group * before, *size), f"c = {node}(x, w, b) y = Relu(c)")
    converted(load(text, w=weight, b=(group * after,)), target)


@settings(max_examples=80)
@given(some(4, 9, 2), some(1, 4, 2), some(1, 3, 2), some(0, 3, 4), some(0, 1, 3), targets)
def test_any_pool(size, kernel, strides, pads, flags, target):
    pads = [pad % k for pad, k in zip(pads, kernel * 2, strict=True)]
    kind = f"AveragePool<count_include_pad={flags[0]}, " if flags[1] else "MaxPool<"
    node = f"y = {kind}kernel_shape={kernel}, strides={strides}, pads={pads}, ceil_mode={flags[2]}>(x)"
    # A border that averages fewer cells is scaled up after rounding.
    converted(load(one((1, 3, *size), node)), target, steps=8 if flags[1] else 0)


@pytest.mark.parametrize("target", ["litert", "edgetpu"])
def test_max_pool_padding_never_wins_and_a_zero_pad_does(target):
    negative, pool = "a = Abs(x) n = Sub(minus, a)", "MaxPool<kernel_shape=[3,3], strides=[2,2]"
    padded = load(one(IMAGE, f"{negative} y = {pool}, pads=[1,1,1,1]>(n)"), minus=scalar(-1))
    zeros = load(
        one(IMAGE, f"{negative} p = Pad(n, s) y = {pool}>(p)"),
        minus=scalar(-1),
        s=ints(0, 0, 1, 1, 0, 0, 1, 1),
    )
    assert ("PADV2" in converted(padded, target)) == (target == "litert")
    converted(zeros, target)
    runs = [TfliteRunner(convert(model, target=target)) for model in (padded, zeros)]
    assert runs[0](calibrated(padded))["y"].max() < -0.98
    assert runs[1](calibrated(zeros))["y"].max() == 0
    assert runs[0].outputs["y"].scale == pytest.approx(-padded.ranges["n"].low / 255)


@pytest.mark.parametrize("fill", [-3, 5])
def test_a_pad_value_outside_a_fixed_grid_is_kept(fill):
    model = load(one(IMAGE, "s = Sigmoid(x) y = Pad(s, sides, v)"), sides=CONSTANTS["sides"], v=scalar(fill))
    converted(model)
    assert TfliteRunner(convert(model))(calibrated(model))["y"].flat[0] == pytest.approx(fill, abs=0.03)


PLACES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric")
ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")


@pytest.mark.parametrize("size", [(8, 11), (3, 4), (10, 14)])
@pytest.mark.parametrize("place", PLACES)
def test_resize_is_exact_in_every_mode(size, place):
    modes = [f'mode="nearest", nearest_mode="{rounding}"' for rounding in ROUNDINGS] + ['mode="linear"']
    for mode in modes:
        node = f'y = Resize<{mode}, coordinate_transformation_mode="{place}">(x, , , s)'
        converted(load(one((1, 2, 5, 7), node), s=ints(1, 2, *size)), steps=1 if "linear" in mode else 0)


@pytest.mark.parametrize(
    ("attributes", "scale", "reason"),
    [
        ('mode="cubic"', 2, "cubic"),
        ('mode="linear", antialias=1', 0.5, "antialias"),
        ('mode="linear"', 1.3, "same places"),
    ],
)
def test_a_resize_that_cannot_be_exact_is_refused_by_node(attributes, scale, reason):
    model = load(one((1, 2, 5, 7), f"y = Resize<{attributes}>(x, , s)"), s=np.array([1.0, 1, scale, scale]))
    with pytest.raises(Refused, match=f"Resize 'y': .*{reason}"):
        convert(model, format="float32")


CONSTANTS = {
    "two": scalar(2),
    "low": scalar(-0.7),
    "high": scalar(1.3),
    "zero": scalar(0),
    "small": scalar(0.3),
    "channel": (1, 4, 1, 1),
    "slopes": np.array([0.1, -0.2, 0.9, 0.5]).reshape(4, 1, 1),
    "steep": np.array([0.1, 2.0, 0.9, 0.5]).reshape(4, 1, 1),
    "row": (8,),
    "plane": IMAGE,
    "matrix": (8, 5),
    "stack": (4, 3, 6),
    "dense": (5, 192),
    "sides": ints(0, 0, 1, 2, 0, 0, 2, 1),
    "crop": ints(0, 1, -1, 2, 0, 0, 1, -3),
    "picks": ints(3, -1, 0),
    "first": np.array(1),
    "axis1": ints(1),
    "axes": ints(2, 3),
    "end": ints(-9, -9),
    "start": ints(-1, 6),
    "back": ints(-2, -1),
    "sizes": ints(1, 3),
    "repeats": ints(1, 2, 1, 3),
    "wide": ints(3, 4, 6, 8),
    "five": ints(1, 2, 2, 6, 8),
}
EXACT = [
    "y = Slice(x, start, end, axes, back)",
    "a, y = Split<axis=1>(x, sizes)",
    "y = Gather<axis=1>(x, picks)",
    "y = Gather<axis=2>(x, first)",
    "y = Tile(x, repeats)",
    "y = Expand(x, wide)",
    "y = Pad(x, crop)",
    "y = Pad(x, sides, high)",
    *(f'y = Pad<mode="{mode}">(x, sides)' for mode in ("reflect", "edge", "wrap")),
    *(f'y = DepthToSpace<blocksize=2, mode="{mode}">(x)' for mode in ("DCR", "CRD")),
    "y = SpaceToDepth<blocksize=2>(x)",
    "y = ReduceMax<keepdims=0>(x, axis1)",
    "y = ReduceMin(x, axes)",
    "y = Identity(x)",
]
ROUNDED = [
    *(f"y = {op}(x)" for op in ("Relu", "Sigmoid", "Tanh", "Gelu", "Elu", "Exp", "Abs", "Neg", "LeakyRelu")),
    *(f"y = {op}(x)" for op in ("HardSigmoid", "HardSwish", "Mish", "Softplus", "GlobalAveragePool")),
    *(f"a = Abs(x) b = Add(a, two) y = {op}" for op in ("Log(b)", "Sqrt(b)", "Reciprocal(b)", "Div(x, b)")),
    *(f"y = {op}(x, {other})" for op, other in itertools.product(("Add", "Mul", "Max"), ("channel", "row"))),
    *(f"y = Softmax<axis={axis}>(x)" for axis in range(1, 4)),
    *(f"y = {op}(x)" for op in ("Elu<alpha=0.5>", "Selu", "Celu<alpha=2.0>")),
    *(f"y = {op}(x, axes)" for op in ("ReduceL1", "ReduceL2", "ReduceSumSquare")),
    "a = Abs(x) b = Add(a, two) n = Neg(two) y = Pow(b, n)",
    "y = Sub(plane, x)",
    "y = Min(small, x)",
    "y = Div(x, two)",
    "y = Pow(x, two)",
    "y = PRelu(x, slopes)",
    "y = PRelu(x, steep)",
    "y = Clip(x, low, high)",
    "y = Clip(x, small, high)",
    "a = Mul(x, channel) y = Clip(a, low, high)",
    "a = Mul(x, channel) y = Clip(a, zero, high)",
    "a = Relu(x) y = Concat<axis=1>(a, x, plane)",
    "a = Sigmoid(x) y = Concat<axis=3>(a, x)",
    "y = ReduceMean(x, axis1)",
    "y = ReduceSum<keepdims=0>(x, axes)",
    "y = MatMul(x, matrix)",
    "y = MatMul(stack, x)",
    "t = Transpose<perm=[0,1,3,2]>(x) y = MatMul(x, t)",
    'y = Einsum<equation="bchw,bcgw->bghc">(x, x)',
    "f = Flatten(x) y = Gemm<transB=1>(f, dense)",
    "y = LayerNormalization(x, row)",
    "y = LRN<size=3, alpha=0.5>(x)",
    "f = Reshape(x, five) m = ReduceMean(f, axis1) y = Mul(f, m)",
]


def single(body):
    return load(one(IMAGE, body), **{name: value for name, value in CONSTANTS.items() if name in body})


@pytest.mark.parametrize("target", ["litert", "edgetpu", "ethos-u"])
@pytest.mark.parametrize("body", EXACT + ROUNDED)
def test_operator(body, target):
    converted(single(body), target, steps=0 if body in EXACT else 3)


@pytest.mark.parametrize("body", EXACT + ROUNDED)
def test_operator_in_int16(body):
    model = single(body)
    feed = calibrated(model)
    if any(op in body for op in ("Elu", "Selu", "Celu")) or "steep" in body:
        with pytest.raises(Refused, match="no int16 kernel"):
            convert(model, format="int16")
        return
    expected = TfliteRunner(convert(model, format="float32"))(feed)["y"]
    actual = TfliteRunner(convert(model, format="int16"))(feed)["y"]
    assert np.abs(actual - expected).max() < 0.02 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("kernel", "stride", "pad", "taps"), [(3, 2, 1, 2), (6, 2, 2, 3), (7, 2, 3, 4), (4, 4, 0, 1)]
)
def test_a_stem_sees_the_pixels_of_a_stride_as_one_for_xnnpack(kernel, stride, pad, taps):
    node = f"t = Conv<strides={[stride] * 2}, pads={[pad] * 4}>(x, w, b)"
    model = image_op((1, 3, 12, 16), node, w=(8, 3, kernel, kernel), b=(8,))
    feed = calibrated(model)
    assert build(model).operators[-1].inputs[1].shape == (8, kernel, taps, 3 * stride)
    fast, plain = (TfliteRunner(convert(model, target=target))(feed)["y"] for target in ("litert", "ethos-u"))
    assert np.array_equal(fast, plain)


def test_a_clip_without_a_fused_form_costs_no_operator():
    assert converted(image_op(IMAGE, "t = HardSigmoid<alpha=0.5>(x)")).keys() == {"MUL", "ADD"}


def test_a_clip_stays_when_the_grid_would_not_do_it():
    model = image_op(IMAGE, "t = HardSigmoid<alpha=0.5>(x)")
    feed = calibrated(model)
    model.ranges["t"] = Range(-1, 2)
    values = TfliteRunner(convert(model))(feed)["y"]
    assert (values.min(), values.max()) == pytest.approx((0, 1), abs=0.006)


def test_a_bound_at_the_top_of_the_grid_costs_no_operator():
    body = "c = Conv(x, w) r = Relu(c) m = Min(r, top) t = Conv(m, w)"
    high, low = (
        image_op(IMAGE, body, w=(4, 4, 1, 1), top=np.array([top, 50.0, 60, 70]).reshape(4, 1, 1))
        for top in (40, 0.5)
    )
    assert converted(high) == {"CONV_2D": 2}
    assert converted(low) == {"CONV_2D": 2, "MINIMUM": 1}


def test_short_per_channel_rows_are_lengthened_only_for_xnnpack():
    model = image_op((1, 4, 32, 32), "t = Mul(x, s)", s=(1, 4, 1, 1))
    converted(model)
    shapes = [build(model, target=target).operators[0].inputs[1].shape for target in ("litert", "ethos-u")]
    assert shapes == [(1, 1, 32, 4), (1, 1, 1, 4)]


@pytest.mark.parametrize("divisor", ["Abs(x)", "Neg(x)", "Clip(x, , zero)"])
def test_a_divisor_that_rounds_to_zero_does_not_abort(divisor):
    model = load(
        one((1, 64), f"a = {divisor} d = Add(a, tiny) y = Reciprocal(d)"),
        zero=scalar(0),
        tiny=scalar(-1e-3 if "Clip" in divisor else 1e-3),
    )
    calibrated(model)
    x = np.linspace(-2, 2, 64, dtype=np.float32)[None]
    x[0, 0] = 0
    assert np.isfinite(TfliteRunner(convert(model))({"x": x})["y"]).all()
