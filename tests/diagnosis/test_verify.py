import numpy as np
import onnx
import pytest
from helpers import parse

import qsurgeon
from qsurgeon.commands.verify import verify
from qsurgeon.data.statistics import calibrate
from qsurgeon.errors import Refused
from qsurgeon.graph.intake import intake
from qsurgeon.graph.ir import ints
from qsurgeon.tflite.convert import build
from qsurgeon.tflite.flatbuffer import write_program
from qsurgeon.tflite.program import Quantization

DATA = np.random.default_rng(0).random((8, 3, 9, 12), np.float32)
TEXT = """g (float[N,3,9,12] x) => (float[N,4,2,3] y, float[N,5] z) {
    a = Conv<strides=[2,2], pads=[1,0,1,1]>(x, w, b) r = Relu(a)
    d = Conv<group=6, dilations=[2,1], pads=[2,1,2,1]>(r, depthwise)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(d)
    y = Conv<group=2>(p, grouped) f = Flatten(y) z = Gemm<transB=1>(f, dense) }"""


def network():
    return parse(TEXT, w=(6, 3, 3, 3), b=(6,), depthwise=(12, 1, 3, 3), grouped=(4, 6, 1, 1), dense=(5, 24))


def tflite(path, proto=None, edit=None, foreign=False, data=DATA, **options):
    model = intake(proto or network()).model
    calibrate(model, [{"x": sample[None]} for sample in data])
    program = build(model, **options)
    if edit:
        edit(program)
    if foreign:
        program.notes = {}
    path.write_bytes(write_program(program))
    return path


def test_float_against_int8_and_uint8(tmp_path):
    signed, unsigned = tflite(tmp_path / "a.tflite"), tflite(tmp_path / "b.tflite", io="uint8")
    result = verify(network(), signed, eval=DATA, output=tmp_path / "out")
    assert result.ok and 99 < result.scores[1] < 100
    assert all(0 < output.max_steps < 6 for output in result.outputs)
    assert [output.max_error for output in verify(signed, unsigned, eval=DATA).outputs] == [0, 0]
    assert not verify(network(), signed, eval=DATA, max_drop=0).ok


def test_one_step_apart_reads_as_one_step(tmp_path):
    def shift(program):
        tensor = program.outputs["z"]
        bias = next(op for op in program.operators if op.code == "FULLY_CONNECTED").inputs[2]
        bias.data = bias.data - np.floor(0.9 * tensor.scale / bias.quantization.scales).astype(np.int32)

    files = tflite(tmp_path / "a.tflite", io="uint8"), tflite(tmp_path / "b.tflite", edit=shift, io="int8")
    same, shifted = verify(*files, eval=DATA).outputs
    assert (same.max_steps, shifted.max_steps, shifted.beyond_one_step) == (0, 1, 0)


def test_an_apply_folder_with_a_tail(tmp_path):
    text = "g (float[1,3,9,12] x) => (float[1,4,7,10] y) { c = Conv(x, w) y = Exp(c) }"
    model = parse(text, w=(4, 3, 3, 3))
    qsurgeon.apply(["detach_decode"], model, calib=DATA, score=False, output=tmp_path / "out")
    assert verify(model, tmp_path / "out", eval=DATA).outputs[0].relative_error < 0.02
    assert verify(tmp_path / "out").full_integer


def test_a_qdq_model_from_onnx_runtime(tmp_path):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    class Reader(CalibrationDataReader):
        feeds = iter([{"x": sample[None]} for sample in DATA])

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(network(), tmp_path / "float.onnx")
    quantize_static(tmp_path / "float.onnx", tmp_path / "qdq.onnx", Reader(), per_channel=True)
    for other in (network(), tflite(tmp_path / "a.tflite")):
        result = verify(tmp_path / "qdq.onnx", other, eval=DATA)
        assert all(output.step and output.max_steps < 8 for output in result.outputs)


