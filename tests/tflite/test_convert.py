import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from helpers import load, ops
from lowering import calibrated, converted, one

from qsurgeon.data.statistics import calibrate
from qsurgeon.errors import CheckFailed, Refused
from qsurgeon.graph.grids import assign_grids, grid_owners, weight_scales
from qsurgeon.graph.ir import ints, scalar
from qsurgeon.graph.runtime import Session, noise
from qsurgeon.tflite.builder import RULES
from qsurgeon.tflite.convert import build, check_lowering, convert, lower_tail
from qsurgeon.tflite.flatbuffer import read_program, write_program
from qsurgeon.tflite.prepare import prepare
from qsurgeon.tflite.qdq import to_qdq
from qsurgeon.tflite.run import TfliteRunner, boundary, deployed

NETWORK = """a = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(a) d = Conv<group=16>(r, depthwise) s = HardSwish(d)
    u = ConvTranspose<strides=[2,2]>(s, up) g = GlobalAveragePool(u) f = Flatten(g)
    z = Gemm<transB=1>(f, dense) y = Sigmoid(z)"""


@pytest.fixture
def network():
    """It has every kind of layer, a tail, and two outputs that are not in alphabetical order."""
    weights = {
        "w": (16, 3, 3, 3),
        "b": (16,),
        "depthwise": (16, 1, 3, 3),
        "up": (16, 64, 2, 2),
        "dense": (99, 64),
    }
    model = load(one((1, 3, 8, 10), NETWORK, "y u"), **weights)
    model.move_to_tail(model.body.nodes("Sigmoid"))
    calibrated(model)
    return model


def error(model, runner):
    feed = calibrated(model)
    expected, actual = Session(model.whole())(feed), runner(feed)
    assert list(actual) == list(expected)
    return max(np.abs(actual[name] - value).max() / np.abs(value).max() for name, value in expected.items())


@pytest.mark.parametrize(
    ("format", "types", "least", "most"),
    [
        ("float32", {"float32"}, 0, 1e-5),
        ("float16", {"float32", "float16"}, 1e-5, 2e-3),
        ("weights", {"float32"}, 1e-3, 2e-2),
        ("dynamic", {"float32", "int8"}, 1e-3, 3e-2),
        ("int16", {"int16", "int8", "int64"}, 1e-3, 2e-2),
        ("int8", {"int8"}, 2e-3, 5e-2),
        ("int8-per-tensor", {"int8"}, 2e-3, 6e-2),
    ],
)
def test_every_format_runs(network, format, types, least, most):
    content = convert(network, format=format)
    assert {tensor.dtype.name for tensor in read_program(content)[1]} - {"int32"} == types
    assert least <= error(network, deployed(content, network)) < most
    assert content == convert(network, format=format)


def test_grids_and_weights_are_those_that_passes_simulate(network):
    body, program = network.body, build(network)
    for name, grid in assign_grids(body, network.ranges).items():
        assert (program.values[name].tensor.scale, program.values[name].tensor.zero) == grid[:2]
    conv = program.operators[0]
    weight, bias = (body.value(conv.node, index) for index in (1, 2))
    scales = weight_scales(weight, bias, conv.inputs[0].scale)
    assert np.array_equal(conv.inputs[1].quantization.scales, scales)
    assert np.array_equal(
        conv.inputs[1].data, np.rint(weight.transpose(0, 2, 3, 1) / scales[:, None, None, None])
    )
    for format, counts in (("int8", [16, 16, 64, 99]), ("int8-per-tensor", [1] * 4)):
        layers = [op for op in build(network, format=format).operators if op.node.op[:4] in ("Conv", "Gemm")]
        assert [len(op.inputs[1].quantization.scales) for op in layers if len(op.inputs) > 2] == counts


def test_the_signature_has_onnx_names_in_order_and_a_channels_last_input(network):
    content = convert(network)
    run = Interpreter(model_content=content).get_signature_runner("serving_default")
    outputs = run(x=np.zeros((1, 8, 10, 3), np.int8))
    assert {name: value.shape for name, value in outputs.items()} == {"u": (1, 64, 12, 16), "z": (1, 99)}
    ends = boundary(content)
    assert [end["name"] for end in ends["outputs"]] == list(network.body.outputs)
    assert (ends["inputs"][0]["layout"], ends["inputs"][0]["dtype"]) == ("NHWC", "int8")


def test_buffers_are_aligned(network):
    content = np.frombuffer(convert(network), np.uint8)
    model = schema.Model.GetRootAs(content)
    starts = [model.Buffers(index).DataAsNumpy().ctypes.data for index in range(1, model.BuffersLength())]
    assert {(start - content.ctypes.data) % 16 for start in starts} == {0}


def test_uint8_boundaries_give_the_same_numbers(network):
    signed, unsigned = (TfliteRunner(convert(network, io=io)) for io in ("int8", "uint8"))
    assert {t.dtype.name for t in (*unsigned.inputs.values(), *unsigned.outputs.values())} == {"uint8"}
    feed = calibrated(network)
    assert all(np.array_equal(value, unsigned(feed)[name]) for name, value in signed(feed).items())


