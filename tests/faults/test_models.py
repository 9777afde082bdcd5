"""Awkward but valid models, and bad samples, through `apply`."""

import re

import numpy as np
import onnx
import pytest
from helpers import parse
from pictures import photo, save

import qsurgeon
from qsurgeon.errors import Refused
from qsurgeon.graph.intake import intake
from qsurgeon.graph.ir import ints, scalar
from qsurgeon.graph.runtime import Session
from qsurgeon.tflite.flatbuffer import read_program
from qsurgeon.tflite.run import TfliteRunner

recipes = pytest.mark.parametrize("recipe", ["none", "default"])
IMAGES = np.float32([photo(seed, 9, 11).transpose(2, 0, 1) / 128 - 1 for seed in range(8)])
CONSTANTS = {
    "w": (8, 3, 3, 3),
    "b": (8,),
    "p": (8, 8, 1, 1),
    "halved": (4, 2, 3, 3),
    "doubled": (8, 1, 3, 3),
    "faint": np.full((8, 8, 1, 1), 1e-7),
    "strong": np.full((8, 8, 1, 1), 30.0),
    "mask": np.triu(np.full((7, 7), -1e9), 1),
    "two": scalar(2),
    "far": scalar(-5),
    "lowest": scalar(np.finfo(np.float32).min),
    "thousand": scalar(1000),
    "sides": ints(0, 0, 1, 1, 0, 0, 1, 1),
    "middle": ints(0, 1, 1, 0, 0, 1, 1, 0),
    "left": (5, 7),
    "larger": ints(1, 8, 11, 14),
    "groups": ints(1, 2, 4, 7, 9),
    "image": ints(1, 8, 7, 9),
}
OVERFLOWING = "u = Conv(x, w) m = Mul(u, thousand) e = Exp(m) t = Tanh(e) y = Conv(t, p)"
POOL = "kernel_shape=[3,3], strides=[2,2]"
GRAPHS = {
    "resize": 'r = Resize(a, , , larger) t = Resize<mode="linear">(r, , , image) y = Conv(t, p)',
    "pools": f"""m = MaxPool<{POOL}, ceil_mode=1, pads=[0,1,0,0]>(a)
        t = AveragePool<{POOL}, ceil_mode=1, count_include_pad=1, pads=[1,1,1,1]>(m) y = Conv(t, p)""",
    "groups": """g = Conv<group=4, auto_pad="SAME_LOWER", strides=[2,2]>(a, halved)
        y = Conv<group=4>(g, doubled)""",
    "zeros before a pool": f"n = Add(a, far) t = Pad(n, sides) m = MaxPool<{POOL}>(t) y = Conv(m, p)",
    "lowest before a pool": f"t = Pad(a, sides, lowest) m = MaxPool<{POOL}>(t) y = Conv(m, p)",
    "lowest, channels last": f"""n = Transpose<perm=[0,2,3,1]>(a) t = Pad(n, middle, lowest)
        f = Transpose<perm=[0,3,1,2]>(t) m = MaxPool<{POOL}>(f) y = Conv(m, p)""",
    "shuffle": """g = Reshape(a, groups) t = Transpose<perm=[0,2,1,3,4]>(g) s = Reshape(t, image)
        y = Conv(s, p)""",
    "div and pow": "d = Div(a, two) s = Pow(d, two) y = Conv(s, p)",
    "masked attention": """t = Transpose<perm=[0,1,3,2]>(a) q = MatMul(a, t) m = Add(q, mask)
        n = Softmax(m) v = MatMul(n, a) y = Conv(v, p)""",
    "faint output": "y = Conv(a, faint)",
    "unlike sum": "u = Conv(a, faint) v = Conv(a, strong) s = Add(u, v) y = Conv(s, p)",
}


def model(nodes, inputs="float[1,3,9,11] x", outputs="float[] y", opset=20):
    """`nodes` turn `a`, of shape [1, 8, 7, 9], into `y`."""
    text = f"g ({inputs}) => ({outputs}) {{ z = Conv(x, w, b) a = LeakyRelu(z) {nodes} }}"
    return parse(
        text, opset, **{name: CONSTANTS[name] for name in re.findall(r"\w+", text) if name in CONSTANTS}
    )


def assert_close(result, proto, images=IMAGES[:1]):
    graph = intake(proto, images.shape).original
    feed = {graph.inputs[0]: images}
    actual = result.run(feed)
    for name, expected in Session(graph)(feed).items():
        assert np.abs(actual[name] - expected).mean() < 0.04 * np.abs(expected).mean()


@recipes
@pytest.mark.parametrize("name", GRAPHS)
def test_is_all_int8_and_close_to_float_with_and_without_xnnpack(name, recipe):
    proto = model(GRAPHS[name])
    result = qsurgeon.apply(recipe, proto, calib=IMAGES, score=False)
    assert_close(result, proto)
    tensors = read_program(result.tflite)[1]
    assert {tensor.dtype.name for tensor in tensors} == {"int8", "int32"}
    assert max(len(tensor.shape) for tensor in tensors) == 4
    fast, plain = (
        TfliteRunner(result.tflite, kernels=k).raw({"x": IMAGES[:1]}) for k in ("xnnpack", "builtin")
    )
    assert all(np.abs(fast[name].astype(int) - plain[name]).mean() < 1 for name in fast)