def test_a_uint8_file_from_tensorflow(tmp_path):
    import tensorflow as tf

    weight = np.random.default_rng(0).normal(size=(4, 3, 3, 3)).astype(np.float32)
    text = """g (float[1,3,9,12] x) => (float[1,4,7,10] y, float[1,4,3,5] z) {
        y = Conv(x, w) z = MaxPool<kernel_shape=[2,2], strides=[2,2]>(y) }"""

    @tf.function(input_signature=[tf.TensorSpec((1, 9, 12, 3))])
    def same(image):
        y = tf.nn.conv2d(image, weight.transpose(2, 3, 1, 0), 1, "VALID")
        return tf.nn.max_pool2d(y, 2, 2, "VALID"), y

    converter = tf.lite.TFLiteConverter.from_concrete_functions([same.get_concrete_function()])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x.transpose(1, 2, 0)[None]] for x in DATA)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.uint8
    (file := tmp_path / "tf.tflite").write_bytes(converter.convert())
    for models in ((parse(text, w=weight), file), (file, parse(text, w=weight))):
        outputs = verify(*models, eval=DATA).outputs
        assert [(o.layout, o.max_steps < 3) for o in outputs] == [("transposed", True)] * 2
    audit = verify(file)
    assert audit.ok and [check.code for check in audit.operators] == ["CONV_2D", "MAX_POOL_2D"]


def twins(names, ops=("Relu", "Sigmoid")):
    outputs = ", ".join(f"float[1,3,9,12] {name}" for name in names)
    return parse(
        f"g (float[1,3,9,12] x) => ({outputs}) {{ {names[0]} = {ops[0]}(x) {names[1]} = {ops[1]}(x) }}"
    )


def test_ambiguous_outputs_are_asked_about():
    a, b = twins("ab"), twins("cd", ("Sigmoid", "Relu"))
    with pytest.raises(Refused, match="--pair 'a=c'"):
        verify(a, b)
    with pytest.raises(Refused, match="must be A_NAME=B_NAME"):
        verify(a, b, pairs=["a=e"])
    outputs = verify(a, b, pairs=["a=d"]).outputs
    assert [(o.name, o.paired_with, o.max_error) for o in outputs] == [("a", "d", 0), ("b", "c", 0)]


def test_an_ambiguous_layout_is_asked_about(tmp_path):
    text = "g (float[1,3,9,12] x) => (float[1,4,4,4] y) {{ c = Conv<strides=[2,3]>(x, w) y = {}(c) }}"
    first, last = (parse(text.format(op), w=(4, 3, 3, 3)) for op in ("Identity", "Transpose<perm=[0,2,3,1]>"))
    file = tflite(tmp_path / "a.tflite", last, foreign=True)
    with pytest.raises(Refused, match="--layout nhwc"):
        verify(first, file)
    assert verify(first, file, eval=DATA, layout="nhwc").outputs[0].max_steps < 3
    assert verify(first, file, eval=DATA, layout="onnx").outputs[0].max_steps > 50


def test_models_that_do_not_fit_are_refused(tmp_path):
    other = parse("g (float[1,3,9,12] x) => (float[1,324] q) { q = Reshape(x, s) }", s=ints(1, -1))
    with pytest.raises(Refused, match="no output fits"):
        verify(network(), other)
    with pytest.raises(Refused, match="only be compared"):
        verify(network())
    with pytest.raises(Refused, match="holds no model"):
        verify(tmp_path)


def test_an_audit_recomputes_each_kind_of_operator(tmp_path):
    audit = verify(tflite(tmp_path / "a.tflite"), eval=DATA, output=tmp_path / "out")
    assert audit.ok and audit.full_integer
    codes = {check.code for check in audit.operators}
    assert codes == {"CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "FULLY_CONNECTED"}
    feed, tensor = {"x": DATA[:1]}, audit.inspector.tensor("r")
    raw = audit.inspector.read("r", feed, raw=True)
    assert raw.dtype == np.int8 and (tensor.dequantize(raw) == audit.inspector.read("r", feed)).all()


def test_a_pool_whose_scales_disagree_is_caught(tmp_path):
    def rescale(program):
        pooled = next(op for op in program.operators if op.code == "MAX_POOL_2D").output
        pooled.quantization = Quantization(pooled.quantization.scales * 2, pooled.quantization.zeros)

    text = "g (float[1,3,9,12] x) => (float[1,3,8,11] y) { y = MaxPool<kernel_shape=[2,2]>(x) }"
    (failure,) = verify(tflite(tmp_path / "a.tflite", parse(text), rescale), eval=DATA).failures
    assert failure.startswith("MAX_POOL_2D 'y") and "up to 127 steps" in failure


@pytest.mark.parametrize(("options", "only_ends"), [({"io": "float"}, True), ({"format": "dynamic"}, False)])
def test_float_tensors_are_found(tmp_path, options, only_ends):
    audit = verify(tflite(tmp_path / "a.tflite", **options))
    assert not audit.full_integer and not audit.ok
    assert any("Only the inputs and outputs" in note for note in audit.notes) == only_ends