def test_float_boundaries_hold_the_tail(network):
    content = convert(network, io="float")
    assert error(network, TfliteRunner(content)) < 5e-2
    assert error(network, deployed(content, network)) < 5e-2


def test_the_qdq_export_has_the_original_outputs_and_int8_weights(network):
    for per_channel in (True, False):
        proto = to_qdq(network, per_channel=per_channel)
        assert 2e-3 < error(network, Session(proto)) < 6e-2
        assert max(np.prod(t.dims) for t in proto.graph.initializer if t.data_type == t.FLOAT) <= 99


def test_raw_pixels_feed_a_uint8_input():
    text = "g (uint8[1,3,4,4] x) => (float[] y) { f = Cast<to=1>(x) d = Div(f, top) y = Conv(d, w) }"
    model = load(text, top=scalar(255), w=(2, 3, 1, 1))
    feed = noise(model.body)
    calibrate(model, [feed])
    expected = Session(model.body)(feed)["y"]
    check_lowering(model, feed)
    for options in (
        {"io": "int8"},
        {"io": "float"},
        {"format": "float32"},
        {"format": "int16"},
        {"io": "uint8"},
    ):
        runner = TfliteRunner(convert(model, **options))
        assert np.abs(runner(feed)["y"] - expected).max() < 0.02 * np.abs(expected).max()
    assert np.array_equal(runner.encode("x", feed["x"]), feed["x"].transpose(0, 2, 3, 1))


def test_several_inputs_and_an_input_that_is_an_output():
    text = "g (float[2,3,4,4] x, float[2,5] v) => (float[] y, float[] p, float[] q) {"
    converted(load(f"{text} y = Conv(x, w) p = Identity(v) q = Identity(v) }}", w=(2, 3, 1, 1)))


@pytest.mark.parametrize("format", ["int8", "int16"])
@pytest.mark.parametrize(
    "body",
    [
        "c = Conv(x, w) y = Mul(c, tiny)",
        "c = Conv(x, w, dead) y = Relu(c)",
        "c = Conv(x, zeros) y = Conv(c, w, dead)",
        "a = Mul(x, tiny) b = Mul(x, large) y = Add(a, b)",
        "a = Mul(x, large) b = Sub(a, a) y = Sigmoid(b)",
        "a = Mul(x, tiny) b = Mul(x, large) y = Concat<axis=1>(a, b, x)",
        "a = Mul(x, tiny) s = Sigmoid(a) b = Mul(x, large) y = Concat<axis=1>(s, b)",
        "n = Neg(x) a = Relu(x) b = Relu(n) y = Mul(a, b)",
        "a = Abs(x) n = Neg(a) r = Relu(n) y = LeakyRelu(r)",
        "a = Mul(x, tiny) y = Softmax(a)",
        "a = Mul(x, tiny) b = Mul(a, a) y = Tanh(b)",
        "m = GlobalAveragePool(x) c = Sub(x, m) y = GlobalAveragePool(c)",
        "a = Mul(x, tiny) f = Flatten(a) y = Gemm<transB=1>(f, dense, dead)",
    ],
)
def test_degenerate_scales_load_and_run(body, format):
    constants = {
        "w": (4, 4, 1, 1),
        "zeros": np.zeros((4, 4, 1, 1)),
        "dead": np.full(4, -99.0),
        "dense": (4, 36),
    }
    model = load(one((1, 4, 3, 3), body), tiny=scalar(3e-7), large=scalar(30), **constants)
    feed = calibrated(model)
    expected = Session(model.body)(feed)["y"]
    for kernels in ("xnnpack", "builtin"):
        actual = TfliteRunner(convert(model, format=format), kernels=kernels)(feed)["y"]
        assert np.abs(actual - expected).max() <= 0.02 * np.abs(expected).max() + 0.02


def test_a_wrong_lowering_is_caught_before_quantizing(monkeypatch):
    model = load(one((1, 8), "y = Tanh(x)"))
    monkeypatch.setitem(RULES, "Tanh", RULES["Neg"])
    with pytest.raises(CheckFailed, match="Conversion to float TFLite"):
        check_lowering(model, noise(model.body))


def test_bad_options_and_missing_ranges_are_refused(network):
    for options, message in (
        ({"format": "flaot16"}, "'float16'"),
        ({"io": "int4"}, "uint8"),
        ({"target": "ethos"}, "'ethos-u'"),
    ):
        with pytest.raises(Refused, match=message):
            convert(network, **options)
    network.ranges.clear()
    assert convert(network, format="float16")
    with pytest.raises(Refused, match="needs calibration samples"):
        convert(network)