@recipes
def test_an_old_model_with_an_open_size_and_external_weights(recipe, tmp_path, monkeypatch):
    nodes = "c = Clip<min=0.0, max=0.5>(a) t = Pad<pads=[0,0,1,1,0,0,1,1]>(c) y = Conv(t, p)"
    proto = model(nodes, "float[n,3,h,w] x", opset=10)
    (tmp_path / "models").mkdir()
    onnx.save(proto, tmp_path / "models/m.onnx", save_as_external_data=True, size_threshold=0)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Refused, match="--input-shape"):
        qsurgeon.apply(recipe, "models/m.onnx", calib=IMAGES)
    result = qsurgeon.apply(recipe, "models/m.onnx", calib=IMAGES, score=False, input_shape="1,3,9,11")
    assert_close(result, "models/m.onnx")


@recipes
def test_float16_with_an_open_batch_is_converted_and_both_are_said(recipe):
    weight = np.random.default_rng(0).normal(size=(4, 3, 3, 3)).astype(np.float16)
    proto = parse("g (float16[n,3,9,11] x) => (float16[] y) { z = Conv(x, w) y = Relu(z) }", w=weight)
    result = qsurgeon.apply(recipe, proto, calib=IMAGES.astype(np.float16), score=False)
    assert_close(result, proto)
    assert re.search("pinned to 1.*float16", " ".join(result.report["notes"]))


@recipes
def test_a_constant_output_and_an_input_that_is_an_output(recipe, tmp_path):
    proto = model("y = Sigmoid(a) anchors = Identity(b)", outputs="float[] y, float[] anchors, float[] x")
    assert_close(qsurgeon.apply(recipe, proto, calib=IMAGES, output=tmp_path, io="float", qdq=True), proto)
    for name in ("model.onnx", "model-qdq.onnx"):
        assert list(Session(onnx.load(tmp_path / name))({"x": IMAGES[:1]})) == ["y", "anchors", "x"]


def test_weights_on_the_left_of_a_product_stay_out_of_the_tail():
    result = qsurgeon.apply("default", proto := model("y = MatMul(left, a)"), calib=IMAGES, score=False)
    assert_close(result, proto)
    assert not result.model.tail.nodes("MatMul")


def test_its_own_qdq_export_is_not_quantized_again(tmp_path):
    qsurgeon.apply("none", model("y = Conv(a, p)"), calib=IMAGES, score=False, qdq=True, output=tmp_path)
    with pytest.raises(Refused, match="already quantized"):
        qsurgeon.apply("default", tmp_path / "model-qdq.onnx", calib=IMAGES)


@recipes
def test_an_overflow_names_the_first_tensor_and_the_sample(recipe, tmp_path):
    images = IMAGES / 1000
    images[5] *= 1000
    proto = model(OVERFLOWING)
    with pytest.raises(Refused, match=r"'e' is not finite on calibration sample 5\b"):
        qsurgeon.apply(recipe, proto, calib=images, score=False, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_overflow_names_the_sample_as_the_user_counts_though_some_are_held_back():
    proto = model(OVERFLOWING)
    images = IMAGES / 1000
    images[6] *= 1000
    with pytest.raises(Refused, match=r"sample 6\b"):
        qsurgeon.apply("none", proto, calib=images)


@recipes
def test_one_repeated_image_is_counted_and_gives_no_score(recipe):
    report = qsurgeon.apply(recipe, model("y = Conv(a, p)"), calib=IMAGES[[0] * 8]).report
    assert "1 distinct sample among 8" in report["warnings"][0]
    assert report["final"] is None


def test_a_graph_that_normalises_gets_raw_pixels_and_a_mismatch_is_named(tmp_path):
    for seed in range(4):
        save(tmp_path / "images" / f"{seed}.png", photo(seed, 9, 11))
    text = "g (float[1,3,9,11] x) => (float[] y) { d = Div(x, top) y = Conv(d, w) }"
    proto = parse(text, top=scalar(255), w=(4, 3, 3, 3))

    def warnings(**options):
        return " ".join(qsurgeon.apply("none", proto, **options).report["warnings"])

    with pytest.raises(Refused, match="does not say how"):
        warnings(calib=tmp_path / "images")
    assert "Preprocess both" in warnings(calib=(IMAGES + 1) / 2, eval=(IMAGES + 1) * 128)
    assert "normalis" in warnings(calib=tmp_path / "images", input={"std": 255})
    assert "normalis" not in warnings(calib=tmp_path / "images", input={"std": 1})


def test_a_generator_gives_two_recipes_the_same_samples():
    proto, images = model("y = Conv(a, p)"), (image for image in IMAGES)
    first, second = (qsurgeon.apply(r, proto, calib=images, score=False) for r in ("none", []))
    assert first.tflite == second.tflite
