from math import prod

import numpy as np
from helpers import load
from hypothesis import given, settings
from hypothesis import strategies as st
from lowering import converted, one

from qsurgeon.graph.ir import Graph, TensorType, ints
from qsurgeon.graph.model import Model
from qsurgeon.tflite.convert import build
from qsurgeon.tflite.layout import Layout
from qsurgeon.tflite.targets import TARGETS


@st.composite
def shapes_of(draw, size):
    shape = []
    for _ in range(draw(st.integers(0, 4))):
        shape.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0][:8])))
        size //= shape[-1]
    return tuple(draw(st.permutations([*shape, size])))


@settings(max_examples=150)
@given(st.data())
def test_a_layout_follows_numpy(data):
    stored = np.arange(72)
    array, layout = stored, Layout.of(stored.shape)
    for _ in range(3):
        array = array.reshape(data.draw(shapes_of(72)))
        order = tuple(data.draw(st.permutations(range(array.ndim))))
        if (layout := layout._replace(shape=array.shape).transposed(order)) is None:
            return
        array = array.transpose(order)
        assert np.array_equal(layout.read(stored), array)


def grow(data, graph, names):
    """Add a random node that reads the last tensor."""
    x, pick = names[-1], lambda *options: data.draw(st.sampled_from(options))
    shape, random = graph.shape(x), np.random.default_rng(len(names))
    axis = pick(*range(len(shape)))
    match pick(
        "Reshape",
        "Transpose",
        "Transpose",
        "Conv",
        "Slice",
        "Concat",
        "Add",
        "Mul",
        "Tanh",
        "Reduce",
        "Gather",
        "Softmax",
    ):
        case "Reshape":
            return graph.add("Reshape", [x, ints(*data.draw(shapes_of(prod(shape))))], "t")
        case "Transpose":
            return graph.add("Transpose", [x], "t", perm=data.draw(st.permutations(range(len(shape)))))
        case "Conv" if len(shape) == 4:
            k = pick(1, 3)
            weight = random.normal(size=(4, shape[1], k, k)) / k / shape[1] ** 0.5
            window = {"kernel_shape": [k, k], "strides": [1, 1], "dilations": [1, 1], "pads": [k // 2] * 4}
            return graph.add("Conv", [x, weight, random.normal(size=4)], "t", group=1, **window)
        case "Slice":
            bounds = (shape[axis] // 3, shape[axis], axis, pick(1, 2))
            return graph.add("Slice", [x, *map(ints, bounds)], "t")
        case "Concat":
            return graph.add(
                "Concat", [x, pick(*(n for n in names if graph.shape(n) == shape))], "t", axis=axis
            )
        case "Add":
            return graph.add("Add", [x, pick(*(n for n in names if graph.shape(n) == shape))], "t")
        case "Mul":
            return graph.add("Mul", [x, random.uniform(0.5, 2, [pick(1, n) for n in shape[axis:]])], "t")
        case "Reduce":
            return graph.add("ReduceMax", [x, ints(axis)], "t", keepdims=pick(1, int(len(shape) == 1)))
        case "Gather":
            return graph.add("Gather", [x, random.integers(shape[axis], size=3)], "t", axis=axis)
        case "Softmax":
            return graph.add("Softmax", [x], "t", axis=axis)
    return graph.add("Tanh", [x], "t")


@settings(max_examples=120)
@given(st.data(), st.sampled_from(sorted(TARGETS)))
def test_random_graphs(data, target):
    graph = Graph()
    names = [graph.add_input("x", TensorType((1, 4, 6, 6), np.dtype(np.float32)))]
    for _ in range(data.draw(st.integers(3, 8))):
        names.append(grow(data, graph, names))
    graph.outputs = dict.fromkeys([names[-1], data.draw(st.sampled_from(names[1:]))])
    converted(Model.of(graph), target, steps=8)


def test_a_tensor_is_not_overwritten_through_its_reshaped_alias():
    body = "a = Tanh(x) b = Add(a, c) r = Reshape(b, rows) m = Mul(r, d) y = Tanh(m) z = Sigmoid(b)"
    converted(load(one((1, 24), body, "y z"), c=(24,), d=(6,), rows=ints(4, 6)))


def test_chains_of_convolutions_need_no_transpose():
    body = """a = Conv<pads=[1,1,1,1]>(x, w) r = Relu(a) s = Add(r, x) c = Concat<axis=1>(s, r) d = Conv(c, v)
        f = Reshape(d, flat) y = Transpose<perm=[0,2,1]>(f)"""
    counts = converted(load(one((1, 4, 6, 6), body), w=(4, 4, 3, 3), v=(5, 8, 1, 1), flat=ints(1, 5, 36)))
    assert counts.keys() <= {"CONV_2D", "ADD", "CONCATENATION", "QUANTIZE", "RESHAPE"}


def test_a_channel_shuffle_is_one_transpose_of_rank_four():
    body = """a = Conv(x, w) g = Reshape(a, groups) t = Transpose<perm=[0,2,1,3,4]>(g) s = Reshape(t, image)
        c = Conv(s, w) y = Transpose<perm=[0,2,3,1]>(c)"""
    model = load(one((1, 6, 4, 5), body), w=(6, 6, 1, 1), groups=ints(1, 2, 3, 4, 5), image=ints(1, 6, 4, 5))
    assert converted(model) == {"CONV_2D": 2, "RESHAPE": 2, "TRANSPOSE": 1}
    assert max(len(tensor.shape) for tensor in build(model).tensors()) == 4


def test_a_five_axis_decode_stays_within_rank_four():
    body = """c = Conv(x, w) r = Reshape(c, anchors) t = Transpose<perm=[0,1,3,4,2]>(r) s = Sigmoid(t)
        xy, rest = Split<axis=4>(s, sizes) moved = Add(xy, grid) j = Concat<axis=4>(moved, rest)
        y = Reshape(j, rows)"""
    constants = {"anchors": ints(1, 3, 7, 4, 5), "sizes": ints(2, 5), "rows": ints(1, 60, 7)}
    model = load(one((1, 6, 4, 5), body), w=(21, 6, 1, 1), grid=(1, 3, 4, 5, 2), **constants)
    assert converted(model)["TRANSPOSE"] == 1
    assert max(len(tensor.shape) for tensor in build(model).tensors()) == 4


def test_an_input_that_is_channels_last_stays():
    body = "t = Transpose<perm=[0,3,1,2]>(x) c = Conv(t, w) y = Transpose<perm=[0,2,3,1]>(c)"
    model = load(one((1, 3, 3, 3), body), w=(2, 3, 1, 1))
    assert converted(model) == {"CONV_2D": 1}


def test_flatten_reorders_the_weights_and_not_the_image():
    body = "c = Conv(x, w) f = Flatten(c) y = Gemm<transB=1>(f, v)"
    assert "TRANSPOSE" not in converted(load(one((1, 3, 4, 5), body), w=(2, 3, 1, 1), v=(6, 40)))


def test_attention():
    body = """c = Conv(x, w) h = Reshape(c, heads) q, k, v = Split<axis=2>(h, sizes)
        qt = Transpose<perm=[0,1,3,2]>(q) l = MatMul(qt, k) a = Softmax(l) at = Transpose<perm=[0,1,3,2]>(a)
        m = MatMul(v, at) i = Reshape(m, image) y = Conv(i, u)"""
    constants = {"heads": ints(1, 2, 8, 20), "sizes": ints(2, 2, 4), "image": ints(1, 8, 4, 5)}
    counts = converted(load(one((1, 8, 4, 5), body), w=(16, 8, 1, 1), u=(8, 8, 1, 1), **constants), steps=4)
    assert counts["BATCH_MATMUL"] == 2