def test_indices_and_what_follows_go_to_the_tail():
    body = """c = Conv(x, w) f = Reshape(c, rows) s = Sigmoid(f) best, at = TopK(s, k) label = Mod(at, two)
        row = Div(at, two) picked = GatherElements<axis=1>(f, row) ids = Cast<to=1>(label)
        y = Concat<axis=1>(best, ids, picked)"""
    model = load(one((1, 3, 4, 4), body), w=(2, 3, 1, 1), rows=ints(1, 32), k=ints(5), two=np.array(2))
    (note,) = prepare(model)
    assert "TopK 'best'" in note
    assert ops(model.body) == ["Conv", "Reshape", "Sigmoid"]
    inner = Session(model.body)(calibrated(model))
    assert np.array_equal(TfliteRunner(lower_tail(model))(inner)["y"], Session(model.tail)(inner)["y"])


def test_nms_with_no_detections_runs_in_the_tail():
    text = """g (float[1,5,2,3] x) => (int64[] y) { c = Conv(x, w) f = Reshape(c, rows)
        b, s = Split<axis=1>(f, sizes) t = Transpose<perm=[0,2,1]>(b) p = Sigmoid(s)
        y = NonMaxSuppression(t, p, k, half, never) }"""
    constants = {
        "rows": ints(1, 5, 6),
        "sizes": ints(4, 1),
        "k": ints(3),
        "half": scalar(0.5),
        "never": scalar(2),
    }
    model = load(text, w=(5, 5, 1, 1), **constants)
    prepare(model)
    feed = calibrated(model)
    assert deployed(convert(model), model)(feed)["y"].shape == (0, 3)
    assert lower_tail(model) is None
    with pytest.raises(Refused, match=r"(?s)NonMaxSuppression 'y'.*tail\.onnx"):
        convert(model, io="float")


def test_all_nodes_before_a_learned_layer_are_refused_at_once():
    body = 'a = Floor(x) b = Resize<mode="cubic">(a, , s) c = Hardmax(b) d = Conv(c, w) y = Sin(d)'
    model = load(one((1, 3, 4, 4), body), w=(2, 3, 1, 1), s=np.array([1.0, 1, 2, 2]))
    with pytest.raises(Refused) as refusal:
        prepare(model)
    lines = str(refusal.value).splitlines()[1:-1]
    assert [line.split(":")[0].strip() for line in lines] == ["Floor 'a'", "Resize 'b'", "Hardmax 'c'"]
    assert len(model.body.nodes()) == 5


def test_a_recurrent_layer_does_not_go_to_the_tail():
    model = load(one((5, 1, 3), "t = Tanh(x) y = LSTM<hidden_size=2>(t, w, r)"), w=(1, 8, 3), r=(1, 8, 2))
    with pytest.raises(Refused, match="LSTM 'y'"):
        prepare(model)


def test_a_last_transpose_of_too_many_axes_goes_to_the_tail():
    model = load(one((2,) * 7, "t = Tanh(x) y = Transpose(t)"))
    assert "transpose of 7 axes" in prepare(model)[0]
    assert ops(model.tail) == ["Transpose"]


def test_a_constant_output_goes_to_the_tail():
    model = load(one((1, 8), "y = Tanh(x) anchors = Identity(c)", "y anchors"), c=np.array([0.1, 640.0]))
    prepare(model)
    feed = calibrated(model)
    assert model.body.outputs == ("y",)
    assert deployed(convert(model), model)(feed)["anchors"].tolist() == pytest.approx([0.1, 640])


def test_versions_and_grids_agree_with_tensorflows_quantizer():
    from tensorflow.lite.python.convert import mlir_quantize

    body = """a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w, b) s = Sigmoid(a) m = Mul(a, s)
        d = Conv<group=4>(m, v, b) p = MaxPool<kernel_shape=[2,2]>(d) r = Resize<mode="linear">(p, , twice)
        t = Tanh(r) u = Add(t, r)
        g = GlobalAveragePool(u) f = Flatten(g) z = Gemm<transB=1>(f, dense, b) y = Softmax(z)"""
    weights = {"w": (4, 3, 3, 3), "b": (4,), "v": (4, 1, 3, 3), "dense": (4, 4)}
    model = load(one((1, 3, 12, 12), body), twice=np.array([1.0, 1, 2, 2]), **weights)
    calibrated(model)
    program, owners = build(model, format="float32"), grid_owners(model.body)
    floats = schema.ModelT.InitFromPackedBuf(write_program(program))
    for table, tensor in zip(floats.subgraphs[0].tensors, program.tensors(), strict=True):
        if tensor.data is None:
            table.quantization = schema.QuantizationParametersT()
            table.quantization.min, table.quantization.max = (
                [end] for end in model.ranges[owners[tensor.source]]
            )
    builder = flatbuffers.Builder()
    builder.Finish(floats.Pack(builder), file_identifier=b"TFL3")
    files = convert(model), mlir_quantize(bytes(builder.Output()), fully_quantize=True)
    ours, theirs = (
        {c.builtinCode: c.version for c in schema.ModelT.InitFromPackedBuf(f).operatorCodes} for f in files
    )
    del ours[schema.BuiltinOperator.RESHAPE]  # TensorFlow folds it away
    assert ours.items() <= theirs.items()
    grids = [{t.name: (t.scale, t.zero) for t in read_program(content)[1]} for content in files]
    for name in "asmdptugz":
        assert grids[0][name] == pytest.approx(grids[1][name], rel=1e-5)
